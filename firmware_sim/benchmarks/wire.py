"""What really crosses devices' links, from a counting proxy in front of Mosquitto."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from ...coordinator import serve
from ...coordinator.fleet.mosquitto import find_mosquitto
from ...edge_client import Device, LocalWork, ModelCache
from ...experiment import TaskLike, load_task
from ...models.data import DataSource, Source, device_sources
from ...protocol import Broker, Identity, MqttDriver, Traffic
from ...protocol.membership import HEARTBEAT_S
from ...protocol.node import Connected
from ..local_fleet import run_locally
from ..simulation import simulate
from .loopback_fleet import TINY, LoopbackFleet, loopback, write_task
from .processes import FEDLING, free_ports, listens, scratch_group
from .proxy import CountingProxy

PACKET_HEADER_BYTES = 52  # IPv4, and TCP with timestamps
_SAMPLES, _SAMPLE_S = 4, 1.5


@dataclass(frozen=True)
class WireBytes:
    """One task's traffic as Fedling counts it and as a proxy does, with and without TLS."""

    simulated: Traffic
    plain: Traffic  # at the proxy
    enrolled: Traffic  # as the coordinator of the enrolled fleet counted them
    tls: Traffic  # at the proxy


@dataclass(frozen=True)
class Idle:
    """The traffic of a device that waits in a run."""

    tls_bytes: float
    segments: float

    @property
    def with_headers_bytes(self) -> float:
        """Modelled: each segment, and a bare acknowledgement of it, has IP and TCP headers."""
        return self.tls_bytes + 2 * PACKET_HEADER_BYTES * self.segments


def wire_bytes(task: TaskLike, rounds: int) -> WireBytes:
    """The task three times: in memory, through Mosquitto, and enrolled with mutual TLS."""
    task = load_task(task, training={"rounds": rounds})
    with scratch_group() as group:
        folder, (port,) = group.folder, free_ports(1)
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
    with loopback(len(sources)) as testbed, _behind_proxy(testbed, sources) as (proxy, _):
        enrolled = serve(task, testbed.folder / "run", fleet=testbed.fleet.path).bytes
    return WireBytes(simulated, plain.traffic, enrolled, proxy.traffic)


def idle() -> Idle:
    """For a day: one ping and one heartbeat are measured, and then multiplied."""
    with loopback(1) as testbed:
        write_task(testbed.folder, TINY, 10, devices_per_round=2)
        options = ("--fleet=fleet", "--out=run", "--bundle=model.fedling")
        coordinator = testbed.group.start("coordinator", [*FEDLING, "serve", ".", *options])
        testbed.group.wait_for(lambda: "Waiting" in coordinator.output, "the coordinator's start")
        ping, heartbeat = _idle_cost(testbed, pings=True), _idle_cost(testbed, pings=False)
    pings, heartbeats = 86_400 / Broker("_", 1).keepalive_s, 86_400 / (1.25 * HEARTBEAT_S)
    return Idle(
        pings * ping.tls_bytes + heartbeats * heartbeat.tls_bytes,
        pings * ping.segments + heartbeats * heartbeat.segments,
    )


def _idle_cost(testbed: LoopbackFleet, *, pings: bool) -> Idle:
    """Of one ping, or else of one heartbeat, with its answer."""
    data = DataSource(testbed.folder / "data.npz")
    with _behind_proxy(testbed, [data], keepalive_s=1 if pings else 3600) as (proxy, driver):
        time.sleep(_SAMPLE_S)
        bytes_before, segments_before = proxy.traffic.total, proxy.segments
        for _ in range(_SAMPLES):
            if not pings:
                driver.tell(Connected())  # which draws the same status and welcome as a heartbeat
            time.sleep(_SAMPLE_S)
        segments = proxy.segments - segments_before
        count = segments / 2 if pings else _SAMPLES
        return Idle((proxy.traffic.total - bytes_before) / count, segments / count)


@contextmanager
def _behind_proxy(
    testbed: LoopbackFleet, sources: Sequence[Source], keepalive_s: int = 120
) -> Iterator[tuple[CountingProxy, MqttDriver]]:
    """Enrolled virtual devices, in a thread of this process."""
    identities = [Identity.load(testbed.identity(number + 1)) for number in range(len(sources))]
    model_cache = ModelCache()
    devices = [
        Device(LocalWork(who.name, data, model_cache=model_cache), who)
        for who, data in zip(identities, sources, strict=True)
    ]
    with CountingProxy(testbed.fleet.settings.broker.port) as proxy:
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
