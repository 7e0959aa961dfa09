"""Activations, gradients and changes of the head as bytes, through the codecs of updates."""

import math
from dataclasses import dataclass

import numpy as np

from ..experiment.task.settings.task_settings import CompressionSettings
from ..foundation import FedlingError, Refusal
from ..models.bundle import Bundle
from ..quantization import Float32Codec, Layout, RawUpdate, UpdateCodec, floats
from ..quantization.baselines.low_precision import Float16
from ..quantization.baselines.qsgd import Qsgd

# Rounding is unbiased, and its steps are these multiples of a column's root mean square.
ACTIVATION_STEP = 0.25
GRADIENT_STEP = 1.0


@dataclass(frozen=True)
class Coding:
    """For matrices with a row for each person. Without a `step` they are 16-bit floats, for predictions."""

    settings: CompressionSettings
    step: float | None

    def encode(self, values: np.ndarray, rng: np.random.Generator) -> bytes:
        rows, width = values.shape
        return self._encode(values.T.ravel(), Layout(((rows,),) * width), rng)

    def decode(self, coded: bytes, rows: int, width: int) -> np.ndarray:
        return self._decode(coded, Layout(((rows,),) * width)).reshape(width, rows).T

    def encode_change(self, change: np.ndarray, bundle: Bundle, rng: np.random.Generator) -> bytes:
        """State, such as a moving variance, goes first and unrounded."""
        trainable, state = np.split(change, [bundle.trainable_size])
        return state.astype("<f4").tobytes() + self._encode(trainable, Layout((trainable.shape,)), rng)

    def decode_change(self, coded: bytes, bundle: Bundle) -> np.ndarray:
        size = bundle.size - bundle.trainable_size
        trainable = self._decode(coded[4 * size :], Layout(((bundle.trainable_size,),)))
        return np.concatenate([trainable, finite(floats(coded[: 4 * size], "<f4", size))])

    def _codec(self, layout: Layout) -> UpdateCodec:
        if self.settings.preset == "none":
            return Float32Codec()
        if self.step is None:
            return Float16()
        return Qsgd(max(1, round(math.sqrt(layout.sizes[0]) / (self.step * self.settings.coarseness))))

    def _encode(self, vector: np.ndarray, layout: Layout, rng: np.random.Generator) -> bytes:
        check_converges(vector)
        return self._codec(layout).encode(RawUpdate(vector.astype(np.float32)), layout, rng)

    def _decode(self, coded: bytes, layout: Layout) -> np.ndarray:
        with np.errstate(all="ignore"):
            return finite(self._codec(layout).decode(coded, layout).to_dense(layout.size).astype(np.float32))


def finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise Refusal("it holds numbers that are not finite")
    return values


def check_converges(values: np.ndarray | float) -> None:
    if not (np.abs(values) < 1e15).all():
        raise FedlingError(
            "Training has diverged. Lower [training] learning_rate, and start in a new folder."
        )
