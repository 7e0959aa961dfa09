"""Streaming sums in integers, so that the order of arrival cannot change a single bit."""

import math

import numpy as np

from ..quantization import Delta

_KEPT_BITS = 40  # which leaves room in 64 bits for 2**23 terms
_BIN_BITS = 8


class VectorSum:
    """For long vectors of any scale. Each term keeps at least 32 bits below its largest entry."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._bins: dict[int, np.ndarray] = {}  # by the exponent of their unit

    def add(self, delta: Delta, weight: float) -> None:
        if not len(delta.values):
            return
        largest = weight * max(float(delta.values.max()), -float(delta.values.min()))
        unit = -(-math.frexp(largest)[1] // _BIN_BITS) * _BIN_BITS - _KEPT_BITS
        scaled = np.multiply(delta.values, math.ldexp(weight, -unit), dtype=np.float64)
        self._bin(unit)[delta.indices] += scaled.astype(np.int64)

    def merge(self, other: "VectorSum") -> None:
        for unit, total in other._bins.items():
            self._bin(unit)[:] += total

    def total(self) -> np.ndarray:
        total = np.zeros(self._size)
        for unit in sorted(self._bins):
            total += self._bins[unit] * math.ldexp(1, unit)
        return total

    def _bin(self, unit: int) -> np.ndarray:
        if unit not in self._bins:
            self._bins[unit] = np.zeros(self._size, np.int64)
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

    def merge(self, other: "ExactSum") -> None:
        if other._totals:
            self._add(other._totals)

    def total(self) -> np.ndarray:
        bounded = (max(-self._LARGEST, min(total, self._LARGEST)) for total in self._totals)
        return np.array([total / (1 << self._SHIFT) for total in bounded])

    def _add(self, terms: list[int]) -> None:
        self._totals = (
            [a + b for a, b in zip(self._totals, terms, strict=True)] if self._totals else list(terms)
        )
