"""What passes in the steps of a protected sum, and how its members know each other."""

import functools
import hashlib
from typing import Annotated, Any, Protocol, TypeVar

import msgspec
from msgspec import Meta

from ..foundation import unpack
from .modular_vector import MAX_TERMS

T = TypeVar("T")
PublicKey = Annotated[bytes, Meta(min_length=32, max_length=32)]
Signature = Annotated[bytes, Meta(min_length=64, max_length=64)]


class Witness(Protocol):
    """Signs as this node, and checks that a signature is an enrolled device's."""

    @property
    def name(self) -> str: ...

    @property
    def badge(self) -> bytes: ...

    def sign(self, content: bytes) -> bytes: ...

    def verify(self, name: str, badge: bytes, signature: bytes, content: bytes) -> None: ...


class _Letter(msgspec.Struct, frozen=True, array_like=True):
    pass


class Offer(_Letter, frozen=True):
    """A device's fresh public key, signed for one order on one model."""

    name: Annotated[str, Meta(max_length=256)]
    badge: Annotated[bytes, Meta(max_length=256)]
    key: bytes
    signature: Signature

    @classmethod
    def of(cls, witness: Witness, key: bytes, terms: bytes) -> "Offer":
        return cls(witness.name, witness.badge, key, witness.sign(bound("offer", terms, witness.name, key)))

    def verify(self, witness: Witness, terms: bytes) -> None:
        witness.verify(self.name, self.badge, self.signature, bound("offer", terms, self.name, self.key))


class Roster(_Letter, frozen=True):
    """As much of the cohort as one device needs."""

    size: Annotated[int, Meta(ge=1, le=MAX_TERMS)]
    groups: list[bytes]  # the hash of each group's offers
    offers: dict[int, Offer]  # its own and its neighbours', by place


class Dealt(_Letter, frozen=True):
    """A device's masking key and, by neighbour, a sealed packet that vouches for it and holds any shares."""

    key: PublicKey
    packets: list[bytes]


Packets = dict[int, tuple[PublicKey, bytes]]  # to one device, by sender
Survivors = list[int]
Signatures = dict[int, Signature]


def bound(*parts: Any) -> bytes:
    """One hash for several values."""
    return hashlib.sha256(msgspec.msgpack.encode(("fedling sum", *parts))).digest()


def write(letter: Any) -> bytes:
    return msgspec.msgpack.encode(letter)


def read(kind: type[T], letter: bytes) -> T:
    return unpack(_decoder(kind), letter)


_decoder = functools.cache(msgspec.msgpack.Decoder)
