"""A commented task that runs as it is, for a new user to turn into their own."""

import shlex
import shutil
from pathlib import Path

import numpy as np

from ...foundation import FedlingError, PathLike, did_you_mean
from .keyboard import write_keyboard

DEVICES = 8
ROWS = 240
# Made-up readings of a machine in three conditions: temperature, vibration, speed and current.
_CONDITIONS = {
    "healthy": (58, 2.0, 1480, 9.0),
    "worn": (64, 3.6, 1470, 9.6),
    "overloaded": (72, 2.6, 1435, 11.5),
}
_NOISE = np.array([4.0, 0.55, 16.0, 0.8])


def init(folder: PathLike, template: str = "table") -> Path:
    """Write the task and sample data of a "table" or a "keyboard" into `folder`. Returns the task's path."""
    if template not in _TEMPLATES:
        raise FedlingError(f"There is no template called {template!r}. {did_you_mean(template, _TEMPLATES)}")
    folder, (write, names) = Path(folder), _TEMPLATES[template]
    if taken := [name for name in ("task.toml", "train", *names) if (folder / name).exists()]:
        raise FedlingError(f"{folder / taken[0]} exists already. Choose a new folder.")
    (folder / "train").mkdir(parents=True)
    write(folder)
    return folder / "task.toml"


def next_steps(task: Path, template: str) -> str:
    def command(*words: object) -> str:
        return "  " + shlex.join(["fedling", *map(str, words)])

    run = task.parent / "run"
    simulate = command("simulate", task, "--out", run)
    if template == "table":
        return f"Wrote {task}, model.py and sample data. Next:\n{simulate}"
    lines = (
        f"Wrote {task} and sample text. Next:",
        simulate,
        command("keyboard", run),
        "On a real fleet, enrol keyboards so that they refuse any round without secure aggregation:",
        command("fleet", "enroll", "FLEET", "NAME", "--require-secure-aggregation"),
    )
    return "\n".join(lines)


def _write_table(folder: Path) -> None:
    for name in ("task.toml", "model.py"):
        shutil.copyfile(Path(__file__).with_name(f"starter.{name}.txt"), folder / name)
    rng = np.random.default_rng(0)
    for device in range(1, DEVICES + 1):
        _write_readings(folder / "train" / f"pi-{device}.csv", rng.dirichlet(np.ones(3)), rng)
    _write_readings(folder / "test.csv", np.full(3, 1 / 3), rng)


def _write_readings(path: Path, shares: np.ndarray, rng: np.random.Generator) -> None:
    lines = ["temperature,vibration,speed,current,condition"]
    for condition in rng.choice(list(_CONDITIONS), ROWS, p=shares):
        readings = rng.normal(_CONDITIONS[condition], _NOISE)
        lines.append(",".join([*(f"{value:.2f}" for value in readings), condition]))
    path.write_text("\n".join(lines) + "\n")


_TEMPLATES = {
    "table": (_write_table, ("model.py", "test.csv")),
    "keyboard": (write_keyboard, ("public.txt", "test.txt")),
}
