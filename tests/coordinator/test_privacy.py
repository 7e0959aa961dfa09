"""Private runs, through the real coordinator and devices."""

import json
import logging
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest

from fedling.coordinator import Fleet as Enrolment
from fedling.edge_client import Device, LocalWork
from fedling.edge_client.client_update import Declined
from fedling.edge_client.gossip import run_peer
from fedling.edge_client.state_folder import StateFolder
from fedling.experiment import RunFolder, load_task
from fedling.federated import Order
from fedling.firmware_sim import simulate
from fedling.firmware_sim.virtual_network import IN_MEMORY
from fedling.foundation import FedlingError
from fedling.models.data import DataError
from fedling.privacy.accounting import Accountant
from fedling.protocol import Broker, Floor, Identity, Keys
from fedling.protocol.node import Paused
from support.fleets import Fleet, write_task
from support.processes import fedling

SECURE, ON_DEVICES = {"secure_aggregation": True}, {"test": None, "holdout": 0.25}
STEPS = ("sgd", "deal", "mask", "confirm", "reveal")


@pytest.fixture
def task(tmp_path):
    return write_task(tmp_path / "task", devices=9, rounds=4)


class Scripted(LocalWork):
    """`act(step, round, answer)` gives what the device really answers."""

    def __init__(self, fleet, name, act):
        super().__init__(name, fleet.sources[name])
        self.act = act

    def answer(self, run, invite, *more):
        work = Order.from_bytes(invite.order).work
        step = getattr(work, "name", work.__struct_config__.tag)
        return self.act(step, invite.round, super().answer(run, invite, *more))


def script(fleet, name, act):
    fleet.network.kill(fleet.devices[name])
    fleet.start_device(name, Scripted(fleet, name, act))


def with_floor(fleet, floor, folder=None):
    for name, source in fleet.sources.items():
        fleet.network.kill(fleet.devices[name])
        if folder:
            (folder / name).mkdir(exist_ok=True)
        work = LocalWork(name, source, folder and StateFolder(folder / name))
        fleet.devices[name] = Device(work, Identity(name, Keys.generate(), IN_MEMORY, floor=floor))
        fleet.network.connect(fleet.devices[name])
    return fleet


def test_masks_encryption_and_the_plain_sum_of_the_same_integers_give_one_model(task, tmp_path):
    masked, plain = Fleet(task, privacy=SECURE).run(), Fleet(task, compression={"preset": "none"}).run()
    encrypted = Fleet(task, privacy={"key_holder": "d3"}).run()
    clear = simulate(load_task(task, privacy=SECURE, simulation={"wire": False}), tmp_path / "run")
    assert masked.weights.tolist() == encrypted.weights.tolist()
    assert masked.training.checkpoint.state.model.digest.hex() == clear.model_hash
    assert masked.accuracy > plain.accuracy - 0.02
    assert 0 <= clear.measurements["wrapped"] < 1e-3


def test_uncompressed_it_is_fedavg_with_its_scaling_metrics_and_spread(task):
    changes = {
        "compression": {"preset": "none"},
        "aggregation": {"rule": "mean"},
        "data": ON_DEVICES | {"standardize": True},
        "training": {"rounds": 1},
    }
    masked, plain = Fleet(task, privacy=SECURE, **changes).run(), Fleet(task, **changes).run()
    assert masked.weights == pytest.approx(plain.weights, abs=1e-5)
    assert masked.records[-1].metrics == pytest.approx(plain.records[-1].metrics, rel=0.02)
    assert masked.records[-1].train_loss == pytest.approx(plain.records[-1].train_loss, rel=1e-2)
    assert masked.training.checkpoint.spread.devices == 9


def test_an_algorithm_of_ones_own_runs_under_masks(task):
    shutil.copy(Path(__file__).parents[2] / "examples/own_algorithm/q_fair.py", task.parent)
    fleet = Fleet(task, privacy=SECURE, training={"algorithm": f"{task.parent}/q_fair.py:q_fair"}).run()
    assert fleet.accuracy > 0.7 and fleet.records[-1].measurements["mean_boost"] > 0


@pytest.mark.parametrize("step", STEPS)
def test_a_third_may_lose_power_at_any_step(task, step):
    fleet = Fleet(task, privacy=SECURE, training={"rounds": 2})
    for name in ("d0", "d4", "d8"):

        def act(now, round, answer, name=name):
            if (now, round) == (step, 2):
                fleet.network.kill(fleet.devices[name])
            return answer

        script(fleet, name, act)
    fleet.run()
    summed = 9 if step in ("confirm", "reveal") else 6
    assert (fleet.records[1].updates, len(fleet.records[1].refused)) == (summed, 9 - summed)
    assert fleet.records[1].metrics["loss"] < fleet.records[0].metrics["loss"]


def test_a_round_that_loses_too_many_is_abandoned_unrevealed_and_restarted_devices_have_no_mask(task, caplog):
    fleet, steps = Fleet(task, privacy=SECURE, training={"rounds": 2}), []
    script(fleet, "d8", lambda step, round, answer: (round == 2 and steps.append(step)) or answer)
    for name in ("d0", "d1", "d2", "d3"):

        def act(step, round, answer, name=name):
            if (step, round, steps.count("mask")) == ("deal", 2, 0):
                fleet.work[name].act_as(Identity(name, Keys.generate(), IN_MEMORY))  # as a restart does
            if (step, round, steps.count("confirm")) == ("mask", 2, 0) and isinstance(answer, Declined):
                fleet.work[name].act_as(fleet.devices[name]._identity)
            return answer

        script(fleet, name, act)
    fleet.run()
    assert steps[:8] == ["sgd", "deal", "mask", *STEPS]
    assert "abandoned, as 5 devices were left of the 6" in caplog.text and "has restarted" in caplog.text
    assert fleet.records[1].updates == 9


@pytest.mark.parametrize("spoiled", [slice(0, None), slice(-3000, None)], ids=["all", "update"])
def test_a_sum_that_a_device_spoiled_is_discarded(task, caplog, spoiled):
    fleet, left = Fleet(task, privacy=SECURE), [1]

    def act(step, round, answer):
        if (step, round) != ("mask", 2) or not left:
            return answer
        left.pop()
        noise = bytearray(answer)
        noise[spoiled] = np.random.default_rng(0).bytes(len(noise[spoiled]))
        return bytes(noise)

    script(fleet, "d0", act)
    assert fleet.run().accuracy > 0.85
    assert "Round 2 was abandoned" in caplog.text


def test_devices_clip_themselves_under_masks(task):
    class Wild(LocalWork):
        def perform(self, work, client):
            result = super().perform(work, client)
            return (
                type(result)(10**6, result.sums, -1e4 * result.update)
                if fleet.records and work.makes_update
                else result
            )

    fleet = Fleet(task, privacy=SECURE, training={"rounds": 2}, compression={"preset": "none"})
    fleet.network.kill(fleet.devices["d0"])
    fleet.start_device("d0", Wild("d0", fleet.sources["d0"]))
    first = fleet.run(rounds=1).weights
    assert np.linalg.norm(fleet.run().weights - first) < 1


@pytest.mark.parametrize("noise", ["central", "local", "shared"])
def test_a_private_run_learns_spends_its_budget_and_names_nobody(tmp_path, noise):
    task = write_task(tmp_path / "task", devices=12, rounds=5, extra="")
    for file in (task.parent / "train").iterdir():
        file.rename(file.with_stem(f"secret-{file.stem}"))
    privacy = {"epsilon": 60, "noise": noise, "secure_aggregation": noise == "shared"}
    runs = [simulate(load_task(task, privacy=privacy), tmp_path / name) for name in ("a", "b")]
    assert runs[0].model_hash != runs[1].model_hash
    assert runs[0].metrics["accuracy"] > 0.5
    assert 59.5 < runs[0].privacy.epsilon <= 60 and runs[0].devices == 12
    naming = [p.name for p in (tmp_path / "a").rglob("*") if p.is_file() and b"secret-" in p.read_bytes()]
    assert naming == ["privacy"] and (tmp_path / "a/privacy").stat().st_mode & 0o077 == 0
    spent = [record.privacy.epsilon for record in RunFolder(tmp_path / "a").history()]
    assert spent == sorted(set(spent))


def test_the_budget_is_on_disk_before_a_release_and_outlasts_rollback_and_more_rounds(task, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    privacy, run = {"epsilon": 8, "secure_aggregation": True}, tmp_path / "run"
    run.mkdir()
    fleet, on_disk = Fleet(task, folder=RunFolder(run), privacy=privacy), {}

    def act(step, round, answer):
        on_disk[step, round] = Accountant(
            8, 1e-6, amplified=False, surveys=False, path=run / "privacy"
        ).epsilon
        return answer

    script(fleet, "d0", act)
    fleet.run()
    assert on_disk["confirm", 1] == 0 < on_disk["reveal", 1] == fleet.records[0].privacy.epsilon
    RunFolder(run).roll_back(2)
    again = Fleet(task, folder=RunFolder(run), privacy=privacy, training={"rounds": 9}).run()
    assert again.records == [] and again.training.checkpoint.privacy.epsilon == pytest.approx(8, abs=1e-3)
    assert "Stopping after round 2: the privacy budget is spent" in caplog.text
    (run / "privacy").unlink()
    with pytest.raises(FedlingError, match="what the run has spent is unknown"):
        Fleet(task, folder=RunFolder(run), privacy=privacy)


def test_without_a_test_file_the_one_evaluation_is_noised_and_paid_for(task):
    fleet = Fleet(task, privacy={"epsilon": 100}, data=ON_DEVICES, training={"devices_per_round": 5}).run()
    *earlier, last = fleet.records
    assert not any(record.metrics or record.train_loss or record.updates for record in earlier)
    assert last.metrics.keys() == {"loss", "accuracy"} and fleet.training.checkpoint.spread is None
    assert 99 < last.privacy.epsilon <= 100
    assert (last.privacy.devices, last.privacy.epsilon_if_seen, last.bytes.total) == (None, None, 0)
    low, high = last.measurements["95% ranges of the noise"]["loss"]
    assert low < last.metrics["loss"] < high


def test_with_epsilon_the_scale_of_features_comes_from_the_test_file(task):
    fleet = Fleet(task, privacy={"epsilon": 8}, data={"standardize": True}, training={"rounds": 1}).run()
    means, _ = fleet.training.assets.preprocessing.scaling.inputs[0]
    assert means == pytest.approx(np.load(task.parent / "test.npz")["x"].mean(axis=0).tolist(), abs=1e-6)


@pytest.mark.parametrize(
    ("floor", "privacy", "why"),
    [
        (Floor(True), {}, "requires secure aggregation"),
        (Floor(True), {"key_holder": "d0"}, "requires secure aggregation"),
        (Floor(True), {"epsilon": 8}, "requires secure aggregation"),
        (Floor(True, 7), SECURE, "its floor requires a cohort of 10"),
        (Floor(epsilon=8), SECURE | {"epsilon": 8}, 'requires noise = "local"'),
        (Floor(epsilon=1), {"epsilon": 8, "noise": "local"}, "exceed its own privacy budget"),
    ],
)
def test_a_device_declines_whatever_offers_less_than_its_floor(task, floor, privacy, why):
    fleet = with_floor(Fleet(task, privacy=privacy, training={"rounds": 10}), floor)
    with pytest.raises(FedlingError, match=why):
        fleet.run()
    assert fleet.training.checkpoint.updates == 0


def test_a_round_waits_for_as_many_devices_as_the_floors_need(task):
    fleet = with_floor(Fleet(task, privacy=SECURE), Floor(True)).run(rounds=1)
    for name in ("d0", "d1", "d2"):
        fleet.network.tell(fleet.devices[name], Paused("it is not charging"))
    fleet.network.run(lambda: False, fleet.network.now_s + 600)
    assert len(fleet.records) <= 2
    fleet.network.tell(fleet.devices["d0"], Paused(None))
    assert fleet.run().records[-1].updates == 7


def test_wait_for_never_closes_a_hidden_sum_short(task):
    fleet = Fleet(task, privacy=SECURE, training={"devices_per_round": 4, "wait_for": 0.5}).run()
    assert [record.updates for record in fleet.records] == [3] * 4


@pytest.mark.parametrize(
    ("floor", "privacy"), [(Floor(True), SECURE), (Floor(epsilon=8), {"epsilon": 8, "noise": "local"})]
)
def test_a_fault_in_the_data_is_not_told_to_the_coordinator(task, caplog, floor, privacy):
    class Faulty:
        def read(self, *_):
            raise DataError("a fault", "row 17 has an unknown label")

    fleet = Fleet(task, privacy=privacy)
    fleet.sources = dict(fleet.sources) | {"d0": Faulty()}
    with_floor(fleet, floor).run()
    assert "row 17" not in caplog.text
    assert fleet.records[-1].updates == (9 if floor.epsilon else 8)


def test_heavy_noise_does_not_feed_on_itself(task):
    fleet = Fleet(task, privacy={"epsilon": 2, "noise": "local"}, training={"rounds": 20})
    first = np.linalg.norm(fleet.weights)
    assert np.linalg.norm(fleet.run().weights) < 1.8 * first


def test_running_statistics_are_summed_under_masks_and_refused_with_epsilon(task):
    (task.parent / "net.py").write_text(
        "import keras\ndef build():\n"
        "    norm = keras.layers.BatchNormalization(momentum=0.5)\n"
        "    model = keras.Sequential([keras.Input((12,)), norm, keras.layers.Dense(3)])\n"
        "    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(True), metrics=['accuracy'])\n"
        "    return model\n"
    )
    model = {"source": "net.py:build", "size": 1}
    masked, plain = Fleet(task, model=model, privacy=SECURE).run(), Fleet(task, model=model).run()
    assert masked.weights[-24:] == pytest.approx(plain.weights[-24:], abs=0.05)
    with pytest.raises(FedlingError, match="running statistics"):
        Fleet(task, model=model, privacy={"epsilon": 8})


def test_a_devices_own_budget_lasts_one_run_and_a_damaged_record_gives_nothing(task, tmp_path):
    def run():
        fleet = Fleet(task, privacy={"epsilon": 8, "noise": "local"}, training={"rounds": 6})
        return with_floor(fleet, Floor(epsilon=8), tmp_path).run()

    assert run().training.checkpoint.updates == 54
    with pytest.raises(FedlingError, match="exceed its own privacy budget"):
        run()
    for file in tmp_path.glob("d*/privacy"):
        file.write_bytes(b"")
    with pytest.raises(FedlingError, match="cannot read how much"):
        run()


def test_a_device_with_a_floor_is_no_gossip_peer(task, tmp_path):
    fleet = Enrolment.create(tmp_path / "fleet", Broker("127.0.0.1", 8883))
    (identity,) = fleet.enroll(["d0"], floor=Floor(True))
    with pytest.raises(FedlingError, match="neighbours see its model"):
        run_peer(load_task(task, topology={"kind": "gossip"}), tmp_path / "run", identity=identity)


def test_a_floor_is_kept_by_renewal_and_not_read_as_version_1(tmp_path):
    fleet, floor = Enrolment.create(tmp_path / "fleet", Broker("127.0.0.1", 8883)), Floor(True, 9, 4.0)
    (strict,), (plain,) = fleet.enroll(["a"], floor=floor), fleet.enroll(["b"])
    fleet.renew(["a"])
    assert Identity.load(strict).floor == floor and not Identity.load(plain).floor
    assert [json.loads(file.read_text())["format"] for file in (strict, plain)] == [2, 1]
    with pytest.raises(FedlingError, match="no floor"):
        fleet.enroll(["c"], floor=msgspec.structs.replace(floor, epsilon=-1.0))


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"privacy": {"noise": "local"}}, "nothing without epsilon"),
        ({"privacy": {"epsilon": 2, "noise": "shared"}}, "needs secure_aggregation"),
        ({"privacy": {"epsilon": float("nan")}}, "epsilon"),
        ({"privacy": SECURE, "aggregation": {"rule": "krum"}}, "each device's own result"),
        ({"privacy": SECURE, "training": {"devices_per_round": 2}}, "hides nothing"),
        ({"privacy": {"epsilon": 2}, "data": ON_DEVICES | {"standardize": True}}, "no known bound"),
    ],
)
def test_what_cannot_be_private_is_refused_at_load(task, changes, why):
    with pytest.raises(FedlingError, match=why):
        load_task(task, **changes)


@pytest.mark.parametrize("wire", [True, False])
def test_a_simulated_fleet_that_is_too_small_is_refused(tmp_path, wire):
    task = load_task(
        write_task(tmp_path, 2), privacy=SECURE, training={"devices_per_round": 5}, simulation={"wire": wire}
    )
    with pytest.raises(FedlingError, match="needs 3 devices, and there are 2"):
        simulate(task, tmp_path / "run")


def test_an_unknown_key_holder_is_named(task):
    with pytest.raises(FedlingError, match="key_holder names 'nobody'"):
        Fleet(task, privacy={"key_holder": "nobody"}).run()


@pytest.mark.slow
def test_enrolled_processes_with_floors_train_privately_over_mosquitto_while_one_is_killed(
    real_fleet, tmp_path
):
    extra = "wait_for_devices = 6\n[privacy]\nsecure_aggregation = true\nepsilon = 100\n"
    fleet = real_fleet(write_task(tmp_path / "task", 6, 12, extra))
    shutil.rmtree(fleet.folder)
    Enrolment.create(fleet.folder, Broker("127.0.0.1", fleet.port))
    enrolled = fedling(
        "fleet", "enroll", fleet.folder, *fleet.names, "--require-secure-aggregation", "--min-summed=3"
    )
    assert enrolled.returncode == 0 and fleet.identity("d0").floor == Floor(True, 3)
    fleet.start_broker().start_devices("--once")
    serving = fleet.serve()
    fleet.reaches(2)
    fleet.devices.pop("d0").kill()
    serving.succeeds()
    summary = json.loads((fleet.run / "summary.json").read_text())
    assert summary["rounds"] == 12 and summary["metrics"]["accuracy"] > 0.6
    assert summary["privacy"]["noise"] == "shared" and summary["privacy"]["epsilon"] <= 100
    assert fleet.history()[12]["updates"] == 5
