"""Where each tensor lies in a flat vector, and vectors that are mostly zero."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

SMALLEST_MATRIX_SIDE = 8
SMALLEST_BLOCK = 1024
MAX_BLOCKS_A_TENSOR = 64


@dataclass(frozen=True)
class Matrix:
    """A tensor seen as rows, with its last axis as the columns."""

    tensor: int
    part: slice
    rows: int
    columns: int

    def of(self, vector: np.ndarray) -> np.ndarray:
        return vector[self.part].reshape(self.rows, self.columns)

    def rank_within(self, most: int) -> int:
        return min(most, min(self.rows, self.columns) // 2)


@dataclass(frozen=True)
class Layout:
    """Where the trainable tensors lie in a flat vector. `state_size` entries of running state follow them."""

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

    @cached_property
    def sides(self) -> tuple[tuple[int, int], ...]:
        """Each tensor's rows and columns. Its last axis is the columns."""
        return tuple((math.prod(shape[:-1]), shape[-1] if shape else 1) for shape in self.shapes)

    @cached_property
    def matrices(self) -> tuple[Matrix, ...]:
        """The tensors that are large enough in both directions to gain from factors."""
        return tuple(
            Matrix(tensor, self.slices[tensor], *sides)
            for tensor, sides in enumerate(self.sides)
            if min(sides) >= SMALLEST_MATRIX_SIDE
        )

    @cached_property
    def blocks(self) -> "Layout":
        """The same entries, with each large matrix cut into runs of whole rows."""
        sizes = [[int(size)] for size in self.sizes]
        for matrix in self.matrices:
            rows = max(-(-SMALLEST_BLOCK // matrix.columns), -(-matrix.rows // MAX_BLOCKS_A_TENSOR))
            starts = range(0, matrix.rows, rows)
            sizes[matrix.tensor] = [min(rows, matrix.rows - start) * matrix.columns for start in starts]
        return Layout(tuple((size,) for of_tensor in sizes for size in of_tensor), self.state_size)

    @cached_property
    def tensor_of_block(self) -> np.ndarray:
        return np.searchsorted(self.starts, self.blocks.starts, side="right") - 1

    def rms(self, vector: np.ndarray) -> np.ndarray:
        """The root mean square of each tensor."""
        return np.array([l2_norm(vector[part]) for part in self.slices]) / np.sqrt(self.sizes)

    def means(self, vector: np.ndarray) -> np.ndarray:
        """The mean of each tensor."""
        return np.array([float(vector[part].mean()) for part in self.slices])

    def scale(self, vector: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Multiply each tensor by its factor, in place."""
        for part, factor in zip(self.slices, factors, strict=False):
            vector[part] *= factor
        return vector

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

    @property
    def positions(self) -> np.ndarray:
        """The indices of a sparse delta."""
        assert isinstance(self.indices, np.ndarray)
        return self.indices

    @cached_property
    def peak(self) -> float:
        """The largest magnitude, which is finite only if all are."""
        return float(np.maximum(self.values.max(initial=0), -self.values.min(initial=0)))

    def scaled(self, factor: float) -> "Delta":
        return Delta(self.indices, self.values.astype(np.float64) * factor)

    def to_dense(self, size: int) -> np.ndarray:
        vector = np.zeros(size, self.values.dtype)
        vector[self.indices] = self.values
        return vector


def l2_norm(vector: np.ndarray) -> float:
    """The L2 (Euclidean) norm, also where float32 squares would overflow or vanish."""
    with np.errstate(over="ignore"):
        squares = float(np.einsum("i,i", vector, vector))
    if not 1e-30 < squares < 1e30:
        squares = float(np.square(vector, dtype=np.float64).sum())
    return math.sqrt(squares)
