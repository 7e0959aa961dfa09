"""A peer's copy of every member's chain, kept level by comparing heads with a neighbour."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ...experiment.task.settings.gossip import MAX_PEERS
from ...foundation import Refusal
from ...ledger.entries import CHAIN_NAME_BYTES, Entry, Fork, Signer
from ...protocol import Identity
from ...protocol.frames import CHUNK_BYTES
from .messages import Entries, Heads

log = logging.getLogger(__name__)

SPARE_ENTRIES = 10_000  # in a chain, beyond two for each round: every start adds one
MAX_LOOSE = 64


@dataclass(slots=True)
class Chain:
    """One peer's ledger entries, as far as this peer has them."""

    signer: Signer
    packed: list[bytes] = field(default_factory=list)
    last: Entry | None = None
    # Entries that came with a model before those that lead up to them.
    loose: dict[int, Entry] = field(default_factory=dict)
    fork: Fork | None = None

    def at(self, number: int) -> Entry | None:
        if number == len(self.packed):
            return self.last
        if 0 < number < len(self.packed):
            return Entry.unpacked(self.packed[number - 1])
        return self.loose.get(number)


class Replica:
    """A peer's copy of every peer's ledger chain, which also detects forks."""

    def __init__(self, identity: Identity, checked: Callable[[bytes, bytes], Entry], rounds: int) -> None:
        """`checked` unpacks an entry that the key has signed for this run, and refuses any other."""
        self._identity, self._checked, self._max_entries = identity, checked, 2 * rounds + SPARE_ENTRIES
        self.chains: dict[bytes, Chain] = {}
        self.exposed: set[bytes] = set()  # keys
        self.own = self.chain_of(Signer.of(identity))

    def chain_of(self, signer: Signer) -> Chain:
        name = signer.key[:CHAIN_NAME_BYTES]
        if name not in self.chains:
            self._identity.check(signer.name, signer.key, signer.card)
            if len(self.chains) >= MAX_PEERS:
                raise Refusal(f"the run already has {MAX_PEERS} peers")
            self.chains[name] = Chain(signer)
        chain = self.chains[name]
        if (chain.signer.key, chain.signer.name) != (signer.key, signer.name):
            raise Refusal("its key has another name's chain")
        return chain

    def add(self, chain: Chain, packed: bytes) -> Entry:
        entry = self._checked(packed, chain.signer.key)
        number, length = entry.number, len(chain.packed)
        if chain.fork or (number <= length and chain.packed[number - 1] == packed):
            return entry
        if number > self._max_entries or (
            entry.opening.signer != chain.signer if entry.opening else number == 1
        ):
            raise Refusal("its entry does not belong to its chain")
        for other in (chain.at(number), chain.at(number - 1), chain.loose.get(number + 1)):
            if other and entry.contradicts(other):
                self._expose(chain, Fork(chain.signer, other.packed, packed))
                return entry
        if number > length + 1:
            if len(chain.loose) < MAX_LOOSE:
                chain.loose[number] = entry
            return entry
        if not entry.follows(chain.last):
            raise Refusal("its entry does not begin a chain")
        following: Entry | None = entry
        while following:
            chain.packed.append(following.packed)
            chain.last, following = following, chain.loose.pop(following.number + 1, None)
        return entry

    def heads(self, *, only_own: bool = False) -> Heads:
        chains = {self.own.signer.key[:CHAIN_NAME_BYTES]: self.own} if only_own else self.chains
        return Heads(
            tuple(
                (name, len(chain.packed), chain.last.head[1] if chain.last else b"", chain.fork is not None)
                for name, chain in chains.items()
            ),
            only_own,
        )

    def missing_from(self, heads: Heads) -> Entries:
        """As much as fits one message."""
        theirs = {one[0]: one[1:] for one in heads.chains}
        chains, forks, room = [], [], CHUNK_BYTES
        for name, chain in self.chains.items():
            if heads.only and name not in theirs:
                continue
            if room <= 0:
                return Entries(tuple(chains), tuple(forks), True)
            length, head, knows_fork = theirs.get(name, (0, b"", False))
            if knows_fork or (chain.last and chain.last.head == (length, head) and not chain.fork):
                continue
            if chain.fork:
                forks.append(chain.fork)
                room -= len(chain.fork.first) + len(chain.fork.second) + 256
                continue
            # A longer chain shows a fork by its next link. One of the same length shows it by its last.
            if chain.last and length == len(chain.packed) and (length, head) != chain.last.head:
                length -= 1
            end = length
            while end < len(chain.packed) and room > 0:
                room, end = room - len(chain.packed[end]) - 16, end + 1
            if end > length:
                chains.append((name, tuple(chain.packed[length:end])))
        return Entries(tuple(chains), tuple(forks), room <= 0)

    def take(self, chains: Iterable[tuple[bytes, Sequence[bytes]]], forks: Iterable[Fork]) -> bool:
        """Returns whether any of it was news."""
        news = False
        for name, entries in chains:
            if (chain := self.chains.get(name)) is None:
                if not entries or (opening := Entry.unpacked(entries[0]).opening) is None:
                    raise Refusal("it sent a chain without its opening")
                self._checked(entries[0], opening.signer.key)
                chain = self.chain_of(opening.signer)
            before = len(chain.packed), chain.fork
            for packed in entries:
                self.add(chain, packed)
            news |= before != (len(chain.packed), chain.fork)
        for fork in forks:
            first, second = (self._checked(packed, fork.signer.key) for packed in (fork.first, fork.second))
            if not first.contradicts(second):
                raise Refusal("it accuses a peer of two entries that agree")
            if not (chain := self.chain_of(fork.signer)).fork:
                self._expose(chain, fork)
                news = True
        return news

    def _expose(self, chain: Chain, fork: Fork) -> None:
        log.warning("%r has signed two histories, and is left out from now on.", chain.signer.name)
        chain.fork = fork
        self.exposed.add(chain.signer.key)
