"""Streaming sums in whole numbers, so that neither the order of arrival nor sharding can change a bit."""

import math

import numpy as np

from ..quantization import Delta

_KEPT_BITS = 33  # which leaves room in a float64's whole numbers for 2**20 terms
_BIN_BITS = 4


class VectorSum:
    """For long vectors of any scale. Each term is rounded to 2**-29 of its largest entry, or finer."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._bins: dict[int, np.ndarray] = {}  # by the exponent of their unit

    def add(self, delta: Delta, weight: float) -> None:
        if not (peak := delta.peak):
            return
        unit = -(-math.frexp(weight * peak)[1] // _BIN_BITS) * _BIN_BITS - _KEPT_BITS
        scaled = np.multiply(delta.values, math.ldexp(weight, -unit), dtype=np.float64)
        self._bin(unit)[delta.indices] += np.rint(scaled, out=scaled)

    def partial(self) -> list[tuple[int, np.ndarray]]:
        return list(self._bins.items())

    def merge(self, partial: list[tuple[int, np.ndarray]]) -> None:
        for unit, total in partial:
            self._bin(unit)[:] += total

    def total(self) -> np.ndarray:
        total = np.zeros(self._size)
        for unit in sorted(self._bins):
            total += self._bins[unit] * math.ldexp(1, unit)
        return total

    def _bin(self, unit: int) -> np.ndarray:
        if unit not in self._bins:
            self._bins[unit] = np.zeros(self._size)
        return self._bins[unit]


class ExactSum:
    """For short vectors whose entries differ in scale: Python's integers lose nothing."""

    _SHIFT = 1074  # makes the smallest float64 a whole number
    _LARGEST = int(np.finfo(np.float64).max) << _SHIFT

    def __init__(self) -> None:
        self._totals: list[int] = []

    def add(self, values: np.ndarray) -> None:
        ratios = map(float.as_integer_ratio, values.astype(np.float64).tolist())
        self._add([top << (self._SHIFT + 1 - bottom.bit_length()) for top, bottom in ratios])

    def partial(self) -> list[str]:
        return list(map(hex, self._totals))

    def merge(self, partial: list[str]) -> None:
        if partial:
            self._add([int(total, 16) for total in partial])

    def total(self) -> np.ndarray:
        bounded = (max(-self._LARGEST, min(total, self._LARGEST)) for total in self._totals)
        return np.array([total / (1 << self._SHIFT) for total in bounded])

    def _add(self, terms: list[int]) -> None:
        self._totals = (
            [a + b for a, b in zip(self._totals, terms, strict=True)] if self._totals else list(terms)
        )
