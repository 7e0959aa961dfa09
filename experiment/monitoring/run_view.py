"""A run's folder as the dashboard shows it. It only reads, so it may look at a run that is going on."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from ...foundation import FedlingError, PathLike, check_version
from ...protocol import Traffic
from .. import suspects
from ..live import (
    DEVICES_FILE,
    LIVE_FILE,
    SILENT_S,
    LiveStatus,
    RoundProgress,
    State,
    read_devices,
    read_live,
)
from ..run_folder import PrivacySpent, RoundRecord, RunFolder, Summary
from .curves import Curve, curves
from .device_table import DeviceTableRow, device_table

T = TypeVar("T")

MAX_RUNS = 12
READING_SHARE = 0.05  # of a core, for each file: the longer it takes to read, the less often it is read
_GOING = ("running", "staying")
_HISTORY, _SUMMARY = "history.jsonl", "summary.json"


class RunStatus(msgspec.Struct, frozen=True, kw_only=True):
    """How a run stands. `fedling report --json` prints one for each run."""

    format: int = 1
    name: str
    state: State | None  # None until it has begun
    round: int  # the last finished one
    rounds: int  # that the task asks for, or 0 if that is unknown
    progress: RoundProgress | None
    trouble: str
    online: int | None
    joined: int | None
    updates: int | None  # these two are None where a private run keeps them secret
    refused: int | None
    dropped: int  # devices
    suspected: int
    metrics: dict[str, float | None]  # of the last evaluation
    bytes: Traffic
    elapsed_s: float
    privacy: PrivacySpent | None
    private: bool  # then it names no device
    summary: Summary | None  # once it has finished
    unreadable: list[str]  # what is wrong with its files


class _CachedFile(Generic[T]):
    """What was last made of a file. While the file is unreadable the value stays, beside the `error`."""

    def __init__(self, path: Path, read: Callable[[], T], empty: T) -> None:
        self._path, self._read, self._empty, self._again_at_s = path, read, empty, -math.inf
        self.value, self.error, self.stamp = empty, "", ""

    def refresh(self) -> None:
        try:
            stat = self._path.stat()
            stamp = f"{stat.st_ino}-{stat.st_mtime_ns}-{stat.st_size}"
        except OSError:
            stamp = ""
        if stamp == self.stamp or time.monotonic() < self._again_at_s:
            return
        began_s, self.stamp = time.thread_time(), stamp
        try:
            self.value, self.error = self._read() if stamp else self._empty, ""
        except FedlingError as error:
            self.error = _text(str(error).replace(str(self._path), self._path.name))
        except OSError as error:
            self.error = f"{self._path.name}: {error.strerror}."
        self._again_at_s = time.monotonic() + (time.thread_time() - began_s) / READING_SHARE


class _History:
    def __init__(self, records: Sequence[RoundRecord] = ()) -> None:
        self.records, self.curves = records, curves(records)
        self.last = records[-1] if records else None
        self.updates = sum(record.updates for record in records)
        self.refused = sum(len(record.refused) for record in records)
        self.metrics = next((record.metrics for record in reversed(records) if record.metrics), {})


class RunView:
    """A read-only, cached view of a run's folder. Use it from one thread at a time."""

    def __init__(self, path: Path, name: str = "") -> None:
        self.path, self.name = path, _text(name or path.resolve().name)
        self._history = _CachedFile(path / _HISTORY, lambda: _History(RunFolder(path).history()), _History())
        self._summary = _CachedFile[Summary | None](path / _SUMMARY, self._read_summary, None)
        self._seen = _CachedFile(path / DEVICES_FILE, lambda: read_devices(path), [])
        self._suspects = _CachedFile(path / suspects.FILE, lambda: suspects.read_suspects(path), {})
        self._of_status = (self._history, self._summary, self._suspects)

    def status(self, ending_with: Summary | None = None) -> RunStatus:
        """Looks at the folder anew. A run that writes its own report gives its summary."""
        for file in self._of_status:
            file.refresh()
        live, history, summary = read_live(self.path), self._history.value, ending_with or self._summary.value
        last = history.last
        if summary and last and last.round > summary.rounds and not ending_with:
            summary = None  # the run went on
        state = "finished" if ending_with else self._state(live, summary)
        summary, live = summary if state in ("finished", "staying") else None, live or LiveStatus()
        going, latest = state in _GOING, summary or last
        privacy = latest and latest.privacy
        private = live.private or bool(privacy and privacy.epsilon is not None)
        counts = summary or history
        spent = (Traffic(), *filter(None, (live.bytes, last and last.bytes)))  # either may be the newer
        standings = Counter(suspect.standing for suspect in self._suspects.value.values())
        return RunStatus(
            name=self.name,
            state=state,
            round=summary.rounds if summary else last.round if last else 0,
            rounds=live.rounds,
            progress=live.progress if going else None,
            trouble="" if ending_with else live.trouble,
            online=live.online if going else None,
            joined=live.joined,
            updates=None if private and not counts.updates else counts.updates,
            refused=None if private else counts.refused,
            dropped=standings["dropped"],
            suspected=standings["suspected"],
            metrics=counts.metrics,
            bytes=summary.bytes if summary else max(spent, key=lambda traffic: traffic.total),
            elapsed_s=latest.elapsed_s if latest else 0.0,
            privacy=privacy,
            private=private,
            summary=msgspec.structs.replace(summary, clusters=[]) if summary and private else summary,
            unreadable=[file.error for file in self._of_status if file.error],
        )

    def stamps(self) -> dict[str, str]:
        """Each changes when what it names does."""
        self._seen.refresh()
        of_devices = (self._history, self._seen, self._suspects)
        return {"curves": self._history.stamp, "devices": " ".join(file.stamp for file in of_devices)}

    def curves(self) -> dict[str, Curve]:
        self._history.refresh()
        return self._history.value.curves

    def devices(self, status: RunStatus) -> list[DeviceTableRow]:
        if status.private:
            return []
        self._seen.refresh()
        live = status.state in _GOING
        return device_table(self._seen.value, self._history.value.records, self._suspects.value, live=live)

    def _state(self, live: LiveStatus | None, summary: Summary | None) -> State | None:
        if live and live.state in _GOING:
            return live.state
        if summary:
            return "finished"
        if live:  # one that finished has no summary once it is rolled back
            return "failed" if live.state == "failed" else "stopped"
        if self._history.stamp:
            return "running" if self._age_s(_HISTORY) < SILENT_S else "stopped"
        return None

    def _age_s(self, name: str) -> float:
        try:
            return time.time() - (self.path / name).stat().st_mtime
        except OSError:
            return math.inf

    def _read_summary(self) -> Summary:
        try:
            summary = msgspec.json.decode((self.path / _SUMMARY).read_bytes(), type=Summary)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise FedlingError(f"{_SUMMARY} is damaged ({error}).") from None
        check_version(_SUMMARY, summary.format, 1)
        return summary


def open_runs(runs: Sequence[PathLike], *, wait: bool = False) -> list[RunView]:
    """With `wait`, a run need not have begun. Each is named by enough of its path to tell it apart."""
    paths = list({Path(run).resolve(): Path(run) for run in runs}.items())
    if not 0 < len(paths) <= MAX_RUNS:
        raise FedlingError(f"Give 1 to {MAX_RUNS} runs, not {len(paths)}.")
    for _, path in () if wait else paths:
        if not any((path / name).exists() for name in (_HISTORY, _SUMMARY, LIVE_FILE)):
            raise FedlingError(f"{path} holds no run. Give the folder that was named by --out.")
    depth = 1
    while len({whole.parts[-depth:] for whole, _ in paths}) < len(paths):
        depth += 1
    return [RunView(path, str(Path(*whole.parts[-depth:]))) for whole, path in paths]


def _text(name: str) -> str:
    """A path need not be UTF-8."""
    return name.encode(errors="replace").decode()
