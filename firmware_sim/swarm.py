"""Many virtual devices in one process, each with its own MQTT connection.

`python -m fedling.firmware_sim.swarm BROKER` reads the task and the devices' names from its input, and
ends with the run or when its input closes, so it cannot outlive the process that started it.
"""

import contextlib
import sys

import msgspec

from ..experiment import Task
from ..foundation import end_with_parent
from ..models.data import device_sources
from ..protocol import Broker, MqttDriver
from .virtual_fleet import virtual_devices


def _main(broker_url: str) -> None:
    task, names = msgspec.json.decode(sys.stdin.buffer.readline(), type=tuple[Task, list[str]])
    broker = Broker.on_loopback(broker_url)
    sources = device_sources(task.data, task.training.seed)
    devices = virtual_devices(task, sources, broker, set(names), once=True)
    task.process()  # which allows the task's own client work
    end_with_parent()
    MqttDriver(broker, devices).run()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        _main(sys.argv[1])
