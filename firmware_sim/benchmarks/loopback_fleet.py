"""An enrolled fleet on loopback, behind Mosquitto with mutual TLS, and made-up tasks for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...coordinator import Fleet
from ...coordinator.fleet.mosquitto import find_mosquitto
from ...experiment import export
from ...protocol import Broker
from .processes import FEDLING, Child, ProcessGroup, free_ports, listens, scratch_group

LARGE, TINY = (784, 1.0), (8, 0.05)  # the features and size of the zoo's MLP: 199,210 and 310 parameters


@dataclass(frozen=True)
class LoopbackFleet:
    """An enrolled fleet in a scratch folder, with the processes that a benchmark starts for it."""

    folder: Path
    fleet: Fleet
    group: ProcessGroup

    def identity(self, number: int) -> Path:
        return self.fleet.path / "identities" / f"device-{number}.json"

    def start_device(self, number: int) -> Child:
        return self.group.start_device(f"device-{number}", identity=self.identity(number), data="data.npz")


@contextmanager
def loopback(devices: int) -> Iterator[LoopbackFleet]:
    """Its broker runs for the length of the block."""
    find_mosquitto()
    with scratch_group() as group:
        (port,) = free_ports(1)
        fleet = Fleet.create(group.folder / "fleet", Broker("127.0.0.1", port))
        fleet.enroll(fleet.numbered("device-", devices))
        group.start("broker", [*FEDLING, "broker", "--fleet", fleet.path])
        group.wait_for(lambda: listens(port), "the broker's start")
        yield LoopbackFleet(group.folder, fleet, group)


def write_task(folder: Path, model: tuple[int, float], rows: int, **training: float) -> int:
    """And its data and bundle. Returns the model's parameters."""
    (features, size), rng = model, np.random.default_rng(0)
    patterns, y = rng.random((10, features)) < 0.2, np.arange(rows) % 10
    np.savez(folder / "data.npz", x=(patterns[y] * rng.random((rows, features))).astype(np.float32), y=y)
    keys = "".join(f"{key} = {value}\n" for key, value in (training | {"deliver_every": 0}).items())
    (folder / "task.toml").write_text(
        f'[model]\nsource = "mlp"\nsize = {size}\n[data]\ntest = "data.npz"\n[training]\n{keys}'
    )
    return export(folder, folder / "model.fedling").bundle.parameters
