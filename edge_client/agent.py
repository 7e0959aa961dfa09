"""The long-lived process on a device."""

import math
import os
from pathlib import Path

from ..foundation import locked
from ..models.data import DataSource
from ..protocol import Broker, Keys, MqttDriver
from ..protocol.topics import check_name
from .device import Device
from .local_work import LocalWork
from .state import StateFolder

FIRST_CONNECTION_S = 5.0


def run_device(
    data: str | os.PathLike[str],
    state: str | os.PathLike[str],
    *,
    broker: str,
    name: str,
    once: bool = False,
    wait: bool = False,
) -> None:
    """Take part in the broker's runs with the file or folder `data`, which never leaves this device.

    It returns only with `once`, when a run has finished. With `wait`, the broker need not be up yet.
    """
    address = Broker.on_loopback(broker)
    check_name(name)
    source = DataSource(Path(data))
    source.check()
    with locked(Path(state), "device"):
        keys = Keys.kept_in(Path(state) / "device.key")
        device = Device(LocalWork(name, source, StateFolder(Path(state))), keys, address.topics, once=once)
        MqttDriver(address, [device], patience_s=math.inf if wait else FIRST_CONNECTION_S).run()
