import json
import os
import time
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fedling.experiment.live import SILENT_S, DeviceRow, LiveStatus, RoundProgress, writing_status
from fedling.experiment.monitoring import RunView, dashboard, export_scalars, following_scalars, open_runs
from fedling.experiment.monitoring.curves import MAX_MEASUREMENTS, MAX_POINTS, curves
from fedling.experiment.suspects import Suspect, changing_suspects
from fedling.foundation import FedlingError
from support.processes import wait_for
from support.runs import record, summary_of, write_run


def state(run):
    return RunView(run).status().state


def test_a_runs_state_follows_its_life(tmp_path):
    assert state(tmp_path) is None
    folder = write_run(tmp_path, [record(1)], finished=False)
    with pytest.raises(FedlingError), writing_status(tmp_path, LiveStatus):
        assert state(tmp_path) == "running"
        raise FedlingError("no quorum")
    assert (state(tmp_path), RunView(tmp_path).status().trouble) == ("failed", "no quorum")
    with pytest.raises(SystemExit), writing_status(tmp_path, LiveStatus):
        raise SystemExit
    assert state(tmp_path) == "stopped"
    with writing_status(tmp_path, LiveStatus):
        folder.write_summary(summary_of([record(1)]))
        while_running = (tmp_path / "live.json").read_bytes()
    assert state(tmp_path) == "finished"

    folder.record(record(2))  # it is given more rounds, and is then killed
    (tmp_path / "live.json").write_bytes(while_running)
    assert state(tmp_path) == "running"
    os.utime(tmp_path / "live.json", (0, time.time() - SILENT_S - 1))
    status = RunView(tmp_path).status()
    assert (status.state, status.round, status.summary) == ("stopped", 2, None)


def test_a_run_goes_on_when_its_live_files_cannot_be_written(tmp_path):
    (tmp_path / "live.json").mkdir()
    with writing_status(tmp_path, LiveStatus):
        write_run(tmp_path, [record(1)])
    assert state(tmp_path) == "finished"


def test_a_devices_row_joins_every_source_and_the_troubled_come_first(tmp_path):
    write_run(tmp_path, [record(1, refused={"b": "early"}, clipped=["a"]), record(2, refused={"b": "late"})])
    with changing_suspects(tmp_path) as suspects:
        suspects["c"] = Suspect(score=1, reason="it lies", dropped_in=2)
    view = RunView(tmp_path)
    with writing_status(
        tmp_path, LiveStatus, lambda: [DeviceRow("a", "online", "Pi", 5, 7, 2), DeviceRow("c", "online")]
    ):
        c, b, a = view.devices(view.status())
    assert (a.name, a.state, a.hardware, a.up_bytes, a.clipped) == ("a", "online", "Pi", 5, 1)
    assert (b.name, b.refusals, b.last_refusal) == ("b", 2, "Round 2: late")
    assert (c.state, c.suspicion, c.suspected_of, view.status().dropped) == (
        "dropped",
        1,
        "Dropped: it lies",
        1,
    )
    assert view.devices(view.status())[2].state == ""  # once the run is over, nobody knows


def test_a_long_curve_is_thinned_but_keeps_its_ends_and_spikes():
    history = [record(n, train_loss=99.0 if n == 4321 else 1 + n % 7) for n in range(1, 10_001)]
    curve = curves(history)["training/loss"]
    assert len(curve.value) <= MAX_POINTS and (curve.round[0], curve.round[-1]) == (1, 10_000)
    assert curve.value[curve.round.index(4321)] == 99 and curve.bytes == [1500 * n for n in curve.round]


def test_many_measurements_do_not_crowd_out_a_metric_that_comes_later():
    many = {str(n): 1.0 for n in range(2 * MAX_MEASUREMENTS)}
    found = curves([record(1, metrics={}, measurements=many), record(2, measurements=many)])
    assert found["metrics/loss"].value == [0.5]
    assert sum(name.startswith("measurements/") for name in found) == MAX_MEASUREMENTS


@pytest.mark.parametrize("name", ["history.jsonl", "summary.json", "suspicion.json"])
def test_a_file_that_turns_bad_is_named_and_the_last_good_view_stays(tmp_path, name):
    write_run(tmp_path, [record(1), record(2)])
    view = RunView(tmp_path)
    assert not view.status().unreadable
    (tmp_path / name).write_bytes(b"\xff[\n")
    assert name in wait_for(lambda: view.status().unreadable)[0]
    assert view.status().round == 2 and view.curves()["bytes/up"].value == [1000, 2000]


def test_runs_are_told_apart_and_a_wrong_folder_is_named(tmp_path):
    runs = [write_run(tmp_path / parent / "run", [record(1)]).path for parent in "ab"]
    assert [view.name for view in open_runs([*runs, runs[0]])] == ["a/run", "b/run"]
    with pytest.raises(FedlingError, match="typo holds no run"):
        open_runs([tmp_path / "typo"])
    assert open_runs([tmp_path / "later"], wait=True)[0].status().state is None


def test_prometheus_reads_the_runs_figures(tmp_path):
    name = 'a "run"\\\n'
    run = write_run(tmp_path / name, [record(1), record(2, refused={"pi-1": "late"})], finished=False).path
    live = LiveStatus(rounds=9, online=3, joined=5, progress=RoundProgress(3, "training", 4, 1))
    with writing_status(run, lambda: live), dashboard([run]) as url:
        text = urlopen(url + "metrics").read().decode()
        assert json.load(urlopen(url + "curves?run=0"))["metrics/loss"]["value"] == [1, 0.5]
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    assert {sample.labels.pop("run") for sample in samples} == {name} and "pi-1" not in text
    found = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert found.items() >= {
        ("fedling_state", "running"): 1,
        ("fedling_state", "failed"): 0,
        ("fedling_round",): 2,
        ("fedling_rounds_planned",): 9,
        ("fedling_round_devices", "accepted"): 1,
        ("fedling_devices", "online"): 3,
        ("fedling_model_metric", "loss"): 0.5,
        ("fedling_updates_total", "accepted"): 8,
        ("fedling_updates_total", "refused"): 1,
        ("fedling_traffic_bytes_total", "up"): 2000,
    }.items()  # fmt: skip


@pytest.mark.slow
def test_tensorflow_reads_each_scalar_once_after_a_resume(tmp_path):
    from tensorflow.python.summary.summary_iterator import summary_iterator

    def losses():
        events = (
            event for file in (tmp_path / "tensorboard").iterdir() for event in summary_iterator(str(file))
        )
        return [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == "metrics/loss"]

    folder = write_run(tmp_path, [record(1), record(2)], finished=False)
    export_scalars(tmp_path)
    assert losses() == [(1, 1), (2, 0.5)]
    with following_scalars(tmp_path) as on_round:
        for one in (record(3, metrics={"loss": 3.0}), record(4, metrics={})):
            folder.record(one)
            on_round(one)
        folder.record(record(4))  # evaluated after it was reported
    assert losses() == [(1, 1), (2, 0.5), (3, 3), (4, 0.25)]
