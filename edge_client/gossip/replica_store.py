"""A peer's replica of the ledger in its run folder: its own chain, and a copy of each other peer's."""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

from ...foundation import FedlingError, Refusal
from ...ledger.entries import Entry, Head
from ...ledger.file import LEDGER_FILE, ChainFile
from ...ledger.replicas import ReplicaFolder, chain_name
from ...protocol import Keys
from .replica import Replica

log = logging.getLogger(__name__)


class ReplicaStore:
    """Loads a `Replica` from disk, and appends what it has gained since."""

    def __init__(self, folder: Path, keys: Keys, run: bytes) -> None:
        self._own, self._others = ChainFile(folder / LEDGER_FILE), ReplicaFolder(folder)
        self._keys, self._run, self._own_name = keys, run, chain_name(keys.verifying_key)
        self._written: dict[str, int] = {}

    def clear(self) -> None:
        """Of a run that stopped before its first checkpoint."""
        for file in (self._own, *self._others.files()):
            file.path.unlink(missing_ok=True)

    def load(self, replica: Replica) -> None:
        """A damaged chain of another peer is fetched again. Its own must be whole."""
        for file in (self._own, *self._others.files()):
            try:
                if file.mended():
                    self._load(replica, file)
            except Refusal as refusal:
                if file is self._own:
                    raise FedlingError(
                        f"{file.path} is damaged or another key's ({refusal}). "
                        "Restore it, or choose another folder."
                    ) from None
                log.warning("Fetching %s again, as %s.", file.path, refusal)
                file.path.unlink()
        with contextlib.suppress(FedlingError, Refusal):
            holdings = self._others.holdings()
            replica.take((), holdings.forks if holdings else ())

    def require(self, replica: Replica, head: Head) -> None:
        """Its own chain must hold the checkpoint's `head`, and any later one that this folder has listed."""
        heads = [head]
        with contextlib.suppress(FedlingError):
            holdings = self._others.holdings()
            heads += filter(None, [holdings.heads.get(self._own_name)] if holdings else ())
        for one in heads:
            if not ((entry := replica.own.at(one[0])) and entry.head == one):
                raise FedlingError(
                    f"{self._own.path} is missing or cut short: it lacks entry {one[0]}. Going on would sign "
                    "a second history, for which the others leave a peer out. Restore it; each other peer "
                    f"has a copy as replicas/{self._own_name}.jsonl."
                )

    def writer(self, replica: Replica) -> Callable[[Entry | None], None]:
        """What stores the replica as it is now, and then a new entry of its own. It may run on any thread."""
        chains = {name.hex(): chain for name, chain in replica.chains.items() if chain.last or chain.fork}
        news = {name: chain.packed[self._written.get(name, 0) :] for name, chain in chains.items()}
        heads = {name: chain.last.head for name, chain in chains.items() if chain.last}
        forks = [chain.fork for chain in chains.values() if chain.fork]
        self._written |= {name: head[0] for name, head in heads.items()}

        def write(entry: Entry | None) -> None:
            self._own.append([*map(Entry.unpacked, news.pop(self._own_name, ())), *filter(None, [entry])])
            if entry:
                self._written[self._own_name], heads[self._own_name] = entry.number, entry.head
            for name, packed in news.items():
                if packed:
                    self._others.extend(name, packed)
            self._others.list_holdings(heads, forks, self._keys, self._run)

        return write

    def _load(self, replica: Replica, file: ChainFile) -> None:
        name = self._own_name if file is self._own else file.path.stem
        packed = [e.packed for e in file.entries()]
        replica.take([(bytes.fromhex(name) if file is self._own else b"", packed)], ())
        if not any(key.hex() == name and chain.packed == packed for key, chain in replica.chains.items()):
            raise Refusal("its entries do not follow one another")
        self._written[name] = len(packed)
