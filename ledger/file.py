"""A chain of the ledger on disk, as one line of JSON for each entry, and the head that a device keeps."""

import contextlib
import logging
import math
import mmap
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ..foundation import FedlingError, Refusal, write_atomically
from .entries import HEAD_BYTES, Entry, Head, head_text

log = logging.getLogger(__name__)

LEDGER_FILE = "ledger.jsonl"
HEAD_FILE = "ledger-head"
MAX_LINE_BYTES = 512 * 2**20  # a round of a million devices
KEPT_RUNS, KEPT_HEADS = 4, 8  # on a device; the heads are of each run

_DECODER = msgspec.json.Decoder(Entry)
_HEAD_LINE = re.compile(rf"(?:((?:[0-9a-f]{{2}})+) )?([0-9]{{1,20}}):([0-9a-fA-F]{{{2 * HEAD_BYTES}}})")


@dataclass(frozen=True)
class ChainFile:
    """An append-only file of one chain's entries."""

    path: Path

    def append(self, entries: Iterable[Entry], *, durable: bool = True) -> None:
        with self.path.open("ab") as file:
            file.writelines(msgspec.json.encode(entry) + b"\n" for entry in entries)
            file.flush()
            if durable:
                os.fsync(file.fileno())

    def entries(self) -> Iterator[Entry]:
        """Refuses the first line that is not exactly as it would be written. Half a last line is left out."""
        with self.path.open("rb") as file:
            while (line := file.readline(MAX_LINE_BYTES)).endswith(b"\n") or len(line) == MAX_LINE_BYTES:
                yield _parsed(line)

    def is_torn(self) -> bool:
        with self.path.open("rb") as file:
            file.seek(max(self.path.stat().st_size - 1, 0))
            return file.read() not in (b"", b"\n")

    def mended(self) -> Entry | None:
        """The last entry, once the half line that a power cut may have left is removed."""
        if not (self.path.exists() and self.path.stat().st_size):
            return None
        with self.path.open("r+b") as file:
            with mmap.mmap(file.fileno(), 0) as content:
                end = content.rfind(b"\n") + 1
                line = content[content.rfind(b"\n", 0, max(end - 1, 0)) + 1 : end]
            file.truncate(end)
        return _parsed(line) if line else None

    def resumed(self, head: Head | None, round: int = 0) -> Entry | None:
        """The entry to go on from. Unless it was removed, the chain must hold `head` and reach `round`."""
        if not self.path.exists():
            return None
        with contextlib.suppress(Refusal):
            last, opening, holds = None, None, head is None
            for entry in self.entries():
                if not entry.follows(last):
                    raise Refusal("a link is broken")
                last, opening, holds = entry, entry.opening or opening, holds or entry.head == head
            if last and opening:  # no link vouches for the last
                last.check(opening.signer.key, opening.run)
            if holds and (last.round if last else 0) >= round:
                return self.mended()
        raise FedlingError(
            f"{self.path} is damaged or cut short; `fedling ledger verify` says where. Restore it, or move "
            "it away to go on with a new ledger."
        )


def _parsed(line: bytes) -> Entry:
    try:
        entry = _DECODER.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refusal(f"it is no entry ({str(error)[:120]})") from None
    # JSON has many spellings of one value, and base64 has spare bits.
    if msgspec.json.encode(entry) != line.rstrip(b"\n").removesuffix(b"\r"):
        raise Refusal("it was rewritten")
    return entry


def read_heads(file: Path) -> dict[bytes, list[Head]]:
    """By run, each in the order of coming, so that the latest is last. A line may name no run."""
    with file.open(encoding="utf-8-sig", errors="replace") as opened:
        text = opened.read(8192)
    heads: dict[bytes, list[Head]] = {}
    for line in re.sub(r"\Afedling head 2\s", "", text).strip().splitlines():
        if not (found := _HEAD_LINE.fullmatch(line.strip())):
            return {}
        heads.setdefault(bytes.fromhex(found[1] or ""), []).append((int(found[2]), bytes.fromhex(found[3])))
    return heads


def keep_head(state: Path, head: Head, run: bytes) -> None:
    """Beside some older ones, or a coordinator could wipe the evidence of a rewrite by sending a new head."""
    if len(head[1]) != HEAD_BYTES:
        return
    file = state / HEAD_FILE
    try:
        runs = read_heads(file) if file.exists() else {}
        runs[run] = _thinned([*(held for held in runs.pop(run, ()) if held != head), head])
        lines = [
            f"{name.hex()} {head_text(held)}\n".lstrip()
            for name, heads in list(runs.items())[-KEPT_RUNS:]
            for held in heads
        ]
        write_atomically(file, "".join(["fedling head 2\n", *lines]).encode(), durable=False)
    except OSError as error:
        log.warning("Could not save %s: %s.", error.filename, error.strerror)


def _thinned(heads: list[Head]) -> list[Head]:
    """Spread evenly. Two that came out of order go last, and the earliest such pair never."""

    def worth(place: int) -> float:
        before, after = heads[place - 1][0] if place else 0, heads[place + 1][0]
        if not before < heads[place][0] < after:
            return math.inf
        return after - before

    while len(heads) > KEPT_HEADS:
        del heads[min(reversed(range(len(heads) - 1)), key=worth)]
    return heads
