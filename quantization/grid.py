"""Weights as integers: origin + step * level + low-rank terms, with a step for each block of rows."""

from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np

from . import steps
from .dropout import SubModel, cut
from .layout import Layout, Matrix
from .low_rank import LowRankFactors
from .rounding import MAX_LEVEL

RANK = 16


class QuantizedWeights(msgspec.Struct, frozen=True):
    """A model's weights as integers laid out as `ModelBasis.parts`, and the code of each part's step."""

    codes: np.ndarray
    levels: np.ndarray
    sub_model: SubModel | None = None  # all other levels are zero

    @classmethod
    def compact(
        cls, codes: np.ndarray, levels: np.ndarray, sub_model: SubModel | None = None
    ) -> "QuantizedWeights":
        largest = max(int(levels.max()), -int(levels.min()))
        return cls(codes, levels.astype(np.min_scalar_type(-largest - 1)), sub_model)

    def rescaled(self, codes: np.ndarray, parts: Layout) -> np.ndarray:
        """New int32 levels: those nearest to these on a grid with other steps, ties towards zero."""
        levels = self.levels.astype(np.int32)
        old, new = steps.sizes_of(self.codes), steps.sizes_of(codes)
        for index in np.flatnonzero(codes != self.codes):
            part = levels[parts.slices[index]]
            where = np.flatnonzero(part != 0)
            # The product is exact and IEEE division is correctly rounded, so all processors agree.
            scaled = np.abs(part[where]) * float(old[index]) / float(new[index])
            part[where] = np.copysign(np.ceil(np.minimum(scaled, MAX_LEVEL) - 0.5), part[where])
        return levels


@dataclass(frozen=True)
class Factors:
    """Where a matrix's low-rank factors lie among the parts: one for all left ones, then one for each right.

    The left factors share one step. A right factor's step is a power of two.
    """

    matrix: Matrix
    rank: int
    left_part: int

    @property
    def right_parts(self) -> slice:
        return slice(self.left_part + 1, self.left_part + 1 + self.rank)

    def terms(self, codes: np.ndarray, levels: np.ndarray, parts: Layout) -> LowRankFactors:
        """Its factors are views of `levels`."""
        left = parts.slices[self.left_part]
        right = levels[left.stop : left.stop + self.rank * self.matrix.columns]
        shifts = (-codes[self.right_parts] // 4).astype(np.int32)
        return LowRankFactors(levels[left].reshape(self.rank, -1), right.reshape(self.rank, -1), shifts)


@dataclass(frozen=True)
class ModelBasis:
    """What all versions of one run's model share: the tensors' layout, and the first weights."""

    layout: Layout
    origin: np.ndarray

    @cached_property
    def factors(self) -> tuple[Factors, ...]:
        found, part = [], len(self.layout.blocks.shapes)
        for matrix in self.layout.matrices:
            found.append(Factors(matrix, matrix.rank_within(RANK), part))
            part = found[-1].right_parts.stop
        return tuple(found)

    @cached_property
    def parts(self) -> Layout:
        """The blocks of the tensors, and then the factors of each matrix."""
        shapes = list(self.layout.blocks.shapes)
        for factors in self.factors:
            shapes += [(factors.rank, factors.matrix.rows), *[(factors.matrix.columns,)] * factors.rank]
        return Layout(tuple(shapes))

    def zero(self) -> QuantizedWeights:
        return QuantizedWeights(
            np.zeros(len(self.parts.shapes), np.int64), np.zeros(self.parts.size, np.int8)
        )

    def offsets(self, codes: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """How far each weight lies from the origin."""
        sizes = steps.sizes_of(codes)
        offsets = self.layout.blocks.scale(levels[: self.layout.size].astype(np.float32), sizes)
        for factors in self.factors:
            terms = factors.terms(codes, levels, self.parts)
            if len(used := np.flatnonzero(terms.left.any(axis=1))):
                product = terms.only(used).product(np.float64).astype(np.float32)
                product *= sizes[factors.left_part]
                factors.matrix.of(offsets)[...] += product
        return offsets

    def weights(self, grid: QuantizedWeights) -> np.ndarray:
        weights = self.offsets(grid.codes, grid.levels)
        weights += self.origin
        return cut(grid.sub_model, self.layout).masked(weights) if grid.sub_model else weights

    def sent(self, sub_model: SubModel | None) -> np.ndarray | slice:
        """The levels that a patch covers."""
        return cut(sub_model, self.layout).indices if sub_model else slice(None)

    def grid_of(
        self, codes: np.ndarray, sent_levels: np.ndarray, sub_model: SubModel | None
    ) -> QuantizedWeights:
        if sub_model:
            sent_levels = cut(sub_model, self.layout).placed(sent_levels, np.zeros(self.parts.size, np.int32))
        return QuantizedWeights.compact(codes, sent_levels, sub_model)
