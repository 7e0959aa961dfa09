"""Small tasks, and fleets in memory whose every node and message a test can reach."""

import random

import numpy as np

from fedling.coordinator import Coordinator, Training
from fedling.edge_client import Device, LocalWork
from fedling.experiment import Prepared, load_task, prepare
from fedling.firmware_sim.virtual_network import IN_MEMORY, VirtualNetwork
from fedling.models.data import device_sources
from fedling.protocol import Identity, Keys

FEATURES, CLASSES = 12, 3


def labelled_rows(rows, rng):
    x = rng.standard_normal((rows, FEATURES)).astype(np.float32)
    return {"x": x, "y": (x @ np.random.default_rng(99).standard_normal((FEATURES, CLASSES))).argmax(axis=1)}


def write_task(folder, devices=4, rounds=6, extra=""):
    rng = np.random.default_rng(0)
    (folder / "train").mkdir(parents=True)
    for index in range(devices):
        np.savez(folder / "train" / f"d{index}.npz", **labelled_rows(70 + 9 * index, rng))
    np.savez(folder / "test.npz", **labelled_rows(400, rng))
    (folder / "task.toml").write_text(
        '[model]\nsource = "mlp"\nsize = 0.5\n[data]\ntrain = "train"\ntest = "test.npz"\n'
        f"[training]\nrounds = {rounds}\ndevices_per_round = {devices}\nlearning_rate = 0.2\n{extra}"
    )
    return folder / "task.toml"


class Fleet:
    def __init__(self, task, route=None, folder=None, **changes):
        self.prepared = task if isinstance(task, Prepared) else prepare(load_task(task, **changes))
        self.sources = device_sources(self.prepared.task.data, 0)
        self.network = VirtualNetwork(route)
        self.records, self.devices, self.work = [], {}, {}
        self._folder, self._keys = folder, Keys.generate()
        self.start_coordinator()
        for name in self.sources:
            self.start_device(name)

    def start_coordinator(self):
        process = self.prepared.task.process()
        self.training = Training(self.prepared, process, self._folder, {}, self.records.append)
        self.coordinator = Coordinator(
            self.training,
            Identity("@coordinator", self._keys, IN_MEMORY),
            self.prepared.task.training.wait_for_devices or len(self.sources),
        )
        self.network.connect(self.coordinator)

    def start_device(self, name, work=None, keys=None):
        self.work[name] = work or LocalWork(name, self.sources[name])
        self.devices[name] = Device(
            self.work[name], Identity(name, keys or Keys.generate(), IN_MEMORY), rng=random.Random(name)
        )
        self.network.connect(self.devices[name])

    def run(self, rounds=None):
        def reached():
            return self.coordinator.finished or len(self.records) == rounds

        self.network.run(reached, self.network.now_s + 100_000)
        assert reached(), "the fleet stalled"
        return self

    @property
    def weights(self):
        return self.training.checkpoint.state.model.weights

    @property
    def accuracy(self):
        return self.training.recorder.last.metrics["accuracy"]
