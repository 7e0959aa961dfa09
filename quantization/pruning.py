"""Fedling's update codecs: a few low-rank terms, and single entries where those leave too much.

Everything is whole multiples of one step for each tensor, and goes through one entropy coder.
"""

from typing import Annotated, ClassVar, Self

import msgspec
import numpy as np
from msgspec import Meta

from ..foundation import Refusal, unpack
from . import entropy_coding, rotation, rounding, steps
from .importance import IMPORTANCE
from .layout import Delta, Layout
from .low_rank import MAX_SHIFT, LowRankFactors, find_terms
from .update_codec import RawUpdate, TaggedCodec, register

MAX_RANK = 8
MAX_COARSENESS = 96

_Shifts = Annotated[tuple[Annotated[int, Meta(ge=0, le=MAX_SHIFT)], ...], Meta(max_length=MAX_RANK)]
_Seed = Annotated[bytes, Meta(max_length=rotation.SEED_BYTES)]
_CODED = msgspec.msgpack.Decoder(tuple[steps.Differences, tuple[_Shifts, ...], _Seed, bytes])


class _Pruned(TaggedCodec, frozen=True):
    coarseness: Annotated[int, Meta(ge=-64, le=MAX_COARSENESS)]  # the step's code, in typical entries
    rank: Annotated[int, Meta(ge=0, le=MAX_RANK)] = 4
    importance: Annotated[int, Meta(ge=0, lt=len(IMPORTANCE))] = 0

    def _typical(self, update: np.ndarray, relative: np.ndarray, layout: Layout) -> float:
        """The size of a typical entry, against which `coarseness` sets the step."""
        raise NotImplementedError

    def _prune(self, values: np.ndarray, layout: Layout, rng: np.random.Generator) -> tuple[bytes, Delta]:
        """A rotation's seed, if there is one, and whole numbers for values that are measured in steps."""
        raise NotImplementedError

    def coarser(self, excess: float) -> Self | None:
        coarseness = self.coarseness + max(1, round(2 * np.log2(excess)))
        return msgspec.structs.replace(self, coarseness=coarseness) if coarseness <= MAX_COARSENESS else None

    def encode(self, raw: RawUpdate, layout: Layout, rng: np.random.Generator) -> bytes:
        return self._encode(raw, layout, rng)[0]

    def _encode(
        self, raw: RawUpdate, layout: Layout, rng: np.random.Generator
    ) -> tuple[bytes, np.ndarray, Delta, np.ndarray]:
        """The coded update; then, in steps, what its terms left and its entries; then the steps."""
        relative = list(IMPORTANCE.values())[self.importance](raw, layout)
        step = self._typical(raw.update, relative, layout) * 2 ** (self.coarseness / 4)
        codes = steps.nearest_codes(step * relative)
        sizes, left_over = steps.sizes_of(codes), np.empty(layout.size, np.float32)
        for part, size in zip(layout.slices, sizes, strict=True):
            np.divide(raw.update[part], size, out=left_over[part])

        factors, shifts = [], []
        for matrix in layout.matrices if self.rank else ():
            terms = find_terms(matrix.of(left_over), matrix.rank_within(self.rank), rng)
            shifts.append(terms.shifts.tolist())
            if len(terms.shifts):
                matrix.of(left_over)[...] -= terms.product()
                factors += [terms.left, terms.right]
        seed, entries = self._prune(left_over, layout, rng)
        packed = entropy_coding.encode(entropy_coding.joined(factors, entries))
        coded = msgspec.msgpack.encode((steps.to_differences(codes), shifts if factors else (), seed, packed))
        return coded, left_over, entries, sizes

    def decode(self, coded: bytes, layout: Layout) -> Delta:
        differences, shifts, seed, packed = unpack(_CODED, coded)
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
        update = np.zeros(layout.size, np.float32)
        update[entries.indices] = entries.values
        if seed:
            rotation.unrotate(update, seed, layout)
        for matrix, of_terms in ranked:
            rank = len(of_terms)
            left, right, factors = np.split(
                factors, [rank * matrix.rows, rank * (matrix.rows + matrix.columns)]
            )
            terms = LowRankFactors(
                left.reshape(rank, -1), right.reshape(rank, -1), np.array(of_terms, np.int32)
            )
            matrix.of(update)[...] += terms.product()
        return Delta.dense(layout.scale(update, sizes))


@register
class Sampled(_Pruned, frozen=True, tag=1):
    """The codec for devices seen rarely: the decoded update is unbiased, so nothing needs remembering."""

    def _typical(self, update: np.ndarray, relative: np.ndarray, layout: Layout) -> float:
        return float(np.average(layout.means(np.abs(update)) / relative, weights=layout.sizes))

    def _prune(self, values: np.ndarray, layout: Layout, rng: np.random.Generator) -> tuple[bytes, Delta]:
        return rotation.rotate_and_prune(values, layout, rng)


@register
class Carried(_Pruned, frozen=True, tag=2):
    """The codec for devices seen often: the largest entries go now, and error feedback carries the rest."""

    carries_error: ClassVar[bool] = True

    def encode_leaving(
        self, raw: RawUpdate, layout: Layout, rng: np.random.Generator
    ) -> tuple[bytes, np.ndarray]:
        coded, left_over, entries, sizes = self._encode(raw, layout, rng)
        left_over[entries.indices] -= entries.values.astype(np.float32)
        return coded, layout.scale(left_over, sizes)

    def _typical(self, update: np.ndarray, relative: np.ndarray, layout: Layout) -> float:
        return float(np.average((layout.rms(update) / relative) ** 2, weights=layout.sizes)) ** 0.5

    def _prune(self, values: np.ndarray, layout: Layout, rng: np.random.Generator) -> tuple[bytes, Delta]:
        return b"", rounding.sparse_dead_zone(values, 0.7)
