import csv
import json
import math

import pytest

from fedling.firmware_sim.benchmarks import METHODS, compare, write_results
from fedling.firmware_sim.benchmarks.sweep import TargetMetric, climb, until_target
from fedling.firmware_sim.benchmarks.trial import Point
from fedling.firmware_sim.devices.links import Link
from fedling.foundation import FedlingError
from support.processes import fedling


class Scripted:
    def __init__(self, scores):
        self._scores = scores

    def point(self, index):
        if index < len(self._scores):
            return Point(
                index + 1, self._scores[index], None, 10 * (index + 1), 100 * (index + 1), 50, index + 1
            )


def test_a_method_is_charged_until_the_mean_of_seeds_and_five_evaluations_is_there():
    seeds = [Scripted([1.0, 0, 0, 0.6, 0.6, 0.6, 0.6, 0.6, 0.6]), Scripted([1.0, 0, 0, 1, 1, 1, 1, 1, 1])]
    reached, curve = until_target(seeds, "test", TargetMetric("accuracy"), 0.75)
    assert (reached, curve[-1].round, curve[-1].bytes) == (True, 8, 880)
    assert (curve[-1].score, curve[-1].spread) == pytest.approx((0.8, 0.2))
    assert not until_target(seeds, "test", TargetMetric("accuracy"), 0.81)[0]
    assert until_target(seeds, "test", TargetMetric("rmse"), 0.5)[1][-1].round == 6


def test_targets():
    assert [TargetMetric(m).target(0.5) for m in ("accuracy", "top3", "rmse")] == pytest.approx(
        [0.49, 0.495, 0.51]
    )


@pytest.mark.parametrize("best", [1, 9, 27, 243])
def test_tuning_finds_the_bottom_of_a_valley(best):
    assert climb(27, 3, (1, 1000), lambda setting: (abs(math.log(setting / best)),)) == best


def test_modelled_time():
    assert Link(8000, 80_000, 0.5).seconds(1000, 20_000, 4) == 1 + 2 + 2


def test_every_method_races_and_a_second_sweep_only_reads_the_first(task, tmp_path):
    (comparison,) = compare(task, tmp_path, seeds=2, rounds=10)
    results = {result.method: result for result in comparison.results}
    assert list(results) == list(METHODS) and all(result.curve for result in results.values())
    per_update = {
        name: r.end.bytes / r.end.updates * 8 / comparison.parameters for name, r in results.items()
    }
    for name, bits in (("float32", 64), ("float16", 32), ("TFF 8-bit", 16)):
        assert bits < per_update[name] < bits + 1
    assert results["Fedling"].reached and comparison.saving(results["Fedling"]) > 10

    trials = {path: path.stat().st_mtime_ns for path in (tmp_path / "trials").iterdir()}
    assert compare(task, tmp_path, seeds=2, rounds=10) == [comparison]
    assert trials == {path: path.stat().st_mtime_ns for path in (tmp_path / "trials").iterdir()}

    write_results([comparison], tmp_path)
    with (tmp_path / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [float(row["up_bytes"]) for row in rows] == [result.end.up_bytes for result in results.values()]
    assert "<svg" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("vary", "cause"),
    [({"privacy.epsilon": [1, 8]}, "privacy"), ({"topology.kind": ["central", "gossip"]}, "gossip")],
)
def test_a_task_that_the_race_would_not_run_as_written_is_refused(task, tmp_path, vary, cause):
    with pytest.raises(FedlingError, match=cause):
        compare(task, tmp_path / "out", vary=vary)
    assert not (tmp_path / "out").exists()


def test_the_command_sweeps_keys_and_shows_a_method_that_never_arrives(task, tmp_path):
    options = ["--seeds", 1, "--rounds", 6, "--method", "fedling", "--out", tmp_path]
    result = fedling(
        "bench",
        "bandwidth",
        task,
        *options,
        "--vary",
        "compression.coarseness=1,16",
        "--vary",
        "training.local_epochs=1,2",
    )
    assert result.returncode == 0, result.stderr
    rows = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [(row["variant"], row["setting"]) for row in rows] == [
        (f"local_epochs = {epochs}", setting)
        for epochs in (1, 2)
        for setting in ("coarseness = 1", "coarseness = 16", "")
    ]
    assert not rows[1]["reached"] and rows[1]["times_fewer"] is None and "never" in result.stdout
