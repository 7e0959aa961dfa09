const POLL_MS = 500;
const CONTEXT_CHARACTERS = 400;
const SHOWN_CHANGES = 4;
const MESSAGES_AT_A_TIME = 50;
const GONE = "The keyboard is not running. Start `fedling keyboard` again, and open its new address.";

const $ = (id) => document.getElementById(id);
const text = $("text");
const buttons = [...$("offers").children];
let offered = { before: null, offers: [] };
let changes = []; // the suggestions for the present text, by the round whose model made them
let asked = 0;
let revision = null; // of the stored text that is shown
let pollProblem = "";
let shownMessages = MESSAGES_AT_A_TIME;
let ownSpaceAt = -1; // the cursor's place just after a suggestion was accepted

async function ask(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, body === undefined ? {} : post).catch(() => null);
  if (!response || response.status === 404) throw new Error(GONE);
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function complain(message) {
  show($("problem"), message);
}

// Everything is written as text, never as markup.
function show(element, content) {
  if (element.textContent !== content) element.textContent = content;
  element.hidden = !content;
}

function cell(content, className = "") {
  return Object.assign(document.createElement("span"), { textContent: content, className, dir: "auto" });
}

function list(id, rows) {
  $(id).hidden = !rows.length;
  $(id).replaceChildren(
    ...rows.map((cells) => {
      const item = document.createElement("li");
      item.append(...cells);
      return item;
    }),
  );
}

function bytes(count) {
  const power = Math.min(3, Math.floor(Math.log10(Math.max(count, 1) / 0.9995) / 3));
  return `${Number((count / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB"][power]}`;
}

function beforeCursor() {
  return text.value.slice(0, text.selectionStart).slice(-CONTEXT_CHARACTERS).toWellFormed();
}

async function suggest() {
  const before = beforeCursor();
  const number = ++asked;
  const { offers, round } = await ask("suggest", before);
  if (number === asked) showOffers(before, offers, round);
  return offers;
}

function showOffers(before, offers, round) {
  const words = offers.map((offer) => offer.word).join(" · ");
  const label = round === null ? "At first" : `Round ${round}`;
  if (before !== offered.before) changes = [];
  if (words !== changes[0]?.words) {
    const earlier = round === offered.round ? [] : changes;
    changes = [{ label, words }, ...earlier].slice(0, SHOWN_CHANGES);
  }
  offered = { before, offers, round };
  buttons.forEach((button, rank) => {
    if (button.textContent !== (offers[rank]?.word ?? "")) button.textContent = offers[rank]?.word ?? "";
    button.disabled = !offers[rank];
  });
  const source = round === null ? "the finished run's model" : `the fleet's model of round ${round}`;
  const waiting = round === null && !offers.length && !before.trim();
  show($("model"), waiting ? "The model comes with the first round." : `From ${source}.`);
  const rows = changes.map((change) => [cell(change.label, "note"), cell(change.words, "wide")]);
  list("changes", rows.length > 1 ? rows : []);
}

async function accept(rank) {
  const before = beforeCursor();
  const offer = (offered.before === before ? offered.offers : await suggest())[rank];
  if (!offer || before !== beforeCursor()) return;
  // The server counts code points, and the text box UTF-16 units.
  const erased = offer.erase ? [...before].slice(-offer.erase).join("").length : 0;
  // With the cursor inside a word, the rest of that word goes too, and so does a space after it.
  const [rest] = text.value.slice(text.selectionEnd).match(erased ? /^[\p{L}\p{M}\p{N}]* ?/u : /^ ?/);
  text.setRangeText(offer.insert, text.selectionStart - erased, text.selectionEnd + rest.length, "end");
  ownSpaceAt = text.selectionStart;
  text.focus();
  await suggest();
}

// Punctuation that follows an accepted word goes before the space that came with it.
function punctuate(event) {
  const at = text.selectionStart;
  if (at === ownSpaceAt && at === text.selectionEnd && /^[\p{Terminal_Punctuation} ]$/u.test(event.data ?? "")) {
    event.preventDefault();
    text.setRangeText(`${event.data.trim()} `, at - 1, at, "end");
    attempt(suggest)();
  }
  ownSpaceAt = -1;
}

async function keep() {
  const message = text.value;
  if (!message.trim()) return;
  text.value = "";
  text.focus();
  try {
    await command("send", message.toWellFormed());
  } catch (error) {
    text.value = message + text.value;
    throw error;
  }
}

async function command(path, body) {
  await showView(await ask(path, body));
  await suggest();
}

function status({ device, practice, name, can_practise }) {
  if (!device) {
    return can_practise
      ? "Not in a fleet. Start a practice fleet on this machine, and this keyboard joins it as a device."
      : "Not in a fleet. Start the keyboard with --identity or --broker to join one, or with --task to practise.";
  }
  if (practice?.finished) return "The practice is over.";
  if (!device.connected) return "Connecting to the fleet…";
  return `Connected as ${name}: ${device.activity}.`;
}

async function showView(view) {
  const { device, practice } = view;
  const trouble = practice?.trouble || device?.trouble;
  show($("status"), trouble || status(view));
  $("status").className = trouble ? "failed" : device?.connected && !practice?.finished ? "live" : "";
  const score = practice?.top3 == null ? "" : ` It has the next word among its three ${(100 * practice.top3).toFixed(1)}% of the time.`;
  show($("progress"), practice ? `The practice fleet has done ${practice.round} rounds.${score}` : "");
  $("start").hidden = !view.can_practise || Boolean(practice);
  $("stop").hidden = !practice;
  $("switch").hidden = !device;
  const cover = view.only_masked
    ? "This device sends only masked updates, which the fleet can read only as a sum."
    : "An update that is not masked or encrypted can reveal your words to the fleet's coordinator.";
  show($("cover"), device && !practice ? cover : "");
  if (!$("willing").disabled) $("willing").checked = view.willing;
  show($("up"), bytes(device?.bytes.up ?? 0));
  show($("down"), bytes(device?.bytes.down ?? 0));
  show($("updates"), String(device?.updates ?? 0));
  const turn = ({ round, did, sent_bytes }) => [cell(`Round ${round}`, "note"), cell(did, "wide"), cell(`↑ ${bytes(sent_bytes)}`)];
  list("turns", (device?.turns ?? []).map(turn));
  $("erase-all").hidden = !view.messages;
  const kept = `${view.messages} ${view.messages === 1 ? "message" : "messages"} in ${view.file}. The text is never sent.`;
  show($("stored"), view.messages ? kept : "Nothing. Messages that you keep teach this keyboard, and are never sent.");
  if (view.revision !== revision) {
    changes = []; // earlier suggestions may hold words that are now erased
    await showMessages();
    revision = view.revision;
  }
}

async function showMessages() {
  const messages = (await ask("messages")).reverse();
  const row = (message) => {
    const erase = Object.assign(document.createElement("button"), { textContent: "Erase", className: "erase" });
    erase.onclick = attempt(() => command("erase", message));
    return [cell(message, "wide"), erase];
  };
  list("messages", messages.slice(0, shownMessages).map(row));
  $("more").hidden = messages.length <= shownMessages;
}

function attempt(action) {
  return (event) => {
    complain("");
    action(event).catch((error) => complain(error.message));
  };
}

// For what takes a while: the controls rest until it is done.
function slowly(controls, action) {
  return attempt(async () => {
    controls.forEach((id) => ($(id).disabled = true));
    await action().finally(() => controls.forEach((id) => ($(id).disabled = false)));
  });
}

// The text may be erased from another page before this one is closed, so none of it stays on show.
function showStopped() {
  revision = null;
  showOffers("", [], null);
  list("messages", []);
  for (const id of ["model", "status"]) show($(id), "");
  show($("stored"), "Stored messages are shown only while the keyboard runs.");
  $("more").hidden = $("erase-all").hidden = true;
}

async function poll() {
  try {
    await showView(await ask("view"));
    await suggest();
    if ($("problem").textContent === pollProblem) complain("");
  } catch (error) {
    complain((pollProblem = error.message));
    if (pollProblem === GONE) showStopped();
  }
  setTimeout(poll, POLL_MS);
}

buttons.forEach((button, rank) => {
  button.onpointerdown = (event) => event.preventDefault(); // so that a phone's own keys stay up
  button.onclick = attempt(() => accept(rank));
});
text.onbeforeinput = punctuate;
text.oninput = attempt(suggest);
document.onselectionchange = () => beforeCursor() !== offered.before && suggest().catch(() => {});
text.onkeydown = (event) => {
  if (event.isComposing || event.shiftKey) return;
  // Tab leaves an empty box, so that the rest of the page can be reached without a pointer.
  const action = { Enter: keep, Tab: text.value && (() => accept(0)) }[event.key];
  if (action) {
    event.preventDefault();
    attempt(action)();
  }
};
$("send").onclick = attempt(keep);
$("more").onclick = attempt(() => ((shownMessages += MESSAGES_AT_A_TIME), showMessages()));
$("erase-all").onclick = attempt(async () => confirm("Erase all stored messages?") && command("erase-all", null));
$("willing").onchange = slowly(["willing"], () => command("take-part", $("willing").checked));
const choices = ["continue", "anew", "stop"];
choices.forEach((choice) => ($(choice).onclick = slowly(choices, () => command("practise", choice))));
poll();
