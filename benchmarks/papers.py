"""Published results and the simulator's limits. docs/benchmarks.md has the methods.

python benchmarks/papers.py DATA mcmahan|fedprox|agnostic|fedbuff|clusters|population|throughput
"""

import gzip
import logging
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fedling.coordinator import Training
from fedling.experiment import RoundRecord, Task, load_task, prepare
from fedling.firmware_sim import simulate
from fedling.firmware_sim.direct_transport import DirectTransport
from fedling.firmware_sim.executor import open_executor
from fedling.firmware_sim.virtual_fleet import in_memory_coordinator, run_in_memory, virtual_devices
from fedling.firmware_sim.virtual_network import IN_MEMORY
from fedling.models.data import device_sources

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
PLAIN = {"compression": {"preset": "none"}, "aggregation": {"rule": "mean"}}
LINEAR = """import keras
def build():
    model = keras.Sequential([keras.Input(({},)), keras.layers.Dense({}, kernel_initializer="zeros")])
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    return model
"""


def run(
    folder: Path, until: Callable[[RoundRecord], bool] = lambda _: False, **tables: Any
) -> tuple[Training, list[RoundRecord]]:
    """As `simulate`, without a run folder."""
    (folder / "task.toml").write_text('[model]\nsource = "mlp"\n')
    tables["training"] = {"deliver_every": 0} | tables["training"]
    return train(load_task(folder, **tables), until)


def train(
    task: Task, until: Callable[[RoundRecord], bool] = lambda _: False, cores: int | None = None
) -> tuple[Training, list[RoundRecord]]:
    records: list[RoundRecord] = []
    training = Training(prepare(task), task.process(), None, {}, lambda r: records.append(r) or until(r))
    sources = device_sources(task.data, task.training.seed)
    with open_executor(cores=cores) as executor:
        if task.simulation.wire:
            coordinator = in_memory_coordinator(training, len(sources))
            run_in_memory(coordinator, virtual_devices(task, sources, IN_MEMORY), executor)
        else:
            DirectTransport(training, sources, executor).run()
    return training, records


def mnist(data: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    digits = np.load(data / "mnist_writers" / "mnist_writers.npz")
    return digits["x"].astype(np.float32) / 255, digits["y"], digits["writer"], digits["is_test"].astype(bool)


def mcmahan(data: Path, folder: Path) -> None:
    x, y, _, test = mnist(data)
    np.savez(folder / "train.npz", x=x[~test], y=y[~test])
    np.savez(folder / "test.npz", x=x[test], y=y[test])
    rows = {
        "FedSGD": ({"algorithm": "fedsgd", "batch_size": 600, "learning_rate": 0.3}, (1468, 1817)),
        "E=1, B=10": ({"batch_size": 10, "learning_rate": 0.1}, (92, 831)),
        "E=10, B=10": ({"batch_size": 10, "local_epochs": 10, "learning_rate": 0.1}, (34, 497)),
    }
    for name, (training, published) in rows.items():
        for split, paper in zip(("iid", "shards"), published, strict=True):
            _, records = run(
                folder,
                lambda record: (record.metrics.get("accuracy") or 0) >= 0.97,
                data={"train": "train.npz", "test": "test.npz", "split": split, "devices": 100},
                training=training | {"rounds": 2 * paper, "evaluate_every": 1 if paper < 100 else 3},
                simulation={"wire": False},
                **PLAIN,
            )
            print(
                f"{name}, {split}: {records[-1].metrics} in {len(records)} rounds; paper {paper}",
                flush=True,
            )


def fedprox(_data: Path, folder: Path) -> None:
    """Synthetic(1, 1) of Li et al. 2020."""
    (folder / "model.py").write_text(LINEAR.format(60, 10))
    for seed in range(3):
        rng, parts = np.random.default_rng(seed), []
        for device, rows in enumerate(rng.lognormal(4, 2, 30).astype(int) + 50):
            weights, centre = rng.normal(rng.normal(), 1, (61, 10)), rng.normal(rng.normal(), 1, 60)
            x = rng.normal(centre, np.arange(1, 61) ** -0.6, (rows, 60))
            parts.append(
                (
                    x,
                    (x @ weights[:60] + weights[60]).argmax(1),
                    np.full(rows, device),
                    np.arange(rows) >= 0.9 * rows,
                )
            )
        x, y, user, test = map(np.concatenate, zip(*parts, strict=True))
        np.savez(folder / "train.npz", x=x[~test], y=y[~test], user=user[~test])
        np.savez(folder / "test.npz", x=x[test], y=y[test])
        common = {"rounds": 200, "local_epochs": 20, "batch_size": 10, "learning_rate": 0.01, "quorum": 0.1}
        for name, mu in (("FedAvg", 0), ("FedProx", 1)):
            _, records = run(
                folder,
                model={"source": "model.py:build"},
                data={"train": "train.npz", "test": "test.npz", "user": "user"},
                training=common | {"proximal": mu, "seed": seed, "evaluate_every": 1},
                simulation={"stragglers": 0.9},
                **PLAIN,
            )
            accuracy = statistics.mean(record.metrics["accuracy"] or 0 for record in records[-20:])
            print(f"seed {seed}, {name}: {accuracy:.3f} {records[-1].measurements}", flush=True)


def agnostic(_data: Path, folder: Path) -> None:
    (folder / "model.py").write_text(LINEAR.format(784, 3))
    for name, prefix in (("train", "train"), ("test", "t10k")):
        x, y = (
            np.frombuffer(
                gzip.decompress((FASHION_MNIST / f"{prefix}-{kind}-ubyte.gz").read_bytes())[skip:], np.uint8
            )
            for kind, skip in (("images-idx3", 16), ("labels-idx1", 8))
        )
        chosen = np.isin(y, (0, 2, 6))  # T-shirt, pullover, shirt
        x, y = x.reshape(-1, 784)[chosen].astype(np.float32) / 255, np.searchsorted((0, 2, 6), y[chosen])
        np.savez(folder / f"{name}.npz", x=x, y=y, user=y)
    for weighting in ("examples", "agnostic"):
        by_class = []
        for seed in range(5):
            training, _ = run(
                folder,
                model={"source": "model.py:build"},
                data={"train": "train.npz", "test": "test.npz", "user": "user"},
                training={"rounds": 1000, "local_steps": 1, "batch_size": 128, "server_optimizer": "adagrad"}
                | {"weighting": weighting, "seed": seed},
                simulation={"wire": False},
                **PLAIN,
            )
            (scores,) = training.assets.trainer.predict(training.checkpoint.state.model.weights, (x,))
            by_class.append([(scores.argmax(1)[y == label] == label).mean() for label in range(3)])
        worst = np.min(by_class, axis=1)
        print(
            f"{weighting}: {np.mean(by_class, axis=0)}, worst {worst.mean():.3f} ± {worst.std():.3f}",
            flush=True,
        )


def fedbuff(data: Path, folder: Path) -> None:
    x, y, writer, test = mnist(data)
    np.savez(folder / "train.npz", x=x[~test], y=y[~test], user=writer[~test])
    for name, half in (("validation", 0), ("test", 1)):
        np.savez(folder / f"{name}.npz", x=x[test][half::2], y=y[test][half::2])

    def modelled_s(keys: dict[str, float], rate: float, side: str, seed: int) -> float:
        _, records = run(
            folder,
            lambda record: (record.metrics.get("accuracy") or 0) >= 0.93,
            model={"size": 0.5},
            data={"train": "train.npz", "test": f"{side}.npz", "user": "user"},
            training={
                "rounds": 1000,
                "devices_per_round": 50,
                "batch_size": 16,
                "learning_rate": rate,
                "seed": seed,
            }
            | keys,
            simulation={"hardware": "pi-zero-2", "speed_range": 20},
        )
        return records[-1].elapsed_s if len(records) < 1000 else np.inf

    for keys in ({"wait_for": 0.8, "evaluate_every": 1}, {"buffer": 10, "evaluate_every": 2}):
        rate = min((0.1, 0.2, 0.4), key=lambda rate, keys=keys: modelled_s(keys, rate, "validation", 0))
        print(
            keys,
            f"rate {rate}: modelled seconds",
            [round(modelled_s(keys, rate, "test", seed), 1) for seed in range(3)],
            flush=True,
        )


def clusters(data: Path, folder: Path) -> None:
    x, y, _, test = mnist(data)
    order = np.random.default_rng(0).permutation(np.flatnonzero(~test))[:24_000]
    user = np.arange(len(order)) % 80
    turned = [np.rot90(image, device % 4) for image, device in zip(x[order], user, strict=True)]
    np.savez(folder / "train.npz", x=turned, y=y[order], user=user)
    for keys in ({}, {"clusters": "data"}):
        for seed in range(3):
            training, records = run(
                folder,
                data={"train": "train.npz", "user": "user", "holdout": 0.2},
                training={
                    "rounds": 40,
                    "devices_per_round": 20,
                    "learning_rate": 0.2,
                    "seed": seed,
                    "evaluate_every": 40,
                }
                | keys,
                simulation={"wire": False},
            )
            pairs = {(int(name) % 4, cluster) for name, cluster in training.checkpoint.cluster_of.items()}
            print(
                keys,
                f"seed {seed}: {records[-1].metrics['accuracy']:.3f}; (rotation, cluster): {sorted(pairs)}",
                flush=True,
            )


def population(_data: Path, folder: Path) -> None:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4_000_000, 16), np.float32)
    np.savez(folder / "train.npz", x=x, y=x[:, :4].argmax(1))
    np.savez(folder / "test.npz", x=(x := rng.standard_normal((2000, 16), np.float32)), y=x[:, :4].argmax(1))
    (folder / "task.toml").write_text(
        '[model]\nsource = "mlp"\n[data]\ntrain = "train.npz"\ntest = "test.npz"\ndevices = 1000000\n'
        "[training]\nrounds = 200\ndevices_per_round = 100\n[simulation]\nwire = false\n"
    )
    began_s, summary = time.monotonic(), simulate(folder, folder / "run")
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{summary.updates}, {summary.metrics}, {time.monotonic() - began_s:.0f} s, peak {peak_gb:.2f} GB")


def throughput(_data: Path, folder: Path) -> None:
    """The task of `tff_reference.py speed`."""
    rng = np.random.default_rng(0)
    np.savez(folder / "train.npz", x=rng.random((6400, 784), np.float32), y=np.arange(6400) % 10)
    np.savez(folder / "test.npz", x=rng.random((32, 784), np.float32), y=np.arange(32) % 10)
    for name, tables in {
        "float32, wire = false": PLAIN | {"simulation": {"wire": False}},
        "float32": PLAIN,
        "auto, wire = false": {"simulation": {"wire": False}},
        "auto": {},
    }.items():
        times: list[float] = []
        data = {"train": "train.npz", "test": "test.npz", "devices": 100}
        run(
            folder,
            lambda _, times=times: bool(times.append(time.monotonic())),
            data=data,
            training={"rounds": 11, "devices_per_round": 100},
            **tables,
        )
        print(f"{name}: {1000 / (times[-1] - times[0]):.0f} updates a second", flush=True)


if __name__ == "__main__":
    logging.disable()
    studies = (mcmahan, fedprox, agnostic, fedbuff, clusters, population, throughput)
    with tempfile.TemporaryDirectory() as scratch:
        {study.__name__: study for study in studies}[sys.argv[2]](Path(sys.argv[1]), Path(scratch))
