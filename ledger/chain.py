"""One chain of the ledger, checked against itself: its links, its signer and its devices' signatures."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..foundation import Refusal
from ..protocol import Topics
from ..protocol.identity import COORDINATOR
from ..protocol.refusal_log import printable
from .entries import VERSION, Entry, Head, Opening
from .file import ChainFile


@dataclass(frozen=True, slots=True)
class Line:
    """What stays in memory of an entry. Its credits are read again when they are needed."""

    head: Head
    round: int
    parent: int
    models: tuple[bytes, ...]
    is_opening: bool


class CheckedChain:
    """A chain's file, as far as it is sound. With a `fleet_key`, its signers must be of that fleet."""

    def __init__(self, file: ChainFile, fleet_key: bytes | None) -> None:
        self.file, self._fleet_key = file, fleet_key
        self.lines: list[Line] = []
        self.openings: list[Opening] = []
        self.new_keys: list[int] = []  # entries that change to a key that no fleet enrolled
        self.is_private = False  # some round names no devices
        self.fault = ""  # what is wrong with the line after `lines`
        self._device_keys: dict[str, bytes] = {}
        self._last_exchanges: dict[tuple[str, bytes], int] = {}  # by device and epoch
        try:
            self._read()
        except Refusal as refusal:
            self.fault = f"{file.path}, line {len(self.lines) + 1}: {printable(str(refusal))}."

    def holds(self, head: Head) -> bool:
        return 0 < head[0] <= len(self.lines) and self.lines[head[0] - 1].head == head

    def lineage(self, number: int) -> set[int]:
        """That entry and those that its models descend from."""
        numbers = set()
        while number:
            numbers.add(number)
            number = self.lines[number - 1].parent
        return numbers

    def rounds_behind(self, number: int) -> Iterator[Entry]:
        """The entries of the rounds that went into that entry's models."""
        numbers = self.lineage(number)
        for _, entry in zip(self.lines, self.file.entries(), strict=False):
            if entry.number in numbers and not entry.opening:
                yield entry

    def _read(self) -> None:
        last = None
        for entry in self.file.entries():
            if entry.opening:
                self._open(entry.opening, entry.number)
            self._check_link(entry, last)
            self._check_credits(entry)
            self.is_private |= entry.credits is None and not entry.opening
            self.lines.append(Line(entry.head, entry.round, entry.parent, entry.models, bool(entry.opening)))
            last = entry
        if last is None:
            raise Refusal("it holds no entry")

    def _open(self, opening: Opening, number: int) -> None:
        if opening.version != VERSION:
            raise Refusal(f"it has format version {opening.version}, and this Fedling reads {VERSION}")
        if self._fleet_key not in (None, opening.fleet_key):
            raise Refusal("its signer is not of this fleet")
        signer, before = opening.signer, self.openings[-1] if self.openings else opening
        # A coordinator's key may be renewed, or change with the way that the run is served.
        if signer.name != before.signer.name or (signer.name != COORDINATOR and signer != before.signer):
            raise Refusal("it has another signer than the entries before it")
        signer.check(opening.fleet_key)
        is_enrolled = opening.fleet_key is not None and opening.fleet_key == before.fleet_key
        if signer.key != before.signer.key and not is_enrolled:
            self.new_keys.append(number)
        self.openings.append(opening)

    def _check_link(self, entry: Entry, last: Entry | None) -> None:
        if entry.number != len(self.lines) + 1:
            raise Refusal(f"it is entry {entry.number}, so entries were removed, repeated or reordered")
        if not self.openings:
            raise Refusal("it names no signer")
        entry.check(self.openings[-1].signer.key, self.openings[-1].run)
        if not entry.follows(last) or entry.parent >= entry.number:
            raise Refusal("it does not follow the entry before it")

    def _check_credits(self, entry: Entry) -> None:
        opening, keys, exchanges = self.openings[-1], self._device_keys, self._last_exchanges
        for signer in entry.signers:
            signer.check(opening.fleet_key)
            keys[signer.name] = signer.key
        for credit in entry.credits or ():
            if (proof := credit.proof) is None:
                continue
            if credit.name not in keys or exchanges.get((credit.name, proof.epoch), -1) >= proof.exchange:
                raise Refusal(f"it counts a reply of {credit.name!r} again, or without its key")
            exchanges[credit.name, proof.epoch] = proof.exchange
            try:
                credit.check(keys[credit.name], Topics(opening.prefix).up(credit.name))
            except Refusal:
                raise Refusal(f"{credit.name!r} did not sign the update that it is credited with") from None
