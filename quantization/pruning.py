"""Fedling's update codecs: a few low-rank terms, and single entries where those leave too much.

Everything is whole multiples of one step for each tensor, and goes through one entropy coder.
"""

from typing import Annotated, ClassVar

import msgspec
import numpy as np
from msgspec import Meta

from ..foundation import Refusal, unpack
from . import entropy_coding, rounding, steps
from .importance import IMPORTANCE
from .layout import Delta, Layout
from .low_rank import MAX_SHIFT, Terms, find_terms
from .uplink import Trained, Uplink

MAX_RANK = 8

_Shifts = Annotated[tuple[Annotated[int, Meta(ge=0, le=MAX_SHIFT)], ...], Meta(max_length=MAX_RANK)]
_CODED = msgspec.msgpack.Decoder(tuple[steps.Differences, tuple[_Shifts, ...], bytes])


class _Pruned(Uplink, frozen=True):
    coarseness: Annotated[int, Meta(ge=-64, le=64)]  # the code of the step, in units of a typical entry
    rank: Annotated[int, Meta(ge=0, le=MAX_RANK)] = 4
    importance: Annotated[int, Meta(ge=0, lt=len(IMPORTANCE))] = 0

    def _typical(self, update: np.ndarray, relative: np.ndarray, layout: Layout) -> float: ...

    def _round(self, values: np.ndarray, rng: np.random.Generator) -> Delta: ...

    def encode(self, trained: Trained, layout: Layout, rng: np.random.Generator) -> bytes:
        return self.encode_leaving(trained, layout, rng)[0]

    def encode_leaving(
        self, trained: Trained, layout: Layout, rng: np.random.Generator
    ) -> tuple[bytes, np.ndarray]:
        relative = list(IMPORTANCE.values())[self.importance](trained, layout)
        step = self._typical(trained.update, relative, layout) * 2 ** (self.coarseness / 4)
        codes = steps.nearest_codes(step * relative)
        sizes, left_over = steps.sizes_of(codes), np.empty(layout.size, np.float32)
        for part, size in zip(layout.slices, sizes, strict=True):
            np.divide(trained.update[part], size, out=left_over[part])

        factors, shifts = [], []
        for matrix in layout.matrices if self.rank else ():
            terms = find_terms(matrix.of(left_over), matrix.rank_within(self.rank), rng)
            shifts.append(terms.shifts.tolist())
            if len(terms.shifts):
                matrix.of(left_over)[...] -= terms.product()
                factors += [terms.left, terms.right]
        entries = self._round(left_over, rng)
        packed = entropy_coding.encode(entropy_coding.joined(factors, entries))
        left_over[entries.indices] -= entries.values.astype(np.float32)
        for part, size in zip(layout.slices, sizes, strict=True):
            left_over[part] *= size
        return msgspec.msgpack.encode(
            (steps.to_differences(codes), shifts if factors else (), packed)
        ), left_over

    def decode(self, coded: bytes, layout: Layout) -> Delta:
        differences, shifts, packed = unpack(_CODED, coded)
        if len(shifts) not in (0, len(layout.matrices)):
            raise Refusal(f"it is misshapen: it has {len(shifts)} matrices, not {len(layout.matrices)}")
        sizes = steps.sizes_of(steps.from_differences(differences, layout))
        ranked = [
            (matrix, of_terms) for matrix, of_terms in zip(layout.matrices, shifts, strict=False) if of_terms
        ]
        factors_size = sum(len(of_terms) * (matrix.rows + matrix.columns) for matrix, of_terms in ranked)
        factors, entries = entropy_coding.parted(
            entropy_coding.decode(packed, factors_size + layout.size), factors_size
        )
        entry_steps = layout.spread(sizes, entries.positions)
        sparse = Delta(entries.positions, entries.values.astype(np.float32) * entry_steps)
        noise = None if self.carries_error else rounding.stochastic_variance(entries, entry_steps)
        if not ranked:
            return Delta(sparse.positions, sparse.values, noise)

        update = sparse.to_dense(layout.size)
        for matrix, of_terms in ranked:
            rank = len(of_terms)
            left, right, factors = np.split(
                factors, [rank * matrix.rows, rank * (matrix.rows + matrix.columns)]
            )
            scaled = left.reshape(rank, -1).astype(np.float32) * sizes[matrix.tensor]
            matrix.of(update)[...] += Terms(
                scaled, right.reshape(rank, -1), np.array(of_terms, np.int32)
            ).product()
        return Delta(slice(None), update, noise)


class Sampled(_Pruned, frozen=True, tag=1):
    """For devices seen rarely: an entry is kept with probability rising with its importance, and rescaled.

    The decoded update is unbiased, so nothing needs remembering. Keeping just the largest entries instead
    would drop the same small, steady pushes on every device.
    """

    def _typical(self, update: np.ndarray, relative: np.ndarray, layout: Layout) -> float:
        return float(np.average(layout.means(np.abs(update)) / relative, weights=layout.sizes))

    def _round(self, values: np.ndarray, rng: np.random.Generator) -> Delta:
        return rounding.stochastic(values, rng)


class Carried(_Pruned, frozen=True, tag=2):
    """For devices seen often: the most important entries go now, and the rest is carried forward."""

    carries_error: ClassVar[bool] = True

    def _typical(self, update: np.ndarray, relative: np.ndarray, layout: Layout) -> float:
        return float(np.average((layout.spreads(update) / relative) ** 2, weights=layout.sizes)) ** 0.5

    def _round(self, values: np.ndarray, rng: np.random.Generator) -> Delta:
        return rounding.sparse_dead_zone(values, 0.7)
