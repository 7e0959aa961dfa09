"""Meters for the CPU and memory of processes, on Linux."""

import contextlib
import time
from pathlib import Path

import psutil

from ...foundation import FedlingError

_GONE = psutil.NoSuchProcess, OSError


class TreeMeter:
    """A meter of the CPU time and memory of a process and all its descendants."""

    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self.peak_bytes = 0

    def cpu_s(self) -> float:
        """So far, with that of descendants that have exited."""
        # One that exits during the count moves its time to its parent, and would be missed or counted twice.
        for _ in range(100):
            with contextlib.suppress(*_GONE):
                tree = self._tree()
                total_s = sum(_own_cpu_s(process.pid) + sum(process.cpu_times()[2:4]) for process in tree)
                if set(tree) == set(self._tree()):
                    return total_s
        raise FedlingError("A device's process ended while it was being measured.")

    def sample_memory(self) -> None:
        """Pages of files count once, since the processes map the same libraries."""
        with contextlib.suppress(*_GONE):
            tree = self._tree()
            sizes = [process.memory_info() for process in tree]
            now = sum(size.rss - size.shared for size in sizes) + max(size.shared for size in sizes)
            # The kernel's own high-water marks catch what falls between samples.
            self.peak_bytes = max(self.peak_bytes, now, *(_high_water_bytes(process.pid) for process in tree))

    def resident_bytes(self) -> int:
        return self._root.memory_info().rss

    def _tree(self) -> list[psutil.Process]:
        return [self._root, *self._root.children(recursive=True)]


def _own_cpu_s(pid: int) -> float:
    """As clock_getcpuclockid(3), which Python lacks. /proc counts in 10 ms, too coarse for a round."""
    return time.clock_gettime(~pid << 3 | 2)


def _high_water_bytes(pid: int) -> int:
    _, found, rest = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")
    return 1024 * int(rest.split()[0]) if found else 0
