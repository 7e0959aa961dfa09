"""From numbers of steps to whole numbers of steps."""

import numpy as np

from .layout import Delta

MAX_LEVEL = 2**22


def dead_zone(values: np.ndarray, threshold: float) -> np.ndarray:
    """Round away from zero only past `threshold` of a step. At 0.5 this is plain rounding."""
    return np.trunc(values + np.copysign(np.float32(1 - threshold), values))


def sparse_dead_zone(values: np.ndarray, threshold: float) -> Delta:
    kept = np.flatnonzero(np.abs(values) > threshold)
    return _integers(kept, np.maximum(np.abs(values[kept]) + np.float32(1 - threshold), 1), values)


def stochastic(values: np.ndarray, rng: np.random.Generator) -> Delta:
    """Round up with the probability that makes the result unbiased. Small entries are thus mostly pruned."""
    magnitudes = rng.random(len(values), np.float32)
    magnitudes += np.abs(values)
    kept = np.flatnonzero(magnitudes >= 1)
    return _integers(kept, magnitudes[kept], values)


def stochastic_variance(integers: Delta, steps: np.ndarray) -> Delta:
    """About what `stochastic` added: most of a lone step is noise, and a sixth of any further one."""
    share = np.where(np.abs(integers.values) == 1, 0.8, 1 / 6)
    return Delta(integers.indices, share * np.square(steps, dtype=np.float64))


def _integers(kept: np.ndarray, magnitudes: np.ndarray, values: np.ndarray) -> Delta:
    return Delta(kept, np.copysign(np.minimum(magnitudes, MAX_LEVEL), values[kept]).astype(np.int32))
