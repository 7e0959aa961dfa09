"""The long-lived process on a device."""

from collections.abc import Sequence
from pathlib import Path

from ..foundation import PathLike, locked
from ..foundation.user_code import run_user_file
from ..models.data import DataSource
from ..protocol import Identity, MqttDriver
from ..protocol.node import Paused
from ..protocol.topics import check_name
from .device import Device
from .local_work import LocalWork
from .policy import EligibilityCheck, Policy, watching
from .state_folder import StateFolder

TRAINING_NICENESS = 10
KEY_FILE = "device.key"


def run_device(
    data: PathLike,
    state: PathLike,
    *,
    identity: PathLike | None = None,
    broker: str | None = None,
    name: str | None = None,
    policy: EligibilityCheck | None = None,
    allow: Sequence[PathLike] = (),
    once: bool = False,
    wait: bool = False,
) -> None:
    """Take part in a fleet's runs with the file or folder `data`, which never leaves this device.

    Give an enrolled device's `identity` file or, on loopback, a `broker` and a `name`. It returns only with
    `once`, when a run has finished. With `wait`, the broker need not be up yet. It does a user's own
    client work only from the Python files in `allow`.
    """
    who = identity_of(identity, broker, name)
    source, policy = DataSource(Path(data)), policy or Policy()
    source.check()
    for file in allow:
        run_user_file(Path(file).absolute())
    with locked(Path(state), "device"):
        who = who.with_keys_in(Path(state, KEY_FILE))
        device = Device(LocalWork(who.name, source, StateFolder(Path(state))), who, once=once)
        driver = MqttDriver(who.broker, [device], wait=wait, job_niceness=TRAINING_NICENESS)
        with watching(policy, lambda reason: driver.tell(Paused(reason))):
            driver.run()


def identity_of(identity: PathLike | None, broker: str | None, name: str | None) -> Identity:
    who = Identity.given(
        identity, broker, name, "Give a device either its identity file, or a broker and a name."
    )
    check_name(who.name)
    return who
