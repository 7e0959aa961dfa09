"""What a device tells its operator about itself."""

import contextlib
import functools
import math
import os
import platform
from pathlib import Path

from ..foundation import byte_size


def describe_hardware() -> str:
    return f"{_board()}, {byte_size(_memory_bytes())}"


@functools.cache
def hardware_class() -> str:
    """The same for all devices of one model, whatever their kernels reserve."""
    return f"{_board().partition(' Rev ')[0]}, {2 ** round(math.log2(_memory_bytes()))}"


def _memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


@functools.cache
def _board() -> str:
    board = ""
    with contextlib.suppress(OSError):
        board = Path("/proc/device-tree/model").read_text(errors="replace").strip("\0") + ", "
    return f"{board}{platform.machine()}, {os.cpu_count()} cores"


@functools.cache
def installed_version() -> str:
    from importlib import metadata  # slow to import

    return metadata.version("fedling")
