"""Shamir's secret sharing, for many secrets at once. A secret is nine elements of a 16-bit prime field."""

import functools
import os
from collections.abc import Sequence

import numpy as np

PRIME = 65_521
ELEMENTS = 9
SHARE_BYTES = 2 * ELEMENTS


def _uniform(*shape: int) -> np.ndarray:
    draws = np.frombuffer(os.urandom(8 * int(np.prod(shape))), "<u8") % np.uint64(PRIME)
    return draws.astype(np.int64).reshape(shape)


def new_secret() -> bytes:
    return _uniform(ELEMENTS).astype("<u2").tobytes()


@functools.lru_cache(maxsize=4)
def _powers(holders: int, threshold: int) -> np.ndarray:
    powers, places = np.ones((holders, threshold), np.int64), np.arange(1, holders + 1)
    for degree in range(1, threshold):
        powers[:, degree] = powers[:, degree - 1] * places % PRIME
    return powers


def split(secrets: bytes, holders: int, threshold: int) -> list[bytes]:
    """A share for each holder. Any `threshold` of them give the secrets, and fewer say nothing of them."""
    constant = np.frombuffer(secrets, "<u2")
    polynomials = np.vstack([constant, _uniform(threshold - 1, len(constant))])
    return [row.tobytes() for row in (_powers(holders, threshold) @ polynomials % PRIME).astype("<u2")]


def combine(holders: Sequence[int], shares: Sequence[bytes]) -> bytes:
    """The secrets, from the shares of the holders with these numbers. Shares may be joined end to end."""
    weights = []
    for holder in holders:
        top = bottom = 1
        for other in holders:
            if other != holder:
                top, bottom = top * (other + 1) % PRIME, bottom * (other - holder) % PRIME
        weights.append(top * pow(bottom, -1, PRIME) % PRIME)
    values = np.frombuffer(b"".join(shares), "<u2").reshape(len(shares), -1).astype(np.int64)
    return (np.array(weights) @ values % PRIME).astype("<u2").tobytes()
