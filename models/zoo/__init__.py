"""Ready-made models. This table imports without TensorFlow; building a model needs it."""

import importlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...foundation import FedlingError


@dataclass(frozen=True)
class ZooModel:
    """A ready-made architecture, with its default sizes and the inputs that it can take."""

    name: str  # also of the module whose `build` makes it
    summary: str
    input_shape: tuple[int, ...]  # by default
    outputs: int  # by default
    ranks: tuple[int, ...] = ()  # of the input shapes that it takes; any when empty
    least_outputs: int = 2

    def build(
        self,
        size: float = 1.0,
        input_shapes: Sequence[tuple[int, ...]] | None = None,
        outputs: int | None = None,
    ) -> Any:
        """A compiled keras.Model. `size` scales the widths of its layers."""
        shapes = input_shapes or [self.input_shape]
        shape, outputs = tuple(shapes[0]), self.outputs if outputs is None else outputs
        if len(shapes) != 1 or (self.ranks and len(shape) not in self.ranks) or min(shape, default=1) < 1:
            raise FedlingError(
                f"The zoo's {self.name!r} takes one input shaped like {self.input_shape}, not "
                f"{', '.join(map(str, shapes))}. Reshape the data, or choose another model."
            )
        if not (math.isfinite(size) and 0 < size <= 16):
            raise FedlingError(
                f"The size of the zoo's {self.name!r} must be above 0 and at most 16, not {size}."
            )
        if outputs < self.least_outputs:
            raise FedlingError(
                f"The zoo's {self.name!r} needs {self.least_outputs} or more outputs, not {outputs}."
            )

        def width(units: int) -> int:
            return max(2, round(units * size))

        return importlib.import_module(f"{__name__}.{self.name}").build(width, shape, outputs)


ZOO = {
    model.name: model
    for model in (
        ZooModel("keyboard", "Next-word prediction: a CIFG with tied embeddings", (16,), 2000, (1,), 6),
        ZooModel("mlp", "Two hidden layers, for any input", (784,), 10),
        ZooModel("activity", "Strided convolutions over a wearable's sensor window", (128, 6), 6, (2,)),
        ZooModel("cnn", "A small image classifier", (28, 28, 1), 10, (2, 3)),
        ZooModel("maintenance", "Regression on a window of sensor rows", (30, 14), 1, (2,), 1),
    )
}
