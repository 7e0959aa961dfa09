"""What privacy costs. docs/privacy.md has the methods. TASKS is the folder that make_tasks.py wrote.

python benchmarks/privacy.py TASKS uplink|keyboard|cost|accuracy OUT

Finished trials are kept in the folder OUT, so an interrupted study resumes.
"""

import contextlib
import json
import logging
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from papers import train

from fedling.coordinator import Coordinator, Training
from fedling.edge_client import Device, LocalWork, ModelCache
from fedling.experiment import load_task, prepare
from fedling.experiment.pages import new_plot
from fedling.federated import Order
from fedling.firmware_sim.virtual_fleet import run_in_memory
from fedling.firmware_sim.virtual_network import IN_MEMORY
from fedling.models.data import device_sources
from fedling.protocol import Identity, Keys
from fedling.protocol.identity import COORDINATOR, issue_card

SECURE, UNWIRED = {"secure_aggregation": True}, {"wire": False}


class Measured(Exception):
    """Ends a run at once."""


def trial(out: Path, name: str, measure: Callable[..., Any], *arguments: Any, **tables: Any) -> Any:
    file = out / f"{name}.json"
    if not file.exists():
        file.write_text(json.dumps(measure(*arguments, **tables)))
    print(f"{name}: {file.read_text()}", flush=True)
    return json.loads(file.read_text())


def final_metrics(task: Path, **tables: Any) -> dict[str, Any]:
    training, records = train(load_task(task, simulation=UNWIRED, **tables), cores=1)
    wrapped = statistics.mean(record.measurements.get("wrapped", 0) for record in records)
    spent = training.checkpoint.privacy
    return records[-1].metrics | {
        "rounds": len(records),
        "wrapped": wrapped,
        "epsilon": spent and spent.epsilon,
    }


def bits_a_parameter(task: Path, size: int, **tables: Any) -> dict[str, float]:
    """Whole MQTT packets, in the fifth and sixth of 150 rounds."""
    rounds = {"devices_per_round": size, "rounds": 150, "deliver_every": 0}
    spent = []

    def note(_record: Any) -> bool:
        spent.append((coordinator.cost.bytes, training.checkpoint.updates))
        if len(spent) == 6:
            raise Measured
        return False

    prepared = prepare(load_task(task, training=rounds, **tables))
    training = Training(prepared, prepared.task.process(), None, {}, note)
    coordinator, devices = enrolled_fleet(training)
    with contextlib.suppress(Measured):
        run_in_memory(coordinator, devices)
    (before, first), _, (after, last) = spent[-3:]
    per_bit = 8 / (last - first) / training.assets.bundle.parameters
    return {
        "up": round((after.up - before.up) * per_bit, 2),
        "down": round((after.down - before.down) * per_bit, 2),
    }


class TimedWork(LocalWork):
    """It knows no peer's card at the start of a round, as in a large fleet."""

    cpu_s = 0.0

    def answer(self, run: bytes, invite: Any, *more: Any) -> Any:
        if Order.from_bytes(invite.order).privacy:
            self._privacy_policy._certificates._key_of.cache_clear()
            self.cpu_s = 0.0
        began_s = time.thread_time()
        answer = super().answer(run, invite, *more)
        self.cpu_s += time.thread_time() - began_s
        return answer

    def perform(self, work: Any, client: Any) -> Any:
        began_s = time.thread_time()
        result = super().perform(work, client)
        self.cpu_s -= time.thread_time() - began_s
        return result


class TimedDevice(Device):
    def handle(self, event: Any, now_s: float) -> Any:
        began_s = time.thread_time()
        actions = super().handle(event, now_s)
        self._work.cpu_s += time.thread_time() - began_s
        return actions


def enrolled_fleet(training: Training) -> tuple[Coordinator, list[Any]]:
    issuer, model_cache, task = Keys.generate(), ModelCache(), training.task

    def enrolled(name: str) -> Identity:
        keys = Keys.generate()
        return Identity(name, keys, IN_MEMORY, issuer.verifying_key, issue_card(issuer, name, keys))

    sources = device_sources(task.data, task.training.seed)
    devices = [
        TimedDevice(TimedWork(name, data, model_cache=model_cache), enrolled(name))
        for name, data in sources.items()
    ]
    return Coordinator(training, enrolled(COORDINATOR), len(devices)), devices


def round_cost(task: Path, size: int, **tables: Any) -> dict[str, float]:
    """Of the first real round: all that a device does but to train, and what it moves."""
    data = {"user": None, "devices": size}
    rounds = {"devices_per_round": size, "rounds": 1, "deliver_every": 0, "deadline_s": 3600}
    prepared, result = prepare(load_task(task, data=data, training=rounds, **tables)), {}

    def note(record: Any) -> None:
        result["updates"], result["parameters"] = record.updates, training.assets.bundle.parameters
        result["device_cpu_ms"] = round(1000 * statistics.median(device._work.cpu_s for device in devices), 1)
        result["up_kB_with_pilot"] = round(record.bytes.up / size / 1000, 1)
        raise Measured

    training = Training(prepared, prepared.task.process(), None, {}, note)
    coordinator, devices = enrolled_fleet(training)
    with contextlib.suppress(Measured):
        run_in_memory(coordinator, devices)
    return result


def uplink(tasks: Path, out: Path) -> None:
    modes = {
        "masks": SECURE,
        "masks, shared noise": SECURE | {"epsilon": 8},
        "central noise": {"epsilon": 8},
        "local noise": {"epsilon": 8, "noise": "local"},
        "encryption": {"key_holder": min((tasks / "shakespeare/train").iterdir()).stem},
    }
    for devices in (20, 100):
        for name, privacy in modes.items():
            trial(
                out,
                f"bits, {devices}, {name}",
                bits_a_parameter,
                tasks / "shakespeare",
                devices,
                privacy=privacy,
            )


def keyboard(tasks: Path, out: Path) -> None:
    for task, devices, rounds in (("keyboard", 20, 300), ("shakespeare", 20, 150), ("shakespeare", 100, 100)):
        training = {
            "devices_per_round": devices,
            "rounds": rounds,
            "evaluate_every": rounds,
            "deliver_every": 0,
        }
        for name, tables in {
            "masks": {"privacy": SECURE},
            "float32": {"compression": {"preset": "none"}},
        }.items():
            trial(out, f"{task}, {devices}, {name}", final_metrics, tasks / task, training=training, **tables)


def cost(tasks: Path, out: Path) -> None:
    trial(out, "cost, 100, masks", round_cost, tasks / "mnist_writers", 100, privacy=SECURE)
    trial(
        out,
        "cost, 100, shared noise",
        round_cost,
        tasks / "mnist_writers",
        100,
        privacy=SECURE | {"epsilon": 8},
    )
    holder = min(
        device_sources(load_task(tasks / "mnist_writers", data={"user": None, "devices": 100}).data, 0)
    )
    trial(
        out, "cost, 100, encryption", round_cost, tasks / "mnist_writers", 100, privacy={"key_holder": holder}
    )
    trial(out, "cost, 1000, masks", round_cost, tasks / "mnist_writers", 1000, privacy=SECURE)


def accuracy(tasks: Path, out: Path) -> None:
    def scores(name: str, privacy: dict[str, Any]) -> list[float]:
        return [
            100
            * trial(
                out,
                f"accuracy, {name}, {seed}",
                final_metrics,
                tasks / "mnist_writers",
                model={"size": 0.25},
                training={"devices_per_round": 100, "evaluate_every": 50, "deliver_every": 0, "seed": seed},
                privacy=privacy,
            )["accuracy"]
            for seed in range(3)
        ]

    axes = new_plot("epsilon, at delta 1e-6", "test accuracy, %", width_in=6.4)
    without = scores("no noise", {})
    axes.axhline(statistics.mean(without), color="grey", linestyle="--", label="no noise")
    for noise in ("central", "shared", "local"):
        privacy = {"noise": noise, "secure_aggregation": noise == "shared"}
        found = [scores(f"{noise} {epsilon}", privacy | {"epsilon": epsilon}) for epsilon in (2, 8)]
        means = [statistics.mean(runs) for runs in found]
        ranges = [
            [abs(mean - end(runs)) for mean, runs in zip(means, found, strict=True)] for end in (min, max)
        ]
        axes.errorbar((2, 8), means, ranges, marker="o", capsize=3, label=f"{noise} noise")
    axes.set(xticks=(2, 8), xlim=(1, 9), ylim=(0, 100))
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    axes.get_figure(root=True).savefig(out / "privacy.png", dpi=110)


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    Path(sys.argv[3]).mkdir(parents=True, exist_ok=True)
    studies = {study.__name__: study for study in (uplink, keyboard, cost, accuracy)}
    studies[sys.argv[2]](Path(sys.argv[1]), Path(sys.argv[3]))
