"""Processes for a benchmark: a group that cannot outlive it, and meters for their CPU and memory on Linux."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...foundation import FedlingError

PATIENCE_S = 180.0  # for any one thing that is waited for
PYTHON = (sys.executable, "-P", "-m")
FEDLING = (*PYTHON, "fedling.cli")
_SAMPLE_S = 0.1
_THREADS = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Child:
    name: str
    process: subprocess.Popen[bytes]
    log: Path

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")


class ProcessGroup:
    """When the block ends, so does everything that was started in it, with its descendants."""

    def __init__(self, folder: Path) -> None:
        if sys.platform != "linux":
            raise FedlingError("This benchmark reads /proc, so it needs Linux.")
        self._folder, self._psutil = folder, _psutil()
        self._children: list[Child] = []

    def __enter__(self) -> "ProcessGroup":
        # The leader kills its group when its input closes, which happens even if this process is killed.
        self._leader = subprocess.Popen(
            ["/bin/sh", "-c", "read _; kill -s KILL 0"], stdin=subprocess.PIPE, process_group=0
        )
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for child in list(self._children):
                self.end(child)
        finally:
            self._leader.communicate()

    def start(self, name: str, command: Sequence[object], env: Mapping[str, str] | None = None) -> Child:
        """Run a command on one thread. It is expected to keep running until it is ended."""
        # Without cached bytecode, every start would pay for compiling its imports.
        settings = dict.fromkeys(_THREADS, "1") | {"PYTHONDONTWRITEBYTECODE": ""} | dict(env or {})
        log = self._folder / f"{name}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self._folder,
                env=os.environ | settings,
                process_group=self._leader.pid,
            )
        self._children.append(Child(name, process, log))
        return self._children[-1]

    def end(self, child: Child) -> None:
        # Descendants may have left the group, as the executor of Flower's SuperLink does.
        running = child.process.poll() is None
        descendants = self._psutil.Process(child.process.pid).children(recursive=True) if running else []
        child.process.kill()
        for descendant in descendants:
            with contextlib.suppress(self._psutil.NoSuchProcess):
                descendant.kill()
        child.process.wait()
        self._children.remove(child)

    def wait_for(self, condition: Callable[[], Any], what: str) -> Any:
        """The condition's first true value. It fails as soon as any process has ended."""
        deadline_s = time.monotonic() + PATIENCE_S
        while not (result := condition()):
            for child in self._children:
                if (status := child.process.poll()) is not None:
                    last_words = child.output.strip()[-2000:]
                    raise FedlingError(f"{child.name} ended with status {status} before {what}: {last_words}")
            if time.monotonic() > deadline_s:
                raise FedlingError(f"Gave up waiting for {what} after {PATIENCE_S:.0f} s.")
            time.sleep(0.002)
        return result


class TreeMeter:
    """The cost of a process and all its descendants."""

    def __init__(self, pid: int) -> None:
        psutil = _psutil()
        self._root, self._gone = psutil.Process(pid), (psutil.NoSuchProcess, OSError)
        self.peak_bytes = 0

    def cpu_s(self) -> float:
        """So far, with that of descendants that have exited."""
        # One that exits during the count moves its time to its parent, and would be missed or counted twice.
        for _ in range(100):
            with contextlib.suppress(*self._gone):
                tree = self._tree()
                total_s = sum(_own_cpu_s(process.pid) + sum(process.cpu_times()[2:4]) for process in tree)
                if set(tree) == set(self._tree()):
                    return total_s
        raise FedlingError("A device's process ended while it was being measured.")

    def sample_memory(self) -> None:
        """Pages of files count once, since the processes map the same libraries."""
        with contextlib.suppress(*self._gone):
            tree = self._tree()
            sizes = [process.memory_info() for process in tree]
            now = sum(size.rss - size.shared for size in sizes) + max(size.shared for size in sizes)
            # The kernel's own high-water marks catch what falls between samples.
            self.peak_bytes = max(self.peak_bytes, now, *(_high_water_bytes(process.pid) for process in tree))

    def resident_bytes(self) -> int:
        return self._root.memory_info().rss

    def _tree(self) -> list[Any]:
        return [self._root, *self._root.children(recursive=True)]


def _psutil() -> Any:
    try:
        import psutil
    except ModuleNotFoundError:
        raise FedlingError("This benchmark needs psutil. Run: pip install psutil") from None
    return psutil


def _own_cpu_s(pid: int) -> float:
    """As clock_getcpuclockid(3), which Python lacks. /proc counts in 10 ms, too coarse for a round."""
    return time.clock_gettime(~pid << 3 | 2)


def _high_water_bytes(pid: int) -> int:
    _, found, rest = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")
    return 1024 * int(rest.split()[0]) if found else 0


class RoundGate:
    """A port where a server reports the end of each round, and is held while the meters are read."""

    def __enter__(self) -> "RoundGate":
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(_SAMPLE_S)
        self.port: int = self._listener.getsockname()[1]
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.close()

    @contextlib.contextmanager
    def held(self, group: ProcessGroup, meanwhile: Callable[[], None]) -> Iterator[tuple[int, int]]:
        """Wait for a round to end, and yield its updates and invitations. The next begins after the block."""

        def arrival() -> socket.socket | None:
            try:
                return self._listener.accept()[0]
            except TimeoutError:
                return meanwhile()

        with group.wait_for(arrival, "the end of a round") as server:
            server.settimeout(PATIENCE_S)
            updates, _, invited = server.recv(64).partition(b" ")
            yield int(updates), int(invited or updates)


def pass_gate(port: int, updates: int, invited: int) -> None:
    """The server's half of `RoundGate`."""
    with socket.create_connection(("127.0.0.1", port)) as gate:
        gate.sendall(f"{updates} {invited}".encode())
        gate.recv(1)


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
