"""The task's model in TensorFlow, for attacks that search for inputs. A device's graphs cannot do that."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ...models.bundle import Bundle
from ...models.examples import Examples
from ...models.keras_export.exporter import prepared
from ...models.keras_export.startup import quiet_tensorflow
from ...models.keras_export.tracing import Tracer, training_loss
from ...quantization import l2_norm
from .findings import NotApplicable
from .search import SearchSpace, descend
from .view import ObservedUpdate

_TINY = 1e-12
_SOFTNESS = 0.3


class Differentiable:
    """A Keras model through whose gradients an attack can search for inputs.

    Each graph is traced once, since weights and targets are its arguments.
    """

    def __init__(self, model: Any, input_shapes: Sequence[tuple[int, ...]] | None, bundle: Bundle) -> None:
        self._model, self._bundle = model, bundle
        with quiet_tensorflow():
            self._interface = prepared(model, input_shapes)
            self._held = Tracer(model, self._interface).held_variables()
        for layer in model._flatten_layers():
            own: Any = layer
            if isinstance(layer, keras.layers.Dropout):
                layer.rate = 0.0  # the attacker does not know the device's draws
            if getattr(layer, "activation", None) is keras.activations.relu:
                own.activation = _relu
            elif isinstance(layer, keras.layers.ReLU) and not (
                layer.negative_slope or layer.threshold or layer.max_value
            ):
                own.call = _relu
        # From a gradient to the slope, in it, of the mismatch that is being searched.
        self._turning: Callable[[np.ndarray], np.ndarray] = np.zeros_like
        self._mismatch: Any = tf.function(self._mismatch_slope, reduce_retracing=True)
        self._surprise: Any = tf.function(self._surprise_slope, reduce_retracing=True)

    def rows_behind(self, view: ObservedUpdate, like: Examples, space: SearchSpace, steps: int) -> np.ndarray:
        """Inputs whose gradient, with the targets of `like`, points against the update that was seen."""
        held, (_, y, weight) = self._tensors(view.middle), self._interface.pack(like)
        size, rotation = self._bundle.trainable_size, view.rotation
        aim = -view.update[:size] / np.float32(max(l2_norm(view.update[:size]), _TINY))
        # A tensor that is not sent, such as a device's own layer, says nothing of its gradient.
        sent = np.concatenate([np.full(p.size, p.any()) for p in self._bundle.split(view.update)])[:size]

        def against_cosine(gradient: np.ndarray) -> np.ndarray:
            seen = rotation.sent_part(gradient) if rotation else gradient * sent
            norm = max(l2_norm(seen), _TINY)
            return seen * np.float32(float(seen @ aim) / norm**3) - aim * np.float32(1 / norm)

        self._turning = against_cosine
        return self._search(lambda x: self._mismatch(x, y, weight, held), space, len(like), steps)

    def rows_of_classes(
        self, weights: np.ndarray, like: Examples, space: SearchSpace, steps: int
    ) -> np.ndarray:
        """Inputs to which the model gives the targets of `like` with confidence."""
        held, (_, y, _) = self._tensors(weights), self._interface.pack(like)
        return self._search(lambda x: self._surprise(x, y, held), space, len(like), steps)

    def _search(self, slope: Callable[[Any], Any], space: SearchSpace, rows: int, steps: int) -> np.ndarray:
        try:
            with quiet_tensorflow():
                return descend(lambda x: slope(x).numpy(), space, rows, steps)
        except LookupError as error:
            missing = str(error).strip().splitlines()[-1].strip()
            raise NotApplicable(f"TensorFlow lacks a derivative that it needs ({missing[:200]})") from error

    def _tensors(self, weights: np.ndarray) -> list[Any]:
        return [tf.constant(part) for part in self._bundle.split(weights.astype(np.float32))]

    @contextmanager
    def _holding(self, held: list[Any]) -> Iterator[None]:
        with keras.StatelessScope(list(zip(self._held, held, strict=True)), collect_losses=True):
            yield

    def _mismatch_slope(self, x: Any, y: Any, weight: Any, held: list[Any]) -> Any:
        with self._holding(held):
            loss = training_loss(self._model, self._interface.pack_x([x]), y, weight)
        trainable = held[: len(self._model.trainable_variables)]
        found: Any = tf.gradients(loss, trainable, unconnected_gradients="zero")
        flat: Any = tf.concat([tf.reshape(gradient, [-1]) for gradient in found], 0)
        turning: Any = tf.numpy_function(lambda gradient: self._turning(gradient), [flat], tf.float32)
        return tf.gradients(flat, x, tf.ensure_shape(turning, flat.shape), unconnected_gradients="zero")[0]

    def _surprise_slope(self, x: Any, y: Any, held: list[Any]) -> Any:
        with self._holding(held):
            inputs = self._interface.pack_x([x])
            outputs = self._model.predict_step((inputs,))
            loss = self._model._compute_loss(x=inputs, y=y, y_pred=outputs, training=False)
        return tf.gradients(loss, x, unconnected_gradients="zero")[0]


@tf.custom_gradient
def _relu(z: Any) -> Any:
    """Exact in value and slope. Its second derivative is a sigmoid's, so a search sees what to wake."""

    def slope(upstream: Any) -> Any:
        soft = tf.sigmoid(z / tf.stop_gradient(_SOFTNESS * tf.reduce_mean(tf.abs(z)) + _TINY))
        return upstream * (soft + tf.stop_gradient(tf.cast(z > 0, z.dtype) - soft))

    return tf.nn.relu(z), slope
