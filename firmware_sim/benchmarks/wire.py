"""What really crosses devices' links, from a counting proxy in front of Mosquitto."""

import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ...coordinator import serve
from ...coordinator.fleet.mosquitto import find_mosquitto
from ...edge_client import Device, LocalWork, Shelf
from ...experiment import TaskLike, load_task
from ...models.data import DataSource, Source, device_sources
from ...protocol import Broker, Identity, MqttDriver, Traffic
from ...protocol.membership import HEARTBEAT_S
from ...protocol.node import Connected
from ..local_fleet import run_locally
from ..simulation import simulate
from .metering import FEDLING, ProcessGroup, free_ports, listens
from .proxy import CountingProxy
from .scale import TINY, Stage, stage, write_task

PACKET_HEADER_BYTES = 52  # IPv4, and TCP with timestamps
_SAMPLES = 4


@dataclass(frozen=True)
class WireBytes:
    simulated: Traffic
    plain: Traffic  # at the proxy
    enrolled: Traffic  # as the coordinator of the enrolled fleet counted them
    tls: Traffic  # at the proxy


@dataclass(frozen=True)
class Idle:
    """A day of a device that waits in a run: one ping and one heartbeat are measured, and then multiplied."""

    tls_bytes: float
    segments: float

    @property
    def with_headers_bytes(self) -> float:
        """Modelled: each segment, and a bare acknowledgement of it, has IP and TCP headers."""
        return self.tls_bytes + 2 * PACKET_HEADER_BYTES * self.segments


def wire_bytes(task: TaskLike, rounds: int) -> WireBytes:
    """The task three times: in memory, through Mosquitto, and enrolled with mutual TLS."""
    task = load_task(task, training={"rounds": rounds})
    with tempfile.TemporaryDirectory(prefix="fedling-") as name, ProcessGroup(folder := Path(name)) as group:
        (port,) = free_ports(1)
        (folder / "plain.conf").write_text(
            f"listener {port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true\n"
        )
        group.start("broker", [find_mosquitto(), "-c", "plain.conf"])
        group.wait_for(lambda: listens(port), "the broker's start")
        simulated = simulate(task, folder / "simulated").bytes
        with CountingProxy(port) as plain:
            run_locally(task, folder / "plain", broker=f"mqtt://127.0.0.1:{port}", device_broker=plain.url)

    sources = list(device_sources(task.data, task.training.seed).values())
    cohort = min(task.training.devices_per_round, len(sources))
    task = load_task(task, training={"wait_for_devices": len(sources), "devices_per_round": cohort})
    with stage(len(sources)) as staged, _behind_proxy(staged, sources) as (proxy, _):
        enrolled = serve(task, staged.folder / "run", fleet=staged.fleet.path).bytes
    return WireBytes(simulated, plain.traffic, enrolled, proxy.traffic)


def idle() -> Idle:
    with stage(1) as staged:
        write_task(staged.folder, TINY, 10, devices_per_round=2)
        options = ("--fleet=fleet", "--out=run", "--bundle=model.fedling")
        coordinator = staged.group.start("coordinator", [*FEDLING, "serve", ".", *options])
        staged.group.wait_for(lambda: "Waiting" in coordinator.output, "the coordinator's start")
        costs = []
        for keepalive_s in (1, 3600):
            with _behind_proxy(staged, [DataSource(staged.folder / "data.npz")], keepalive_s) as (
                proxy,
                driver,
            ):
                time.sleep(1.5)
                before = proxy.traffic.total, proxy.segments
                for _ in range(_SAMPLES):
                    if keepalive_s > 1:
                        driver.tell(Connected())  # which draws the same status and welcome as a heartbeat
                    time.sleep(1.5)
                segments = proxy.segments - before[1]
                count = _SAMPLES if keepalive_s > 1 else segments / 2  # a ping and its answer
                costs.append(((proxy.traffic.total - before[0]) / count, segments / count))
    a_day = 86_400 / Broker("_", 1).keepalive_s, 86_400 / (1.25 * HEARTBEAT_S)
    return Idle(*(sum(n * cost[part] for n, cost in zip(a_day, costs, strict=True)) for part in (0, 1)))


@contextmanager
def _behind_proxy(
    staged: Stage, sources: Sequence[Source], keepalive_s: int = 120
) -> Iterator[tuple[CountingProxy, MqttDriver]]:
    """Enrolled virtual devices, in a thread of this process."""
    identities, shelf = (
        [Identity.load(staged.identity(number + 1)) for number in range(len(sources))],
        Shelf(),
    )
    devices = [
        Device(LocalWork(who.name, data, shelf=shelf), who)
        for who, data in zip(identities, sources, strict=True)
    ]
    with CountingProxy(staged.fleet.settings.broker.port) as proxy:
        brokers = [
            msgspec.structs.replace(who.broker, port=proxy.port, keepalive_s=keepalive_s)
            for who in identities
        ]
        driver = MqttDriver(brokers, devices)
        (thread := threading.Thread(target=driver.run, daemon=True)).start()
        try:
            yield proxy, driver
        finally:
            driver.stop()
            thread.join()
