"""What a device tells its operator about itself."""

import contextlib
import functools
import os
import platform
from pathlib import Path

from ..foundation import byte_size


@functools.cache
def describe_hardware() -> str:
    board = ""
    with contextlib.suppress(OSError):
        board = Path("/proc/device-tree/model").read_text(errors="replace").strip("\0") + ", "
    memory = byte_size(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return f"{board}{platform.machine()}, {os.cpu_count()} cores, {memory}"


@functools.cache
def installed_version() -> str:
    from importlib import metadata  # slow to import

    return metadata.version("fedling")
