"""A device's round equals Keras's own SGD steps, on both interpreters and for every size of last batch."""

import dataclasses
import subprocess

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.lite.tools import flatbuffer_utils

from fedling.models.flatbuffer import Flatbuffer
from fedling.models.keras_export import export_model
from fedling.models.keras_export.exporter import prepared
from fedling.models.keras_export.interface import made_up
from fedling.models.keras_export.reference import recording_noise
from fedling.models.zoo import ZOO

from . import device_side
from .architectures import ARCHITECTURES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BATCH = 4
MODELS = ARCHITECTURES | {f"zoo_{name}": entry.build for name, entry in ZOO.items()}
QUICK = {
    "batch_normalization",
    "conv2d",
    "dropout",
    "frozen_backbone",
    "masked_lstm",
    "pooling_with_ties",
    "several_outputs",
    "subclassed_with_custom_layer",
    "transformer",
    "zoo_mlp",
}


def flat(arrays):
    return np.concatenate([np.ravel(tf.convert_to_tensor(array)) for array in arrays])


def keras_round(model, interface, held, examples):
    """What Keras itself computes for these rows, and the random numbers that it drew on the way."""
    batches = [interface.pack(examples.take(slice(n, n + BATCH))) for n in range(0, len(examples), BATCH)]
    outputs = [keras.tree.flatten(model(x)) for x, _, _ in batches]
    expected = {"outputs": flat(np.concatenate(parts) for parts in zip(*outputs, strict=True))}
    model.reset_metrics()
    for batch in batches:
        metrics = model.test_step(batch)
    expected |= {f"metric {name}": np.mean(value) for name, value in metrics.items()}

    gradients = []

    class RecordingSGD(keras.optimizers.SGD):
        def apply(self, grads, trainable_variables=None):
            pairs = zip(grads, trainable_variables, strict=True)
            gradients.append(flat(tf.zeros(v.shape) if g is None else g for g, v in pairs))
            return super().apply(grads, trainable_variables)

    model.optimizer = RecordingSGD(device_side.LEARNING_RATE)
    model.reset_metrics()
    start = model.get_weights()
    with recording_noise() as noise:
        for batch in batches:
            loss = model.train_step(batch)["loss"]
    expected |= {"weights": flat(held), "gradient": gradients[0], "loss": float(loss)}
    model.set_weights(start)
    return expected, noise.draws


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in MODELS],
)
def case(request, tmp_path_factory):
    keras.utils.set_random_seed(1)
    model, folder, rng = MODELS[request.param](), tmp_path_factory.mktemp("case"), np.random.default_rng(1)
    export = export_model(model, BATCH)
    export.save(folder / "export")
    interface = prepared(model, None)
    state = [
        variable
        for layer in model._flatten_layers()
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        for variable in (layer.moving_mean, layer.moving_variance)
    ]
    held = [*model.trainable_variables, *(v for v in model.weights if any(v is s for s in state))]
    expected = {}
    for rows in (1, BATCH - 1, BATCH, BATCH + 1):
        examples = made_up(interface, rows, rng)
        if rows == BATCH - 1 and interface.sample_weight_shape is not None:
            weight = rng.uniform(0, 2, (rows, *interface.sample_weight_shape)).astype(np.float32)
            examples = dataclasses.replace(examples, sample_weight=weight)
        found, noise = keras_round(model, interface, held, examples)
        expected |= {f"{rows} {key}": value for key, value in found.items()}
        device_side.save_case(folder / f"rows_{rows}.npz", examples, noise)
    return export, folder, expected


def assert_matches(found, expected):
    assert set(found) == set(expected)
    for key, value in expected.items():
        if "gradient" in key:
            np.testing.assert_allclose(found[key], value, rtol=1e-5, atol=1e-5, err_msg=key)
        elif "weights" in key:
            np.testing.assert_allclose(found[key], value, rtol=0, atol=1e-5, err_msg=key)
        else:
            np.testing.assert_allclose(found[key], value, rtol=1e-4, atol=1e-5, err_msg=key)


def test_on_litert(case):
    _, folder, expected = case
    assert_matches(device_side.run(folder), expected)


def test_on_tflite_runtime(case, tflite_runtime_python):
    _, folder, expected = case
    subprocess.run([tflite_runtime_python, device_side.__file__, folder], check=True, timeout=120)
    with np.load(folder / "results.npz") as found:
        assert_matches(dict(found), expected)


def test_tensorflows_own_reader_finds_the_listed_builtins_and_no_custom_op(case):
    bundle = case[0].bundle
    for graph in bundle.graphs.values():
        file = Flatbuffer(graph, bundle.constants).for_rows(BATCH)
        model = flatbuffer_utils.convert_bytearray_to_object(bytearray(file))
        names = [
            flatbuffer_utils.opcode_to_name(model, op.opcodeIndex) for op in model.subgraphs[0].operators
        ]
        assert names == [operator.builtin for operator, _ in graph.wiring()]
        assert not any(code.customCode for code in model.operatorCodes)
