"""Deployed Flower, run from an environment of its own. Its programs are the `flower_*.txt` files here."""

import os
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path

from ...foundation import FedlingError
from ...models import zoo
from .processes import Child, free_ports, listens
from .workload import BATCH_SIZE, CLASSES, DEVICES, FEATURES, LEARNING_RATE, LOCAL_EPOCHS, Workload


def flower_modes(given: Path) -> dict[str, Callable[[Workload], list[Child]]]:
    """Each starts a server and its devices under the `given` Python, and returns the devices."""
    python = given.absolute()  # resolving the link would leave its environment
    if not (python.is_file() and python.with_name("flower-superlink").is_file()):
        raise FedlingError(
            f"{given} is not the Python of an environment with Flower. Make one, and in it run: "
            "pip install flwr==1.42.0 tensorflow-cpu keras"
        )
    return {
        "Flower": partial(_start_flower, python),
        "Flower start_client": partial(_start_legacy_flower, python),
    }


def _start_flower(python: Path, workload: Workload) -> list[Child]:
    def start(name: str, program: str, *arguments: object) -> Child:
        command = [python.with_name(program), *arguments]
        return workload.group.start(name, command, _flower_env(python, workload.group.folder / name))

    app, (link, *ports) = _write_flower_app(workload), free_ports(1 + DEVICES)
    listen = ("--insecure", "--host=127.0.0.1", "--port")
    start("superlink", "flower-superlink", *listen, link, "--disable-runtime-dependency-installation")
    workload.group.wait_for(partial(listens, link), "the SuperLink's start")
    to_link = f"--superlink=127.0.0.1:{link}"
    nodes = [
        start(path.stem, "flower-supernode", *listen, port, to_link, f'--node-config=data="{path}"')
        for path, port in zip(workload.data, ports, strict=True)
    ]
    (workload.group.folder / "flwr").mkdir()
    (workload.group.folder / "flwr" / "config.toml").write_text(
        f'[superlink]\ndefault = "bench"\n[superlink.bench]\naddress = "127.0.0.1:{link}"\ninsecure = true\n'
    )
    start("flwr", "flwr", "run", app, "bench", "--stream")
    return nodes


def _start_legacy_flower(python: Path, workload: Workload) -> list[Child]:
    def start(name: str, script: str, *arguments: object) -> Child:
        command = [python, app / script, f"127.0.0.1:{port}", *arguments]
        return workload.group.start(name, command, _flower_env(python, workload.group.folder / name))

    app, (port,) = _write_flower_app(workload), free_ports(1)
    start("server", "flower_start_server.py")
    workload.group.wait_for(partial(listens, port), "the start of Flower's server")
    return [start(path.stem, "flower_start_client.py", path) for path in workload.data]


def _write_flower_app(workload: Workload) -> Path:
    app = workload.group.folder / "app"
    app.mkdir()
    for template in Path(__file__).parent.glob("flower_*.txt"):
        (app / template.stem).write_text(template.read_text())
    (app / "flower_pyproject.toml").rename(app / "pyproject.toml")
    (app / "zoo_mlp.py").write_text(files(zoo).joinpath("mlp.py").read_text())
    (app / "settings.py").write_text(
        f"{DEVICES = }\n{FEATURES = }\n{CLASSES = }\n{BATCH_SIZE = }\n{LOCAL_EPOCHS = }\n{LEARNING_RATE = }\n"
        f"ROUNDS = {workload.rounds}\nGATE_PORT = {workload.gate.port}\n"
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
