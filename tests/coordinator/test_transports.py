"""One round engine behind both transports, and the node that runs it over messages."""

import itertools

import pytest

from fedling.coordinator import Training
from fedling.coordinator.node import NodeState
from fedling.experiment import RunFolder, load_task, prepare
from fedling.firmware_sim.direct_transport import DirectTransport
from fedling.firmware_sim.executor import Executor
from fedling.foundation import FedlingError
from fedling.protocol.node import Publish, Write
from support.fleets import Fleet, write_task

ON_DEVICES = {"test": None, "holdout": 0.25}
LOCAL_LAYERS = {"training": {"local_layers": ["classes"], "rounds": 3}, "data": ON_DEVICES}


def without_messages(fleet):
    training = Training(fleet.prepared, fleet.prepared.task.process(), None, {})
    DirectTransport(training, fleet.sources, Executor()).run()
    return training


@pytest.mark.parametrize(
    ("devices", "changes"),
    [
        pytest.param(70, LOCAL_LAYERS, id="local layers after the clipping pilot"),
        pytest.param(6, LOCAL_LAYERS | {"privacy": {"secure_aggregation": True}}, id="after a masked one"),
        pytest.param(6, {"training": {"wait_for": 0.6}}, id="wait_for"),
        pytest.param(6, {"training": {"devices_per_round": 2}, "data": {"standardize": True}}, id="sampled"),
    ],
)
def test_both_transports_give_one_model(tmp_path, devices, changes):
    fleet = Fleet(prepare(load_task(write_task(tmp_path, devices), **changes))).run()
    wired, direct = fleet.training, without_messages(fleet)
    assert direct.checkpoint.state.model.digest == wired.checkpoint.state.model.digest
    assert direct.checkpoint.accepted_rounds == wired.checkpoint.accepted_rounds
    assert direct.recorder.last.metrics == wired.recorder.last.metrics


def test_both_transports_give_up_on_a_round_in_the_same_words(task):
    fleet = Fleet(task, training={"learning_rate": 1e6, "local_epochs": 5})
    with pytest.raises(FedlingError, match="Lower learning_rate") as wired:
        fleet.run()
    with pytest.raises(FedlingError) as direct:
        without_messages(fleet)
    assert str(direct.value) == str(wired.value)


def test_a_coordinator_passes_through_its_named_states(task):
    fleet, states = Fleet(task, training={"rounds": 1, "deliver_every": 0}), []
    fleet.network.run(lambda: states.append(fleet.coordinator.state) or fleet.coordinator.finished)
    assert [state for state, _ in itertools.groupby(states)] == [
        NodeState.CONNECTING,
        NodeState.COMPUTING,
        NodeState.WAITING,  # for the four devices
        NodeState.EXCHANGING,  # the round
        NodeState.COMPUTING,
        NodeState.EXCHANGING,  # the devices' own scores
        NodeState.COMPUTING,
        NodeState.FINISHED,
    ]


def test_a_days_budget_is_written_by_the_driver_before_the_invitations_go(task, tmp_path):
    fleet, turns = Fleet(task, folder=RunFolder(tmp_path), compression={"day_budget_bytes": 10**6}), []
    handle = fleet.coordinator.handle

    def noting(*arguments):
        actions = handle(*arguments)
        turns.append((list(map(type, actions)), (tmp_path / "budget").exists()))
        return actions

    fleet.coordinator.handle = noting
    fleet.run(rounds=1)
    kinds, was_written = next(turn for turn in turns if Write in turn[0])
    assert kinds[0] is Write and kinds.count(Publish) >= 4 and not was_written
    assert (tmp_path / "budget").exists()


def with_an_outage(task, **changes):
    """One device's file is damaged, and the others' updates are lost for 3,000 s."""

    def route(_sender, message, _receiver):
        is_update = "/u/" in message.topic and len(message.payload) > 400 and not message.topic.endswith("d0")
        if not (is_update and fleet.network.now_s < 3000):
            yield 0.01, message.payload

    fleet = Fleet(task, route, **changes)
    (task.parent / "train/d0.npz").write_bytes(b"torn")
    return fleet


@pytest.mark.parametrize("buffer", [None, 2])
def test_a_run_outlasts_late_devices_beside_a_broken_one(task, buffer):
    fleet = with_an_outage(task, training={"buffer": buffer, "deadline_s": 5}).run()
    assert len(fleet.records) == 6 and fleet.records[0].elapsed_s > 3000 and fleet.accuracy > 0.7


def test_a_run_with_local_noise_gives_up_before_its_retries_spend_the_budget(task):
    privacy = {"epsilon": 8, "noise": "local"}
    fleet = with_an_outage(task, training={"deadline_s": 5, "rounds": 10}, privacy=privacy)
    with pytest.raises(FedlingError, match="'d0': it has no data"):
        fleet.run()
    assert fleet.coordinator.exchanges == 5
