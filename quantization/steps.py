"""Step sizes as small integers, so that they cost little and mean the same on every processor.

Code `c` stands for (4 + c mod 4) * 2**(c div 4 - 2): four sizes an octave, each exact in float32.
"""

from typing import Annotated

import numpy as np
from msgspec import Meta

from ..foundation import Refusal
from .layout import Layout

LIMIT = 400

# The first tensor's code, then each code less the one before it. Most take a single byte.
Differences = tuple[Annotated[int, Meta(ge=-2 * LIMIT, le=2 * LIMIT)], ...]


def nearest_codes(sizes: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.clip(np.rint(4 * np.log2(sizes)), -LIMIT, LIMIT).astype(np.int64)


def sizes_of(codes: np.ndarray) -> np.ndarray:
    return np.ldexp(4 + codes % 4, (codes // 4 - 2).astype(np.int32)).astype(np.float32)


def to_differences(codes: np.ndarray) -> Differences:
    """Trailing zeros are left out, so one step for the whole model is one number."""
    return tuple(np.trim_zeros(np.diff(codes, prepend=0), "b").tolist())


def from_differences(differences: Differences, layout: Layout) -> np.ndarray:
    missing = len(layout.shapes) - len(differences)
    if missing < 0:
        raise Refusal(f"it is misshapen: it has {len(differences)} tensors, not {len(layout.shapes)}")
    return checked(np.cumsum(np.array([*differences, *[0] * missing], np.int64)))


def checked(codes: np.ndarray) -> np.ndarray:
    if np.abs(codes).max() > LIMIT:
        raise Refusal("its step sizes are out of range")
    return codes
