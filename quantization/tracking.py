"""How Fedling sends the model down: as integers that follow the weights, while few of them change."""

from dataclasses import dataclass

import numpy as np

from ..foundation import FedlingError
from . import steps
from .dropout import SubModel, hidden_layers
from .grid import Factors, ModelBasis, QuantizedWeights
from .layout import Layout
from .low_rank import MAX_FACTOR, MAX_SHIFT, LowRankFactors, find_terms
from .model_publisher import Memory, ModelPublisher, RoundInfo, ServerStep
from .origin import encode_origin
from .published_model import Model
from .rounding import MAX_LEVEL, dead_zone, sparse_dead_zone

_MEMORY = 0.9
_NEW_TERMS_A_ROUND = 4
# Changing a step disturbs many levels, so it waits until the step is this many codes from the ideal one.
_STEP_SLACK = 2.4


@dataclass(frozen=True)
class TrackingPublisher(ModelPublisher):
    """A publisher that quantizes the model so that the patch between two rounds is small."""

    coarseness: float = 1.0  # scales every step
    dropout: float = 0.0  # the share of hidden units that a round leaves out

    def origin(
        self, weights: np.ndarray, layout: Layout, fresh: tuple[bool, ...], seed: int
    ) -> tuple[bytes, np.ndarray]:
        return encode_origin(weights, layout, fresh, seed)

    def first(self, weights: np.ndarray, basis: ModelBasis) -> tuple[Memory, Model]:
        if self.dropout and not hidden_layers(basis.layout):
            raise FedlingError(
                "This model has no hidden layer to drop units of. Remove [compression] dropout."
            )
        return {}, Model.on_grid(basis.zero(), weights[basis.layout.size :], basis)

    def for_training(self, model: Model, info: RoundInfo, basis: ModelBasis) -> Model:
        if not self.dropout or model.grid is None:
            return model
        sub_model = SubModel(round(100 * (1 - self.dropout)), info.round)
        grid = basis.grid_of(model.grid.codes, model.grid.levels[basis.sent(sub_model)], sub_model)
        return Model.on_grid(grid, model.weights[basis.layout.size :], basis)

    def publish(
        self, memory: Memory, previous: Model, stepped: ServerStep, basis: ModelBasis
    ) -> tuple[Memory, Model]:
        assert previous.grid is not None
        layout, blocks = basis.layout, basis.layout.blocks
        latest = {"change": blocks.rms(stepped.change) ** 2, "update": blocks.rms(stepped.update) ** 2}
        slack = _STEP_SLACK if memory else 0
        memory = {key: _MEMORY * memory.get(key, now) + (1 - _MEMORY) * now for key, now in latest.items()}

        ideal, count = previous.grid.codes.copy(), len(blocks.shapes)
        ideal[:count] = steps.nearest_codes(self._steps(memory, stepped, basis))
        for factors in basis.factors:
            ideal[factors.left_part] = np.median(
                ideal[:count][layout.tensor_of_block == factors.matrix.tensor]
            )
        codes = np.where(np.abs(ideal - previous.grid.codes) > slack, ideal, previous.grid.codes)
        levels = previous.grid.rescaled(codes, basis.parts)
        for factors in basis.factors:
            _balance(factors, codes, levels, basis)

        # A device that comes every round pays for each level that flickers, so levels then wait longer.
        threshold = 0.5 + 0.1 * stepped.info.participation
        error = stepped.weights[: layout.size] - basis.origin - basis.offsets(codes, levels)
        rng, sizes = np.random.default_rng(stepped.info.round), steps.sizes_of(codes)
        # Terms pay where patches are sparse. In the dense ones of rare devices they leave the rest lagging.
        for factors in basis.factors if stepped.info.often and not self.dropout else ():
            terms, of_matrix = factors.terms(codes, levels, basis.parts), factors.matrix.of(error)
            of_matrix /= sizes[factors.left_part]
            _follow(terms, of_matrix, threshold, rng)
            of_matrix *= sizes[factors.left_part]
            codes[factors.right_parts] = -4 * terms.shifts
        change = sparse_dead_zone(error / blocks.spread(sizes[:count]), threshold)
        levels[change.indices] = np.clip(levels[change.indices] + change.values, -MAX_LEVEL, MAX_LEVEL)
        return memory, Model.on_grid(
            QuantizedWeights.compact(codes, levels), stepped.weights[layout.size :], basis
        )

    def _steps(self, memory: Memory, stepped: ServerStep, basis: ModelBasis) -> np.ndarray:
        """A step is some rounds' worth of a typical weight's movement, so it has the model's own scale."""
        layout, blocks, info = basis.layout, basis.layout.blocks, stepped.info
        movement = np.average(memory["change"], weights=blocks.sizes) ** 0.5
        rounds = self.coarseness * _rounds_a_step(info) * precision_for(layout, info)
        # Where devices push hard the loss is sensitive, and the step is finer.
        power = -0.2 if info.often else -0.4
        push = np.maximum(memory["update"], 1e-4 * memory["update"].max() + 1e-300) ** power
        sizes = rounds * movement * push / np.exp(np.average(np.log(push), weights=blocks.sizes))
        # Never coarse beside the tensor's own weights, and never too fine to reach them.
        rms = layout.rms(stepped.weights)[layout.tensor_of_block]
        coarsest = self.coarseness * (0.5 if info.often else 1 if info.adaptive else 0.6) * rms
        reach = np.maximum.reduceat(np.abs(stepped.weights[: layout.size] - basis.origin), blocks.starts)
        return np.maximum(np.minimum(sizes, coarsest), reach / 2**13)


def _rounds_a_step(info: RoundInfo) -> float:
    """The rarer a device, the more of its patch is non-zero, and the more a coarser step saves."""
    if info.often:
        return 7 + 8 * info.participation
    return min(6 * info.participation**-0.25, 16) * (1 if info.adaptive else 2.2)


def precision_for(layout: Layout, info: RoundInfo) -> float:
    """At most 1, and less where finer steps are worth more than their bytes.

    That is so in the first rounds, before errors can even out; towards the end, so that what lags behind
    catches up; and for small models, whose messages are mostly headers.
    """
    early = min(1, info.round / 10) ** 0.5
    # Finer steps cost a fleet that returns rarely more, since its patches are dense already.
    late = (0.6 - 0.3 * info.participation) ** max(0, 2 * info.round / info.rounds - 1)
    return early * late * min(1, layout.size / 40_000) ** 0.5


def _balance(factors: Factors, codes: np.ndarray, levels: np.ndarray, basis: ModelBasis) -> None:
    """Keep one unit of each right factor worth about one step, as its left factor grows or shrinks."""
    terms = factors.terms(codes, levels, basis.parts)
    np.clip(terms.left, -MAX_FACTOR, MAX_FACTOR, out=terms.left)
    unit = np.ldexp(np.linalg.norm(terms.left, axis=1), -terms.shifts)
    finer = (unit > 1.6) & (terms.shifts < MAX_SHIFT) & (np.abs(terms.right).max(axis=1) <= MAX_FACTOR // 2)
    coarser = (unit > 0) & (unit < 0.5) & (terms.shifts > 0)
    terms.right[finer] *= 2
    terms.right[coarser] = np.trunc(terms.right[coarser] / 2)
    codes[factors.right_parts] += 4 * (coarser.astype(int) - finer)


def _follow(terms: LowRankFactors, error: np.ndarray, threshold: float, rng: np.random.Generator) -> None:
    """Move the terms towards the error and start new ones. Both are changed in place."""
    used = terms.left.any(axis=1) & terms.right.any(axis=1)
    if used.any():
        left, right = terms.left[used].astype(np.float32), terms.right[used].astype(np.float32)
        units = np.ldexp(np.float32(1), -terms.shifts[used, None])
        _fit(left, right * units, error.T, threshold)
        _fit(right, left * units, error, threshold)
        terms.left[used], terms.right[used] = left, right
    if len(free := np.flatnonzero(~used)):
        new = find_terms(error, min(len(free), _NEW_TERMS_A_ROUND), rng)
        free = free[: len(new.shifts)]
        terms.left[free], terms.right[free], terms.shifts[free] = new.left, new.right, new.shifts
        error -= new.product()


def _fit(factors: np.ndarray, partners: np.ndarray, error: np.ndarray, threshold: float) -> None:
    """One pass of integer coordinate descent on error - partners.T @ change of factors."""
    gram, along, changes = partners @ partners.T, partners @ error, np.zeros_like(factors)
    for j in np.flatnonzero(gram.diagonal()):
        change = dead_zone((along[j] - gram[j] @ changes) / gram[j, j], threshold)
        changes[j] = np.clip(factors[j] + change, -MAX_FACTOR, MAX_FACTOR) - factors[j]
    factors += changes
    error -= partners.T @ changes
