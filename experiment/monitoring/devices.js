// The device table. All rows are searched and sorted, and one page of them is drawn.
"use strict";

const PAGE_ROWS = 25;
const FIELDS = ["name", "state", "hardware", "up", "down", "lastRound", "refusals", "lastRefusal", "clipped", "suspicion", "suspectedOf"];
const COLUMNS = [
  { key: "name", title: "device", show: named },
  { key: "state", title: "state", show: pill },
  { key: "refusals", title: "refusals", show: count, class: "number", always: true },
  { key: "suspicion", title: "suspicion", show: (score) => (score ? score.toFixed(2) : "–"), class: "number", always: true },
  { key: "clipped", title: "clipped", show: count, class: "number" },
  { key: "up", title: "up", show: byteSize, class: "number" },
  { key: "down", title: "down", show: byteSize, class: "number" },
  { key: "lastRound", title: "last update in", show: (round) => `round ${count(round)}`, class: "number" },
  { key: "hardware", title: "hardware", show: named },
  { key: "why", title: "why", show: (text) => el("span", { dir: "auto" }, text), class: "prose" },
];
const collator = new Intl.Collator("en", { numeric: true });
const table = { rows: [], sorted: [], key: null, descending: false, page: 0 };

const groupsOf = (row) => [row.state, row.refusals && "with refusals", row.suspicion && "under suspicion"].filter(Boolean);

function showDevices(arrays) {
  table.rows = arrays.map((array) => {
    const row = Object.fromEntries(FIELDS.map((field, at) => [field, array[at]]));
    row.why = [row.suspectedOf, row.lastRefusal].filter(Boolean).join(". ");
    row.searched = `${row.name}\n${row.hardware}\n${row.why}`.toLowerCase();
    return row;
  });
  table.rows.sort((a, b) => collator.compare(a.name, b.name));
  table.columns = COLUMNS.filter(({ key, always }) => always || table.rows.some((row) => row[key]));
  offerGroups();
  sortDevices();
}

function offerGroups() {
  const select = $("#devices select"), chosen = select.value, sizes = new Map(chosen ? [[chosen, 0]] : []);
  for (const group of table.rows.flatMap(groupsOf)) sizes.set(group, (sizes.get(group) ?? 0) + 1);
  const options = [["", table.rows.length], ...[...sizes].sort()];
  if (select === document.activeElement) return; // its list may be open
  fill(select, ...options.map(([value, size]) => el("option", { value }, `${value || "all"} (${count(size)})`)));
  select.value = chosen;
}

function sortDevices() {
  const { key, descending } = table;
  const numeric = COLUMNS.find((column) => column.key === key)?.class === "number";
  const rising = (a, b) => (numeric ? (a[key] ?? -1) - (b[key] ?? -1) : collator.compare(a[key], b[key]));
  const troubledFirst = (a, b) => b.suspicion - a.suspicion || b.refusals - a.refusals;
  table.sorted = [...table.rows].sort(!key ? troubledFirst : descending ? (a, b) => rising(b, a) : rising);
  drawDevices();
}

function drawDevices() {
  const words = $("#devices input").value.trim().toLowerCase(), group = $("#devices select").value;
  const rows = table.sorted.filter((row) => row.searched.includes(words) && (!group || groupsOf(row).includes(group)));
  const lastPage = Math.max(Math.ceil(rows.length / PAGE_ROWS) - 1, 0);
  table.page = Math.min(table.page, lastPage);
  const first = table.page * PAGE_ROWS, shown = rows.slice(first, first + PAGE_ROWS);

  const heading = (column) => {
    const order = column.key === table.key && { "aria-sort": table.descending ? "descending" : "ascending" };
    return el("th", { class: column.class ?? "", scope: "col", ...order }, el("button", { name: column.key }, column.title));
  };
  const cell = (column, value) => el("td", { class: column.class ?? "" }, (value ?? "") === "" ? "" : column.show(value));
  fill($("#devices thead"), el("tr", {}, ...table.columns.map(heading)));
  fill($("#devices tbody"), ...shown.map((row) => el("tr", {}, ...table.columns.map((column) => cell(column, row[column.key])))));
  const range = `${count(first + 1)} to ${count(first + shown.length)} of ${count(rows.length)}`;
  fill($("#devices [role=status]"), rows.length ? range : "No device matches.");
  $("#devices [name=previous]").disabled = table.page === 0;
  $("#devices [name=next]").disabled = table.page === lastPage;
}

$("#devices").addEventListener("input", () => {
  table.page = 0;
  drawDevices();
});

$("#devices").addEventListener("click", ({ target }) => {
  const column = COLUMNS.find(({ key }) => key === target.name);
  if (column) {
    const descending = table.key === column.key ? !table.descending : column.class === "number";
    Object.assign(table, { key: column.key, descending, page: 0 });
    sortDevices();
    $(`#devices th [name=${column.key}]`).focus({ preventScroll: true });
  } else if (target.name === "previous" || target.name === "next") {
    table.page += target.name === "next" ? 1 : -1;
    drawDevices();
  }
});
