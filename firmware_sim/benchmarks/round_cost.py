"""What a round costs a device, beside deployed Flower on the same task, and how long start-up takes.

Every system trains the zoo's MLP on the same files, with real processes on 127.0.0.1 and no evaluation.
"""

import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...coordinator import embedded_broker
from ...foundation import FedlingError
from .flower import flower_modes
from .gated_coordinator import start_coordinator
from .metering import TreeMeter
from .processes import FEDLING, PATIENCE_S, Child
from .workload import BATCH_SIZE, DEVICES, LEARNING_RATE, LOCAL_EPOCHS, Workload, open_workload

SLOW_ROUNDS = 4  # of Flower's default mode, whose rounds take seconds
WARM_UP_ROUNDS = 1  # it pays for imports, tracing and the first download


@dataclass(frozen=True)
class RoundCost:
    """A round's mean cost in one system, after the warm-up. A device is a process and its descendants."""

    system: str
    device_cpu_s: float  # for one device and one round
    round_s: float
    peak_bytes: int  # of the larger device, from its start


@dataclass(frozen=True)
class StartUp:
    """How long Fedling takes to start, as medians of wall time from the start of the process."""

    help_s: float
    connected_s: float  # until a new device has reached the broker and the coordinator has welcomed it


def round_costs(flower_python: Path | None, rounds: int = 30) -> list[RoundCost]:
    """Fedling; then, given a Python with flwr and TensorFlow, Flower's default mode and `start_client`."""
    if rounds < 1:
        raise FedlingError(f"At least one round must be measured, not {rounds}.")
    systems = {"Fedling": _start_fedling, **(flower_modes(flower_python) if flower_python else {})}
    counts = dict.fromkeys(systems, rounds) | {"Flower": min(rounds, SLOW_ROUNDS)}
    return [_measure(system, start, counts[system]) for system, start in systems.items()]


def start_up(repeats: int = 5) -> StartUp:
    """Each is run once more beforehand, to fill the file caches."""
    help_s = [_help_s() for _ in range(repeats + 1)]
    with open_workload(rounds=1) as workload:
        # The coordinator waits for more devices than ever come, so no training competes with the starts.
        url = _start_broker_and_coordinator(workload, devices=repeats + 2)
        connected_s = [_connected_s(workload, url, index) for index in range(repeats + 1)]
    return StartUp(statistics.median(help_s[1:]), statistics.median(connected_s[1:]))


def _measure(system: str, start: Callable[[Workload], list[Child]], rounds: int) -> RoundCost:
    # One round more than is waited for, so that no system's closing work is timed.
    with open_workload(WARM_UP_ROUNDS + rounds + 1) as workload:
        meters = [TreeMeter(device.process.pid) for device in start(workload)]

        def sample_memory() -> None:
            for meter in meters:
                meter.sample_memory()

        round_s, cpu_s = [], []
        for _ in range(WARM_UP_ROUNDS + rounds):
            began_s = time.perf_counter()
            with workload.gate.held(workload.group, sample_memory) as (updates, _):
                round_s.append(time.perf_counter() - began_s)
                if updates != DEVICES:
                    raise FedlingError(f"{system} ended a round with {updates} of {DEVICES} updates.")
                cpu_s.append(statistics.mean(meter.cpu_s() for meter in meters))
                sample_memory()
    return RoundCost(
        system,
        device_cpu_s=(cpu_s[-1] - cpu_s[WARM_UP_ROUNDS - 1]) / rounds,
        round_s=statistics.mean(round_s[WARM_UP_ROUNDS:]),
        peak_bytes=max(meter.peak_bytes for meter in meters),
    )


def _start_fedling(workload: Workload) -> list[Child]:
    url = _start_broker_and_coordinator(workload, DEVICES)
    return [_start_device(workload, url, index) for index in range(DEVICES)]


def _start_broker_and_coordinator(workload: Workload, devices: int) -> str:
    """Returns the broker's address."""
    (workload.group.folder / "task.toml").write_text(
        f'[model]\nsource = "mlp"\n[data]\ntrain = "train"\n'
        f"[training]\nrounds = {workload.rounds}\nevaluate_every = {workload.rounds}\n"
        f"devices_per_round = {devices}\nbatch_size = {BATCH_SIZE}\n"
        f"local_epochs = {LOCAL_EPOCHS}\nlearning_rate = {LEARNING_RATE}\n"
    )
    url = workload.resources.enter_context(embedded_broker())
    start_coordinator(workload.group, workload.gate, out="run", broker=url)
    return url


def _start_device(workload: Workload, url: str, index: int) -> Child:
    name = f"device-{index}"
    return workload.group.start_device(name, data=workload.data[index % DEVICES], broker=url, name=name)


def _help_s() -> float:
    began_s = time.perf_counter()
    subprocess.run([*FEDLING, "--help"], capture_output=True, timeout=PATIENCE_S, check=True)
    return time.perf_counter() - began_s


def _connected_s(workload: Workload, url: str, index: int) -> float:
    began_s = time.perf_counter()
    device = _start_device(workload, url, index)
    workload.group.wait_for(lambda: "Joined run" in device.output, "a device's welcome")
    seconds = time.perf_counter() - began_s
    workload.group.end(device)
    return seconds
