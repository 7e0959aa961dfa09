"""Where each tensor lies in a flat vector, and vectors that are mostly zero."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Layout:
    """The trainable tensors in order. `state_size` further entries, such as running means, follow them."""

    shapes: tuple[tuple[int, ...], ...]
    state_size: int = 0

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.array([math.prod(shape) for shape in self.shapes], np.int64)

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def size(self) -> int:
        return int(self.sizes.sum())

    @cached_property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(int(a), int(a + n)) for a, n in zip(self.starts, self.sizes, strict=True))

    def means(self, vector: np.ndarray) -> np.ndarray:
        """The mean of each tensor."""
        return np.array([vector[part].mean(dtype=np.float64) for part in self.slices])

    def spread(self, per_tensor: np.ndarray, indices: np.ndarray | None = None) -> np.ndarray:
        """Each entry's tensor's value, for all entries or for those at the ascending `indices`."""
        if indices is None:
            return np.repeat(per_tensor, self.sizes)
        return np.repeat(per_tensor, np.diff(np.searchsorted(indices, self.starts), append=len(indices)))


@dataclass(frozen=True)
class Delta:
    """A change to a vector: `values` at ascending `indices`, or everywhere when that is a slice."""

    indices: np.ndarray | slice
    values: np.ndarray

    @classmethod
    def dense(cls, values: np.ndarray) -> "Delta":
        return cls(slice(None), values)

    def to_dense(self, size: int) -> np.ndarray:
        vector = np.zeros(size, self.values.dtype)
        vector[self.indices] = self.values
        return vector
