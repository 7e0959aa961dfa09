"""Rows of training data, and the shapes that a model wants them in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np

# For each input, the means and deviations that standardize it, or None for one that is left as it is.
InputScaling = Sequence[tuple[np.ndarray, np.ndarray] | None]


class InputSpec(msgspec.Struct, frozen=True):
    """One model input. Shapes leave out the batch axis."""

    name: str
    shape: tuple[int, ...]
    dtype: Literal["float32", "int32"]
    ids: int = 0  # when the input indexes an embedding, its values must be whole and in range(ids)


class TargetSpec(msgspec.Struct, frozen=True):
    """What the loss of one model output expects.

    `class_id`: int32 numbers in range(classes). `one_hot`: float32, the last axis of size `classes`.
    `binary`: float32 between 0 and 1. `value`: any finite float32.
    """

    name: str
    shape: tuple[int, ...]
    kind: Literal["class_id", "one_hot", "binary", "value"]
    classes: int = 0
    ignored_class: int | None = None  # a class id that the loss skips; it may lie outside range(classes)


class Signature(msgspec.Struct, frozen=True):
    """The shapes and types of a model's inputs, and of the targets that its losses take."""

    inputs: tuple[InputSpec, ...]
    targets: tuple[TargetSpec, ...]


@dataclass(frozen=True)
class Examples:
    """Arrays in the order, shapes and types of a `Signature`, with the same number of rows."""

    x: tuple[np.ndarray, ...]
    y: tuple[np.ndarray, ...]
    # Keras's sample weights, float32: one per row, or one per row and position of a sequence target.
    sample_weight: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.x[0])

    def take(self, rows: np.ndarray | slice) -> "Examples":
        weight = None if self.sample_weight is None else self.sample_weight[rows]
        return Examples(tuple(x[rows] for x in self.x), tuple(y[rows] for y in self.y), weight)


def concatenate(parts: Sequence[Examples]) -> Examples:
    """Join rows. Where only some parts have sample weights, the others' rows weigh 1."""
    if len(parts) == 1:
        return parts[0]
    shape = next((p.sample_weight.shape[1:] for p in parts if p.sample_weight is not None), None)
    weight = None
    if shape is not None:
        weight = np.concatenate(
            [
                np.ones((len(p), *shape), np.float32) if p.sample_weight is None else p.sample_weight
                for p in parts
            ]
        )
    return Examples(
        tuple(map(np.concatenate, zip(*(p.x for p in parts), strict=True))),
        tuple(map(np.concatenate, zip(*(p.y for p in parts), strict=True))),
        weight,
    )
