"""Random schedules of faults in virtual time. Rounds must stay finished and updates count once."""

import functools
import random

import numpy as np
import pytest

from fedling.coordinator.workers.worker import Worker
from fedling.edge_client import LocalWork
from fedling.edge_client.state_folder import StateFolder
from fedling.experiment import RunFolder, load_task, prepare
from fedling.federated import LocalResult
from fedling.firmware_sim.virtual_network import IN_MEMORY
from fedling.protocol import Identity, Keys
from fedling.protocol.identity import issue_card
from fedling.protocol.node import Paused
from support.fleets import Fleet, write_task

DEVICES, ROUNDS = 5, 5


class Marking(LocalWork):
    """Its update is a 1 at an entry of its own, so a round's change to the model shows who was counted."""

    def perform(self, work, client):
        update = np.zeros_like(client.weights)
        update[int(self.name[1:])] = 1
        return LocalResult(1, np.array([0.0, 1.0]), update)


@functools.cache
def prepared(task, marking, chunked):
    # Marking fleets go on without stragglers. The others wait for all, and must end at the calm run's model.
    training = {"quorum": 0.5, "deadline_s": 40} if marking else {"quorum": 1, "server_optimizer": "adam"}
    compression = {"preset": "none"} if marking or chunked else {}
    model = {"size": 0.5 if chunked else 0.1}
    return prepare(load_task(task, training=training, compression=compression, model=model))


@functools.cache
def calm_model(task, chunked):
    return Fleet(prepared(task, False, chunked)).run().weights.tobytes()


class Storm(Fleet):
    def __init__(self, task, seed, folder):
        self.rng, self.folder = random.Random(seed), folder
        self.marking, self.chunked = self.rng.random() < 0.5, self.rng.random() < 0.3
        self.loss, self.delay_s = self.rng.choice([0, 0.02, 0.15]), self.rng.choice([0.01, 0.3, 2])
        self.keys, self.workers, self.cut_off, self.commits = {}, {}, set(), {}
        (folder / "run").mkdir(parents=True)
        super().__init__(prepared(task, self.marking, self.chunked), self.route, RunFolder(folder / "run"))
        for number in range(1, self.rng.choice([1, 1, 3])):
            self.start_worker(f"@worker-{number}")

    def route(self, _sender, message, _receiver):
        if message.retain:  # a broker keeps these in order, and loses them only by restarting
            yield 0.001, message.payload
            return
        for _ in range(self.rng.choices([0, 1, 2], [self.loss, 1, self.loss])[0]):
            payload = bytearray(message.payload)
            if self.rng.random() < self.loss / 3:
                payload[self.rng.randrange(len(payload))] ^= 1 << self.rng.randrange(8)
            yield self.rng.expovariate(1 / self.delay_s), bytes(payload)

    def start_coordinator(self):
        super().start_coordinator()
        assert self.training.checkpoint.round == max(self.commits, default=0), "a finished round was lost"
        self.commits.setdefault(0, self.training.checkpoint)
        finish_round = self.training.recorder.finish_round

        def noting(record, *more):
            assert record.round not in self.commits, "a round was finished twice"
            self.commits[record.round] = finish_round(record, *more)

        self.training.recorder.finish_round = noting

    def start_device(self, name):
        (self.folder / name).mkdir(exist_ok=True)
        work = (Marking if self.marking else LocalWork)(
            name, self.sources[name], StateFolder(self.folder / name)
        )
        super().start_device(name, work, self.keys.setdefault(name, Keys.generate()))

    def start_worker(self, name):
        keys = Keys.generate()
        self.workers[name] = Worker(Identity(name, keys, IN_MEMORY, card=issue_card(keys, name, keys)))
        self.network.connect(self.workers[name])

    def strike(self):
        """One fault, a while of living with it, and its end."""
        name, network = self.rng.choice(list(self.devices)), self.network
        fault = self.rng.choice(["coordinator", "device", "link", "uplink", "broker", "pause", "worker"])
        node = self.coordinator if fault in ("coordinator", "uplink") else self.devices[name]
        if fault == "worker" and self.workers:
            name, node = self.rng.choice(list(self.workers.items()))
            network.kill(node)
            mend = functools.partial(self.start_worker, name)
        elif fault in ("coordinator", "device"):
            self.work[
                name
            ].save()  # dying just before this costs a remainder, and so the calm run's very bits
            network.kill(node)
            mend = (
                self.start_coordinator
                if fault == "coordinator"
                else functools.partial(self.start_device, name)
            )
        elif fault == "broker":
            mend = network.stop_broker()
        elif fault == "pause":
            network.tell(node, Paused("it is too hot"))
            mend = functools.partial(network.tell, node, Paused(None))
        else:
            network.disconnect(node)
            mend = functools.partial(network.connect, node)
        self.live(self.rng.choice([0, 20, 200]), self.rng.choice([0.1, 5, 100]))
        mend()

    def live(self, events, seconds):
        countdown = iter(range(events, -1, -1))
        self.network.run(
            lambda: not next(countdown) or self.coordinator.finished, self.network.now_s + seconds
        )


@pytest.fixture(scope="module")
def small_task(tmp_path_factory):
    return write_task(tmp_path_factory.mktemp("storm"), devices=DEVICES, rounds=ROUNDS)


def weather(task, seed, folder):
    storm = Storm(task, seed, folder)
    for _ in range(storm.rng.randrange(1, 12)):
        storm.live(storm.rng.randrange(120), 60)
        if not storm.coordinator.finished:
            storm.strike()
    storm.run()

    history = RunFolder(folder / "run").history()
    assert [record.round for record in history] == list(range(1, ROUNDS + 1)) == sorted(storm.commits)[1:]
    assert storm.training.checkpoint.updates == sum(record.updates for record in history)
    if not storm.marking:
        assert storm.weights.tobytes() == calm_model(task, storm.chunked)
        return
    for record in history:
        before, after = (storm.commits[record.round - n] for n in (1, 0))
        counted = np.rint((after.state.weights - before.state.weights)[:DEVICES] * record.updates)
        assert counted.tolist() == [
            after.accepted_rounds.get(f"d{n}") == record.round for n in range(DEVICES)
        ]
        assert counted.sum() == record.updates


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(50, 1000, 50))]
)
def test_fifty_schedules(small_task, tmp_path, monkeypatch, first):
    monkeypatch.setattr("os.fsync", lambda _descriptor: None)  # no power is cut here
    for seed in range(first, first + 50):
        monkeypatch.setattr("os.urandom", random.Random(seed).randbytes)
        try:
            weather(small_task, seed, tmp_path / str(seed))
        except Exception as error:
            error.add_note(f"The schedule's seed is {seed}.")
            raise
