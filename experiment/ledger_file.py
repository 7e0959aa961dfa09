"""A chain of the ledger on disk, as one line of JSON for each entry, and the head that a device keeps."""

import contextlib
import logging
import mmap
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ..foundation import FedlingError, Refusal, write_atomically
from ..protocol.ledger import Entry, Head, head_text

log = logging.getLogger(__name__)

LEDGER_FILE = "ledger.jsonl"
HEAD_FILE = "ledger-head"
MAX_LINE_BYTES = 512 * 2**20  # a round of a million devices

_DECODER = msgspec.json.Decoder(Entry)


@dataclass(frozen=True)
class ChainFile:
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

    def resumed(self, head: Head | None) -> Entry | None:
        """The entry to go on from. The chain must hold `head`, unless it was removed altogether."""
        with contextlib.suppress(Refusal):
            last = self.mended()
            if not (last and head) or last.head == head or any(e.head == head for e in self.entries()):
                return last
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


def keep_head(state: Path, head: Head) -> None:
    try:
        write_atomically(state / HEAD_FILE, f"fedling head 1 {head_text(head)}\n".encode(), durable=False)
    except OSError as error:
        log.warning("Could not save %s: %s.", error.filename, error.strerror)
