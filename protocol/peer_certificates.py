"""Devices recognising each other through a coordinator that they need not trust."""

import functools
from collections.abc import Callable

import msgspec

from ..foundation import Refusal, unpack
from .identity import STAFF_MARK, Identity
from .keys import verify
from .messages import Card, Key

_CERTIFICATE = msgspec.msgpack.Decoder(tuple[Key, Card | None])
_REMEMBERED = 4096

Verify = Callable[[bytes, bytes, bytes], None]


class PeerCertificates:
    """A device's means to sign for other devices, and to check their certificates: a key and its card."""

    def __init__(self, identity: Identity, verify: Verify = verify) -> None:
        self._identity, self.name, self._verify = identity, identity.name, verify
        self.certificate = msgspec.msgpack.encode((identity.keys.verifying_key, identity.card))
        self._key_of = functools.lru_cache(_REMEMBERED)(self._checked_key)

    def sign(self, content: bytes) -> bytes:
        return self._identity.keys.sign(content)

    def verify(self, name: str, certificate: bytes, signature: bytes, content: bytes) -> None:
        self._verify(self._key_of(name, certificate), signature, content)

    def _checked_key(self, name: str, certificate: bytes) -> bytes:
        if name.startswith(STAFF_MARK):  # whose keys the coordinator's machine holds
            raise Refusal(f"{name[:64]!r} is no device")
        key, card = unpack(_CERTIFICATE, certificate)
        self._identity.check(name, key, card)
        return key
