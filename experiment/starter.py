"""A commented task that runs as it is, for a new user to turn into their own."""

import os
import shutil
from pathlib import Path

import numpy as np

from ..foundation import FedlingError

DEVICES = 8
ROWS = 240
# Made-up readings of a machine in three conditions: temperature, vibration, speed and current.
_CONDITIONS = {
    "healthy": (58, 2.0, 1480, 9.0),
    "worn": (64, 3.6, 1470, 9.6),
    "overloaded": (72, 2.6, 1435, 11.5),
}
_NOISE = np.array([4.0, 0.55, 16.0, 0.8])


def init(folder: str | os.PathLike[str]) -> Path:
    """Write `task.toml`, `model.py` and sample data into `folder`, and return the task's path."""
    folder = Path(folder)
    if taken := [name for name in ("task.toml", "model.py", "train", "test.csv") if (folder / name).exists()]:
        raise FedlingError(f"{folder / taken[0]} exists already. Choose a new folder.")
    (folder / "train").mkdir(parents=True)
    for name in ("task.toml", "model.py"):
        shutil.copyfile(Path(__file__).with_name(f"starter.{name}.txt"), folder / name)
    rng = np.random.default_rng(0)
    for device in range(1, DEVICES + 1):
        _write_readings(folder / "train" / f"pi-{device}.csv", rng.dirichlet(np.ones(3)), rng)
    _write_readings(folder / "test.csv", np.full(3, 1 / 3), rng)
    return folder / "task.toml"


def _write_readings(path: Path, shares: np.ndarray, rng: np.random.Generator) -> None:
    lines = ["temperature,vibration,speed,current,condition"]
    for condition in rng.choice(list(_CONDITIONS), ROWS, p=shares):
        readings = rng.normal(_CONDITIONS[condition], _NOISE)
        lines.append(",".join([*(f"{value:.2f}" for value in readings), condition]))
    path.write_text("\n".join(lines) + "\n")
