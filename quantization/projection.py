"""A random rotation that a whole cohort shares, of which only the first coordinates are kept.

It is linear, so it suits a sum. Any update comes out as near-Gaussian entries of one spread, so one step and
a small modulus serve all. The rotation is random signs, then a Fourier transform of the entries in pairs.
"""

import hashlib
import math
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from ..foundation import Refusal


def padded_size(size: int) -> int:
    """At most 3% more, and with small prime factors."""
    unit = 2 ** max(size.bit_length() - 6, 1)
    return -(-size // unit) * unit


class Projection(msgspec.Struct, frozen=True, array_like=True):
    """A seeded random rotation, cut to its first `kept` coordinates."""

    seed: Annotated[bytes, Meta(max_length=16)]
    kept: Annotated[int, Meta(ge=2, multiple_of=2)]

    @classmethod
    def keeping(cls, about: float, size: int, seed: bytes) -> "Projection":
        return cls(seed, padded_size(size) if about >= size else max(2 * int(about / 2), 2))

    def apply(self, vector: np.ndarray) -> np.ndarray:
        """Of the same length as `vector`, on average."""
        padded = np.zeros(padded_size(len(vector)), np.float32)
        np.multiply(vector, self._signs(len(vector)), out=padded[: len(vector)])
        turned = np.fft.fft(padded.view(np.complex64), norm="ortho")[: self.kept // 2]
        return turned.astype(np.complex64).view(np.float32) * self.gain(len(vector))

    def restore(self, coordinates: np.ndarray, size: int) -> np.ndarray:
        """An unbiased estimate of the vector of `size` entries."""
        padded = np.zeros(padded_size(size), np.float32)
        padded[: self.kept] = coordinates * self.gain(size)
        turned = np.fft.ifft(padded.view(np.complex64), norm="ortho")
        return turned.astype(np.complex64).view(np.float32)[:size] * self._signs(size)

    def check(self, size: int) -> None:
        if self.kept > padded_size(size):
            raise Refusal("its rotation keeps more entries than the model has")

    def gain(self, size: int) -> np.float32:
        return np.float32(math.sqrt(padded_size(size) / self.kept))

    def _signs(self, size: int) -> np.ndarray:
        draws = np.frombuffer(hashlib.shake_128(self.seed).digest(-(-size // 8)), np.uint8)
        return 1 - 2 * np.unpackbits(draws, count=size).view(np.int8)


def round_randomly(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.floor(values + rng.random(len(values))).astype(np.int64)
