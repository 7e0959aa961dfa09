"""The coordinator's ledger: an entry for each round, written before that round's checkpoint."""

from collections.abc import Iterable, Mapping

from ..experiment.run_folder import Checkpoint, RunFolder
from ..ledger.entries import Entry, Head, Opening, Receipt, Signer, next_entry
from ..ledger.file import LEDGER_FILE, ChainFile
from ..protocol import Broker, Identity
from ..protocol.identity import COORDINATOR
from ..protocol.messages import Card
from .transport import Audience, Request

HEAD_EVERY = 8  # rounds


def head_for(call: Request, place: int) -> Head | None:
    """What the device at this place in a cohort is told. One always gets the head; in a poll, all do."""
    is_due = call.whom.audience is not Audience.DRAW or place == 0 or (call.round + place) % HEAD_EVERY == 0
    return call.head if is_due else None


class LedgerWriter:
    def __init__(
        self, folder: RunFolder | None, head: Head | None, *, anonymous: bool = False, reached: int = 0
    ) -> None:
        """Going on from a checkpoint's `head`. An `anonymous` ledger neither names nor counts devices."""
        self._folder, self._anonymous = folder, anonymous
        self._file = folder and ChainFile(folder.path / LEDGER_FILE)
        self._last = self._file.resumed(head, reached) if self._file else None
        self._parent = head[0] if head and self._last else 0
        self._identity: Identity | None = None
        self._cards: Mapping[bytes, Card] = {}
        self._run: bytes | None = None  # of this process's opening
        self._keys: dict[str, bytes] = {}  # as last recorded

    @classmethod
    def without_rollback(cls, folder: RunFolder, round: int) -> "LedgerWriter":
        """For a run whose every round builds on the last one that was entered.

        Its checkpoint, now of `round`, is written before the entry, so the ledger may be one round behind.
        """
        keeper = cls(folder, None, reached=round - 1)
        keeper._parent = keeper._last.number if keeper._last else 0
        return keeper

    @property
    def head(self) -> Head | None:
        return self._last.head if self._last else None

    def sign_as(self, identity: Identity, cards: Mapping[bytes, Card]) -> None:
        """Otherwise it signs with the run folder's keys. `cards` are the devices', by key, as they come."""
        self._identity, self._cards = identity, cards

    def record(self, before: Checkpoint, models: Iterable[bytes], receipts: Iterable[Receipt]) -> Head | None:
        """Enter the round that follows `before`. Returns the head, for that round's checkpoint."""
        start = (state.model.digest for state in before.states)
        return self.enter(before.run, before.round + 1, models, receipts, start)

    def enter(
        self,
        run: bytes,
        round: int,
        models: Iterable[bytes],
        receipts: Iterable[Receipt],
        start: Iterable[bytes] = (),
    ) -> Head | None:
        """`start` names the models that the round began with."""
        if self._folder is None or self._file is None:
            return None
        identity = self._identity or Identity(COORDINATOR, self._folder.keys(), Broker("127.0.0.1", 1883))
        self._identity, entries = identity, []

        def add(round: int, models: Iterable[bytes], **more: object) -> Entry:
            entry = next_entry(self._last, round, self._parent, tuple(models), **more)
            self._last = entry.signed(identity.keys, self._run or b"")
            self._parent = self._last.number
            entries.append(self._last)
            return self._last

        if self._run is None:
            self._run = run
            add(round - 1, start, opening=Opening.of(identity, run))
        listed = [] if self._anonymous else sorted(receipts, key=lambda receipt: receipt.credit.name)
        new = {r.credit.name: r.key for r in listed if r.key and self._keys.get(r.credit.name) != r.key}
        self._keys |= new
        entry = add(
            round,
            models,
            credits=None if self._anonymous else tuple(receipt.credit for receipt in listed),
            signers=tuple(Signer(name, key, self._cards.get(key)) for name, key in new.items()),
        )
        self._file.append(entries)
        return entry.head
