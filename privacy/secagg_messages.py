"""The messages of secure aggregation (SecAgg), and how a cohort's members authenticate each other."""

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


class Authenticator(Protocol):
    """Signs as this node, and checks that a signature is an enrolled device's."""

    @property
    def name(self) -> str: ...

    @property
    def certificate(self) -> bytes: ...

    def sign(self, content: bytes) -> bytes: ...

    def verify(self, name: str, certificate: bytes, signature: bytes, content: bytes) -> None: ...


class _SecAggMessage(msgspec.Struct, frozen=True, array_like=True):
    """On the wire, an array of its fields."""


class AdvertisedKey(_SecAggMessage, frozen=True):
    """A device's fresh public key, signed for one order on one model."""

    name: Annotated[str, Meta(max_length=256)]
    certificate: Annotated[bytes, Meta(max_length=256)]
    key: bytes
    signature: Signature

    @classmethod
    def of(cls, authenticator: Authenticator, key: bytes, terms: bytes) -> "AdvertisedKey":
        return cls(
            authenticator.name,
            authenticator.certificate,
            key,
            authenticator.sign(bound("offer", terms, authenticator.name, key)),
        )

    def verify(self, authenticator: Authenticator, terms: bytes) -> None:
        authenticator.verify(
            self.name, self.certificate, self.signature, bound("offer", terms, self.name, self.key)
        )


class CohortKeys(_SecAggMessage, frozen=True):
    """As much of the cohort as one device needs."""

    size: Annotated[int, Meta(ge=1, le=MAX_TERMS)]
    groups: list[bytes]  # the hash of each group's advertised keys
    adverts: dict[int, AdvertisedKey]  # its own and its neighbours', by place


class EncryptedShares(_SecAggMessage, frozen=True):
    """A device's masking key and, by neighbour, a sealed packet that vouches for it and holds any shares."""

    key: PublicKey
    packets: list[bytes]


Packets = dict[int, tuple[PublicKey, bytes]]  # to one device, by sender
Survivors = list[int]
Signatures = dict[int, Signature]


def bound(*parts: Any) -> bytes:
    """One hash for several values."""
    return hashlib.sha256(msgspec.msgpack.encode(("fedling sum", *parts))).digest()


def write(payload: Any) -> bytes:
    return msgspec.msgpack.encode(payload)


def read(kind: type[T], payload: bytes) -> T:
    return unpack(_decoder(kind), payload)


_decoder = functools.cache(msgspec.msgpack.Decoder)
