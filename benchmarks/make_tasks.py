"""Write the benchmark tasks, with their data, from the public data sets that docs/benchmarks.md lists.

python benchmarks/make_tasks.py DATA OUT
"""

import gzip
import json
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from fedling.firmware_sim import demo_task

WINDOW_ROWS = 30
MAX_REMAINING_CYCLES = 125
INFORMATIVE_SENSORS = [2, 3, 4, 7, 8, 9, 11, 12, 13, 14, 15, 17, 20, 21]  # the others are constant in FD001


def motionsense(data: Path, out: Path) -> None:
    windows = np.load(data / "motionsense" / "windows.npz")
    x, y, test = windows["x"].astype(np.float32), windows["y"], windows["is_test"].astype(bool)
    np.savez(out / "train.npz", x=x[~test], y=y[~test], user=windows["subject"][~test])
    np.savez(out / "test.npz", x=x[test], y=y[test])


def shakespeare(data: Path, out: Path) -> None:
    """Roles of 100 words or more are devices, less every 25th speech. Smaller roles are the public text."""
    roles: dict[str, list[str]] = defaultdict(list)
    with gzip.open(data / "shakespeare" / "plays.jsonl.gz", "rt", encoding="utf-8") as lines:
        for speech in map(json.loads, lines):
            roles[f"{speech['play']} {speech['speaker']}"].append(speech["text"])
    public, test, count = [], [], 0
    for part in ("train", "test_by_role"):
        (out / part).mkdir(exist_ok=True)
    for number, (_, speeches) in enumerate(sorted(roles.items())):
        if len(" ".join(speeches).split()) < 100:
            public += speeches
            continue
        kept, first = speeches[:1], len(test)
        for speech in speeches[1:]:
            count += 1
            (kept if count % 25 else test).append(speech)
        (out / "train" / f"role-{number:04}.txt").write_text("\n".join(kept), "utf-8")
        if test[first:]:
            (out / "test_by_role" / f"role-{number:04}.txt").write_text("\n".join(test[first:]), "utf-8")
    (out / "public.txt").write_text("\n".join(public), "utf-8")
    (out / "test.txt").write_text("\n".join(test), "utf-8")


def mnist_writers(data: Path, out: Path) -> None:
    digits = np.load(data / "mnist_writers" / "mnist_writers.npz")
    x, y, test = digits["x"].astype(np.float32) / 255, digits["y"], digits["is_test"].astype(bool)
    np.savez(out / "train.npz", x=x[~test], y=y[~test], user=digits["writer"][~test])
    np.savez(out / "test.npz", x=x[test], y=y[test])


def cmapss(data: Path, out: Path) -> None:
    """Every window of each engine, with its remaining life capped as usual and as a share of the cap."""
    final_life = {"train": np.zeros(100), "test": np.loadtxt(data / "cmapss" / "RUL_FD001.txt")}
    for part, lives in final_life.items():
        table = np.loadtxt(data / "cmapss" / f"{part}_FD001.txt", np.float32)
        x, y, user = [], [], []
        for engine, life in enumerate(lives, 1):
            rows = table[table[:, 0] == engine][:, [4 + sensor for sensor in INFORMATIVE_SENSORS]]
            for end in range(WINDOW_ROWS, len(rows) + 1):
                x.append(rows[end - WINDOW_ROWS : end])
                y.append(min(life + len(rows) - end, MAX_REMAINING_CYCLES) / MAX_REMAINING_CYCLES)
                user.append(engine)
        np.savez(out / f"{part}.npz", x=x, y=np.array(y, np.float32), user=user)


def main(data: Path, out: Path) -> None:
    for write in (motionsense, shakespeare, mnist_writers, cmapss):
        folder = out / write.__name__
        folder.mkdir(parents=True, exist_ok=True)
        write(data, folder)
        shutil.copyfile(Path(__file__).with_name(f"{write.__name__}.toml"), folder / "task.toml")
    for name in ("keyboard", "activity"):
        demo_task(name, out / name)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
