"""A node's keys: Ed25519 to sign, and HPKE (RFC 9180) to seal a payload for one recipient."""

import os
from functools import cached_property
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from ..foundation import Refusal, StoredFormat
from .messages import Key

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)


class Keys(msgspec.Struct, frozen=True, dict=True):
    """A node's two secret keys: one signs its messages, and one opens what is sealed for it."""

    signing_secret: Key
    sealing_secret: Key

    def __repr__(self) -> str:
        return f"Keys(public={self.verifying_key.hex()})"

    @classmethod
    def generate(cls) -> "Keys":
        return cls(os.urandom(32), os.urandom(32))

    @classmethod
    def kept_in(cls, path: Path) -> "Keys":
        """The keys in `path`, made on first use."""
        if not path.exists():
            _FILE.write(path, cls.generate(), private=True)
        return _FILE.read(path)

    @cached_property
    def _signer(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(self.signing_secret)

    @cached_property
    def _opener(self) -> X25519PrivateKey:
        return X25519PrivateKey.from_private_bytes(self.sealing_secret)

    @cached_property
    def verifying_key(self) -> bytes:
        return self._signer.public_key().public_bytes_raw()

    @cached_property
    def sealing_key(self) -> bytes:
        return self._opener.public_key().public_bytes_raw()

    def sign(self, content: bytes) -> bytes:
        return self._signer.sign(content)

    def unseal(self, sealed: bytes, context: bytes) -> bytes:
        try:
            return _SUITE.decrypt(sealed, self._opener, context)
        except (InvalidTag, ValueError):
            raise Refusal("its payload was not sealed for this exchange") from None


_FILE = StoredFormat("keys", 1, Keys)


def verify(verifying_key: bytes, signature: bytes, content: bytes) -> None:
    try:
        Ed25519PublicKey.from_public_bytes(verifying_key).verify(signature, content)
    except InvalidSignature:
        raise Refusal("its signature is wrong") from None


def seal(content: bytes, sealing_key: bytes, context: bytes) -> bytes:
    try:
        return _SUITE.encrypt(content, X25519PublicKey.from_public_bytes(sealing_key), context)
    except ValueError:
        raise Refusal("the recipient's sealing key is unusable") from None
