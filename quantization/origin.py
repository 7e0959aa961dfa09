"""The weights that a run starts from, in few bytes.

A tensor that is known to be a fresh random draw is drawn again from a seed, with the same mean and spread.
Any other is rounded finely enough to keep what it has learned.
"""

import hashlib
import struct

import msgspec
import numpy as np

from ..foundation import Refusal, unpack
from . import entropy_coding, steps
from .layout import Layout

MATRIX_STEPS_PER_SPREAD = 16
SMALL_TENSOR_STEPS_PER_SPREAD = 128
SMALL_TENSOR = 512
ZERO_ORIGIN = b"\xc0"  # MessagePack's nil


class _Origin(msgspec.Struct, array_like=True):
    seed: bytes
    drawn: dict[int, tuple[float, float]]  # by tensor: its centre and its half-width
    step_differences: steps.Differences
    levels: bytes


_ORIGIN = msgspec.msgpack.Decoder(_Origin)


def encode_origin(
    weights: np.ndarray, layout: Layout, fresh: tuple[bool, ...], seed: int
) -> tuple[bytes, np.ndarray]:
    """The coded origin, and the full-precision weights to start from."""
    drawn: dict[int, tuple[float, float]] = {}
    sizes = np.ones(len(layout.shapes))
    rounded = weights[: layout.size].copy()
    for tensor, part in enumerate(layout.slices):
        values = weights[part]
        if fresh[tensor] and len(values) >= SMALL_TENSOR and _mostly_distinct(values[:4096]):
            drawn[tensor] = (float(values.mean()), float(values.std()) * 3**0.5)
            rounded[part] = 0
        elif len(magnitudes := np.abs(values[values != 0])):
            spread = 1.5 * np.median(magnitudes)  # the deviation of a bell curve, whatever the outliers
            fineness = (
                MATRIX_STEPS_PER_SPREAD if len(values) >= SMALL_TENSOR else SMALL_TENSOR_STEPS_PER_SPREAD
            )
            sizes[tensor] = max(spread / fineness, magnitudes.max() / 2**20)
    codes = steps.nearest_codes(sizes)
    levels = np.rint(rounded / layout.spread(steps.sizes_of(codes))).astype(np.int32)
    packed = entropy_coding.encode(entropy_coding.nonzero(levels))
    coded = msgspec.msgpack.encode(
        _Origin(struct.pack("<Q", seed), drawn, steps.to_differences(codes), packed)
    )

    start, origin = weights.copy(), decode_origin(coded, layout)
    for tensor in drawn:
        start[layout.slices[tensor]] = origin[layout.slices[tensor]]
    return coded, start


def _mostly_distinct(values: np.ndarray) -> bool:
    """As random draws are, and a fresh tensor of zeros or ones is not."""
    return len(np.unique(values)) > len(values) / 2


def decode_origin(coded: bytes, layout: Layout) -> np.ndarray:
    if coded == ZERO_ORIGIN:
        return np.zeros(layout.size, np.float32)
    origin = unpack(_ORIGIN, coded)
    weights = entropy_coding.decode(origin.levels, layout.size).to_dense(layout.size).astype(np.float32)
    weights *= layout.spread(steps.sizes_of(steps.from_differences(origin.step_differences, layout)))
    for tensor, (centre, half_width) in origin.drawn.items():
        if not 0 <= tensor < len(layout.shapes):
            raise Refusal("its first weights are for another model")
        # SHAKE, since numpy's generators may change between versions and a phone has none of them.
        stream = hashlib.shake_128(origin.seed + struct.pack("<I", tensor)).digest(
            2 * int(layout.sizes[tensor])
        )
        draws = np.frombuffer(stream, "<i2").astype(np.float32)
        weights[layout.slices[tensor]] = draws * np.float32(half_width / 2**15) + np.float32(centre)
    return weights
