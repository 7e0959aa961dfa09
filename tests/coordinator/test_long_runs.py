"""Large cohorts, long runs, going back to an earlier round, and handing out the model."""

import itertools
from pathlib import Path

import pytest

from fedling.coordinator import Coordinator, Training
from fedling.experiment import RunFolder
from fedling.experiment.earlier_rounds import MAX_KEPT, thinned
from fedling.firmware_sim.virtual_network import IN_MEMORY
from fedling.foundation import FedlingError
from fedling.protocol import Identity, Keys
from support.fleets import Fleet, write_task


def test_a_large_first_round_is_clipped_without_holding_its_updates(tmp_path):
    fleet = Fleet(write_task(tmp_path, devices=80, rounds=1), training={"local_steps": 1})
    opened, open_call = [], fleet.training._summation._open
    fleet.training._summation._open = lambda *arguments: opened.append(open_call(*arguments)) or opened[-1]
    assert fleet.run().records[0].updates == 80
    held = [len(accumulator._inner._sizes) for _, accumulator in opened if not accumulator.streams]
    assert max(held) == 24


def test_kept_rounds_are_few_and_denser_towards_the_present():
    kept = []
    for round in range(1, 2001):
        kept = thinned([*kept, round])
    assert len(kept) == MAX_KEPT and kept[0] == 1 and kept[-3:] == [1998, 1999, 2000]
    assert all(2000 - older <= 6 * (2001 - newer) for older, newer in itertools.pairwise(kept))


def test_rolling_back_hands_out_the_earlier_model_and_trains_on_from_it(task, tmp_path):
    folder, plain = RunFolder(tmp_path), {"compression": {"preset": "none"}}
    fleet = Fleet(task, folder=folder, **plain).run(rounds=3)
    third = fleet.training.checkpoint.state.model.digest
    final, spent = fleet.run().weights, fleet.training.checkpoint.bytes.total
    with pytest.raises(FedlingError, match="It has: 1, 2, 3, 4, 5, 6"):
        folder.roll_back(9)
    folder.roll_back(2)
    assert [record.round for record in folder.history()] == [1, 2]
    folder.roll_back(3)  # until training goes on, a rollback can be undone
    fleet.start_coordinator()
    fleet.network.run(lambda: not fleet.training.checkpoint.rolled_back)
    assert {work.held[1] for work in fleet.work.values()} == {third}
    assert fleet.run().weights.tobytes() == final.tobytes() and fleet.training.checkpoint.bytes.total > spent
    assert [record.round for record in folder.history()] == folder.earlier.kept() == [1, 2, 3, 4, 5, 6]


def test_deliveries_reach_devices_that_are_never_drawn(tmp_path):
    task = write_task(tmp_path, devices=8, rounds=5)
    fleet = Fleet(task, training={"devices_per_round": 1, "deliver_every": 2}).run(rounds=2)
    second = fleet.training.checkpoint.state.model.digest
    assert {work.held[1] for work in fleet.run(rounds=3).work.values()} == {second}
    fleet = Fleet(task, training={"devices_per_round": 1, "deliver_every": 0}).run()
    assert sum(work.held == ((), b"") for work in fleet.work.values()) >= 2


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"torn")])
def test_a_lost_checkpoint_is_rescued_from_an_earlier_round(task, tmp_path, damage):
    folder = RunFolder(tmp_path)
    fleet = Fleet(task, folder=folder).run()
    damage(tmp_path / "checkpoint")
    with pytest.raises(FedlingError, match="fedling rollback"):
        fleet.start_coordinator()
    folder.roll_back(5)
    fleet.start_coordinator()
    assert fleet.run().training.checkpoint.round == 6


def test_a_coordinator_that_stays_tries_again_until_a_device_has_the_model(task, tmp_path):
    def route(_sender, message, _receiver):
        if not (message.topic.endswith("d/d0") and len(message.payload) > 500 and fleet.network.now_s < 1000):
            yield 0.01, message.payload

    folder = RunFolder(tmp_path)
    Fleet(task, folder=folder).run()
    fleet = Fleet(task, route)
    fleet.network.kill(fleet.coordinator)
    training = Training(fleet.prepared, fleet.prepared.task.process(), folder, {})
    fleet.network.connect(
        Coordinator(training, Identity("@coordinator", Keys.generate(), IN_MEMORY), stay=True)
    )
    fleet.network.run(lambda: False, 2000)
    assert {work.held[1] for work in fleet.work.values()} == {training.checkpoint.state.model.digest}


def test_devices_change_runs_with_a_few_messages_each(task):
    sent = []
    fleet = Fleet(task, lambda _from, message, _to: sent.append(0) or [(0.005, message.payload)]).run(
        rounds=2
    )
    fleet.network.kill(fleet.coordinator)
    fleet.start_coordinator()
    sent.clear()
    fleet.network.run(lambda: False, fleet.network.now_s + 2.9)
    assert len(sent) < 30
