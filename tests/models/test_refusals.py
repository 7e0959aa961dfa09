"""What cannot be exported is refused by name, and never exported wrongly."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L
from keras import ops

from fedling.foundation import FedlingError
from fedling.models.keras_export import export_model, gradients
from fedling.models.trainer import Trainer

from .architectures import chain, classifier


def around(function):
    return classifier((4,), L.Dense(4), L.Lambda(function, output_shape=(4,), name="odd_one"))


class Counting(L.Layer):
    """Python state that tracing freezes."""

    calls = 0

    def call(self, x):
        Counting.calls += 1
        return x * (1 + Counting.calls % 97)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


def own_step():
    model = OwnStep([keras.Input((3,)), L.Dense(1)])
    model.compile(loss="mse")
    return model


class WorstError(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="worst")
        self.worst = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.worst.assign(ops.maximum(self.worst, ops.max(ops.abs(y_true - y_pred))))

    def result(self):
        return self.worst


def stateful():
    model = keras.Sequential([keras.Input((3, 2), batch_size=2), L.GRU(2, stateful=True, name="memory")])
    model.compile(loss="mse")
    return model


REFUSED = {
    "unknown operation": (lambda: around(tf.math.lgamma), "'odd_one'.*Lgamma.*other operations"),
    "shape from data": (lambda: around(lambda x: x + tf.reduce_sum(x[x > 0])), "'odd_one'"),
    "branch": (
        lambda: around(lambda x: ops.cond(ops.sum(x) > 0, lambda: x, lambda: -x)),
        "'odd_one'.*keras.ops.where",
    ),
    "fixed seed": (
        lambda: around(lambda x: x + keras.random.normal(ops.shape(x), seed=1)),
        "'odd_one'.*SeedGenerator",
    ),
    "half the batch": (lambda: around(lambda x: x + ops.sum(x[: ops.shape(x)[0] // 2], 0)), "number of rows"),
    "python state": (lambda: classifier((4,), L.Dense(4), Counting()), "does not give Keras's gradient"),
    "half precision": (
        lambda: classifier((4,), L.Dense(4, dtype="mixed_float16", name="half")),
        "'half'.*float32",
    ),
    "stateful": (stateful, "'memory'.*stateful=False"),
    "train_step": (own_step, "overrides train_step"),
    "uncompiled": (lambda: keras.Sequential([keras.Input((3,)), L.Dense(1)]), "not compiled"),
    "all frozen": (lambda: chain((3,), L.Dense(2, trainable=False)), "nothing to train"),
    "open shape": (lambda: chain((None, 3), L.GRU(2)), "open shape"),
    "text": (lambda: chain((1,), L.Hashing(4), L.Dense(2), dtype="string"), "takes strings"),
    "metric that is no sum": (lambda: chain((3,), L.Dense(1), loss="mse", metrics=[WorstError()]), "'worst'"),
    "unreduced loss": (
        lambda: chain((3,), L.Dense(1), loss=keras.losses.MeanSquaredError(reduction=None)),
        "reduction",
    ),
    "constraint": (
        lambda: classifier((3,), L.Dense(3, kernel_constraint=Orthogonal(), name="held")),
        "'held'.*Qr",
    ),
}


class Orthogonal(keras.constraints.Constraint):
    def __call__(self, w):
        return ops.qr(w)[0]


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    build, message = REFUSED[name]
    with pytest.raises(FedlingError, match=message):
        export_model(build(), 4)


def test_the_check_catches_a_wrong_gradient_rule(monkeypatch):
    monkeypatch.setitem(gradients._RULES, "tanh", lambda n, g, i: g * (1 - 0.95 * n * n))
    with pytest.raises(FedlingError, match=r"'first'.*does not give Keras's gradient"):
        export_model(classifier((4,), L.Dense(4, "tanh", name="first")), 4)


def test_exporting_leaves_the_model_as_it_was():
    model = classifier((4,), L.Dense(4), L.BatchNormalization(), L.Dropout(0.5))
    before = [variable.numpy() for variable in model.variables]
    export_model(model, 4)
    for variable, value in zip(model.variables, before, strict=True):
        np.testing.assert_array_equal(variable.numpy(), value)


@keras.ops.custom_gradient
def reversed_gradient(x):
    return x * 1.0, lambda *args, upstream=None: -3 * (args[0] if upstream is None else upstream)


@pytest.mark.parametrize(
    "function",
    [
        reversed_gradient,
        lambda x: ops.where(x > 0, ops.log(ops.where(x > 0, x, 1.0)), 0.0),
        lambda x: ops.sqrt(ops.where(x > 0, x, 0.0)),  # an infinite gradient that must not get through
        lambda x: ops.softmax(ops.where(ops.arange(4) < 3, x, -np.inf)),
        lambda x: ops.sort(x, axis=-1),
        lambda x: ops.fori_loop(0, 3, lambda _, y: ops.tanh(y) + x, x),
        lambda x: ops.pad(x[:, ::-2], ((0, 0), (1, 1)), mode="reflect"),
        lambda x: x * ops.prod(x, axis=1, keepdims=True) + ops.std(x, axis=1, keepdims=True),
    ],
)
def test_awkward_functions_that_are_not_refused_have_tensorflows_gradient(function, small_rows):
    keras.utils.set_random_seed(0)
    model = classifier((6,), L.Dense(4), L.Lambda(function, output_shape=(4,)))
    export, batch = export_model(model, 4), small_rows.take(slice(3))
    with tf.GradientTape() as tape:
        loss = model.compute_loss(y=tf.constant(batch.y[0]), y_pred=model(batch.x[0]))
    expected = np.concatenate([np.ravel(g) for g in tape.gradient(loss, model.trainable_variables)])
    found, _ = Trainer(export.bundle).gradients(export.weights, batch, np.random.default_rng(0))
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(found, expected, atol=1e-5)
