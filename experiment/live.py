"""What a run says of itself while it goes on, in two files that any other process may read."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import msgspec

from ..foundation import FedlingError, read_json, write_atomically
from ..protocol import Traffic

log = logging.getLogger(__name__)

BEAT_S = 1.0
SILENT_S = 30.0  # without a beat, after which the run counts as killed
LISTING_SHARE = 0.003  # of a core, for listing devices: the larger the fleet, the rarer the list
MAX_DEVICE_ROWS = 100_000
LIVE_FILE, DEVICES_FILE = "live.json", "devices.json"

State = Literal["running", "staying", "finished", "stopped", "failed"]


class RoundProgress(msgspec.Struct, frozen=True):
    """How far the round in hand has come."""

    round: int
    doing: str
    invited: int = 0
    accepted: int = 0
    refused: int = 0


class LiveStatus(msgspec.Struct, frozen=True, kw_only=True):
    """`live.json`: what a run is doing now."""

    state: State = "running"
    rounds: int = 0  # that the task asks for
    progress: RoundProgress | None = None
    trouble: str = ""  # why the round in hand was tried again, or why the run failed
    online: int | None = None
    joined: int | None = None
    bytes: Traffic | None = None
    private: bool = False  # then nothing names a device


class DeviceRow(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One device in `devices.json`."""

    name: str
    state: str = ""  # working, online, paused, offline or revoked
    hardware: str = ""
    up_bytes: int | None = None
    down_bytes: int | None = None
    last_round: int | None = None  # that holds an update of it


class _Devices(msgspec.Struct, frozen=True):
    devices: list[DeviceRow]


def read_live(run: Path) -> LiveStatus | None:
    """None if the run has said nothing, or a power cut has torn what it said."""
    try:
        silent_s = time.time() - (run / LIVE_FILE).stat().st_mtime
        live = read_json(run / LIVE_FILE, "live state", 1, LiveStatus)
    except (FedlingError, OSError):
        return None
    if silent_s > SILENT_S and live.state in ("running", "staying"):
        return _ended(live, "stopped" if live.state == "running" else "finished")
    return live


def read_devices(run: Path) -> list[DeviceRow]:
    try:
        return read_json(run / DEVICES_FILE, "device list", 1, _Devices).devices
    except FedlingError:
        return []


def _ended(live: LiveStatus, state: State, trouble: str = "") -> LiveStatus:
    return msgspec.structs.replace(live, state=state, trouble=trouble, progress=None, online=None)


class StatusWriter:
    """Asks for the run's state from a thread of its own, and writes what has changed."""

    def __init__(
        self, run: Path, live: Callable[[], LiveStatus], devices: Callable[[], list[DeviceRow]]
    ) -> None:
        self._run, self._live, self._devices = run, live, devices
        self._written: dict[str, bytes] = {}
        self._list_at_s, self._lock = 0.0, threading.Lock()

    def beat(self) -> None:
        self._write(LIVE_FILE, "live state", self._live())
        with contextlib.suppress(OSError):
            os.utime(self._run / LIVE_FILE)
        if time.monotonic() >= self._list_at_s:
            self.list_devices()

    def list_devices(self) -> None:
        with self._lock:
            began_s = time.thread_time()
            self._write(DEVICES_FILE, "device list", _Devices(self._devices()))
            self._list_at_s = time.monotonic() + (time.thread_time() - began_s) / LISTING_SHARE

    def end(self, state: State, trouble: str = "") -> None:
        self.list_devices()
        live = self._live()
        self._write(LIVE_FILE, "live state", _ended(live, state, "" if live.private else trouble))

    def _write(self, name: str, kind: str, value: msgspec.Struct) -> None:
        content = msgspec.json.encode({"fedling": kind, "format": 1} | msgspec.structs.asdict(value))
        if content != self._written.get(name):
            try:
                write_atomically(self._run / name, content, durable=False)
                self._written[name] = content
            except OSError as error:  # being watched must never stop a run
                log.debug("Could not write %s: %s.", name, error.strerror)


@contextlib.contextmanager
def writing_status(
    run: Path, live: Callable[[], LiveStatus], devices: Callable[[], list[DeviceRow]] = list
) -> Iterator[StatusWriter]:
    """Keep the run's live files current for the length of the block, then note how it ended."""
    own, over = StatusWriter(run, live, devices), threading.Event()

    def beat() -> None:
        while not over.wait(BEAT_S):
            own.beat()

    own.beat()
    (thread := threading.Thread(target=beat, name="fedling-status", daemon=True)).start()
    state, trouble = "stopped", ""
    try:
        yield own
        state = "finished"
    except Exception as error:
        state, trouble = "failed", str(error).encode(errors="replace").decode()
        raise
    finally:
        over.set()
        thread.join()
        own.end("finished" if state == "stopped" and live().state == "staying" else state, trouble)
