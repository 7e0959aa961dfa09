"""The model as devices hold it, and the patches that turn one version into another."""

from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np

from ..foundation import Refusal, digest, unpack
from . import entropy_coding, steps
from .layout import Layout
from .uplink import floats


class Grid(msgspec.Struct, frozen=True):
    """Trainable weights as whole steps away from the origin, with a step for each tensor."""

    codes: np.ndarray
    levels: np.ndarray

    def rescaled(self, codes: np.ndarray, layout: Layout) -> np.ndarray:
        """New int32 levels: those nearest to these on a grid with other steps, ties towards zero."""
        levels = self.levels.astype(np.int32)
        old, new = steps.sizes_of(self.codes), steps.sizes_of(codes)
        for tensor in np.flatnonzero(codes != self.codes):
            part = layout.slices[tensor]
            # The product is exact and IEEE division is correctly rounded, so all processors agree.
            scaled = np.abs(levels[part]) * float(old[tensor]) / float(new[tensor])
            levels[part] = np.sign(levels[part]) * np.ceil(np.minimum(scaled, 2**22) - 0.5)
        return levels


class Model(msgspec.Struct, frozen=True, dict=True, weakref=True):
    weights: np.ndarray  # float32: the trainable tensors, then the state
    grid: Grid | None = None

    @cached_property
    def digest(self) -> bytes:
        codes = b"" if self.grid is None else self.grid.codes.astype("<i2")
        return digest(codes, self.weights)


@dataclass(frozen=True)
class Space:
    """What all versions of one run's model share."""

    layout: Layout
    origin: np.ndarray

    def model(self, grid: Grid, state: np.ndarray) -> Model:
        weights = np.empty(self.layout.size + len(state), np.float32)
        for part, step in zip(self.layout.slices, steps.sizes_of(grid.codes), strict=True):
            np.multiply(grid.levels[part], step, out=weights[part], dtype=np.float32)
        weights[: self.layout.size] += self.origin
        weights[self.layout.size :] = state
        return Model(weights, Grid(grid.codes, _narrowed(grid.levels)))


def _narrowed(levels: np.ndarray) -> np.ndarray:
    return levels.astype(np.min_scalar_type(-int(np.abs(levels).max()) - 1))


class _Patch(msgspec.Struct, frozen=True, array_like=True):
    pass


class _Floats(_Patch, frozen=True, tag=0):
    weights: bytes


class _GridChange(_Patch, frozen=True, tag=1):
    steps: steps.Differences
    levels: bytes  # less the base's, once those are on the same steps
    state: bytes


_PATCH = msgspec.msgpack.Decoder(_Floats | _GridChange)


def make_patch(base: Grid | None, target: Model, layout: Layout) -> bytes:
    """With no base, the patch is a snapshot."""
    if target.grid is None:
        return msgspec.msgpack.encode(_Floats(target.weights.tobytes()))
    codes, change = target.grid.codes, target.grid.levels
    if base is not None:
        change = change - base.rescaled(codes, layout)
    coded = entropy_coding.encode(entropy_coding.nonzero(change))
    state = target.weights[layout.size :].tobytes()
    return msgspec.msgpack.encode(_GridChange(steps.to_differences(codes), coded, state))


def apply_patch(base: Model | None, patch: bytes, space: Space) -> Model:
    layout = space.layout
    match unpack(_PATCH, patch):
        case _Floats(weights):
            return Model(floats(weights, "<f4", layout.size + layout.state_size))
        case _GridChange(differences, coded, state):
            codes = steps.from_differences(differences, layout)
            if base is None:
                levels = np.zeros(layout.size, np.int32)
            elif base.grid is None or len(base.grid.levels) != layout.size:
                raise Refusal("its patch is for another kind of model")
            else:
                levels = base.grid.rescaled(codes, layout)
            change = entropy_coding.decode(coded, layout.size)
            levels[change.indices] += change.values
            return space.model(Grid(codes, levels), floats(state, "<f4", layout.state_size))
