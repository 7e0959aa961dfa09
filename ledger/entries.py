"""The ledger's entries: signed, chained by their hashes, and the same for a coordinator and for a peer."""

import hashlib
from functools import cached_property
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ..foundation import Refusal, unpack
from ..protocol import frames
from ..protocol.identity import Identity, check_card
from ..protocol.keys import Keys, verify
from ..protocol.messages import Card, Count, Key
from ..protocol.topics import MAX_NAME_CHARACTERS

VERSION = 1
HEAD_BYTES = 16
CHAIN_NAME_BYTES = 8  # a gossip peer's chain is named by the start of its key
MAX_ENTRY_BYTES = 4096  # of a gossip peer

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARACTERS)]
Hash = Annotated[bytes, Meta(max_length=32)]
Signature = Annotated[bytes, Meta(min_length=64, max_length=64)]
Packed = Annotated[bytes, Meta(max_length=MAX_ENTRY_BYTES)]  # an entry
Head = tuple[Count, Hash]  # an entry's number and the start of its hash, which vouch for all before it


class Signer(msgspec.Struct, frozen=True, array_like=True):
    """A node's name and verifying key, with its enrolment card if it has one."""

    name: Name
    key: Key
    card: Card | None = None

    @classmethod
    def of(cls, identity: Identity) -> "Signer":
        return cls(identity.name, identity.keys.verifying_key, identity.card)

    def check(self, fleet_key: bytes | None) -> None:
        """Refuse it unless that fleet enrolled it."""
        check_card(fleet_key, self.name, self.key, self.card)


class Fork(msgspec.Struct, frozen=True, array_like=True):
    """Two entries of one key that no single history can hold."""

    signer: Signer
    first: Packed
    second: Packed


class Opening(msgspec.Struct, frozen=True, array_like=True):
    """The part of an entry that says who signs it and the entries after it."""

    version: Count
    run: Hash
    signer: Signer
    fleet_key: Key | None
    prefix: Annotated[str, Meta(max_length=1024)]  # of the topics, which devices' signatures cover

    @classmethod
    def of(cls, identity: Identity, run: bytes) -> "Opening":
        return cls(VERSION, run, Signer.of(identity), identity.fleet_key, identity.broker.prefix)


class Proof(msgspec.Struct, frozen=True, array_like=True):
    """A device's own signature on its reply."""

    epoch: Hash
    exchange: Count
    signature: Signature


class Credit(msgspec.Struct, frozen=True, array_like=True):
    """One update that went into a model."""

    name: Name
    update: Hash  # of the device's reply; in gossip, the name of the peer's model
    examples: Count = 0  # as claimed
    proof: Proof | None = None

    def check(self, key: bytes, topic: str) -> None:
        assert self.proof
        context = frames.context(topic, self.proof.epoch)
        verify(key, self.proof.signature, frames.pledge(context, self.proof.exchange, self.update))


class Receipt(msgspec.Struct, frozen=True, array_like=True):
    """A credit on its way to the ledger, with the key that made its proof."""

    credit: Credit
    key: bytes = b""

    @classmethod
    def unsigned(cls, name: str, update: bytes, examples: int) -> "Receipt":
        return cls(Credit(name, hashlib.sha256(update).digest(), examples))


class Entry(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, dict=True):
    """One signed record in the ledger: a round's models and contributors, linked to the entry before."""

    number: Annotated[int, Meta(ge=1, lt=2**48)]
    previous: Hash
    round: Count
    parent: Count  # the entry whose models these were trained from. After a rollback it is not the last
    models: Annotated[tuple[Hash, ...], Meta(max_length=256)]  # one for each cluster
    credits: tuple[Credit, ...] | None = None  # None where a run publishes no participants
    examples: Count = 0  # that a peer trained on itself
    signers: tuple[Signer, ...] = ()  # devices' keys, each before its first proof
    opening: Opening | None = None
    signature: Annotated[bytes, Meta(max_length=64)] = b""

    @cached_property
    def packed(self) -> bytes:
        return msgspec.msgpack.encode(msgspec.structs.astuple(self))

    @staticmethod
    def unpacked(packed: bytes) -> "Entry":
        entry = Entry(*unpack(_FIELDS, packed))
        if entry.packed != packed:
            raise Refusal("its entry is not in the one form that is hashed")
        return entry

    @cached_property
    def hash(self) -> bytes:
        return hashlib.sha256(self.packed).digest()

    @cached_property
    def head(self) -> Head:
        return self.number, self.hash[:HEAD_BYTES]

    def signed(self, keys: Keys, run: bytes) -> "Entry":
        return msgspec.structs.replace(self, signature=keys.sign(self._content(run)))

    def check(self, key: bytes, run: bytes) -> None:
        verify(key, self.signature, self._content(run))

    def follows(self, before: "Entry | None") -> bool:
        return (self.number, self.previous) == ((before.number + 1, before.hash) if before else (1, b""))

    def contradicts(self, other: "Entry") -> bool:
        first, second = sorted((self, other), key=lambda entry: entry.number)
        if first.number == second.number:
            return first.hash != second.hash
        return second.number == first.number + 1 and not second.follows(first)

    def _content(self, run: bytes) -> bytes:
        """It names the run, so that a key's entries in two runs never pass for two histories of one."""
        return msgspec.msgpack.encode(("fedling ledger", VERSION, run, msgspec.structs.astuple(self)[:-1]))


_TYPES: Any = tuple(field.type for field in msgspec.structs.fields(Entry))
_FIELDS: "msgspec.msgpack.Decoder[tuple[Any, ...]]" = msgspec.msgpack.Decoder(tuple.__class_getitem__(_TYPES))


def next_entry(last: Entry | None, round: int, parent: int, models: tuple[bytes, ...], **more: Any) -> Entry:
    """Not yet signed."""
    return Entry(last.number + 1 if last else 1, last.hash if last else b"", round, parent, models, **more)


def head_text(head: Head) -> str:
    return f"{head[0]}:{head[1].hex()}"
