"""A task over a real broker on this machine, with its devices in other processes."""

import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import msgspec

from ..coordinator import embedded_broker, open_run
from ..experiment import OnRound, Summary, Task, TaskLike, load_task, prepare
from ..foundation import FedlingError, PathLike, did_you_mean
from ..models.data import DataSource, Source, device_sources
from ..protocol import Broker, Identity, MqttDriver
from ..protocol.identity import COORDINATOR
from .attacks.adversary import Adversary
from .demo_tasks import DEMOS, write_demo_task
from .virtual_fleet import check_data, virtual_devices
from .virtual_network import IN_MEMORY

log = logging.getLogger(__name__)

AGENTS = 2  # devices that run as `fedling device`; the rest share a few processes
MAX_SWARMS = 4


def demo(name: str, out: PathLike, *, rounds: int | None = None, on_round: OnRound | None = None) -> Summary:
    """Write the "keyboard" or "activity" task into `out` and run it there, over the embedded broker."""
    return run_locally(demo_task(name, out, rounds), out, on_round=on_round)


def demo_task(name: str, out: PathLike, rounds: int | None = None) -> Task:
    if name not in DEMOS:
        raise FedlingError(f"There is no demo called {name!r}. {did_you_mean(name, DEMOS)}")
    return load_task(write_demo_task(name, Path(out)), training={"rounds": rounds} if rounds else {})


def run_locally(
    task: TaskLike,
    out: PathLike,
    *,
    broker: str | None = None,
    device_broker: str | None = None,
    on_round: OnRound | None = None,
) -> Summary:
    """As `simulate`, but over MQTT. Devices connect to `device_broker` where that is a proxy for `broker`."""
    task = load_task(task)
    if task.topology.kind in ("vertical", "transfer"):
        from .parties import run_parties_locally

        return run_parties_locally(task, out, broker=broker, on_round=on_round)
    if task.topology.kind == "gossip":
        from .gossip import simulate_gossip

        with nullcontext(broker) if broker else embedded_broker() as url:
            return simulate_gossip(task, out, on_round=on_round, broker=url)
    if not task.simulation.wire:
        raise FedlingError("wire = false leaves out the messages, so it cannot run through a broker.")
    sources = device_sources(task.data, task.training.seed)
    virtual_devices(task, sources, IN_MEMORY, list(sources)[:1])  # refuses unknown profiles
    prepared = prepare(task)
    with open_run(prepared, Path(out), on_round, check_data(prepared, sources)) as run:
        with nullcontext(broker) if broker else embedded_broker() as url:
            identity = Identity.unenrolled(COORDINATOR, Broker.on_loopback(url))
            driver = MqttDriver(identity.broker, [run.coordinator(identity, len(sources))])
            with _device_processes(task, sources, device_broker or url, driver):
                driver.run()
        return run.finish()


@contextmanager
def _device_processes(
    task: Task, sources: Mapping[str, Source], url: str, driver: MqttDriver
) -> Iterator[None]:
    """Run the devices for the length of the block. If one of the processes fails, so does the block."""
    files = {name: source.path for name, source in sources.items() if isinstance(source, DataSource)}
    adversary = Adversary.of(task, sources)
    honest = [name for name in files if not (adversary and name in adversary.names)]
    agents = [] if task.simulation.is_modelled else honest[:AGENTS]
    virtual = [name for name in sources if name not in agents]
    swarms = min(os.cpu_count() or 1, MAX_SWARMS, len(virtual))
    failures: list[str] = []

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedling-")))

        def start(module: str, arguments: Sequence[str], order: bytes = b"") -> None:
            errors = stack.enter_context(tempfile.TemporaryFile())
            command = [sys.executable, "-P", "-m", module, *arguments]
            # In a group of its own, so that Ctrl-C reaches this process alone, which then ends them in order.
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=errors, stderr=errors, process_group=0
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            assert process.stdin
            process.stdin.write(order)
            process.stdin.flush()

            def watch() -> None:
                if process.wait() and not ending.is_set():
                    errors.seek(0)
                    failures.append(errors.read().decode(errors="replace").strip()[-2000:] or "it was killed")
                    driver.stop()

            threading.Thread(target=watch, daemon=True).start()

        ending = threading.Event()
        try:
            for index, name in enumerate(agents):
                options = {"data": files[name], "state": scratch / str(index), "broker": url, "name": name}
                start(
                    "fedling.cli",
                    [
                        "device",
                        "--once",
                        "--with-parent",
                        "--require=nothing",
                        *(f"--allow={file}" for file in task.own_files),
                        *(f"--{k}={v}" for k, v in options.items()),
                    ],
                )
            for index in range(swarms):
                order = msgspec.json.encode((task, virtual[index::swarms])) + b"\n"
                start("fedling.firmware_sim.swarm", [url], order)
            log.info(
                "Broker at %s. %d devices: %d as `fedling device` processes, %d virtual in %d more.",
                url,
                len(sources),
                len(agents),
                len(virtual),
                swarms,
            )
            yield
        finally:
            ending.set()
    if failures:
        raise FedlingError(f"A device process failed: {failures[0]}")
