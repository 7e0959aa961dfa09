import keras
import numpy as np
import pytest
import tensorflow as tf

from fedling.foundation import FedlingError
from fedling.models import Bundle, Examples
from fedling.models.keras_export import ModelSource, export_source, load_model
from fedling.models.split_trainer import SplitTrainer

MODELS = """
import keras
from keras.layers import BatchNormalization, Dense, Dropout

def encoder():
    return keras.Sequential([Dense(6, "tanh", kernel_regularizer="l2"), BatchNormalization(), Dense(3)])

def dropping():
    return keras.Sequential([Dropout(0.5), Dense(3, use_bias=False)])

def head():
    model = keras.Sequential([Dense(5, "tanh"), BatchNormalization(), Dense(4, "softmax")])
    model.compile(loss="sparse_categorical_crossentropy")
    return model

def fixed():
    return keras.Sequential([keras.Input((9,)), Dense(3)])
"""
rng = np.random.default_rng


@pytest.fixture
def source(tmp_path):
    (tmp_path / "m.py").write_text(MODELS)
    return lambda name, inputs, part="encoder", width=3: ModelSource(
        f"{tmp_path}/m.py:{name}", input_shapes=((inputs,),), outputs=width, part=part
    )


def trainer_of(source):
    export = export_source(source, 8)
    return SplitTrainer(Bundle.from_bytes(export.bundle.to_bytes())), export.weights


def test_the_parts_gradients_are_those_of_the_whole_model_in_keras(source):
    sources = source("encoder", 5), source("head", 3, "head")
    (encoder, lower), (head, upper) = map(trainer_of, sources)
    x, y = rng(0).normal(size=(7, 5)).astype(np.float32), np.arange(7, dtype=np.int32) % 4
    top = head.backward(upper, Examples((encoder.forward(lower, x, rng(1)),), (y,)), rng(1))
    bottom = encoder.backward(lower, Examples((x,), (7 * top.input_gradient,)), rng(1))

    models = [load_model(own) for own in sources]
    with tf.GradientTape() as tape:
        outputs = models[1](models[0](x, training=True), training=True)
        loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(y, outputs)) + sum(
            models[0].losses
        )
    expected = tape.gradient(loss, [model.trainable_variables for model in models])
    for found, gradients, model in zip((bottom, top), expected, models, strict=True):
        np.testing.assert_allclose(
            found.gradient, np.concatenate([np.ravel(g) for g in gradients]), atol=2e-5
        )
        np.testing.assert_allclose(
            found.state, np.concatenate([v.numpy() for v in model.non_trainable_weights]), atol=1e-5
        )


def test_forward_and_backward_drop_the_same_units(source):
    encoder, weights = trainer_of(source("dropping", 5))
    x, gradient = (rng(seed).normal(size=(8, size)).astype(np.float32) for seed, size in ((0, 5), (1, 3)))
    found = encoder.backward(weights, Examples((x,), (gradient,)), rng(2)).gradient
    # The encoder is linear in its weights, so by Euler's theorem:
    same, other = ((encoder.forward(weights, x, rng(seed)) * gradient).sum() / 8 for seed in (2, 3))
    assert found @ weights == pytest.approx(same, abs=1e-5) != other


def test_a_part_of_the_wrong_size_is_refused(source):
    with pytest.raises(FedlingError, match="with the 5 columns"):
        export_source(source("fixed", 5), 8)
    with pytest.raises(FedlingError, match=r"shape \(3,\), and \[parties\] width is 4"):
        export_source(source("fixed", 9, width=4), 8)
