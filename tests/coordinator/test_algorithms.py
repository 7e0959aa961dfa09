"""Algorithms for uneven fleets, through the real coordinator and devices, with compression on."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from fedling.coordinator import serve
from fedling.edge_client import LocalModel, LocalWork
from fedling.edge_client.state_folder import StateFolder
from fedling.experiment import RunFolder, load_task
from fedling.federated import LocalResult, Schedule
from fedling.federated.spread import Spread, in_bin
from fedling.firmware_sim import simulate
from fedling.foundation import FedlingError
from support.fleets import Fleet, labelled_rows, write_task

EXAMPLES = Path(__file__).parents[2] / "examples"
ON_DEVICES = {"test": None, "holdout": 0.25}


def uneven(folder, devices=8, rounds=20, odd=lambda number: number % 2, rows=200):
    """Some devices number their classes differently, so no one model suits all."""
    task, rng = write_task(folder, devices, rounds), np.random.default_rng(0)
    for number in range(devices):
        data = labelled_rows(rows, rng)
        np.savez(folder / f"train/d{number}.npz", x=data["x"], y=(data["y"] + odd(number)) % 3)
    shutil.copy(EXAMPLES / "own_algorithm/q_fair.py", folder)
    return task


def own(task):
    return {"algorithm": f"{task.parent}/q_fair.py:q_fair"}


CASES = {
    "fedsgd": lambda _: {"training": {"algorithm": "fedsgd", "schedule": "cosine", "warmup_rounds": 2}},
    "fedprox": lambda _: {
        "training": {"proximal": 0.1, "server_optimizer": "yogi", "server_schedule": "linear"}
    },
    "agnostic": lambda _: {"training": {"weighting": "agnostic", "groups": {"even": "d[02]"}}},
    "clusters": lambda _: {"training": {"clusters": "data"}, "data": ON_DEVICES},
    "personal": lambda _: {
        "training": {"local_layers": ["classes"], "fine_tune_epochs": 1},
        "data": ON_DEVICES,
    },
    "own": lambda task: {"training": own(task)},
}


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, case):
    task = uneven(tmp_path / "task", 4, 6)
    changes = CASES[case](task)
    whole = Fleet(task, **changes).run().training.checkpoint
    fleet = Fleet(task, folder=RunFolder(tmp_path), **changes).run(rounds=3)
    fleet.network.kill(fleet.coordinator)
    fleet.start_coordinator()
    resumed = fleet.run().training.checkpoint
    assert [state.model.digest for state in resumed.states] == [state.model.digest for state in whole.states]
    assert (resumed.updates, resumed.spread) == (24, whole.spread)


@pytest.mark.slow
@pytest.mark.parametrize("case", [*CASES, "buffer"])
def test_serve_and_both_simulators_agree(tmp_path, real_fleet, case):
    task = uneven(tmp_path / "task", 4, 6)
    changes = CASES.get(case, lambda _: {"training": {"buffer": 2}})(task)
    fleet = real_fleet(task).start_broker().start_devices("--allow", task.parent / "q_fair.py")
    served = serve(load_task(task, **changes), fleet.run, fleet=fleet.folder)
    if case == "buffer":  # which updates are first depends on time
        assert served.updates == 12 and served.spread.devices == 4
        return
    for wire in (True, False):
        simulated = simulate(load_task(task, simulation={"wire": wire}, **changes), tmp_path / str(wire))
        assert (simulated.model_hash, simulated.spread, simulated.clusters) == (
            served.model_hash,
            served.spread,
            served.clusters,
        )
    assert (fleet.run / "clusters/1/model.keras").exists() == (case == "clusters")


def test_fedprox_takes_partial_work_and_measures_dissimilarity(tmp_path):
    alike, unlike = write_task(tmp_path / "a", 4, 3), uneven(tmp_path / "b", 4, 3)
    found = [
        Fleet(t, training={"proximal": 0.1}).run().records[0].measurements["dissimilarity"]
        for t in (alike, unlike)
    ]
    assert 1 <= found[0] < found[1]
    slow = {"simulation": {"hardware": "pi-zero-2"}}
    training = {"local_epochs": 10_000, "deadline_s": 0.2, "proximal": 0.1, "quorum": 1}
    summary = simulate(load_task(alike, training=training, **slow), tmp_path / "run")
    assert summary.updates == 12 and summary.elapsed_s == pytest.approx(3 * 0.7 * 0.2, rel=0.05)


def test_stragglers_are_dropped_unless_partial_work_is_taken(tmp_path):
    task = write_task(
        tmp_path / "task", 8, 10, "local_epochs = 3\nquorum = 0.1\n[simulation]\nstragglers = 0.75\n"
    )
    dropped, taken = (
        simulate(load_task(task, training={"partial_work": p}), tmp_path / str(p)) for p in (False, True)
    )
    assert 10 < dropped.updates < 35 and taken.updates == 80


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (Schedule("linear"), [1, 0.75, 0.5, 0.25]),
        (Schedule("cosine"), [1, 0.8536, 0.5, 0.1464]),
        (Schedule("inverse_sqrt", 1), [0.5, 1, 0.7071, 0.5774]),
    ],
)
def test_schedules(schedule, factors):
    assert [schedule.factor(round, 4) for round in range(1, 5)] == pytest.approx(factors, abs=1e-4)


@pytest.mark.parametrize("key", ["schedule", "server_schedule"])
def test_a_schedule_scales_the_step(task, key):
    def second_step(**keys):
        training = {"algorithm": "fedsgd", "rounds": 2} | keys
        fleet = Fleet(task, training=training, compression={"preset": "none"}, aggregation={"rule": "mean"})
        return -fleet.run(rounds=1).weights + fleet.run().weights

    np.testing.assert_allclose(second_step(**{key: "linear"}), second_step() / 2, atol=1e-6)


def test_a_run_stops_early_and_stays_stopped(task, tmp_path):
    training = {"rounds": 1000, "patience": 3, "evaluate_every": 1, "local_epochs": 5}
    fleet = Fleet(task, folder=RunFolder(tmp_path), training=training).run()
    losses = [record.metrics["loss"] for record in fleet.records]
    assert len(losses) < 200 and losses.index(min(losses)) == len(losses) - 4
    fleet.start_coordinator()
    assert fleet.run().training.checkpoint.round == len(losses)


def test_the_spread_of_a_summed_histogram():
    scores = [0.5, 0.6, *[0.9] * 18]
    spread = Spread.of("accuracy", sum(in_bin("accuracy", score) for score in scores))
    assert (spread.devices, spread.worst_tenth, spread.deviation) == pytest.approx((20, 0.55, np.std(scores)))
    assert Spread.of("rmse", sum(in_bin("rmse", e) for e in [1.0] * 9 + [8.0, np.nan])).worst_tenth == 8


def test_agnostic_weights_lift_the_worst_devices(tmp_path):
    task = uneven(tmp_path, 5, 60, odd=lambda number: number == 0)
    plain, agnostic = (Fleet(task, training={"weighting": w}).run() for w in ("examples", "agnostic"))
    assert (
        agnostic.training.checkpoint.spread.worst_tenth > plain.training.checkpoint.spread.worst_tenth + 0.15
    )
    assert agnostic.records[-1].measurements["mixture"]["d0"] > 0.35


def test_clusters_are_found_beat_one_model_and_take_in_a_late_device(tmp_path):
    task = uneven(tmp_path, 8, 25)
    training = {"clusters": "data", "wait_for_devices": 7}
    fleet = Fleet(
        task, lambda _from, message, _to: [(0.01, message.payload)], training=training, data=ON_DEVICES
    )
    fleet.network.kill(fleet.devices["d7"])
    fleet.run(rounds=3).start_device("d7")
    found = fleet.run().training.checkpoint.cluster_of
    assert {(int(name[1]) % 2, cluster) for name, cluster in found.items()} == {(0, 0), (1, 1)} and len(
        found
    ) == 8
    assert fleet.accuracy > 0.8 > 0.6 > Fleet(task, data=ON_DEVICES).run().accuracy


def test_devices_that_are_alike_stay_together_and_hardware_parts_them(tmp_path):
    task = uneven(tmp_path / "task", 6, 3, odd=lambda _: 0)
    assert (
        len(Fleet(task, training={"clusters": "data"}, data=ON_DEVICES).run().training.checkpoint.states) == 1
    )
    hardware = {"hardware": ["pi-4", "pi-4", "pi-5"]}
    summary = simulate(
        load_task(task, training={"clusters": "hardware"}, data=ON_DEVICES, simulation=hardware),
        tmp_path / "run",
    )
    assert summary.clusters == [["d0", "d1", "d3", "d4"], ["d2", "d5"]]


@pytest.mark.parametrize("keys", [{"local_layers": ["classes"]}, {"fine_tune_epochs": 10}])
def test_personal_models_suit_their_devices_and_local_layers_never_leave(tmp_path, keys):
    task = uneven(tmp_path / "task", 4, 25)
    fleet = Fleet(task, training=keys | {"evaluate_every": 25}, data=ON_DEVICES)
    first = fleet.training.checkpoint.state.weights[-303:]
    fleet.network.kill(fleet.devices["d1"])
    fleet.start_device("d1", LocalWork("d1", fleet.sources["d1"], StateFolder(tmp_path)))
    assert fleet.run().training.checkpoint.spread.worst_tenth > 0.7
    assert (fleet.training.checkpoint.state.weights[-303:] == first).all() == ("local_layers" in keys)
    data = np.load(task.parent / "train/d1.npz")
    assert (LocalModel(tmp_path).predict(data["x"])[0].argmax(1) == data["y"]).mean() > 0.8


def test_a_buffer_keeps_slow_devices_from_stalling_the_fleet(tmp_path):
    task = write_task(tmp_path / "task", 12, 30, '[simulation]\nhardware = "pi-zero-2"\nspeed_range = 100\n')
    waiting, buffered = (
        simulate(load_task(task, training=t), tmp_path / str(n)) for n, t in enumerate([{}, {"buffer": 4}])
    )
    assert (
        buffered.updates == 120
        and buffered.metrics["accuracy"] > 0.85
        and buffered.elapsed_s < waiting.elapsed_s / 3
    )
    most = simulate(load_task(task, training={"wait_for": 0.75}), tmp_path / "most")
    assert most.updates == 9 * 30 and most.elapsed_s < waiting.elapsed_s


def test_a_stale_update_counts_once_and_for_less(task, tmp_path):
    class Marking(LocalWork):
        def perform(self, work, client):
            if not work.makes_update:
                return super().perform(work, client)
            return LocalResult(
                1, np.array([0.0, 1.0]), np.eye(1, len(client.weights), int(self.name[1]), np.float32)[0]
            )

    def route(_sender, message, _receiver):
        yield (1.7 if message.topic.endswith("d3") else 0.5), message.payload

    plain = {"compression": {"preset": "none"}, "aggregation": {"rule": "mean"}}
    fleet = Fleet(task, route, RunFolder(tmp_path), training={"buffer": 3, "rounds": 12}, **plain)
    for name in fleet.sources:
        fleet.work[name].__class__ = Marking
    steps = []
    for round in range(1, 13):
        before = fleet.weights
        if round == 9:
            fleet.network.kill(fleet.coordinator)
            fleet.start_coordinator()
        steps.append(3 * (fleet.run(rounds=round).weights - before)[:4])
        staleness = [round - fleet.training.checkpoint.accepted_rounds.get(f"d{n}", 0) for n in range(4)]
        counted = steps[-1] > 1e-3
        assert counted.sum() == 3
        np.testing.assert_allclose(steps[-1][counted], (1 + np.array(staleness)[counted]) ** -0.5, atol=1e-5)
    assert 0 < np.max(steps, axis=0)[3] < 0.6


def test_a_buffer_that_can_never_fill_is_named(task):
    fleet = Fleet(task, training={"buffer": 2})
    for file in (task.parent / "train").iterdir():
        file.write_bytes(b"torn")
    with pytest.raises(FedlingError, match=r"cannot fill its buffer.*damaged"):
        fleet.run()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"training": {"buffer": 2, "clusters": "data"}}, "buffer cannot be used with clusters"),
        ({"training": {"clusters": "data"}}, "Use holdout"),
        ({"training": {"algorithm": "fedsgd", "local_epochs": 2}}, "exactly one step"),
        ({"training": {"buffer": 5}}, "larger than devices_per_round"),
        ({"training": {"local_layers": ["clases"]}, "data": ON_DEVICES}, "Did you mean 'classes'"),
        ({"training": {"algorithm": "fedprox"}}, "cannot be 'fedprox'"),
        ({"training": {"algorithm": "missing.py:f"}}, "no such file"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(task, changes, cause):
    with pytest.raises(FedlingError, match=cause):
        Fleet(task, **changes)


def test_a_device_declines_work_that_its_owner_did_not_allow(tmp_path, monkeypatch):
    task = uneven(tmp_path, 4)
    fleet = Fleet(task, training=own(task))
    monkeypatch.setattr("fedling.federated.own_work._ALLOWED", {})
    with pytest.raises(FedlingError, match=r"not allowed the work 'q_fair.train'"):
        fleet.run()


def test_a_task_can_name_an_aggregator_of_its_own(task):
    (task.parent / "rule.py").write_text(
        "from fedling.federated import Clipped\ndef strict(mean):\n    return Clipped(mean, multiple=1)\n"
    )
    assert all(
        record.clipped for record in Fleet(task, aggregation={"rule": "rule.py:strict"}).run().records[:1]
    )
