"""Makes the files that a release leaves with its users, which every later version must open and resume.

python tests/released/make.py 0.2.0

Run it once, on the commit that is released, and never change what it wrote. It needs Mosquitto. All data is
generated, and the keys in the folder protect nothing.
"""

import argparse
import contextlib
import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from fedling.coordinator import embedded_broker, serve
from fedling.edge_client import LocalModel
from fedling.experiment import export, load_task
from fedling.firmware_sim import simulate
from fedling.models import TfliteModel

FEDLING = Path(sys.executable).with_name("fedling")
PATIENCE_S = 120
CERTIFICATE_DAYS = 36_500
STORED_PORT = 8883

# The tests expect the values and the tasks below in the folder of every release.
STOPPED_AT, ROUNDS = 3, 5
ROWS, ADDED_ROWS = 30, 5  # at each device; added by the application on pi-3
CENTRES = {"healthy": (58, 2.0, 9.0), "overloaded": (72, 2.6, 11.5), "worn": (64, 3.6, 9.6)}
DEVIATIONS = (4.0, 0.55, 0.8)
DEVICES = ("pi-1", "pi-2", "pi-3")
METERS = ("meter-1", "meter-2")
METER_FLOOR = ("--require-epsilon", 8)

PUMPS = {
    "model": {"source": "../model.keras"},
    "data": {"train": "../train", "test": "../test.csv", "label": "condition", "standardize": True},
    "training": {"rounds": ROUNDS, "devices_per_round": 6, "learning_rate": 0.2},
}
HELD_OUT = {"test": None, "holdout": 0.2}
ADAM = {"server_optimizer": "adam", "server_learning_rate": 0.05}
# Changes to PUMPS. Each task has a folder of this name, with its run and its devices' state.
SIMULATED = {
    "attacked": {
        "aggregation": {"rule": "multi_krum"},
        "simulation": {"attack": "scale", "attackers": 0.17},
    },
    "central-noise": {"privacy": {"epsilon": 7}, "training": {"devices_per_round": 4}},
    "clustered": {"data": HELD_OUT, "training": {"clusters": "data", "cluster_count": 2}},
    "gossip": {"topology": {"kind": "gossip"}, "gossip": {"closing_rounds": 0}},
    "masked": {"privacy": {"secure_aggregation": True}},
    "rolled-back": {"compression": {"day_budget_bytes": 100_000}},
}
SERVED = {
    "enrolled": {"training": ADAM | {"devices_per_round": 3, "wait_for_devices": 3}},
    # No rounding and one batch a round, so that its next rounds follow from the stored state alone.
    "loopback": {
        "data": HELD_OUT,
        "training": ADAM | {"devices_per_round": 3, "wait_for_devices": 3, "local_layers": ["head"]},
        "compression": {"preset": "none"},
        "aggregation": {"rule": "mean"},
    },
    "local-noise": {
        "training": {"devices_per_round": 2, "wait_for_devices": 2},
        "privacy": {"epsilon": 7, "noise": "local"},
    },
    "peers": {
        "topology": {"kind": "gossip"},
        "gossip": {"closing_rounds": 0},
        "training": {"wait_for_devices": 3},
    },
}
VERTICAL = {
    "model": {"source": "head.keras"},
    "data": {"label": "defaulted"},
    "training": {"rounds": ROUNDS, "learning_rate": 0.02, "batch_size": 16},
    "topology": {"kind": "vertical"},
    "parties": {"host": "bank", "predict": "applicants.csv"},
    "parties.tables": {"bank": "bank.csv", "shop": "shop.csv"},
}
# Fedling never reads these again, and writes them anew whenever a run ends.
LEFT_OUT = ("report.html", "model.keras", "*.tflite")


def fedling(*arguments):
    """Runs a command to its end, and returns what it printed."""
    command = [FEDLING, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextlib.contextmanager
def running(*commands):
    """Commands in the background, for the length of the block. It yields a way to wait for their success."""
    processes = [subprocess.Popen([FEDLING, *map(str, command)]) for command in commands]

    def wait():
        assert [process.wait(PATIENCE_S) for process in processes] == [0] * len(processes)

    try:
        yield wait
    finally:
        for process in processes:
            process.terminate()
            process.wait()


def move_broker(root, port):
    """A fleet's files name its broker's port, and only a free one will do."""
    for file in (root / "fleet").rglob("*"):
        if file.suffix in (".json", ".conf"):
            file.write_text(re.sub(r'("port": ?|listener )\d+', rf"\g<1>{port}", file.read_text()))


def listens(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


@contextlib.contextmanager
def fleet_broker(root):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    move_broker(root, address[1])
    with running(["broker", "--fleet", root / "fleet"]):
        deadline_s = time.monotonic() + PATIENCE_S
        while not listens(address):
            assert time.monotonic() < deadline_s, "the fleet's broker did not start"
            time.sleep(0.05)
        yield


def devices(root, task, names, broker=None):
    """The commands of a task's devices: on loopback with a `broker`, and otherwise enrolled."""
    for name in names:
        who = ["--identity", root / f"fleet/identities/{name}.json"]
        data = root / task / "readings" / name
        yield [
            *("device", "--once", "--wait", "--require", "nothing", "--state", root / task / "state" / name),
            *("--data", data if data.exists() else root / f"train/pi-{name[-1]}.csv"),
            *(("--broker", broker, "--name", name) if broker else who),
        ]


def peers(root, broker):
    for name in DEVICES:
        yield [
            *("peer", root / "peers", "--name", name, "--out", root / "peers" / name, "--require", "nothing"),
            *("--bundle", root / "model.bundle", "--broker", broker),
        ]


def resume_on_loopback(root):
    folder = root / "loopback"
    with embedded_broker() as broker, running(*devices(root, "loopback", DEVICES, broker)) as wait:
        fedling(
            "serve", folder, "--out", folder / "run", "--bundle", root / "model.bundle", "--broker", broker
        )
        wait()


def predictions_on_devices(root, task, rows):
    states = sorted((root / task / "state").iterdir())
    return {state.name: LocalModel(state).predict(rows)[0].tolist() for state in states}


def write_task(folder, tables, changes):
    lines = []
    for table in tables | changes:
        keys = tables.get(table, {}) | changes.get(table, {})
        lines += [f"[{table}]", *(f"{k} = {json.dumps(v)}" for k, v in keys.items() if v is not None), ""]
    folder.mkdir(exist_ok=True)
    (folder / "task.toml").write_text("\n".join(lines))


def write_table(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in (header, *rows)))


def readings(rng, count):
    labels = rng.choice(list(CENTRES), count).tolist()
    return rng.normal([CENTRES[label] for label in labels], DEVIATIONS).round(2), labels


def write_inputs(root, rng):
    import keras

    for name in ("test", *(f"train/pi-{number}" for number in range(1, 7))):
        rows = ((*x, label) for x, label in zip(*readings(rng, ROWS), strict=True))
        write_table(root / f"{name}.csv", ("temperature", "vibration", "current", "condition"), rows)
    for name, changes in (SIMULATED | SERVED).items():
        write_task(root / name, PUMPS, changes)
    keras.utils.set_random_seed(0)
    layers = keras.Input((3,)), keras.layers.Dense(12, "tanh"), keras.layers.Dense(3, "softmax", name="head")
    model = keras.Sequential(layers)
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    model.save(root / "model.keras")
    export(root / "enrolled", root / "model.bundle")

    folder, (income, returns) = root / "vertical", rng.normal(4, 1, (2, 130)).round(2)
    write_task(folder, VERTICAL, {})
    bank = [(id, income[id], "yes" if returns[id] > income[id] else "no") for id in range(120)]
    write_table(folder / "bank.csv", ("id", "income", "defaulted"), bank)
    write_table(folder / "applicants.csv", ("id", "income"), ((id, income[id]) for id in range(120, 130)))
    write_table(folder / "shop.csv", ("id", "returns"), enumerate(returns))
    head = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1, "sigmoid")])
    head.compile(loss="binary_crossentropy", metrics=["accuracy"])
    head.save(folder / "head.keras")


def stop(record):
    return record.round == STOPPED_AT


def make_simulated_runs(root):
    for name in SIMULATED:
        simulate(root / name, root / name / "run", on_round=stop, cores=1)
    fedling("rollback", root / "rolled-back/run", STOPPED_AT - 1)
    simulate(load_task(root / "vertical", training={"rounds": STOPPED_AT}), root / "vertical/run")


def make_served_runs(root, rng):
    def serve_until_stopped(task, names, broker=None):
        where = {"broker": broker} if broker else {"fleet": root / "fleet"}
        with running(*devices(root, task, names, broker)) as wait:
            serve(root / task, root / task / "run", bundle=bundle, on_round=stop, wait=True, **where)
            wait()

    fleet, bundle, lasting = root / "fleet", root / "model.bundle", ("--days", CERTIFICATE_DAYS)
    fedling("fleet", "init", fleet, *lasting)
    fedling("fleet", "enroll", fleet, *DEVICES, "stolen", "--workers", 1, *lasting)
    fedling("fleet", "enroll", fleet, *METERS, *METER_FLOOR, *lasting)
    fedling("fleet", "enroll", fleet, "phone", "--require-secure-aggregation", "--min-summed", 4, *lasting)
    fedling("fleet", "revoke", fleet, "stolen")
    (data := root / "enrolled/readings/pi-3").mkdir(parents=True)
    shutil.copy2(root / "train/pi-3.csv", data)
    with fleet_broker(root):
        serve_until_stopped("enrolled", DEVICES)
        serve_until_stopped("local-noise", METERS)
    move_broker(root, STORED_PORT)
    LocalModel(root / "enrolled/state/pi-3", data).add_examples(*readings(rng, ADDED_ROWS))

    with embedded_broker() as broker:
        serve_until_stopped("loopback", DEVICES, broker)
    shorter = {"training": SERVED["peers"]["training"] | {"rounds": STOPPED_AT}}
    write_task(root / "peers", PUMPS, SERVED["peers"] | shorter)
    with embedded_broker() as broker, running(*peers(root, broker)) as wait:
        wait()
    write_task(root / "peers", PUMPS, SERVED["peers"])


def record(root, rng):
    """What this release predicts for a few rows, and what it predicts once it has resumed a run itself."""
    rows = readings(rng, 4)[0].tolist()
    resume_on_loopback(resumed := shutil.copytree(root, root.with_name("resumed")))
    return {
        "rows": rows,
        "model.tflite": TfliteModel(root / "model.tflite").predict(np.array(rows))[0].tolist(),
        "devices": {
            task: predictions_on_devices(root, task, rows) for task in ("enrolled", "loopback", "local-noise")
        },
        "loopback devices after resuming": predictions_on_devices(resumed, "loopback", rows),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", help="of the release, which names its folder")
    out, rng = Path(__file__).parent / parser.parse_args().version, np.random.default_rng(0)
    if out.exists():
        parser.error(f"{out} exists already")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "release")
        write_inputs(root, rng)
        make_simulated_runs(root)
        make_served_runs(root, rng)
        shutil.copy(root / "enrolled/run/model.tflite", root)
        (root / "recorded.json").write_text(json.dumps(record(root, rng)) + "\n")
        for file in [file for name in LEFT_OUT for file in root.glob(f"*/**/{name}")]:
            file.unlink()
        for file in filter(Path.is_file, root.rglob("*")):
            assert scratch.encode() not in file.read_bytes(), f"{file} holds a path of this machine"
        shutil.copytree(root, out)


if __name__ == "__main__":
    main()
