"""Where a model comes from: a .keras file, a Python function or the zoo."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ...foundation import FedlingError, did_you_mean
from ..zoo import ZOO

# Between parties, each one's encoder feeds a head.
Part = Literal["whole", "encoder", "head"]
PLAIN_ENCODER = ""  # the source of an encoder that the task leaves to Fedling


@dataclass(frozen=True)
class ModelSource:
    """All that is needed to build the same Keras model again, with the same initial weights."""

    source: str  # the path of a .keras file, "file.py:function", or a zoo name
    size: float = 1.0  # of a zoo model: scales its layers' widths
    input_shapes: tuple[tuple[int, ...], ...] | None = None  # where the model leaves them open
    outputs: int | None = None  # of a zoo model: classes, values or tokens
    seed: int = 0
    custom_objects: str | None = None  # a .py file that defines a .keras file's custom layers
    part: Part = "whole"

    @property
    def kind(self) -> Literal["zoo", "file", "function"]:
        if self.source in ZOO or (self.source, self.part) == (PLAIN_ENCODER, "encoder"):
            return "zoo"
        if self.source.endswith(".keras"):
            return "file"
        if self.source.rpartition(":")[0].endswith(".py"):
            return "function"
        if self.source.endswith(".py"):
            hint = f'Name the function that returns the model, as in "{Path(self.source).name}:build".'
        elif self.source.endswith(".fedling"):
            hint = "Keep the task as it was exported, and name its bundle with `fedling serve --bundle`."
        elif Path(self.source).suffix:
            hint = 'Save the model with model.save("model.keras").'
        else:
            hint = did_you_mean(Path(self.source).name, ZOO)
        raise FedlingError(f'{self.source}: not a .keras file, a "file.py:function" or a zoo model. {hint}')
