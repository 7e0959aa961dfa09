"""How far one coordinator goes: real processes and an enrolled fleet, through Mosquitto with mutual TLS."""

import logging
import math
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...coordinator import fleet_status
from ...experiment import RunFolder
from ...models.bundle import Export
from ...models.examples import Examples
from ...protocol import Identity, MqttDriver
from ...protocol.identity import COORDINATOR, OPERATOR
from ...protocol.node import Action, Address, Event, Received, Timer
from .gated_coordinator import RoundGate, start_coordinator
from .intake import Intake, intake
from .loopback_fleet import LARGE, TINY, LoopbackFleet, loopback, write_task
from .metering import TreeMeter
from .processes import PYTHON

log = logging.getLogger(__name__)

DEVICES_A_PROCESS = 2500


@dataclass(frozen=True)
class RoundLoad:
    """The time and memory that one round took of the coordinator."""

    updates: int
    invited: int
    wall_s: float
    cpu_s: float  # the coordinator's
    resident_bytes: int
    peak_bytes: int


@dataclass(frozen=True)
class LoadResult:
    """The rounds of one coordinator under a load of many connected devices."""

    connected: int
    parameters: int
    rounds: list[RoundLoad]  # after the first, which also pays for joining

    @property
    def updates_per_cpu_s(self) -> float:
        """Of all that the coordinator does: inviting, sending the model, TLS, intake, the checkpoint."""
        return sum(r.updates for r in self.rounds) / sum(r.cpu_s for r in self.rounds)


@dataclass(frozen=True)
class Endurance:
    """What a long run shows of round time, and of growth in memory, checkpoints and retained messages."""

    rounds: int
    round_s: float  # the median
    resident_bytes: tuple[int, int]  # the coordinator's, after a tenth of the rounds and at the end
    device_resident_bytes: tuple[int, int]
    checkpoint_files: int
    retained_messages: int


def large_intake() -> list[Intake]:
    with tempfile.TemporaryDirectory(prefix="fedling-") as name:
        write_task(folder := Path(name), LARGE, 600)
        with np.load(folder / "data.npz") as data:
            return intake(Export.load(folder / "model.fedling"), Examples((data["x"],), (data["y"],)))


def load_test(devices: int, cohorts: tuple[int, ...], rounds: int = 3) -> list[LoadResult]:
    """All devices stay connected, and for each cohort a new coordinator runs some rounds."""
    results = []
    with loopback(devices) as testbed:
        processes = math.ceil(devices / DEVICES_A_PROCESS)
        write_task(testbed.folder, LARGE, 600)
        for index in range(processes):
            arguments = ("data.npz", testbed.identity(1).parent, index, processes)
            testbed.group.start(f"load-{index}", [*PYTHON, f"{__package__}.load_generator", *arguments])

        def online() -> int:
            return sum(device.state == "online" for device in fleet_status(testbed.fleet.path))

        testbed.group.wait_for(lambda: online() == devices, f"{devices} connections")
        for cohort in dict.fromkeys(cohorts):  # a repeat would resume the first run
            log.info("%d devices are connected. Running rounds of %d.", devices, cohort)
            parameters = write_task(
                testbed.folder,
                LARGE,
                600,
                rounds=rounds + 2,
                devices_per_round=cohort,
                wait_for_devices=devices,
                evaluate_every=1000,
            )
            measured = list(_rounds(testbed, f"run-{cohort}", rounds + 1))[1:]
            results.append(LoadResult(online(), parameters, measured))
    return results


def endurance(rounds: int, devices: int = 10) -> Endurance:
    """Trivial training on real `fedling device` processes, so that a round's time is its overhead."""
    with loopback(devices) as testbed:
        write_task(testbed.folder, TINY, 10, rounds=rounds + 1, devices_per_round=devices)
        children = [testbed.start_device(number + 1) for number in range(devices)]
        meters = [TreeMeter(child.process.pid) for child in children]
        measured, on_devices = [], []
        for number, one in enumerate(_rounds(testbed, "run", rounds), 1):
            measured.append(one)
            if number in (math.ceil(rounds / 10), rounds):
                on_devices.append(max(meter.resident_bytes() for meter in meters))
        testbed.group.end(children[0])  # whose identity counts retained messages
        return Endurance(
            len(measured),
            statistics.median(one.wall_s for one in measured),
            (measured[math.ceil(rounds / 10) - 1].resident_bytes, measured[-1].resident_bytes),
            (on_devices[0], on_devices[-1]),
            len(RunFolder(testbed.folder / "run").earlier.kept()),
            _retained_messages(testbed),
        )


def _rounds(testbed: LoopbackFleet, out: str, count: int) -> Iterator[RoundLoad]:
    with RoundGate() as gate:
        coordinator = start_coordinator(testbed.group, gate, out=out, fleet="fleet", bundle="model.fedling")
        meter, spent_s = TreeMeter(coordinator.process.pid), 0.0
        for number in range(count):
            began_s = time.perf_counter()
            with gate.held(testbed.group) as (updates, invited):
                wall_s, cpu_s = time.perf_counter() - began_s, meter.cpu_s() - spent_s
                meter.sample_memory()
                yield RoundLoad(updates, invited, wall_s, cpu_s, meter.resident_bytes(), meter.peak_bytes)
                spent_s += cpu_s
                if number == count - 1:
                    testbed.group.end(coordinator)


class _RetainedCounter:
    """A node that notes what the broker hands a new subscriber as retained."""

    def __init__(self, prefix: str) -> None:
        self.address, self.topics = Address("counter", (f"{prefix}/#",)), set[str]()
        self.wake_at_s, self.finished = math.inf, False

    def handle(self, event: Event, now_s: float) -> list[Action]:
        if isinstance(event, Received) and event.retained:
            self.topics.add(event.topic)
        self.wake_at_s, self.finished = now_s + 0.5, isinstance(event, Timer)
        return []

    def stop(self) -> None:
        """It has no jobs."""


def _retained_messages(testbed: LoopbackFleet) -> int:
    """On the topics of the coordinator, the operator and one device."""
    identities = [*map(testbed.fleet.identity, (COORDINATOR, OPERATOR)), Identity.load(testbed.identity(1))]
    counters = [_RetainedCounter(identity.broker.prefix) for identity in identities]
    MqttDriver([identity.broker for identity in identities], counters).run()
    return len({topic for counter in counters for topic in counter.topics})
