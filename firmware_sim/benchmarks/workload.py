"""What Fedling and Flower are each given for the cost of a round: the same files, settings and gate."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .gated_coordinator import RoundGate
from .processes import ProcessGroup, scratch_group

DEVICES = 2
ROWS, FEATURES, CLASSES = 600, 784, 10  # the size of one MNIST client of McMahan et al. (2017)
BATCH_SIZE, LOCAL_EPOCHS, LEARNING_RATE = 32, 1, 0.05


@dataclass(frozen=True)
class Workload:
    """The data, rounds and processes of one system's run in the benchmark of a round's cost."""

    data: list[Path]
    rounds: int
    gate: RoundGate
    group: ProcessGroup
    resources: ExitStack  # which outlast the processes


@contextmanager
def open_workload(rounds: int) -> Iterator[Workload]:
    with ExitStack() as resources, RoundGate() as gate, scratch_group() as group:
        yield Workload(_write_data(group.folder / "train"), rounds, gate, group, resources)


def _write_data(folder: Path) -> list[Path]:
    """Noisy copies of one pattern for each class. It can be learnt, so updates compress as real ones do."""
    rng = np.random.default_rng(0)
    patterns = rng.random((CLASSES, FEATURES), np.float32) < 0.2
    paths = [folder / f"device-{index}.npz" for index in range(DEVICES)]
    folder.mkdir()
    for path in paths:
        y = rng.integers(0, CLASSES, ROWS, np.int32)
        np.savez(path, x=patterns[y] * rng.random((ROWS, FEATURES), np.float32), y=y)
    return paths
