"""Runs a finished model.tflite, without TensorFlow."""

from pathlib import Path

import numpy as np

from ..foundation import FedlingError, PathLike
from .interpreter import open_interpreter


class TfliteModel:
    """A .tflite model that is open for making predictions."""

    def __init__(self, path_or_bytes: PathLike | bytes) -> None:
        self._name = "The TFLite model" if isinstance(path_or_bytes, bytes) else str(path_or_bytes)
        try:
            content = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes).read_bytes()
            self._interpreter = open_interpreter(content)
        except OSError as error:
            raise FedlingError(f"{self._name}: cannot read the model: {error.strerror}.") from error
        except (ValueError, RuntimeError) as error:
            raise FedlingError(f"{self._name}: not a usable TFLite file ({error}).") from error
        self._inputs = self._interpreter.get_input_details()
        self._outputs = self._interpreter.get_output_details()

    @property
    def input_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of one row of each input."""
        return tuple(tuple(map(int, spec["shape"][1:])) for spec in self._inputs)

    def predict(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        """One array for each of the model's outputs, with as many rows as the inputs have."""
        shapes = tuple(np.shape(x)[1:] for x in inputs)
        if shapes != self.input_shapes or len({len(x) for x in inputs}) != 1:
            raise FedlingError(
                f"{self._name} takes equally many rows of shapes {self.input_shapes}, "
                f"but got arrays of shapes {tuple(np.shape(x) for x in inputs)}."
            )
        arrays = [
            np.ascontiguousarray(x, spec["dtype"]) for x, spec in zip(inputs, self._inputs, strict=True)
        ]
        results = [np.empty((len(arrays[0]), *spec["shape"][1:]), spec["dtype"]) for spec in self._outputs]
        for row in range(len(arrays[0])):
            for spec, x in zip(self._inputs, arrays, strict=True):
                self._interpreter.set_tensor(spec["index"], x[row : row + 1])
            try:
                self._interpreter.invoke()
            except RuntimeError as error:
                raise FedlingError(f"{self._name} failed on row {row + 1}: {error}") from error
            for spec, result in zip(self._outputs, results, strict=True):
                result[row : row + 1] = self._interpreter.get_tensor(spec["index"])
        return tuple(results)
