"""Keras's own answers, computed eagerly, for an export to be checked against."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from ..examples import Examples
from .interface import Interface
from .tf_graph import RANDOM_OPERATIONS
from .tracing import training_loss


class RecordedNoise:
    """A stand-in for a numpy Generator, which hands out the numbers that TensorFlow drew."""

    def __init__(self, draws: Sequence[np.ndarray] = ()) -> None:
        self.draws = list(draws)

    def random(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        if not self.draws or self.draws[0].shape != shape:
            raise ValueError("its random draws are not the ones that Keras makes")
        return self.draws.pop(0)

    standard_normal = random


@contextmanager
def recording_noise() -> Iterator[Any]:
    noise = RecordedNoise()

    def record(
        kind: str | bytes, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if graph is None and tf.compat.as_str(kind) in RANDOM_OPERATIONS:
            noise.draws.append(outputs[0].numpy())

    op_callbacks.add_op_callback(record)
    try:
        yield noise
    finally:
        op_callbacks.remove_op_callback(record)


@contextmanager
def restoring(model: Any) -> Iterator[None]:
    """Whatever happens inside, the model's weights and seeds end as they began."""
    saved = [(variable, variable.numpy()) for variable in model.variables]
    try:
        yield
    finally:
        for variable, value in saved:
            variable.assign(value)
        model.reset_metrics()


def keras_gradients(model: Any, interface: Interface, batch: Examples) -> tuple[list[np.ndarray], float]:
    """Also moves the model's state, such as BatchNorm's statistics, on by one step."""
    variables = model.trainable_variables
    with tf.GradientTape() as tape:
        loss = training_loss(model, *interface.pack(batch))
    found = tape.gradient(loss, variables, unconnected_gradients=tf.UnconnectedGradients.ZERO)
    return [tf.convert_to_tensor(gradient).numpy() for gradient in found], float(loss)


def keras_input_gradient(model: Any, interface: Interface, batch: Examples) -> np.ndarray:
    x, y, weight = interface.pack(batch)
    (only,) = keras.tree.flatten(x)
    with tf.GradientTape() as tape:
        tape.watch(only)
        loss = training_loss(model, x, y, weight)
    return np.asarray(tape.gradient(loss, only, unconnected_gradients=tf.UnconnectedGradients.ZERO))


def keras_metrics(model: Any, interface: Interface, *batches: Examples) -> dict[str, float]:
    """Their values after these batches."""
    model.reset_metrics()
    for batch in batches:
        model.test_step(interface.pack(batch))
    return metric_values(model)


def metric_values(model: Any) -> dict[str, float]:
    return {name: float(np.mean(value)) for name, value in model.get_metrics_result().items()}


def keras_outputs(model: Any, interface: Interface, x: Sequence[np.ndarray]) -> list[np.ndarray]:
    outputs = model.predict_step((interface.pack_x(x),))
    return [np.asarray(output, np.float32) for output in keras.tree.flatten(outputs)]
