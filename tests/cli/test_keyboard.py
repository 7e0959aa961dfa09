"""The keyboard's page, and the device behind it, on a small German keyboard."""

import json
import re
import shutil
import stat
import urllib.error
import urllib.request
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from fedling.coordinator import Fleet, embedded_broker
from fedling.edge_client.state_folder import StateFolder
from fedling.experiment import export, load_task
from fedling.firmware_sim import simulate
from fedling.firmware_sim.benchmarks.proxy import CountingProxy
from fedling.foundation import FedlingError
from fedling.keyboard.page import keyboard_page
from fedling.keyboard.typed_text import MAX_MESSAGE_CHARACTERS, MAX_STORED_BYTES, TypedText
from fedling.protocol import Broker
from fedling.protocol.floor import Floor
from support.browser import DESKTOP, PHONE, chromium, fits_its_width, keep_picture, open_page  # noqa: F401
from support.processes import fedling, free_port, wait_for

TEXT = "Der Bär trinkt süßen Tee. Wir grüßen die Königin, und sie öffnet die Tür!\n"
TASK = """\
[model]
source = "keyboard"
size = 0.25
outputs = 20
input_shape = [8]
[data]
train = "train"
public = "public.txt"
test = "public.txt"
[training]
rounds = {rounds}
local_steps = 4
{more}
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keyboard")
    (folder / "train").mkdir()
    for device in range(2):
        (folder / "train" / f"phone-{device}.txt").write_text(TEXT * 30, "utf-8")
    (folder / "public.txt").write_text(TEXT, "utf-8")
    (folder / "task.toml").write_text(TASK.format(rounds=40, more=""))
    simulate(folder, folder / "run", cores=1)
    export(folder, folder / "bundle")
    return folder / "run"


def ask(url, path, *body):
    data = json.dumps(body[0]).encode() if body else None
    request = urllib.request.Request(url + path, data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


def words(url, text):
    return [offer["word"] for offer in ask(url, "suggest", text)["offers"]]


def serve(start, run, tmp_path, *where, rounds=6, more=""):
    """A live run from nothing, which the keyboard alone trains."""
    shutil.copy(run.parent / "public.txt", tmp_path)
    (task := tmp_path / "live.toml").write_text(
        TASK.format(rounds=rounds, more=f"devices_per_round = 1\n{more}")
    )
    return start(
        "serve", task, "--out", tmp_path / "live", "--bundle", run.parent / "bundle", "--wait", *where
    )


def test_kept_text_teaches_the_keyboard_until_it_is_erased(run, tmp_path):
    with keyboard_page(run, state=tmp_path) as (url, _):
        assert (words(url, "Wir grüßen die ")[0], words(url, "der bär trinkt su")) == ("Königin", ["süßen"])
        for message in ("Grüß  mir\nZoë", "Tschüss"):
            ask(url, "send", message)
        assert words(url, "zo") == ["Zoë"]
    assert (tmp_path / "typed.txt").read_text("utf-8") == "Grüß mir Zoë\nTschüss\n"
    assert stat.S_IMODE((tmp_path / "typed.txt").stat().st_mode) == 0o600

    (tmp_path / "device/.remainder-3.77.partial").write_text("as a power cut leaves it")
    with keyboard_page(run, state=tmp_path) as (url, _):
        assert words(url, "zo") == ["Zoë"]
        ask(url, "erase", "Grüß mir Zoë")
        assert (words(url, "zo"), ask(url, "messages")) == ([], ["Tschüss"])
        ask(url, "erase-all", None)
        assert words(url, "tsch") == []
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and file.stat().st_size]


def test_the_page_needs_its_secret_and_bad_requests_lose_nothing(run, tmp_path):
    with keyboard_page(run, state=tmp_path) as (url, _):
        ask(url, "send", "Hallo")
        with pytest.raises(urllib.error.HTTPError, match="404"):
            ask(url.rsplit("/", 2)[0] + "/", "messages")
        long = "a" * (MAX_MESSAGE_CHARACTERS + 1)
        for path, body in (("send", " ?! "), ("send", long), ("erase", None), ("practise", "other")):
            with pytest.raises(urllib.error.HTTPError, match="400"):
                ask(url, path, body)
        assert ask(url, "messages") == ["Hallo"]


def test_training_stays_switched_off_across_restarts(tmp_path):
    seen = []
    with embedded_broker() as broker:
        for choice in (False, True, True):
            with keyboard_page(None, state=tmp_path, broker=broker, name="mine") as (url, _):
                seen.append(ask(url, "view")["willing"])
                ask(url, "take-part", choice)
    assert seen == [True, False, True]


def test_text_deleted_from_the_file_by_hand_does_not_come_back(run, tmp_path):
    with keyboard_page(run, state=tmp_path) as (url, _):
        ask(url, "send", "my quince")
        assert "quince" in str(ask(url, "suggest", "my quin"))
        (tmp_path / "typed.txt").write_text("pasted in\n")
        ask(url, "send", "later")
        assert ask(url, "messages") == ["pasted in", "later"]
        assert "quince" not in str(ask(url, "suggest", "my quin"))


def test_a_full_store_takes_no_more(tmp_path):
    (tmp_path / "typed.txt").write_text("abcdefg\n" * (MAX_STORED_BYTES // 8))
    with pytest.raises(FedlingError, match="Erase some"):
        TypedText(tmp_path / "typed.txt").add("more")


def test_it_trains_in_a_live_run_and_counts_what_leaves_it(run, tmp_path, start):
    with ExitStack() as stack:
        broker = stack.enter_context(embedded_broker())
        proxy = stack.enter_context(CountingProxy(int(broker.rpartition(":")[2])))
        joining = keyboard_page(None, state=tmp_path / "state", broker=proxy.url, name="mine")
        url, _ = stack.enter_context(joining)
        coordinator = serve(start, run, tmp_path, "--broker", broker, rounds=30, more="fine_tune_epochs = 1")

        def device():
            return ask(url, "view")["device"]

        wait_for(lambda: device()["activity"] == "paused, as it has no text yet")
        ask(url, "take-part", False)
        ask(url, "send", "Die Tür trinkt Tee, Geheimnis. " * 20)
        wait_for(lambda: "switched training off" in device()["activity"])
        assert (device()["updates"], words(url, "")) == (0, [])

        ask(url, "take-part", True)
        coordinator.succeeds()
        assert (
            device()["updates"] == json.loads((tmp_path / "live/summary.json").read_text())["updates"] == 30
        )
        wait_for(lambda: device()["bytes"] == {"up": proxy.traffic.up, "down": proxy.traffic.down}, device)
        assert ask(url, "suggest", "")["round"] == 30
        assert "Geheimnis" not in (tmp_path / "live/vocabulary.txt").read_text("utf-8")

        folder = StateFolder(tmp_path / "state/device")
        assert folder.load_residuals().residuals and folder.load_model().tuned is not None
        ask(url, "erase-all", None)
        assert not folder.load_residuals().residuals and folder.load_model().tuned is None
        # What the fleet has learned stays.
        assert (words(url, "die Tür ")[0], words(url, "Geh")) == ("trinkt", [])


@pytest.mark.slow
def test_an_enrolled_keyboard_declines_a_round_without_secure_aggregation(run, tmp_path, start, program):
    program("mosquitto")
    fleet = Fleet.create(tmp_path / "fleet", Broker("127.0.0.1", free_port()))
    fleet.enroll(["mine"], floor=Floor(secure_aggregation=True))
    start("broker", "--fleet", tmp_path / "fleet")
    identity = tmp_path / "fleet/identities/mine.json"
    with keyboard_page(None, state=tmp_path / "state", identity=identity) as (url, _):
        assert ask(url, "send", "Die Tür")["only_masked"]
        serve(start, run, tmp_path, "--fleet", tmp_path / "fleet").says("requires secure aggregation")
        device = ask(url, "view")["device"]
        assert device["updates"] == 0 and "requires secure aggregation" in device["turns"][0]["did"]


@pytest.mark.slow
def test_the_template_trains_with_secure_aggregation_and_a_keyboard_joins_it(tmp_path):
    assert "--require-secure-aggregation" in fedling("init", tmp_path, "--template", "keyboard").stdout
    assert load_task(tmp_path).privacy.secure_aggregation
    task = tmp_path / "task.toml"
    task.write_text(
        task.read_text().replace("outputs = 2000", "size = 0.25\noutputs = 90\ninput_shape = [6]")
    )
    summary = simulate(task, tmp_path / "run", cores=1)
    with keyboard_page(tmp_path / "run", state=tmp_path / "state") as (url, _):
        assert words(url, "Have you heard ")[0] == "from" and "Chloé" in words(
            url, "Thank you for the cake, ch"
        )
        ask(url, "send", "See you soon")
        ask(url, "practise", "continue")

        def masked_turns():
            view = ask(url, "view")
            assert not view["practice"]["trouble"]
            return [turn for turn in view["device"]["turns"][1:] if turn["did"].endswith("masked")]

        turn = wait_for(masked_turns)[0]
        assert turn["round"] > 30
        assert 8 * turn["sent_bytes"] > 2 * summary.parameters  # the masked update too


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"broker": "mqtt://127.0.0.1:1", "name": "a"}, "needs --state"),
        ({"broker": "mqtt://127.0.0.1:1"}, "a broker and a name"),
        ({}, "Name a finished run"),
    ],
)
def test_options_that_do_not_fit_are_explained(options, cause):
    with pytest.raises(FedlingError, match=cause), keyboard_page(None, **options):
        pass


def test_piped_lines_get_three_words_each(run):
    lines = fedling("keyboard", run, input="Der Bär\nTür! Der Bär trinkt süßen\n").stdout.splitlines()
    assert [(line.split()[0], len(line.split())) for line in lines] == [("trinkt", 3), ("Tee", 3)]


@pytest.mark.slow
@pytest.mark.parametrize("viewport", [PHONE, DESKTOP], ids=["phone", "desktop"])
def test_typing_tapping_and_erasing_in_a_browser(run, tmp_path, open_page, viewport):  # noqa: F811
    with keyboard_page(run, state=tmp_path) as (url, _):
        page = open_page(url, viewport)
        first, text = page.locator("#offers button").first, page.locator("#text")
        text.press_sequentially("😀 Wir gru")
        expect(first).to_have_text("grüßen")
        (first.tap if viewport is PHONE else first.click)()
        for word in ("die", "Königin"):
            expect(first).to_have_text(word)
            text.press("Tab")
        expect(text).to_have_value("😀 Wir grüßen die Königin ")
        text.press_sequentially("!")
        expect(text).to_have_value("😀 Wir grüßen die Königin! ")
        text.press("Enter")

        text.fill("Wir gruesen die")
        text.evaluate("box => box.setSelectionRange(7, 7)")
        expect(first).to_have_text("grüßen")
        text.press("Tab")
        expect(text).to_have_value("Wir grüßen die")

        markup = "<img src=x onerror=alert(1)> " + "Donaudampfschiff" * 8
        text.fill(markup)
        page.click("#send")
        expect(page.locator("#messages .wide")).to_have_text([markup, "😀 Wir grüßen die Königin!"])
        text.fill("Donau")
        expect(first).to_contain_text("Donaudampf")
        assert fits_its_width(page)
        keep_picture(page, f"keyboard-{viewport['width']}")

        page.locator("#messages button").first.click()
        expect(first).to_be_disabled()
        page.on("dialog", lambda dialog: dialog.accept())
        page.click("#erase-all")
        expect(page.locator("#stored")).to_contain_text("Nothing")
        assert not (tmp_path / "typed.txt").exists()
    text.fill("Nicht verlieren")
    text.press("Enter")
    expect(page.locator("#problem")).to_contain_text("not running")
    expect(text).to_have_value("Nicht verlieren")


@pytest.mark.slow
def test_a_second_page_never_keeps_erased_text_on_show(run, tmp_path, open_page):  # noqa: F811
    with keyboard_page(run, state=tmp_path) as (url, session):
        session.send("Geheim")
        page = open_page(url, PHONE)
        expect(page.locator("#messages .wide")).to_have_text(["Geheim"])
        session.erase("Geheim")
        session.send("Harmlos")  # so there are as many messages as before
        expect(page.locator("#messages .wide")).to_have_text(["Harmlos"])
        page.fill("#text", "Har")
        expect(page.locator("#offers")).to_contain_text("Harmlos")
    expect(page.locator("#problem")).to_contain_text("not running")
    expect(page.locator("main")).not_to_contain_text("Harmlos")


@pytest.mark.slow
def test_the_page_joins_a_practice_fleet_and_shows_it_learn(run, tmp_path, start, open_page):  # noqa: F811
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    command = start("keyboard", run, "--state", tmp_path / "state")
    command.says("Ctrl-C")
    page = open_page(re.search(r"http://\S+", command.output)[0], PHONE)
    page.fill("#text", "Hallo, die Tür")
    page.click("#send")
    page.fill("#text", "Der Bär trinkt ")
    page.click("#anew")
    expect(page.locator("#status")).to_contain_text("Connected as this-keyboard")
    expect(page.locator("#turns")).to_contain_text(re.compile(r"Trained on your text↑ [1-9]"))
    expect(page.locator("#changes li").first).to_have_text(re.compile(r"Round \d+"))
    expect(page.locator("#up")).to_have_text(re.compile(r"[1-9].* kB"))
    assert fits_its_width(page)
    keep_picture(page, "keyboard-practice")

    page.click("#stop")
    page.click("#continue")
    expect(page.locator("#model")).to_contain_text(re.compile(r"round [4-7]\d"))
    assert {file: file.read_bytes() for file in run.rglob("*") if file.is_file()} == before
