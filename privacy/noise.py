"""Noise and sampling for differential privacy, from the operating system's randomness alone."""

import math
import os
from collections.abc import Sequence

import numpy as np

# With this much more variance, a discrete Gaussian is a randomly rounded continuous one, to within 1e-33 an
# entry (Peikert 2010). So are sums of such shares, and the continuous Gaussian's accounting holds for all.
SMOOTHING_VARIANCE = 4.0
_REACH = 9.5  # deviations, beyond which lies less than 2**-63


def _draws(count: int) -> np.ndarray:
    return np.frombuffer(os.urandom(8 * count), "<u8")


def discrete_gaussian(variance: float, count: int) -> np.ndarray:
    """Integers with odds exp(-k**2 / 2 variance), by inverting the tail of their magnitude."""
    magnitudes = np.arange(math.ceil(_REACH * math.sqrt(variance)), -1, -1, dtype=np.float64)
    tails = np.cumsum(np.exp(-(magnitudes**2) / (2 * variance)) * np.where(magnitudes, 2, 1))
    draws = _draws(count)
    bounds = (tails[:-1] / tails[-1] * 2.0**63).astype(np.uint64)
    sizes = len(bounds) - np.searchsorted(bounds, draws >> np.uint64(1), side="right")
    return np.where(draws & np.uint64(1), sizes, -sizes).astype(np.int64)


def noise(deviation: float, count: int) -> np.ndarray:
    """Integers that protect as a continuous Gaussian of this deviation does."""
    return discrete_gaussian(deviation**2 + SMOOTHING_VARIANCE, count)


def poisson_sample(names: Sequence[str], rate: float) -> list[str]:
    """Each name with probability `rate`, whatever becomes of the others."""
    return [
        names[int(index)] for index in np.flatnonzero(_draws(len(names)) >> np.uint64(11) < rate * 2.0**53)
    ]


def gaussian_delta(epsilon: float, spent: float) -> float:
    """The delta of Gaussian releases whose 1 / multiplier**2 add up to `spent` (Balle and Wang 2018)."""
    mu = math.sqrt(spent)
    upper, lower = (math.erfc((epsilon / mu + half) / math.sqrt(2)) / 2 for half in (-mu / 2, mu / 2))
    return upper - math.exp(epsilon) * lower
