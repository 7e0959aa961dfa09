import json
import re
import signal
from urllib.request import urlopen

import pytest

from support.processes import fedling, wait_for
from support.runs import record, write_run


def address(command):
    command.says("Dashboard at")
    return wait_for(lambda: re.search(r"(http://\S+/)[\n\"]", command.output))[1]


def test_report_prints_a_table_or_json_and_names_a_damaged_file(tmp_path):
    runs = [write_run(tmp_path / name, [record(1), record(2)]).path for name in ("a\x1b[2J", "b")]
    table = fedling("report", *runs, "--html", tmp_path / "new/both.html").stdout
    assert (
        table.splitlines()[2].split()[:5] == ["b", "finished", "2", "0.5", "0.6667"] and "\x1b" not in table
    )
    assert (tmp_path / "new/both.html").read_text().count('"state":"finished"') == 2
    assert json.loads(fedling("report", runs[1], "--json").stdout)[0]["bytes"] == {"up": 2000, "down": 1000}

    (runs[1] / "history.jsonl").write_text("{\n")
    result = fedling("--log-format", "json", "report", runs[1], "--json")
    error = json.loads(result.stderr)
    assert (result.returncode, result.stdout, error["level"]) == (1, "", "error")
    assert "history.jsonl is damaged" in error["message"]


def test_the_dashboard_serves_under_its_secret_and_logs_json_to_its_end(tmp_path, start, monkeypatch):
    monkeypatch.setenv("FEDLING_DASHBOARD_SECRET", "s" * 16)
    monkeypatch.setenv("FEDLING_LOG_FORMAT", "json")
    command = start("dashboard", write_run(tmp_path / "run", [record(1)]).path, "--port", 0)
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/s{16}/", url := address(command))
    assert 'fedling_round{run="run"} 1.0' in urlopen(url + "metrics").read().decode()
    command.process.send_signal(signal.SIGTERM)
    command.process.wait()
    assert json.loads(command.output.splitlines()[-1])["message"] == "Stopped."


@pytest.mark.slow
def test_with_json_a_run_prints_its_summary_alone_and_logs_each_round(task, tmp_path):
    run = tmp_path / "run"
    result = fedling(
        "--log-format=json", "simulate", task, "--out", run, "--json", "--tensorboard", "--cores=1"
    )
    assert json.loads(result.stdout) == json.loads((run / "summary.json").read_text())
    rounds = [entry for entry in map(json.loads, result.stderr.splitlines()) if entry.get("event") == "round"]
    assert [entry["round"] for entry in rounds] == [1, 2, 3, 4, 5, 6]
    assert rounds[-1]["metrics"] == json.loads(result.stdout)["metrics"]
    assert list(run.glob("tensorboard/events.out.tfevents.*"))
    assert json.loads(fedling("rollback", run, 2, "--json").stdout) == {
        "kept": [1, 2, 3, 4, 5, 6],
        "back_at": 2,
    }
    assert "mlp" in [model["name"] for model in json.loads(fedling("zoo", "--json").stdout)]


@pytest.mark.slow
def test_serve_shows_a_device_that_joins_before_the_first_round(task, tmp_path, start, mosquitto):
    serving = start("serve", task, "--out", tmp_path / "run", "--broker", mosquitto.url, "--dashboard")
    device = ("--data", task.parent / "train/d0.npz", "--state", tmp_path / "state", "--require=nothing")
    start("device", *device, "--broker", mosquitto.url, "--name", "pi")
    url = address(serving)
    assert wait_for(lambda: json.load(urlopen(url + "devices")))[0][:2] == ["pi", "online"]
    status = json.load(urlopen(url + "runs"))[0]["status"]
    assert (status["state"], status["progress"]["doing"]) == ("running", "waiting for devices")
