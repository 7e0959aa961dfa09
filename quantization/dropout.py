"""Federated dropout (Caldas et al. 2018): a round's devices get and return only some hidden units."""

import functools
import hashlib
import itertools
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from .layout import SMALLEST_MATRIX_SIDE, Layout


class SubModel(msgspec.Struct, frozen=True, array_like=True):
    """Which hidden units a round of federated dropout keeps, as a share and the seed that draws them."""

    kept_percent: Annotated[int, Meta(ge=1, le=100)]
    seed: Annotated[int, Meta(ge=0, lt=2**32)]


@dataclass(frozen=True)
class SubModelIndex:
    """A sub-model's weights within the whole model's."""

    indices: np.ndarray
    layout: Layout
    gains: np.ndarray  # by tensor: as in dropout, the kept inputs make up for the others

    def masked(self, weights: np.ndarray) -> np.ndarray:
        """The weights that make the whole graph compute the sub-model."""
        return self.placed(self.layout.scale(weights[self.indices], self.gains), np.zeros_like(weights))

    def taken(self, update: np.ndarray) -> np.ndarray:
        """A change to `masked` weights, as a change to the kept ones among the whole model's."""
        return self.layout.scale(update[self.indices], 1 / self.gains)

    def placed(self, kept: np.ndarray, whole: np.ndarray) -> np.ndarray:
        whole[self.indices] = kept
        return whole


def hidden_layers(layout: Layout) -> list[tuple[int, int]]:
    """Neighbouring kernels where, by their shapes, the first one's columns feed the second's rows."""
    shapes = layout.shapes
    kernels = [tensor for tensor, shape in enumerate(shapes) if len(shape) > 1]
    return [
        (first, second)
        for first, second in itertools.pairwise(kernels)
        if shapes[first][-1] >= SMALLEST_MATRIX_SIDE and shapes[second][-2] % shapes[first][-1] == 0
    ]


@functools.lru_cache(maxsize=2)
def cut(sub_model: SubModel, layout: Layout) -> SubModelIndex:
    shapes = layout.sides
    rows, columns = ([np.arange(shape[axis]) for shape in shapes] for axis in (0, 1))
    gains = np.ones(len(shapes), np.float32)
    for first, second in hidden_layers(layout):
        units = shapes[first][1]
        draws = np.frombuffer(
            hashlib.shake_128(f"{sub_model.seed} {first}".encode()).digest(4 * units), "<u4"
        )
        kept = np.sort(np.argsort(draws, kind="stable")[: -(-units * sub_model.kept_percent // 100)])
        for tensor in range(first, second):  # the kernel, and such as its bias
            if shapes[tensor][1] == units:
                columns[tensor] = kept
        rows[second] = rows[second][np.isin(rows[second] % units, kept)]
        gains[second] = units / len(kept)
    indices = [
        (start + shape[1] * of_rows[:, None] + of_columns).ravel()
        for start, shape, of_rows, of_columns in zip(layout.starts, shapes, rows, columns, strict=True)
    ]
    kept_shapes = tuple(zip(map(len, rows), map(len, columns), strict=True))
    return SubModelIndex(np.concatenate(indices), Layout(kept_shapes, layout.state_size), gains)
