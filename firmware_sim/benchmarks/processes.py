"""Processes for a benchmark: a group that cannot outlive it, on ports of loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...foundation import FedlingError

PATIENCE_S = 180.0  # for any one thing that is waited for
PYTHON = (sys.executable, "-P", "-m")
FEDLING = (*PYTHON, "fedling.cli")
ONE_THREAD = dict.fromkeys(
    ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"
)


@dataclass(frozen=True)
class Child:
    """A process that a benchmark started, and the file that takes its output."""

    name: str
    process: subprocess.Popen[bytes]
    log: Path

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")


class ProcessGroup:
    """A benchmark's processes. When the block ends, so do they and their descendants."""

    def __init__(self, folder: Path) -> None:
        if sys.platform != "linux":
            raise FedlingError("This benchmark reads /proc, so it needs Linux.")
        import psutil  # here, so that the processes that are measured go without it

        self.folder, self._psutil = folder, psutil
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
        settings = ONE_THREAD | {"PYTHONDONTWRITEBYTECODE": ""} | dict(env or {})
        log = self.folder / f"{name}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self.folder,
                env=os.environ | settings,
                process_group=self._leader.pid,
            )
        self._children.append(Child(name, process, log))
        return self._children[-1]

    def start_device(self, name: str, /, **options: object) -> Child:
        """A `fedling device` that trains whatever this machine's state."""
        flags = [f"--{key}={value}" for key, value in options.items()]
        return self.start(name, [*FEDLING, "device", "--require=nothing", f"--state={name}", *flags])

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


@contextlib.contextmanager
def scratch_group() -> Iterator[ProcessGroup]:
    """In a folder that goes when it ends."""
    with tempfile.TemporaryDirectory(prefix="fedling-") as name, ProcessGroup(Path(name)) as group:
        yield group


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
