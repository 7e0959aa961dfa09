"""Byte budgets, judged by counting every packet on each device's link."""

import random
from collections import Counter, defaultdict

import pytest

from fedling.experiment import RunFolder, load_task
from fedling.federated import Order, StoreModel
from fedling.firmware_sim import simulate
from fedling.firmware_sim.devices.profiles import PROFILES, Profile
from fedling.foundation import FedlingError
from fedling.protocol import frames
from fedling.protocol.messages import Invite, Nudge, Status, Welcome
from fedling.protocol.traffic import exchange_bytes
from support.fleets import Fleet, write_task


class Meter:
    """A route that counts by device and round, leaving out only connecting and heartbeats."""

    def __init__(self, loss=0.0):
        self.packets, self.rounds, self._loss, self._rng = [], {}, loss, random.Random(0)

    def __call__(self, _sender, packet, _receiver):
        if not packet.retain:
            name, frame = packet.topic.rpartition("/")[2], frames.parse(packet.payload)
            message = getattr(frame, "message", frame)
            if isinstance(message, Invite):
                delivery = isinstance(Order.from_bytes(message.order).work, StoreModel)
                self.rounds[name] = (message.round, delivery and message.exchange)
            upkeep = isinstance(message, Welcome | frames.Gone) or message == Nudge(0)
            if not upkeep and not (isinstance(message, Status) and not message.asked):
                cost = exchange_bytes(packet.topic, len(packet.payload))
                self.packets.append((name, self.rounds.get(name), self.fleet.network.now_s, cost))
        if packet.retain or self._rng.random() >= self._loss:
            yield 0.5, packet.payload

    def run(self, task, rounds=None, **changes):
        self.fleet = Fleet(task, self, **changes)
        return self.fleet.run(rounds)

    def most_in_a_round(self):
        totals = Counter()
        for name, round, _, cost in self.packets:
            totals[name, round] += cost
        return max(totals.values())

    def most_in_a_day(self):
        by_device = defaultdict(list)
        for name, _, at_s, cost in self.packets:
            by_device[name].append((at_s, cost))
        return max(
            sum(cost for at_s, cost in packets if start_s <= at_s < start_s + 86_400)
            for packets in by_device.values()
            for start_s, _ in packets
        )


@pytest.mark.parametrize("loss", [0, 0.1])
@pytest.mark.parametrize("cohort", [2, 8])
def test_a_round_budget_that_binds_is_never_exceeded_and_the_fleet_learns(tmp_path, cohort, loss):
    task = write_task(tmp_path, devices=8, rounds=30)
    settings = {"model": {"size": 2}, "training": {"devices_per_round": cohort, "quorum": 0.01}}
    free, bound = Meter(), Meter(loss)
    free.run(task, **settings)
    fleet = bound.run(task, **settings, compression={"round_budget_bytes": 5000})
    assert free.most_in_a_round() > 10_000 and fleet.accuracy > 0.8
    assert loss or {work.held[1] for work in fleet.work.values()} == {
        fleet.training.checkpoint.state.model.digest
    }
    # A round that misses its quorum is drawn again, with a new budget.
    assert 4000 < bound.most_in_a_round() <= 5000 * (2 if loss and cohort == 2 else 1)


def test_evaluating_and_scaling_on_devices_stay_within_the_rounds_budget(task):
    meter, data = Meter(), {"test": None, "standardize": True}
    meter.run(task, model={"size": 2}, data=data, compression={"round_budget_bytes": 7000})
    assert meter.most_in_a_round() <= 7000


def test_a_day_budget_spreads_the_run_over_days_even_across_restarts(task, tmp_path):
    meter, training = Meter(), {"rounds": 24}
    fleet = meter.run(
        task, 3, folder=RunFolder(tmp_path), training=training, compression={"day_budget_bytes": 20_000}
    )
    for _ in range(6):
        fleet.network.run(lambda: False, fleet.network.now_s + 3)  # the invitations are out
        fleet.network.kill(fleet.coordinator)
        fleet.start_coordinator()
    fleet.network.run(lambda: fleet.coordinator.finished, 100 * 86_400)
    assert fleet.training.checkpoint.round == 24 and fleet.network.now_s > 2 * 86_400
    assert 12_000 < meter.most_in_a_day() <= 20_000


def test_a_budget_below_the_first_download_is_refused_with_the_least_that_works(task):
    with pytest.raises(FedlingError, match=r"to (\d+) or more") as refusal:
        Fleet(task, compression={"round_budget_bytes": 1000})
    least = int(str(refusal.value).split()[-3])
    assert Fleet(task, compression={"round_budget_bytes": least}).run().training.checkpoint.updates == 24


@pytest.mark.parametrize("budget", [6000, 50_000_000])
def test_slow_devices_lose_nothing_to_a_budget(task, tmp_path, monkeypatch, budget):
    monkeypatch.setitem(PROFILES, "slow", Profile(60_000, 1e9))  # about ten minutes a round
    loaded = load_task(
        task,
        model={"size": 2},
        training={"rounds": 3, "deadline_s": 3000, "quorum": 1},
        compression={"coarseness": 0.1, "round_budget_bytes": budget},
        simulation={"hardware": "slow"},
    )
    summary = simulate(loaded, tmp_path / "run")
    assert summary.updates == 12 and 1000 < summary.elapsed_s < 3000
