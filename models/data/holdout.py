"""Keeping a share of a device's examples from training, for federated evaluation."""

from collections.abc import Iterable
from math import ceil

import numpy as np

from ..examples import Examples
from .settings import Schema

_TEXT_KEY_TOKENS = 3  # a text's last row fills up as it grows, so only its beginning may decide its side
_BLOCK_VALUES = 2**17


def split_holdout(examples: Examples, schema: Schema) -> tuple[Examples, Examples]:
    """Training and held-out examples. Give it unscaled examples.

    An example's side follows from its content and not from its place, so it stays put when files grow,
    appear or vanish. Windows that overlap both sides are in neither.
    """
    if not schema.holdout or not len(examples):
        return examples, examples.take(slice(0))
    window, stride = schema.window or 1, schema.stride or schema.window or 1
    sequences = [x for x in examples.x if x.ndim > 1 and x.shape[1] % window == 0]
    if stride < window and sequences:
        recording = max(sequences, key=np.size).reshape(len(examples), window, -1)
        train, held = _split_windows(recording, stride, schema.holdout)
    else:
        keys = _hash([examples.x[0][:, :_TEXT_KEY_TOKENS]] if schema.words else examples.x + examples.y)
        held = _uniform(keys if schema.words else keys + _repeats(keys)) < schema.holdout
        train = ~held
    return examples.take(np.flatnonzero(train)), examples.take(np.flatnonzero(held))


def _split_windows(windows: np.ndarray, stride: int, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Hold out stretches at regular intervals along each recording, with a gap on either side."""
    gap = ceil(windows.shape[1] / stride) - 1
    stretch = ceil(4 * (gap + 1) * max(1, share / (1 - share)))
    period = round(min(stretch / share, 2**40))
    first = np.append(True, _hash([windows[1:, :-stride]]) != _hash([windows[:-1, stride:]]))
    begins, recording = np.flatnonzero(first), np.cumsum(first) - 1
    phase = (_uniform(_hash([windows[begins]])) * period).astype(np.int64)
    place = (np.arange(len(windows)) + (phase - begins)[recording]) % period
    return (place >= stretch + gap) & (place < period - gap), place < stretch


def _repeats(keys: np.ndarray) -> np.ndarray:
    """How many equal keys come before each, so that a common row is shared between the sides."""
    order = np.argsort(keys, kind="stable")
    repeats = np.empty(len(keys), np.uint64)
    repeats[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return repeats


def _hash(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """64 bits for each row of some 32-bit arrays, the same on every machine."""
    total = np.zeros(1, np.uint64)
    for array in arrays:
        width = int(np.prod(array.shape[1:]))
        factors = _mix(np.arange(width, dtype=np.uint64)) | np.uint64(1)
        sums, step = np.empty(len(array), np.uint64), max(1, _BLOCK_VALUES // width)
        for start in range(0, len(array), step):
            block = np.ascontiguousarray(array[start : start + step]).reshape(-1, width)
            sums[start : start + step] = block.view(np.uint32).astype(np.uint64) @ factors
        total = _mix(total + sums)
    return total


def _mix(keys: np.ndarray) -> np.ndarray:
    """SplitMix64 (Steele, Lea and Flood, 2014)."""
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))


def _uniform(keys: np.ndarray) -> np.ndarray:
    return (_mix(keys) >> np.uint64(11)) / 2.0**53
