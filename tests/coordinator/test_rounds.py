"""The real coordinator and real devices, joined in memory."""

import logging
import random

import msgspec
import numpy as np
import pytest

from fedling.edge_client import LocalWork
from fedling.experiment import RunFolder
from fedling.foundation import FedlingError
from fedling.models.keras_export import load_model
from fedling.protocol import Keys, frames
from fedling.protocol.messages import Announce
from fedling.protocol.node import Publish
from support.fleets import Fleet, labelled_rows, write_task

PLAIN = {"compression": {"preset": "none"}, "aggregation": {"rule": "mean"}}


def test_a_round_is_kerass_sgd_on_each_device_averaged_by_examples(task):
    import keras

    fleet = Fleet(task, training={"rounds": 1, "batch_size": 128, "local_epochs": 3}, **PLAIN).run()
    model = load_model(fleet.prepared.source)
    model.compile(keras.optimizers.SGD(0.2), model.loss)
    start, results, counts = model.get_weights(), [], []
    for file in (task.parent / "train").iterdir():
        data = np.load(file)
        model.set_weights(start)
        model.fit(data["x"], data["y"], batch_size=128, epochs=3, verbose=0)
        results.append(np.concatenate([w.ravel() for w in model.get_weights()]))
        counts.append(len(data["y"]))
    np.testing.assert_allclose(fleet.weights, np.average(results, axis=0, weights=counts), atol=1e-6)


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adam", "yogi", "adagrad"])
def test_the_fleet_learns_with_compression_on(task, optimizer):
    assert Fleet(task, training={"rounds": 30, "server_optimizer": optimizer}).run().accuracy > 0.85


def test_selection_is_random_but_follows_the_seed(tmp_path):
    task = write_task(tmp_path, devices=8, rounds=12)
    a, b = (Fleet(task, training={"devices_per_round": 2}).run().training.checkpoint for _ in range(2))
    assert a.accepted_rounds == b.accepted_rounds and len(a.accepted_rounds) >= 6
    assert a.state.model.digest == b.state.model.digest and a.updates == 24


class Tampering(LocalWork):
    """A device that signs and seals properly, but changes the fields of its result."""

    def __init__(self, name, data, change):
        super().__init__(name, data)
        self._change = change

    def answer(self, *arguments):
        if not isinstance(answer := super().answer(*arguments), bytes):
            return answer
        return msgspec.msgpack.encode(self._change(*msgspec.msgpack.decode(answer)))


def with_tampering(task, change, **changes):
    fleet = Fleet(task, **changes)
    fleet.network.kill(fleet.devices["d1"])
    fleet.start_device("d1", Tampering("d1", fleet.sources["d1"], change))
    return fleet.run()


NAN = np.float32("nan").tobytes()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda n, sums, update, state: (n, sums, NAN + update[4:], state), "non-finite"),
        (lambda n, sums, update, state: (n, np.full(2, np.inf).tobytes(), update, state), "non-finite"),
        (lambda n, sums, update, state: (n, sums, update[4:], state), "misshapen"),
        (lambda n, sums, update, state: (n, sums, update, NAN), "misshapen"),
        (lambda n, sums, update, state: (n, sums, b"", state), "empty"),
        (lambda n, sums, update, state: (0, sums, update, state), "empty"),
        (lambda n, sums, update, state: (-5, sums, update, state), "malformed"),
    ],
)
def test_a_bad_update_is_refused_by_name_and_the_rest_count(task, caplog, change, reason):
    fleet = with_tampering(task, change, compression={"preset": "none"})
    assert all(r.updates == 3 and reason in r.refused["d1"] for r in fleet.records)
    assert "Refused 'd1' in round 1" in caplog.text
    assert fleet.accuracy > 0.7


@pytest.mark.parametrize("value", [-1e30, 1e308])
def test_impossible_feature_sums_are_refused_by_name(task, caplog, value):
    def lie(examples, sums, update, state):
        return examples, sums if update else np.full(len(sums) // 8, value).tobytes(), update, state

    assert with_tampering(task, lie, data={"standardize": True}).accuracy > 0.7
    assert "Refused 'd1' in round 1: no data has the sums" in caplog.text


def test_the_default_rule_survives_a_liar_that_ruins_the_plain_mean(tmp_path):
    task = write_task(tmp_path, devices=12, rounds=15)

    def lie(_examples, sums, update, state):
        return (
            10**9,
            sums,
            np.random.default_rng(0).normal(0, 0.5, len(update) // 4).astype("f4").tobytes(),
            state,
        )

    none = {"preset": "none"}
    assert (
        with_tampering(task, lie, compression=none).accuracy
        > Fleet(task, compression=none).run().accuracy - 0.05
    )
    assert with_tampering(task, lie, training={"rounds": 3}, **PLAIN).accuracy < 0.6


@pytest.mark.parametrize("preset", ["auto", "none"])
@pytest.mark.parametrize("seed", range(3))
def test_loss_delay_repeats_and_corruption_change_nothing(task, preset, seed):
    rng = random.Random(seed)

    def route(_sender, message, _receiver):
        if message.retain:
            yield 0, message.payload
            return
        for _ in range(rng.choice([0, 1, 1, 1, 1, 2])):
            payload = bytearray(message.payload)
            if rng.random() < 0.1:
                payload[rng.randrange(len(payload))] ^= 1 << rng.randrange(8)
            yield rng.expovariate(2), bytes(payload)

    settings = {"training": {"deadline_s": 86_400, "quorum": 1}, "compression": {"preset": preset}}
    rough, calm = Fleet(task, route, **settings).run(), Fleet(task, **settings).run()
    assert rough.training.checkpoint.updates == 24
    assert rough.weights.tobytes() == calm.weights.tobytes()


def test_replayed_and_forged_messages_change_nothing(task, caplog):
    recorded = []

    def route(_sender, message, _receiver):
        recorded.append(message)
        yield 0.01, message.payload

    fleet = Fleet(task, route).run(rounds=3)
    forger = Keys.generate()
    rival = Announce(b"r" * 8, b"e" * 8, forger.verifying_key, forger.sealing_key, 0, 0, False)
    forged = Publish("fedling/run", frames.signed_frame(forger, frames.context("fedling/run"), rival))
    swapped = [Publish(m.topic.replace("d0", "d2"), m.payload) for m in recorded if "d0" in m.topic]
    for message in [forged, *recorded, *swapped]:
        fleet.network.publish(fleet.coordinator, message)
    assert fleet.run().weights.tobytes() == Fleet(task).run().weights.tobytes()
    assert "signature is wrong" in caplog.text and "another coordinator's" in caplog.text


def test_the_broker_never_sees_an_update(task):
    seen, results = [], []

    def route(_sender, message, _receiver):
        seen.append(message.payload)
        yield 0, message.payload

    fleet = Fleet(task, route)
    fleet.network.kill(fleet.devices["d1"])
    fleet.start_device("d1", Tampering("d1", fleet.sources["d1"], lambda *r: results.append(r[2]) or r))
    fleet.run()
    updates = list(filter(None, results))
    assert len(updates) == 6 and not any(update[-16:] in b"".join(seen) for update in updates)


def silence(*names):
    def route(sender, message, _receiver):
        if not (message.topic.rpartition("/")[2] in names and "/u/" in message.topic and route.on):
            yield 0.001, message.payload

    route.on = False
    return route


@pytest.mark.parametrize(("deadline_s", "lost_s"), [(30, 30), (3600, 85)])
def test_a_silent_device_holds_up_one_round_and_is_then_left_out(task, deadline_s, lost_s):
    route = silence("d3")
    fleet = Fleet(task, route, training={"deadline_s": deadline_s}).run(rounds=1)
    route.on = True
    fleet.run()
    assert [r.refused for r in fleet.records if r.refused] == [{"d3": "it did not answer in time"}]
    assert [r.updates for r in fleet.records] == [4, 3, 3, 3, 3, 3]
    assert lost_s <= fleet.network.now_s < lost_s + 1


def test_a_dead_device_does_not_cost_the_deadline(task):
    route = silence("d3")
    fleet = Fleet(task, route).run(rounds=1)
    route.on = True
    fleet.network.run(lambda: False, fleet.network.now_s + 1)
    route.on = False
    fleet.network.kill(fleet.devices["d3"])
    assert fleet.run().network.now_s < 10


def test_without_a_quorum_the_model_stays_and_the_run_waits(task, caplog):
    caplog.set_level(logging.INFO)
    route = silence("d1", "d2", "d3")
    fleet = Fleet(task, route).run(rounds=2)
    route.on, before = True, fleet.weights
    fleet.network.run(lambda: False, 3600)
    assert fleet.weights is before and "needs 2 of its 4 devices and got 1" in caplog.text
    assert "Waiting for 2 devices; 1 online" in caplog.text
    route.on = False  # their heartbeats bring them back
    assert fleet.run().training.checkpoint.round == 6


def test_a_run_that_diverges_stops_with_the_fix(task):
    with pytest.raises(FedlingError, match=r"Lower learning_rate"):
        Fleet(task, training={"learning_rate": 1e6, "local_epochs": 5}).run()


def test_a_device_with_a_bad_file_is_named_and_its_values_stay_on_it(task, caplog):
    fleet = Fleet(task)
    rows = labelled_rows(50, np.random.default_rng(1))
    rows["y"][7] = 424242
    np.savez(task.parent / "train" / "d2.npz", **rows)
    refusal = fleet.run().records[0].refused["d2"]
    assert "d2.npz" in refusal and "424242" not in refusal and "424242" in caplog.text


def test_a_name_cannot_be_taken_from_an_online_device(task):
    fleet = Fleet(task, silence()).run(rounds=1)
    fleet.start_device("d0")
    with pytest.raises(FedlingError, match="'d0' is in use"):
        fleet.network.run(lambda: False, 1)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_coordinator_killed_at_any_moment_resumes_to_the_same_model(task, tmp_path, optimizer):
    training = {"server_optimizer": optimizer}
    expected = Fleet(task, training=training).run().weights
    for events in range(5, 130, 9):
        (tmp_path / str(events)).mkdir()
        folder = RunFolder(tmp_path / str(events))
        fleet = Fleet(task, folder=folder, training=training)
        countdown = iter(range(events, -1, -1))
        fleet.network.run(lambda countdown=countdown: not next(countdown))
        fleet.network.kill(fleet.coordinator)
        fleet.start_coordinator()
        assert fleet.run().weights.tobytes() == expected.tobytes()
        assert fleet.training.checkpoint.updates == 24
        assert [record.round for record in folder.history()] == [1, 2, 3, 4, 5, 6]


def test_devices_move_on_to_a_new_coordinator_when_theirs_is_gone(task):
    fleet = Fleet(task).run(rounds=2)
    fleet.network.kill(fleet.coordinator)
    fleet._keys = Keys.generate()
    fleet.start_coordinator()
    assert fleet.run().weights.tobytes() == Fleet(task).run().weights.tobytes()


def test_a_second_coordinator_on_the_same_topics_gives_way(task):
    fleet = Fleet(task, silence(), training={"rounds": 1000})
    for device in fleet.devices.values():
        fleet.network.kill(device)
    fleet.network.run(lambda: False, 60)
    first, fleet._keys = fleet.coordinator, Keys.generate()
    fleet.start_coordinator()
    with pytest.raises(FedlingError, match="Another coordinator"):
        fleet.network.run(lambda: False, 70)
    fleet.network.kill(fleet.coordinator)
    fleet.coordinator = first
    for name in fleet.sources:
        fleet.start_device(name)
    assert fleet.run(rounds=2).records[-1].updates == 4


def test_scaling_and_evaluation_come_from_sums_over_devices(task):
    files = sorted((task.parent / "train").iterdir())
    for file in files:
        data = dict(np.load(file))
        np.savez(file, x=data["x"] * 300 + 5000, y=data["y"])
    fleet = Fleet(task, data={"test": None, "standardize": True}, training={"rounds": 20}).run()
    x, y = (np.concatenate([np.load(file)[key] for file in files]) for key in "xy")
    assets = fleet.training.assets
    ((mean, deviation),) = assets.preprocessing.scaling.arrays()
    np.testing.assert_allclose([mean, deviation], [x.mean(0), x.std(0)], rtol=1e-4)
    (scores,) = assets.trainer.predict(fleet.weights, ((x - mean) / deviation,))
    assert fleet.accuracy == pytest.approx((scores.argmax(1) == y).mean()) and fleet.accuracy > 0.85
