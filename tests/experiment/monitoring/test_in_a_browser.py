# ruff: noqa: F811
import shutil

import pytest
from playwright.sync_api import expect

from fedling.experiment.live import DeviceRow, LiveStatus, RoundProgress, writing_status
from fedling.experiment.monitoring import dashboard
from fedling.experiment.report import write_report
from fedling.experiment.run_folder import PrivacySpent
from fedling.experiment.suspects import Suspect, changing_suspects
from support.browser import DESKTOP, PHONE, chromium, fits_its_width, keep_picture, open_page  # noqa: F401
from support.runs import record, summary_of, write_run

pytestmark = pytest.mark.slow
widths = pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
MARKUP = '<!--</script><img id="made" src=x><a href="x">%{x}&lt;</a>'


def lines(page, title):
    """The points that the chart library holds for a chart."""
    plot = page.locator("#charts section", has=page.get_by_role("heading", name=title, exact=True))
    return plot.locator(".plot").evaluate("plot => plot.data.map(line => [line.x, line.y])")


def names(page):
    return page.locator("#devices tbody td:first-child")


@widths
def test_the_live_page_follows_a_run_of_ten_thousand_devices(tmp_path, open_page, viewport):
    states = ["online", "online", "working", "paused", "offline"]
    rows = [
        DeviceRow(f"pi-{n}", states[n % 5], f"Pi {3 + n % 3}", n * 7919 % 10_007, 900, 1)
        for n in range(10_000)
    ]
    live = [
        LiveStatus(rounds=9, online=6000, joined=10_000, progress=RoundProgress(3, "training", 40, 10, 2))
    ]
    with dashboard([tmp_path / "run"], wait=True) as url:
        page = open_page(url, viewport)
        expect(page.locator("#state")).to_have_text("not begun")
        folder = write_run(
            tmp_path / "run", [record(1), record(2, refused={"pi-77": "late"})], finished=False
        )
        with changing_suspects(folder.path) as suspects:
            suspects["pi-9000"] = Suspect(score=0.8, reason="its updates point against the others'")
        with writing_status(folder.path, lambda: live[0], lambda: rows):
            expect(page.locator("#round")).to_contain_text("10 of 40 devices answered, 2 refused, 28 awaited")
            expect(page.locator("#devices [role=status]")).to_have_text("1 to 25 of 10,000")
            assert names(page).all_inner_texts()[:5] == ["pi-9000", "pi-77", "pi-0", "pi-1", "pi-2"]
            assert fits_its_width(page)
            keep_picture(page, f"dashboard-{viewport['width']}")

            page.get_by_role("button", name="up", exact=True).click()
            by_bytes = [row.name for row in sorted(rows, key=lambda row: -row.up_bytes)]
            expect(names(page)).to_have_text(by_bytes[:25])
            page.get_by_role("button", name="Next").click()
            expect(names(page)).to_have_text(by_bytes[25:50])
            page.get_by_role("combobox").select_option("paused")
            page.get_by_role("searchbox").fill("PI-999")
            expect(names(page)).to_have_text([name for name in by_bytes if name in ("pi-9993", "pi-9998")])

            folder.record(record(3))
            live[0] = LiveStatus(
                rounds=9, trouble="too few answered", progress=RoundProgress(4, "waiting for devices")
            )
            expect(page.locator("#alerts")).to_have_text("too few answered")
            expect(page.locator("#figures")).to_contain_text("3 of 9")
            assert lines(page, "accuracy by bytes") == [[[1500, 3000, 4500], [1 / 2, 1 - 1 / 3, 3 / 4]]]
            expect(names(page)).to_have_count(2)  # the search outlives new data
        expect(page.locator("#state")).to_have_text("stopped")
    expect(page.locator("#unreachable")).to_be_visible()


def test_runs_stand_side_by_side(tmp_path, open_page):
    write_run(tmp_path / "first", [record(1), record(2, refused={"a": "late"})])
    write_run(tmp_path / "second", [record(1, metrics={"mae": 3.0}, refused={"b": "late"})])
    spent = PrivacySpent(epsilon=2, epsilon_if_seen=5, budget_epsilon=8, delta=1e-6, noise="central")
    write_run(tmp_path / "private", [record(1, privacy=spent, refused={"c": "late"})], finished=False)
    with dashboard([tmp_path / name for name in ("first", "private", "second")]) as url:
        page = open_page(url)
        expect(names(page)).to_have_text(["a"])
        assert lines(page, "bytes so far")[::4] == [[[1, 2], [500, 1000]], [[1], [500]]]
        assert lines(page, "mae by round") == [[[1], [3]]]
        expect(page.locator("#runs tr").last.locator("td")).to_contain_text(["second", "n/a", "3", "1 kB"])
        page.get_by_role("button", name="second").click()
        expect(page.locator("h1")).to_have_text("second")
        expect(names(page)).to_have_text(["b"])
        page.get_by_role("button", name="private").click()
        expect(page.locator("#privacy")).to_contain_text("ε = 2 spent of 8")
        expect(page.locator("#privacy")).to_contain_text("who took part, ε is 5")
        expect(page.locator("#no-devices")).to_contain_text("names no device")
        assert page.request.get(url + "devices?run=1").json() == []


@widths
def test_the_report_needs_nothing_else_and_keeps_text_as_text(tmp_path, open_page, viewport):
    odd = {"metrics": {MARKUP: 0.5, "loss": None}, "measurements": {MARKUP: 1.0, "list": [MARKUP]}}
    history = [record(n, refused={MARKUP: MARKUP + "x" * 300}, **odd) for n in (1, 2)]
    folder = write_run(tmp_path / "<b id=made>&amp;", history, finished=False)
    with writing_status(folder.path, LiveStatus, lambda: [DeviceRow(MARKUP, "online", MARKUP, 1, 1)]):
        pass
    write_report(folder, summary_of(history, evaluated_on=MARKUP, measurements=odd["measurements"]))
    shutil.move(folder.path / "report.html", tmp_path)
    shutil.rmtree(folder.path)

    page = open_page((tmp_path / "report.html").as_uri(), viewport, offline=True)
    expect(page.locator("h1")).to_have_text("<b id=made>&amp;")
    expect(page.locator("#state")).to_have_text("finished")
    expect(names(page)).to_have_text([MARKUP])
    expect(page.locator("#devices .prose").last).to_contain_text(f"Round 2: {MARKUP}")
    assert lines(page, f"{MARKUP} by round") == [[[1, 2], [0.5, 0.5]]]
    assert page.locator(".scatterlayer .js-line").count() >= 5
    assert page.locator("#made, main a").count() == 0 and fits_its_width(page)
    keep_picture(page, f"report-{viewport['width']}")


def test_a_report_is_light_and_reads_well_with_one_evaluation(tmp_path, open_page):
    history = [record(15, metrics={"accuracy": 0.75})]
    measurements = {"shared_people": 12_345, "ranges": {"loss": [0.123456, 2]}}
    write_report(write_run(tmp_path, history), summary_of(history, measurements=measurements))
    assert (tmp_path / "report.html").stat().st_size < 2.2e6
    page = open_page((tmp_path / "report.html").as_uri(), offline=True)
    expect(page.locator("#final p")).to_contain_text(["shared_people: 12,345", "ranges: loss [0.1235, 2]"])
    by_round, by_bytes = page.locator(".plot").all()[:2]
    assert all(tick.isdecimal() for tick in by_round.locator(".xtick").all_text_contents())
    assert 0.5 < max(map(float, by_round.locator(".ytick").all_text_contents())) <= 1
    ticks = by_bytes.locator(".xtick").all_text_contents()
    assert len(set(ticks)) == len(ticks) > 1


def test_a_runs_name_stays_text_in_a_charts_tooltip(tmp_path, open_page):
    name = '<a href="x">%{x}&lt;'
    runs = [write_run(tmp_path / name, [record(1)]).path, write_run(tmp_path / "other", [record(2)]).path]
    with dashboard(runs) as url:
        page = open_page(url)
        page.locator(".point").first.hover(force=True)
        expect(page.locator(".hovertext").first).to_contain_text(name)
