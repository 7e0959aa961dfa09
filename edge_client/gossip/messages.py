"""What gossip peers say to each other. The tags go on from those of `messages`."""

import msgspec

from ...ledger.entries import Fork, Hash, Packed
from ...protocol.frames import Parts
from ...protocol.messages import Card, Count, Digest, Key, Nonce


class _PeerMessage(msgspec.Struct, frozen=True, array_like=True):
    pass


class Hello(_PeerMessage, frozen=True, tag=64):
    """A peer's retained greeting to all, with its run and its keys."""

    run: Nonce
    session: Nonce  # new at every start; every message to this peer is signed for it
    verifying_key: Key
    sealing_key: Key
    card: Card | None
    done: Count = 0  # its last round, once it stays only for the others' sake


class Follow(_PeerMessage, frozen=True, tag=65):
    """A request for a neighbour's models, from this round on."""

    round: Count
    number: Count  # of the last entry of yours that came with a model
    holds: Digest  # that model


class Pending(_PeerMessage, frozen=True, tag=66):
    """The answer to `Follow` of a peer that has no such model yet."""


class Unfollow(_PeerMessage, frozen=True, tag=67):
    """A request that a neighbour stop sending its models."""


class Share(_PeerMessage, frozen=True, tag=68):
    """A peer's model, with the ledger entry that names it. Its one part is the sealed patch."""

    entry: Packed
    base: Digest


class Heads(_PeerMessage, frozen=True, tag=69):
    """A request for missing ledger entries: each chain's name, length and head, and if it has forked."""

    chains: tuple[tuple[Digest, Count, Hash, bool], ...]
    only: bool = False  # of these chains


class Entries(_PeerMessage, frozen=True, tag=70):
    """The answer to `Heads`: the ledger entries and proofs of forks that the asker lacks."""

    chains: tuple[tuple[Digest, tuple[Packed, ...]], ...]
    forks: tuple[Fork, ...]
    more: bool


PeerMessage = Hello | Follow | Pending | Unfollow | Share | Heads | Entries
BODIES = msgspec.msgpack.Decoder(tuple[PeerMessage, Parts])
