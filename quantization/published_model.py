"""The model as devices hold it, and the patches that turn one version into another."""

import bisect
from collections.abc import Sequence
from functools import cached_property

import msgspec
import numpy as np

from ..foundation import Refusal, decoder_of, digest, unpack
from . import entropy_coding, steps
from .dropout import SubModel
from .grid import ModelBasis, QuantizedWeights
from .layout import Delta, Layout
from .update_codec import UpdateCodec, floats


class UpdateLog(msgspec.Struct, frozen=True):
    """Coded updates that add up to the weights: from zero, or if `cumulative` from the origin."""

    codec: UpdateCodec
    updates: tuple[bytes, ...]
    cumulative: bool


class Model(msgspec.Struct, frozen=True, dict=True, weakref=True):
    """One version of the weights as devices hold it, with the integers or updates that it is made of."""

    weights: np.ndarray  # float32: the trainable tensors, then the state
    grid: QuantizedWeights | None = None
    trail: UpdateLog | None = None  # only under a `CodecPublisher`; stored files have this name for it

    @classmethod
    def on_grid(cls, grid: QuantizedWeights, state: np.ndarray, basis: ModelBasis) -> "Model":
        weights = basis.weights(grid)
        return cls(np.append(weights, state) if len(state) else weights, grid)

    def slimmed(self, basis: ModelBasis) -> "Model":
        """For storing: without the weights that the grid gives."""
        return Model(self.weights[basis.layout.size :], self.grid) if self.grid else self

    def restored(self, basis: ModelBasis) -> "Model":
        return Model.on_grid(self.grid, self.weights, basis) if self.grid else self

    @cached_property
    def digest(self) -> bytes:
        # Different integers can give the same weights, and a patch needs the very ones that it was made for.
        integers = () if self.grid is None else (self.grid.codes.astype("<i2"), self.grid.levels)
        return digest(self.weights, *integers)


class _Patch(msgspec.Struct, frozen=True, array_like=True):
    pass


class _Floats(_Patch, frozen=True, tag=0):
    weights: bytes


class _GridChange(_Patch, frozen=True, tag=1):
    integers: bytes  # the change of the codes, then that of the levels once they are on the new steps
    state: bytes
    sub_model: SubModel | None = None


class _Updates(_Patch, frozen=True, tag=2):
    codec: UpdateCodec
    updates: tuple[bytes, ...]
    cumulative: bool
    state: bytes


_PATCH: "msgspec.msgpack.Decoder[_Floats | _GridChange | _Updates]" = decoder_of(
    _Floats | _GridChange | _Updates
)


def make_patch(base: Model | None, target: Model, basis: ModelBasis) -> bytes:
    """With no base, the patch is a snapshot. The base's weights are not needed, only its grid or log."""
    state = target.weights[basis.layout.size :].tobytes()
    if target.grid is not None:
        return _grid_patch(*_difference(base, target.grid, basis), state, target.grid.sub_model)
    if log := target.trail:
        updates = log.updates[len(base.trail.updates) if base and base.trail and log.cumulative else 0 :]
        if sum(map(len, updates)) < target.weights.nbytes:
            return msgspec.msgpack.encode(_Updates(log.codec, updates, log.cumulative, state))
    return msgspec.msgpack.encode(_Floats(target.weights.tobytes()))


def make_partial_patch(base: Model | None, target: Model, basis: ModelBasis, max_bytes: int) -> bytes:
    """As many of the largest changes as fit. With none at all, it may still be too long."""
    assert target.grid is not None
    of_codes, change = _difference(base, target.grid, basis)
    state = target.weights[basis.layout.size :].tobytes()
    # A factor's level moves a whole row or column. Among equals, no part of the model always comes first.
    sizes = np.abs(change.values) + np.random.default_rng(list(target.digest)).random(len(change.values))
    order = np.argsort(-np.where(change.positions < basis.layout.size, sizes, np.inf), kind="stable")

    def patch(count: int) -> bytes:
        assert target.grid is not None
        chosen = np.sort(order[:count])
        part = Delta(change.positions[chosen], change.values[chosen])
        return _grid_patch(of_codes, part, state, target.grid.sub_model)

    counts = np.unique(np.linspace(0, min(len(order), 4 * max_bytes), 256).astype(int)).tolist()
    fitting = bisect.bisect_right(counts, max_bytes, key=lambda count: len(patch(count)))
    return patch(counts[max(fitting - 1, 0)])


def _difference(base: Model | None, target: QuantizedWeights, basis: ModelBasis) -> tuple[np.ndarray, Delta]:
    """Of the codes, and of the levels once they are on the new steps."""
    grid = (base and base.grid) or basis.zero()
    of_levels = target.levels - grid.rescaled(target.codes, basis.parts)
    return target.codes - grid.codes, entropy_coding.nonzero(of_levels[basis.sent(target.sub_model)])


def _grid_patch(of_codes: np.ndarray, of_levels: Delta, state: bytes, sub_model: SubModel | None) -> bytes:
    integers = entropy_coding.encode(entropy_coding.joined([of_codes], of_levels))
    return msgspec.msgpack.encode(_GridChange(integers, state, sub_model))


def with_updates(
    start: Model | None, codec: UpdateCodec, updates: Sequence[bytes], state: np.ndarray, layout: Layout
) -> np.ndarray:
    weights = np.append(start.weights[: layout.size] if start else np.zeros(layout.size, np.float32), state)
    for coded in updates:
        update = codec.decode(coded, layout)
        weights[: layout.size][update.indices] += update.values
    return weights


def apply_patch(base: Model | None, patch: bytes, basis: ModelBasis) -> Model:
    layout = basis.layout
    match unpack(_PATCH, patch):
        case _Floats(weights):
            return Model(floats(weights, "<f4", layout.size + layout.state_size))
        case _Updates(codec, updates, cumulative, state):
            if cumulative and base and len(base.weights) != layout.size + layout.state_size:
                raise Refusal("its patch is for another kind of model")
            start = (base or Model(basis.origin)) if cumulative else None
            return Model(with_updates(start, codec, updates, floats(state, "<f4", layout.state_size), layout))
        case _GridChange(integers, state, sub_model):
            grid = basis.zero() if base is None else base.grid
            parts = basis.parts
            if grid is None or len(grid.codes) != len(parts.shapes) or len(grid.levels) != parts.size:
                raise Refusal("its patch is for another kind of model")
            with np.errstate(over="ignore", invalid="ignore"):  # the hash decides whether the result is used
                return Model.on_grid(
                    _changed(grid, integers, sub_model, basis), floats(state, "<f4", layout.state_size), basis
                )


def _changed(
    grid: QuantizedWeights, integers: bytes, sub_model: SubModel | None, basis: ModelBasis
) -> QuantizedWeights:
    sent = basis.sent(sub_model)
    change = entropy_coding.decode(integers, len(grid.codes) + len(grid.levels[sent]))
    of_codes, of_levels = entropy_coding.parted(change, len(grid.codes))
    codes = steps.checked(grid.codes + of_codes)
    levels = grid.rescaled(codes, basis.parts)[sent]
    levels[of_levels.indices] += of_levels.values
    return basis.grid_of(codes, levels, sub_model)
