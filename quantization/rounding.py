"""From numbers of steps to whole numbers of steps."""

import numpy as np

from .layout import Delta

MAX_LEVEL = 2**22


def dead_zone(values: np.ndarray, threshold: float) -> np.ndarray:
    """Round away from zero only past `threshold` of a step. At 0.5 this is plain rounding."""
    return np.trunc(values + np.copysign(np.float32(1 - threshold), values))


def sparse_dead_zone(values: np.ndarray, threshold: float | np.ndarray) -> Delta:
    """`dead_zone`, as a sparse vector over the flattened values."""
    beyond = np.abs(values)
    beyond -= np.float32(threshold)
    kept = np.flatnonzero(beyond > 0)
    return _integers(kept, beyond.ravel()[kept] + 1, values.ravel())


def stochastic(values: np.ndarray, rng: np.random.Generator) -> Delta:
    """Round up with the probability that makes the result unbiased. Small entries are thus mostly pruned."""
    magnitudes = rng.random(len(values), np.float32)
    magnitudes += np.abs(values)
    kept = np.flatnonzero(magnitudes >= 1)
    return _integers(kept, magnitudes[kept], values)


def _integers(kept: np.ndarray, magnitudes: np.ndarray, values: np.ndarray) -> Delta:
    return Delta(kept, np.copysign(np.minimum(magnitudes, MAX_LEVEL), values[kept]).astype(np.int32))
