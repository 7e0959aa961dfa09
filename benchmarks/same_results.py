"""Checks that a change leaves the results of small seeded tasks alone.

python benchmarks/same_results.py --out before.json          # before the change
python benchmarks/same_results.py --against before.json      # after it; name tasks to run only those

A task's result is its summary, with the model's hash and the MQTT bytes, and every line of its history.
Hashes depend on the processor, so make both runs on one machine.

All figures must be equal, but for the history's `format`, `elapsed_s` where it is real time, and the bytes
of encrypted sums, which may differ by 1% as ciphertexts are random and compressed.

Differential privacy draws from the operating system, so tasks with `epsilon` run on seeded draws instead.
Their results also change if Fedling makes two draws of the same size in another order.
"""

import argparse
import collections
import contextlib
import hashlib
import json
import logging
import math
import os
import random
import runpy
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from fedling.experiment import init, load_task
from fedling.firmware_sim import simulate

EXAMPLES = Path(__file__).parent.parent / "examples"
SHOWN_DIFFERENCES = 12
ENCRYPTED_BYTES_TOLERANCE = 0.01  # runs of one commit differ by about 0.1%

Tables = dict[str, dict[str, Any]]

BASE_TASK = """
[model]
source = "model.keras"

[data]
train = "train"
label = "condition"
standardize = true

[training]
rounds = 6
devices_per_round = 4
learning_rate = 0.1
"""
TESTED = {"test": "test.csv"}
HELD_OUT = {"holdout": 0.2}
MANY = HELD_OUT | {"train": "test.csv", "split": "iid", "devices": 80}
SLOW = {"learning_rate": 1e-5}  # for features that are not scaled
MASKED = {"secure_aggregation": True}
FAULTY = {
    "hardware": ["pi-zero-2", "pi-4"],
    "links": ["nb-iot", "lte-m", "wi-fi"],
    "lost_messages": 0.05,
    "crashes": 0.2,
    "stragglers": 0.2,
}

# Changes to BASE_TASK, which trains on the starter's eight pumps.
PUMP_TASKS: dict[str, Tables] = {
    "plain": {"data": TESTED},
    "unscaled": {"data": TESTED | {"standardize": False}, "training": SLOW},
    "held_out": {"data": HELD_OUT, "training": {"evaluate_every": 2, "deliver_every": 3}},
    "float32": {"data": TESTED, "compression": {"preset": "none"}, "training": {"proximal": 0.1}},
    "rarely_drawn": {"data": TESTED, "training": {"devices_per_round": 2, "server_optimizer": "yogi"}},
    "agnostic": {"data": HELD_OUT, "training": {"weighting": "agnostic"}},
    "masked": {"data": HELD_OUT, "privacy": MASKED},
    "shared_noise": {"data": TESTED, "privacy": MASKED | {"epsilon": 8}},
    "central_noise": {"data": TESTED, "privacy": {"epsilon": 8}},
    "local_noise": {"data": TESTED, "privacy": {"epsilon": 8, "noise": "local"}},
    "encrypted": {"data": TESTED, "training": {"rounds": 3}, "privacy": {"key_holder": "pi-1"}},
    "buffered": {
        "data": TESTED,
        "training": {"buffer": 3, "devices_per_round": 6},
        "simulation": {"hardware": ["pi-zero-2", "pi-4"], "links": ["lte-m", "wi-fi"], "speed_range": 4},
    },
    "buffered_at_once": {"data": HELD_OUT, "training": {"buffer": 2, "deliver_every": 4}},
    "buffered_faulty": {"data": HELD_OUT, "training": {"buffer": 3, "deadline_s": 6}, "simulation": FAULTY},
    "large_cohort": {"data": MANY, "training": {"rounds": 2, "devices_per_round": 70}},
    "large_faulty": {"data": MANY, "training": {"rounds": 2, "devices_per_round": 70}, "simulation": FAULTY},
    "noisy_scores": {"data": HELD_OUT | {"standardize": False}, "privacy": {"epsilon": 8}, "training": SLOW},
    "clustered_faulty": {"data": HELD_OUT, "training": {"clusters": "hardware"}, "simulation": FAULTY},
    "clustered": {"data": HELD_OUT, "training": {"clusters": "data", "cluster_count": 2}},
    "round_budget": {"data": TESTED, "compression": {"round_budget_bytes": 4_500, "coarseness": 0.01}},
    "day_budget": {"data": TESTED, "training": {"rounds": 10}, "compression": {"day_budget_bytes": 7_500}},
    "faulty": {"data": HELD_OUT, "training": {"quorum": 0.9, "deadline_s": 6}, "simulation": FAULTY},
    "faulty_masked": {
        "data": HELD_OUT,
        "training": {"devices_per_round": 6, "quorum": 0.8, "deadline_s": 6},
        "privacy": MASKED,
        "simulation": FAULTY | {"links": ["lte-m", "wi-fi"], "crashes": 0.05},
    },
    "wait_for": {
        "data": TESTED,
        "training": {"devices_per_round": 6, "wait_for": 0.6},
        "simulation": {"hardware": "pi-4", "links": ["lte-m", "wi-fi"], "speed_range": 4},
    },
    "attacked": {
        "data": TESTED,
        "training": {"rounds": 10, "devices_per_round": 8},
        "aggregation": {"rule": "foolsgold_krum"},
        "simulation": {"attack": "sign_flip", "attackers": 0.25, "attack_strength": 5},
    },
    "local_layers": {"data": HELD_OUT, "training": {"local_layers": ["head"]}},
    "dropout": {"data": TESTED, "compression": {"dropout": 0.25}},
    "no_wire": {"data": HELD_OUT, "simulation": {"wire": False}},
    "no_wire_masked": {"data": HELD_OUT, "privacy": MASKED, "simulation": {"wire": False}},
    "own_algorithm": {"data": HELD_OUT, "training": {"algorithm": "q_fair.py:q_fair"}},
    "gossip": {
        "data": TESTED,
        "topology": {"kind": "gossip"},
        "gossip": {"lost_peers": 0.2, "brokers": 2, "lost_brokers": 1},
    },
    "resumed": {"data": TESTED, "training": {"server_optimizer": "adam"}},
}
# The example that each runs, and its [simulation].
PARTY_TASKS = {
    "vertical": ("vertical", {}),
    "vertical_faulty": ("vertical", {"lost_messages": 0.05, "crashes": 0.3}),
    "transfer": ("transfer", {}),
}
STOPPED_AFTER_ROUND = {"resumed": 3}


def write_inputs(folder: Path) -> None:
    import keras

    init(folder).write_text(BASE_TASK)
    # A .keras file is exported once and cached, where a function would be exported for each task.
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(32, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(3, "softmax", name="head")])
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    model.save(folder / "model.keras")
    shutil.copy(EXAMPLES / "own_algorithm/q_fair.py", folder)
    for name in ("vertical", "transfer"):
        shutil.copytree(EXAMPLES / name, folder / name)
    runpy.run_path(str(folder / "vertical/make_tables.py"))


@contextlib.contextmanager
def seeded_system_randomness() -> Iterator[None]:
    """Each size of draw has its own stream, so that a new key or nonce does not shift the noise."""
    counts, urandom, default_rng = collections.Counter(), os.urandom, np.random.default_rng
    shuffler = random.Random(0)

    def seeded_shuffle(_: random.SystemRandom, items: list[Any]) -> None:
        items.sort(key=str)  # they may come from a set, whose order differs between processes
        shuffler.shuffle(items)

    def seeded_urandom(size: int) -> bytes:
        if not sys._getframe(1).f_globals["__name__"].startswith("fedling."):
            return urandom(size)  # what libraries draw depends on which tasks ran before
        counts[size] += 1
        return hashlib.shake_128(f"{size} {counts[size]}".encode()).digest(size)

    def seeded_rng(seed: Any = None) -> np.random.Generator:
        if seed is None:
            counts["generators"] += 1
            seed = counts["generators"]
        return default_rng(seed)

    with (
        mock.patch("os.urandom", seeded_urandom),
        mock.patch("numpy.random.default_rng", seeded_rng),
        mock.patch("random.SystemRandom.shuffle", seeded_shuffle),
    ):
        yield


def run(name: str, folder: Path) -> dict[str, Any]:
    changes, out = PUMP_TASKS.get(name, {}), folder / "runs" / name
    if name in PARTY_TASKS:
        example, simulation = PARTY_TASKS[name]
        task = load_task(folder / example, training={"rounds": 3}, simulation=simulation)
    else:
        task = load_task(folder, **changes)
    noisy = "epsilon" in changes.get("privacy", {})
    with seeded_system_randomness() if noisy else contextlib.nullcontext():
        if name in STOPPED_AFTER_ROUND:
            simulate(task, out, on_round=lambda record: record.round == STOPPED_AFTER_ROUND[name], cores=1)
        simulate(task, out, cores=1)
    summary = json.loads((out / "summary.json").read_text())
    history = [json.loads(line) for line in (out / "history.jsonl").read_text().splitlines()]
    for record in history:
        record.pop("format", None)
    if "gossip" in changes or changes.get("simulation", {}).get("wire") is False:
        for record in (summary, *history):
            del record["elapsed_s"]  # real time here, and virtual time in every other simulation
    return {"summary": summary, "history": history}


def figures(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf of a JSON value, under a path such as `history.2.bytes.up`."""
    if value and isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from figures(inner, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def differences(name: str, before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    encrypted = "key_holder" in PUMP_TASKS.get(name, {}).get("privacy", {})

    def agree(path: str, was: Any, now: Any) -> bool:
        if encrypted and ".bytes." in path and isinstance(was, int) and isinstance(now, int):
            return math.isclose(was, now, rel_tol=ENCRYPTED_BYTES_TOLERANCE)
        return was == now

    old, new = dict(figures(before)), dict(figures(after))
    pairs = {path: (old.get(path, "absent"), new.get(path, "absent")) for path in old | new}
    return [f"{path}: {was} -> {now}" for path, (was, now) in pairs.items() if not agree(path, was, now)]


def main() -> None:
    names = [*PUMP_TASKS, *PARTY_TASKS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"by default all: {', '.join(names)}")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the results here")
    parser.add_argument("--against", type=Path, metavar="FILE", help="compare them with an earlier --out")
    options = parser.parse_args()
    chosen = options.tasks or names
    if not (options.out or options.against):
        parser.error("give --out, --against or both")
    if unknown := [name for name in chosen if name not in names]:
        parser.error(f"there is no task called {unknown[0]}. Choose from {', '.join(names)}")
    earlier = json.loads(options.against.read_text()) if options.against else None

    logging.getLogger("fedling").setLevel(logging.CRITICAL)  # the modelled faults would fill the screen
    results, changed = {}, []
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, XDG_CACHE_HOME=scratch):
        write_inputs(folder := Path(scratch) / "tasks")
        for name in chosen:
            began_s = time.monotonic()
            results[name] = run(name, folder)
            summary = results[name]["summary"]
            print(
                f"{name:16} {summary['model_hash']:16} {summary['bytes']['up']:>11,} up "
                f"{summary['bytes']['down']:>11,} down {time.monotonic() - began_s:5.1f} s",
                flush=True,
            )
            if earlier is not None and (found := differences(name, earlier.get(name, {}), results[name])):
                changed.append(name)
                print(f"  {len(found)} figures differ", *found[:SHOWN_DIFFERENCES], sep="\n    ")
    if options.out:
        options.out.write_text(json.dumps(results, indent=1) + "\n")
    if changed:
        sys.exit(f"Results differ from {options.against}: {', '.join(changed)}")
    if options.against:
        print(f"All results match {options.against}.")


if __name__ == "__main__":
    main()
