"""From a Keras model to an `Export` that is known to agree with it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ...foundation import FedlingError, Refusal
from ...foundation.user_code import user_errors
from ..bundle import Bundle, Export
from ..examples import Examples
from ..split_trainer import SplitTrainer
from .interface import Interface, describe, made_up
from .reference import (
    RecordedNoise,
    keras_gradients,
    keras_input_gradient,
    keras_metrics,
    keras_outputs,
    recording_noise,
    restoring,
)
from .refusals import refusal, refuse_unsupported
from .source import Part
from .tracing import Tracer, call_for_training

# Rounding can tip a ReLU or a maximum the other way, which changes a gradient by more than rounding. A
# real difference shows on every batch, so a check fails only when this many batches in a row disagree.
_ATTEMPTS = 3
_TOLERANCE = 1e-3  # of a tensor's largest entry


def build_export(
    model: Any, batch_size: int, input_shapes: Sequence[tuple[int, ...]] | None, part: Part = "whole"
) -> Export:
    if batch_size < 1:
        raise FedlingError(f"The batch size must be at least 1, not {batch_size}.")
    interface = prepared(model, input_shapes)
    with restoring(model):
        tracer = Tracer(model, interface)
        bundle = tracer.bundle(batch_size, part)
        weights = flat_weights(tracer.held)
        try:
            _ExportCheck(model, interface, tracer.held, Bundle.from_bytes(bundle.to_bytes())).run()
        except (Refusal, ValueError) as error:
            reason = f"does not run the same on the interpreter ({error}); it may need a fixed number of rows"
            raise refusal(model, model.name, reason) from error
    return Export(bundle, weights, (False,) * len(bundle.tensors))


def flat_weights(variables: Sequence[Any]) -> np.ndarray:
    return np.concatenate([np.ravel(variable.numpy()) for variable in variables]).astype(np.float32)


def prepared(model: Any, input_shapes: Sequence[tuple[int, ...]] | None) -> Interface:
    """The model's interface, with its losses and metrics built and its weights untouched."""
    interface = describe(model, input_shapes)
    refuse_unsupported(model)
    batch = made_up(interface, 3, np.random.default_rng(0), ids=1)
    with restoring(model):
        with user_errors(f"The loss or metrics of the model {model.name!r} do not fit its outputs"):
            keras_metrics(model, interface, batch)
        for shape in () if interface.sample_weight_shape is None else (interface.sample_weight_shape, ()):
            weighted = dataclasses.replace(batch, sample_weight=np.ones((3, *shape), np.float32))
            candidate = dataclasses.replace(interface, sample_weight_shape=shape)
            try:
                keras_metrics(model, candidate, weighted)
            except (ValueError, TypeError, tf.errors.OpError):
                continue
            return candidate
    return dataclasses.replace(interface, sample_weight_shape=None)


def probe(model: Any, interface: Interface, rows: int, rng: np.random.Generator) -> Examples:
    """Made-up rows that Keras can run: a model may index with part of an input, or take its logarithm."""
    for ids in (0, 2):
        batch = made_up(interface, rows, rng, ids=ids)
        for x in (batch.x, tuple(np.abs(x) for x in batch.x)):
            try:
                if all(np.isfinite(output).all() for output in keras_outputs(model, interface, x)):
                    return dataclasses.replace(batch, x=x)
            except tf.errors.InvalidArgumentError:
                break
    raise FedlingError(
        f"The model {model.name!r} gives no finite output on random rows, so its export cannot be checked. "
        "Look for NaN in its weights, or a division by zero."
    )


def agrees(found: Any, expected: Any, floor: float = 1e-6) -> bool:
    """Within rounding. Very large entries, such as masked logits, do not widen the margin for the rest."""
    found, expected = np.asarray(found), np.asarray(expected)
    sizes = np.abs(expected[np.isfinite(expected)])
    scale = min(sizes.max(), 1e3 * sizes.mean(), 100.0) if sizes.size else 0.0
    margin = _TOLERANCE * scale + floor
    return found.shape == expected.shape and np.allclose(found, expected, _TOLERANCE, margin, equal_nan=True)


class _ExportCheck:
    """Compares every graph with Keras, on a full batch and on a single row."""

    def __init__(self, model: Any, interface: Interface, held: list[Any], bundle: Bundle) -> None:
        self._model, self._interface, self._held, self._bundle = model, interface, held, bundle
        self._trainer, self._rng = SplitTrainer(bundle), np.random.default_rng(0)
        # Zero biases and unit gains would hide some mistakes, so the weights are moved off them.
        for variable in model.trainable_variables:
            value = variable.numpy()
            variable.assign(value + self._rng.normal(0, 0.1 * value.std() or 0.02, value.shape))
        self._weights = flat_weights(held)

    def run(self) -> None:
        full = self._bundle.batch_size
        checks = [(self._training, full), (self._training, 1), (self._inference, min(full, 8))]
        of_parts = {"forward": self._forward, "backward": self._backward}
        checks += [(check, full) for graph, check in of_parts.items() if graph in self._bundle.graphs]
        for check, rows in checks:
            problem = None
            for _ in range(_ATTEMPTS):
                with (
                    restoring(self._model),
                    user_errors(f"Keras cannot train {self._model.name!r} on {rows} rows"),
                ):
                    batch = probe(self._model, self._interface, rows, self._rng)
                    shape = self._interface.sample_weight_shape
                    if shape is not None and rows > 1:
                        weight = self._rng.uniform(0.5, 1.5, (rows, *shape)).astype(np.float32)
                        batch = dataclasses.replace(batch, sample_weight=weight)
                    if (problem := check(batch)) is None:
                        break
            if problem:
                raise problem

    def _differs(self, place: str, what: str, rows: int) -> FedlingError:
        reason = (
            f"does not give Keras's {what} on a batch of {rows}; look in it or near it for Python state, "
            "numpy randomness or a dependence on the number of rows"
        )
        return refusal(self._model, place, reason)

    def _training(self, batch: Examples) -> FedlingError | None:
        with recording_noise() as noise:
            expected, expected_loss = keras_gradients(self._model, self._interface, batch)
        replay: Any = RecordedNoise(noise.draws)
        gradient, loss = self._trainer.gradients(self._weights, batch, replay)
        found = self._bundle.split(np.concatenate([gradient, self._weights[len(gradient) :]]))
        floor = 1e-6 + 1e-5 * max(np.nan_to_num(np.abs(g), posinf=0).max(initial=0) for g in expected)
        for variable, ours, theirs in reversed([*zip(self._held, found, expected, strict=False)]):
            if not agrees(ours, theirs, floor):
                return self._differs(variable.path, "gradient", len(batch))
        if not agrees(loss, expected_loss):
            return self._differs("", "loss", len(batch))
        for variable in self._held[: len(expected)]:
            if variable.constraint:
                variable.assign(variable.constraint(variable))
        stepped = self._trainer.fit(self._weights, batch, [np.arange(len(batch))], 0.0, rng=noise).weights
        for variable, ours in zip(self._held, self._bundle.split(stepped), strict=True):
            if np.isfinite(gradient).all() and not agrees(ours, variable.numpy()):
                return self._differs(variable.path, "state after a step", len(batch))
        return None

    def _forward(self, batch: Examples) -> FedlingError | None:
        with recording_noise() as noise:
            expected = call_for_training(self._model, self._interface.pack_x(batch.x))
        if not agrees(self._trainer.forward(self._weights, batch.x[0], noise), expected):
            return self._differs(self._model.name, "outputs while training", len(batch))
        return None

    def _backward(self, batch: Examples) -> FedlingError | None:
        with recording_noise() as noise:
            expected = keras_input_gradient(self._model, self._interface, batch)
        if not agrees(self._trainer.backward(self._weights, batch, noise).input_gradient, expected):
            return self._differs(self._model.name, "gradient of its input", len(batch))
        return None

    def _inference(self, batch: Examples) -> FedlingError | None:
        with recording_noise() as noise:
            expected = keras_outputs(self._model, self._interface, batch.x)
        found = self._trainer.predict(self._weights, batch.x, noise)
        if not all(map(agrees, found, expected)):
            return self._differs(self._model.name, "outputs", len(batch))
        # Two batches, each summed from zero, must give what Keras has after one and then the other.
        other = probe(self._model, self._interface, len(batch), self._rng)
        with recording_noise() as noise:
            values = keras_metrics(self._model, self._interface, batch, other)
        sums = sum(self._trainer.evaluate(self._weights, rows, noise) for rows in (batch, other))
        ours = self._trainer.metrics(np.asarray(sums))
        for name, value in values.items():
            if not agrees(ours.get(name, np.inf), value, 1e-5):
                return FedlingError(
                    f"The metric {name!r} cannot be exported: its state does not add up across batches, "
                    "and so not across devices. Keep only sums and counts in it, or leave it out."
                )
        return None
