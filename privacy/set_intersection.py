"""Private set intersection by Diffie-Hellman (Meadows 1986), in libsodium's Ed25519 group.

The asker sends H(x)^a for its ids. The answerer returns a tag of each H(x)^ab, and H(y)^b for its own ids.
The asker raises those to a and compares tags. It learns the ids that both hold and how many the answerer has;
the answerer learns how many the asker has. That holds while both follow the protocol with their true sets.
"""

import hashlib
import os
from collections.abc import Sequence

import numpy as np
from nacl import bindings as sodium
from nacl.exceptions import CryptoError

from ..foundation import Refusal

POINT_BYTES = 32
TAG_BYTES = 16


class _Blinded:
    """A set under a fresh exponent, which is never stored."""

    def __init__(self, ids: Sequence[str]) -> None:
        self._exponent = sodium.crypto_core_ed25519_scalar_reduce(os.urandom(64))
        points = [self._raised(_point(own)) for own in ids]
        # Sorted by value, so that a place in the list says nothing of the order of the table.
        self.rows = np.array(sorted(range(len(points)), key=points.__getitem__), np.int32)
        self.points = b"".join(points[row] for row in self.rows)

    def _raised(self, point: bytes) -> bytes:
        try:
            return sodium.crypto_scalarmult_ed25519_noclamp(self._exponent, point)
        except CryptoError:
            raise Refusal("one of its blinded ids is not in the group") from None

    def _tags(self, points: bytes) -> list[bytes]:
        return [hashlib.sha256(self._raised(p)).digest()[:TAG_BYTES] for p in _pieces(points, POINT_BYTES)]


class Answerer(_Blinded):
    """The side of a private set intersection that learns only how many ids the other has."""

    def answer(self, asked: bytes) -> bytes:
        """The tags of the asker's points, in their order. They go back together with `points`."""
        return b"".join(self._tags(asked))


class Asker(_Blinded):
    """The side of a private set intersection that learns which ids both hold."""

    def match(self, tags: bytes, points: bytes) -> np.ndarray:
        """For each of our ids, its place among the answerer's `points`, or -1 if it is not there."""
        if len(tags) != TAG_BYTES * len(self.rows):
            raise Refusal("it did not answer for every blinded id")
        theirs = {tag: place for place, tag in enumerate(self._tags(points))}
        places = np.empty(len(self.rows), np.int32)
        places[self.rows] = [theirs.get(tag, -1) for tag in _pieces(tags, TAG_BYTES)]
        return places


def _point(own: str) -> bytes:
    """Elligator 2 reaches half of the group. The sum of two such points is uniform, as in RFC 9380."""
    hashed = hashlib.sha512(b"fedling id 1\0" + own.encode()).digest()
    halves = map(sodium.crypto_core_ed25519_from_uniform, (hashed[:32], hashed[32:]))
    return sodium.crypto_core_ed25519_add(*halves)


def _pieces(content: bytes, size: int) -> list[bytes]:
    if len(content) % size:
        raise Refusal("its blinded ids are cut short")
    return [content[start : start + size] for start in range(0, len(content), size)]
