"""The model as devices hold it, and the patches that turn one version into another."""

from collections.abc import Sequence
from functools import cached_property

import msgspec
import numpy as np

from ..foundation import Refusal, digest, unpack
from . import entropy_coding, steps
from .codecs import AnyUplink
from .grid import Grid, Space
from .layout import Delta, Layout
from .uplink import Uplink, floats


class Trail(msgspec.Struct, frozen=True):
    """Coded updates that add up to the weights: from zero, or if `cumulative` from the run's first model."""

    codec: AnyUplink
    updates: tuple[bytes, ...]
    cumulative: bool


class Model(msgspec.Struct, frozen=True, dict=True, weakref=True):
    weights: np.ndarray  # float32: the trainable tensors, then the state
    grid: Grid | None = None
    trail: Trail | None = None

    @classmethod
    def on_grid(cls, grid: Grid, state: np.ndarray, space: Space) -> "Model":
        weights = space.weights(grid)
        return cls(np.append(weights, state) if len(state) else weights, grid)

    def slimmed(self, space: Space) -> "Model":
        """For storing: without the weights that the grid gives."""
        return Model(self.weights[space.layout.size :], self.grid) if self.grid else self

    def restored(self, space: Space) -> "Model":
        return Model.on_grid(self.grid, self.weights, space) if self.grid else self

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


class _Updates(_Patch, frozen=True, tag=2):
    codec: AnyUplink
    updates: tuple[bytes, ...]
    cumulative: bool
    state: bytes


_PATCH = msgspec.msgpack.Decoder(_Floats | _GridChange | _Updates)


def make_patch(base: Model | None, target: Model, space: Space) -> bytes:
    """With no base, the patch is a snapshot. The base's weights are not needed, only its grid or trail."""
    state = target.weights[space.layout.size :].tobytes()
    if target.grid is not None:
        grid, codes = (base and base.grid) or space.zero(), target.grid.codes
        change = entropy_coding.nonzero(target.grid.levels - grid.rescaled(codes, space.parts))
        integers = entropy_coding.encode(entropy_coding.joined([codes - grid.codes], change))
        return msgspec.msgpack.encode(_GridChange(integers, state))
    if (trail := target.trail) and (base or not trail.cumulative):
        updates = trail.updates[len(base.trail.updates) if base and base.trail and trail.cumulative else 0 :]
        if sum(map(len, updates)) < target.weights.nbytes:
            return msgspec.msgpack.encode(_Updates(trail.codec, updates, trail.cumulative, state))
    return msgspec.msgpack.encode(_Floats(target.weights.tobytes()))


def with_updates(
    start: Model | None, codec: Uplink, updates: Sequence[bytes], state: np.ndarray, layout: Layout
) -> np.ndarray:
    weights = np.append(start.weights[: layout.size] if start else np.zeros(layout.size, np.float32), state)
    for coded in updates:
        update = codec.decode(coded, layout)
        weights[: layout.size][update.indices] += update.values
    return weights


def apply_patch(base: Model | None, patch: bytes, space: Space) -> Model:
    layout = space.layout
    match unpack(_PATCH, patch):
        case _Floats(weights):
            return Model(floats(weights, "<f4", layout.size + layout.state_size))
        case _Updates(codec, updates, cumulative, state):
            if cumulative and (base is None or len(base.weights) != layout.size + layout.state_size):
                raise Refusal("its patch is for another kind of model")
            start = base if cumulative else None
            return Model(with_updates(start, codec, updates, floats(state, "<f4", layout.state_size), layout))
        case _GridChange(integers, state):
            grid = space.zero() if base is None else base.grid
            if grid is None or (len(grid.codes), len(grid.levels)) != (
                len(space.parts.shapes),
                space.parts.size,
            ):
                raise Refusal("its patch is for another kind of model")
            change = entropy_coding.decode(integers, len(grid.codes) + len(grid.levels))
            with np.errstate(over="ignore", invalid="ignore"):  # the hash decides whether the result is used
                return Model.on_grid(
                    _changed(grid, change, space), floats(state, "<f4", layout.state_size), space
                )


def _changed(grid: Grid, change: Delta, space: Space) -> Grid:
    of_codes, of_levels = entropy_coding.parted(change, len(grid.codes))
    codes = steps.checked(grid.codes + of_codes)
    levels = grid.rescaled(codes, space.parts)
    levels[of_levels.indices] += of_levels.values
    return Grid.compact(codes, levels)
