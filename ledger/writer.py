"""The ledger of a coordinator or a vertical host: an entry for each round, before that round's checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..protocol import Identity
from ..protocol.messages import Card
from .entries import Entry, Head, Opening, Receipt, Signer, next_entry
from .file import LEDGER_FILE, ChainFile


@dataclass(frozen=True)
class LedgerRound:
    """What the ledger says of one round, and who signs it."""

    signer: Identity
    cards: Mapping[bytes, Card]  # of the devices, by their keys
    models: Sequence[bytes]
    receipts: Sequence[Receipt] | None  # None where a run neither names nor counts its devices
    start: Sequence[bytes] = ()  # the models that the round began with


class LedgerWriter:
    """Appends signed entries to a run's chain."""

    def __init__(self, folder: Path, round: int, head: Head | None) -> None:
        """It goes on from a checkpoint's `round` and `head`, which the chain must hold.

        A host's checkpoint may name no head. Its chain may then be one round behind, or ahead.
        """
        self._file = ChainFile(folder / LEDGER_FILE)
        self._last = self._file.resumed(head, 0 if head else round - 1)
        self._parent = head[0] if head and self._last else 0
        if round and self._last and not head:
            self._parent = max((one.number for one in self._file.entries() if one.round <= round), default=0)
        self._is_open = False  # this process has said who signs
        self._keys: dict[str, bytes] = {}  # as last recorded

    @property
    def head(self) -> Head | None:
        return self._last.head if self._last else None

    def enter(self, run: bytes, round: int, entry: LedgerRound) -> Head:
        """Returns the head, for that round's checkpoint."""

        def signed(round: int, models: Sequence[bytes], **more: Any) -> Entry:
            unsigned = next_entry(self._last, round, self._parent, tuple(models), **more)
            self._last = unsigned.signed(entry.signer.keys, run)
            self._parent = self._last.number
            return self._last

        opening = (
            [] if self._is_open else [signed(round - 1, entry.start, opening=Opening.of(entry.signer, run))]
        )
        listed = sorted(entry.receipts or (), key=lambda receipt: receipt.credit.name)
        new = {r.credit.name: r.key for r in listed if r.key and self._keys.get(r.credit.name) != r.key}
        self._keys |= new
        self._is_open = True
        last = signed(
            round,
            entry.models,
            credits=None if entry.receipts is None else tuple(receipt.credit for receipt in listed),
            signers=tuple(Signer(name, key, entry.cards.get(key)) for name, key in new.items()),
        )
        self._file.append([*opening, last])
        return last.head
