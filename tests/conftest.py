import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from support.fleets import write_task
from support.processes import Command, Mosquitto
from support.real_fleet import RealFleet

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


def require(found, what):
    """Skip for a missing program, except in CI, where everything must run."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")
    return found


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tflite_runtime_python():
    """A Python with Fedling and tflite-runtime, but neither LiteRT nor TensorFlow. `make test` builds it."""
    return require(shutil.which(ROOT / ".venv-tflite/bin/python"), "the tflite-runtime environment")


@pytest.fixture(scope="session")
def program():
    return lambda name: require(shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"), name)


@pytest.fixture
def mosquitto(tmp_path, program):
    """A real Mosquitto on loopback."""
    with Mosquitto(program("mosquitto"), tmp_path) as broker:
        yield broker


@pytest.fixture
def real_fleet(start, tmp_path, program):
    """Enrols a task's devices. Nothing runs yet."""
    program("mosquitto")
    return lambda task, **broker: RealFleet(start, task, tmp_path, **broker)


@pytest.fixture
def task(tmp_path):
    """The file of a small task: four devices whose data a linear rule labels."""
    return write_task(tmp_path / "task")


@pytest.fixture
def start(tmp_path):
    """Starts `fedling ...` in the background, and ends whatever is left when the test does."""
    commands = []

    def start(*arguments, **options):
        commands.append(Command(arguments, tmp_path / f"command-{len(commands)}.log", **options))
        return commands[-1]

    yield start
    for command in commands:
        command.kill()
