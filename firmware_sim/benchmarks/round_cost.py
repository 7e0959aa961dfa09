"""What a round costs a device, beside deployed Flower on the same task, and how long start-up takes.

Every system trains the zoo's MLP on the same files, with real processes on 127.0.0.1 and no evaluation.
Flower runs from an environment of its own; its programs are the `flower_*.txt` files beside this one.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np

from ...coordinator import embedded_broker, serve
from ...foundation import FedlingError
from ...models import zoo
from .metering import (
    FEDLING,
    PATIENCE_S,
    PYTHON,
    Child,
    ProcessGroup,
    RoundGate,
    TreeMeter,
    free_ports,
    listens,
    pass_gate,
)

DEVICES = 2
ROWS, FEATURES, CLASSES = 600, 784, 10  # the size of one MNIST client of McMahan et al. (2017)
BATCH_SIZE, LOCAL_EPOCHS, LEARNING_RATE = 32, 1, 0.05
SLOW_ROUNDS = 4  # of Flower's default mode, whose rounds take seconds
WARM_UP_ROUNDS = 1  # it pays for imports, tracing and the first download


@dataclass(frozen=True)
class RoundCost:
    """Means over the rounds after the warm-up. A device is a process with all its descendants."""

    system: str
    device_cpu_s: float  # for one device and one round
    round_s: float
    peak_bytes: int  # of the larger device, from its start


@dataclass(frozen=True)
class StartUp:
    """Medians of wall time from the start of the process."""

    help_s: float
    connected_s: float  # until a new device has reached the broker and the coordinator has welcomed it


@dataclass(frozen=True)
class _Stage:
    folder: Path
    data: list[Path]
    rounds: int
    gate: RoundGate
    group: ProcessGroup
    resources: ExitStack


def round_costs(flower_python: Path | None, rounds: int = 30) -> list[RoundCost]:
    """Fedling; then, given a Python with flwr and TensorFlow, Flower's default mode and `start_client`."""
    if rounds < 1:
        raise FedlingError(f"At least one round must be measured, not {rounds}.")
    systems: dict[str, Callable[[_Stage], list[Child]]] = {"Fedling": _start_fedling}
    if flower_python:
        python = flower_python.absolute()  # resolving the link would leave its environment
        if not (python.is_file() and python.with_name("flower-superlink").is_file()):
            raise FedlingError(
                f"{flower_python} is not the Python of an environment with Flower. Make one, and in it run: "
                "pip install flwr==1.42.0 tensorflow-cpu keras"
            )
        systems["Flower"] = partial(_start_flower, python)
        systems["Flower start_client"] = partial(_start_legacy_flower, python)
    counts = dict.fromkeys(systems, rounds) | {"Flower": min(rounds, SLOW_ROUNDS)}
    return [_measure(system, start, counts[system]) for system, start in systems.items()]


def start_up(repeats: int = 5) -> StartUp:
    """Each is run once more beforehand, to fill the file caches."""
    help_s = [_help_s() for _ in range(repeats + 1)]
    with _stage(rounds=1) as stage:
        # The coordinator waits for more devices than ever come, so no training competes with the starts.
        url = _start_coordinator(stage, devices=repeats + 2)
        connected_s = [_connected_s(stage, url, index) for index in range(repeats + 1)]
    return StartUp(statistics.median(help_s[1:]), statistics.median(connected_s[1:]))


def _measure(system: str, start: Callable[[_Stage], list[Child]], rounds: int) -> RoundCost:
    # One round more than is waited for, so that no system's closing work is timed.
    with _stage(WARM_UP_ROUNDS + rounds + 1) as stage:
        meters = [TreeMeter(device.process.pid) for device in start(stage)]

        def sample_memory() -> None:
            for meter in meters:
                meter.sample_memory()

        round_s, cpu_s = [], []
        for _ in range(WARM_UP_ROUNDS + rounds):
            began_s = time.perf_counter()
            with stage.gate.held(stage.group, sample_memory) as (updates, _):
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


@contextmanager
def _stage(rounds: int) -> Iterator[_Stage]:
    with tempfile.TemporaryDirectory(prefix="fedling-") as name, ExitStack() as resources:
        folder = Path(name)
        with RoundGate() as gate, ProcessGroup(folder) as group:
            yield _Stage(folder, _write_data(folder / "train"), rounds, gate, group, resources)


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


def _start_fedling(stage: _Stage) -> list[Child]:
    url = _start_coordinator(stage, DEVICES)
    return [_start_device(stage, url, index) for index in range(DEVICES)]


def _start_coordinator(stage: _Stage, devices: int) -> str:
    """Returns the broker's address."""
    (stage.folder / "task.toml").write_text(
        f'[model]\nsource = "mlp"\n[data]\ntrain = "train"\n'
        f"[training]\nrounds = {stage.rounds}\nevaluate_every = {stage.rounds}\n"
        f"devices_per_round = {devices}\nbatch_size = {BATCH_SIZE}\n"
        f"local_epochs = {LOCAL_EPOCHS}\nlearning_rate = {LEARNING_RATE}\n"
    )
    url = stage.resources.enter_context(embedded_broker())
    stage.group.start("coordinator", [*PYTHON, __name__, url, stage.gate.port])
    return url


def _serve(url: str, gate_port: str) -> None:
    serve(
        "task.toml",
        "run",
        broker=url,
        on_round=lambda record: pass_gate(int(gate_port), record.updates, record.invited),
    )


def _start_device(stage: _Stage, url: str, index: int) -> Child:
    name = f"device-{index}"
    options = {
        "data": stage.data[index % DEVICES],
        "state": name,
        "broker": url,
        "name": name,
        "require": "nothing",
    }
    return stage.group.start(name, [*FEDLING, "device", *(f"--{k}={v}" for k, v in options.items())])


def _help_s() -> float:
    began_s = time.perf_counter()
    subprocess.run([*FEDLING, "--help"], capture_output=True, timeout=PATIENCE_S, check=True)
    return time.perf_counter() - began_s


def _connected_s(stage: _Stage, url: str, index: int) -> float:
    began_s = time.perf_counter()
    device = _start_device(stage, url, index)
    stage.group.wait_for(lambda: "Joined run" in device.output, "a device's welcome")
    seconds = time.perf_counter() - began_s
    stage.group.end(device)
    return seconds


def _start_flower(python: Path, stage: _Stage) -> list[Child]:
    def start(name: str, program: str, *arguments: object) -> Child:
        command = [python.with_name(program), *arguments]
        return stage.group.start(name, command, _flower_env(python, stage.folder / name))

    app, (link, *ports) = _write_flower_app(stage), free_ports(1 + DEVICES)
    listen = ("--insecure", "--host=127.0.0.1", "--port")
    start("superlink", "flower-superlink", *listen, link, "--disable-runtime-dependency-installation")
    stage.group.wait_for(partial(listens, link), "the SuperLink's start")
    to_link = f"--superlink=127.0.0.1:{link}"
    nodes = [
        start(path.stem, "flower-supernode", *listen, port, to_link, f'--node-config=data="{path}"')
        for path, port in zip(stage.data, ports, strict=True)
    ]
    (stage.folder / "flwr").mkdir()
    (stage.folder / "flwr" / "config.toml").write_text(
        f'[superlink]\ndefault = "bench"\n[superlink.bench]\naddress = "127.0.0.1:{link}"\ninsecure = true\n'
    )
    start("flwr", "flwr", "run", app, "bench", "--stream")
    return nodes


def _start_legacy_flower(python: Path, stage: _Stage) -> list[Child]:
    def start(name: str, script: str, *arguments: object) -> Child:
        command = [python, app / script, f"127.0.0.1:{port}", *arguments]
        return stage.group.start(name, command, _flower_env(python, stage.folder / name))

    app, (port,) = _write_flower_app(stage), free_ports(1)
    start("server", "flower_start_server.py")
    stage.group.wait_for(partial(listens, port), "the start of Flower's server")
    return [start(path.stem, "flower_start_client.py", path) for path in stage.data]


def _write_flower_app(stage: _Stage) -> Path:
    app = stage.folder / "app"
    app.mkdir()
    for template in Path(__file__).parent.glob("flower_*.txt"):
        (app / template.stem).write_text(template.read_text())
    (app / "flower_pyproject.toml").rename(app / "pyproject.toml")
    (app / "zoo_mlp.py").write_text(files(zoo).joinpath("mlp.py").read_text())
    (app / "settings.py").write_text(
        f"{DEVICES = }\n{FEATURES = }\n{CLASSES = }\n{BATCH_SIZE = }\n{LOCAL_EPOCHS = }\n{LEARNING_RATE = }\n"
        f"ROUNDS = {stage.rounds}\nGATE_PORT = {stage.gate.port}\n"
    )
    return app


def _flower_env(python: Path, home: Path) -> dict[str, str]:
    """Flower finds its other programs on the path. None of them may call out or install anything."""
    return {
        "PATH": f"{python.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "FLWR_HOME": str(home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "KERAS_BACKEND": "tensorflow",
        "TMPDIR": str(home.parent),  # TensorFlow leaves files there when it is killed
        "no_proxy": "127.0.0.1",
    }


if __name__ == "__main__":
    _serve(*sys.argv[1:])
