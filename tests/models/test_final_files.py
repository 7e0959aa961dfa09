import subprocess

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from fedling.foundation import FedlingError
from fedling.models.examples import Examples
from fedling.models.inference import TfliteModel
from fedling.models.keras_export import ModelSource, export_source, final_files, tflite_metrics
from fedling.models.keras_export.exporter import prepared
from fedling.models.keras_export.interface import made_up
from fedling.models.trainer import Trainer

from .architectures import ARCHITECTURES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ON_TFLITE_RUNTIME = """
import sys
import numpy as np
from fedling.models.inference import TfliteModel
x = list(np.load(f"{sys.argv[1]}/x.npz").values())
for name in ("model.tflite", "model.int8.tflite"):
    np.savez(f"{sys.argv[1]}/{name}.npz", *TfliteModel(f"{sys.argv[1]}/{name}").predict(*x))
"""
QUICK = {"several_outputs", "batch_normalization"}
SAVED = [
    *sorted(QUICK),
    "bidirectional_tagger",
    "convolutional_lstm",  # its int8 activations abort the interpreter
    "cross_attention",
    "depthwise_and_separable",
    "every_activation",
    "frozen_backbone",
    "gru_with_dropout",
    "shared_layers_and_merges",
    "transformer",
    "transposed_convolutions",
]


def has_int8_activations(file):
    interpreter = Interpreter(model_content=file)
    return "QUANTIZE" in {op["op_name"] for op in interpreter._get_ops_details()}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in SAVED]
)
def test_the_files_take_raw_features_and_answer_as_devices_did(name, tmp_path, tflite_runtime_python):
    keras.utils.set_random_seed(0)
    rng, model = np.random.default_rng(0), ARCHITECTURES[name]()
    interface = prepared(model, None)
    model.save(tmp_path / "start.keras")
    source = ModelSource(str(tmp_path / "start.keras"))
    export = export_source(source, 8)
    trainer, rows = Trainer(export.bundle), made_up(interface, 40, rng)
    weights = trainer.fit(export.weights, rows, [np.arange(8)], 0.05, rng=rng).weights
    scaling = [
        None if spec.ids else tuple(rng.uniform(1, 100, (2, spec.shape[-1])).astype(np.float32))
        for spec in interface.signature.inputs
    ]
    raw = tuple(x if s is None else x * s[1] + s[0] for x, s in zip(rows.x, scaling, strict=True))
    for file, content in final_files(
        source, weights, scaling=scaling, calibration=Examples(raw, rows.y)
    ).items():
        (tmp_path / file).write_bytes(content)

    expected = trainer.predict(weights, rows.x)
    saved = keras.saving.load_model(tmp_path / "model.keras")
    np.savez(tmp_path / "x.npz", *raw)
    subprocess.run([tflite_runtime_python, "-P", "-c", ON_TFLITE_RUNTIME, tmp_path], check=True, timeout=60)
    exact = [
        keras.tree.flatten(saved(interface.pack_x(raw))),
        TfliteModel(tmp_path / "model.tflite").predict(*raw),
    ]
    for outputs in (*exact, np.load(tmp_path / "model.tflite.npz").values()):
        for found, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-3)
    int8 = TfliteModel(tmp_path / "model.int8.tflite").predict(*raw)
    for outputs in (int8, np.load(tmp_path / "model.int8.tflite.npz").values()):
        for found, wanted in zip(outputs, expected, strict=True):
            assert np.abs(found - wanted).mean() < 0.1 * np.abs(wanted).mean()

    wanted = trainer.metrics(trainer.evaluate(weights, rows.take(slice(8))))
    scores = saved.test_step(interface.pack(Examples(raw, rows.y).take(slice(8))))
    assert {key: np.mean(value) for key, value in scores.items()} == pytest.approx(wanted, rel=1e-3, abs=1e-3)


@pytest.fixture(scope="module")
def trained():
    source = ModelSource("cnn", input_shapes=((8, 8),), outputs=4)
    rng = np.random.default_rng(0)
    y = rng.integers(0, 4, 400, np.int32)
    x = rng.standard_normal((400, 8, 8), np.float32)
    x[np.arange(400), 2 * y] += 1.5
    rows, export = Examples((x,), (y,)), export_source(source, 16)
    trainer = Trainer(export.bundle)
    weights = trainer.fit(export.weights, rows, rng.integers(0, 400, (150, 16)), 0.05, rng=rng).weights
    return source, weights, rows, trainer.metrics(trainer.evaluate(weights, rows))


@pytest.mark.parametrize("calibrated", [True, False])
def test_int8_is_small_keeps_its_accuracy_and_is_full_only_with_calibration(trained, calibrated):
    source, weights, rows, metrics = trained
    files = final_files(source, weights, scaling=None, calibration=rows if calibrated else None)
    assert metrics["accuracy"] > 0.9
    assert tflite_metrics(source, files["model.tflite"], rows) == pytest.approx(metrics, abs=1e-4)
    int8 = files["model.int8.tflite"]
    assert tflite_metrics(source, int8, rows)["accuracy"] == pytest.approx(metrics["accuracy"], abs=0.02)
    assert len(int8) < 0.4 * len(files["model.tflite"])
    assert has_int8_activations(int8) == calibrated
    for file in (int8, files["model.tflite"]):
        (answer,) = Interpreter(model_content=file).get_signature_runner()(image=rows.x[0][:1]).values()
        assert answer.shape == (1, 4)


def test_noise_outside_training_is_held_at_its_mean(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import keras\n"
        "class Noisy(keras.layers.GaussianNoise):\n"
        "    def call(self, x):\n"
        "        return super().call(x, training=True)\n"
        "def build():\n"
        "    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1), Noisy(1.0)])\n"
        "    model.compile(loss='mse')\n"
        "    return model\n"
    )
    files = final_files(ModelSource(f"{tmp_path}/noisy.py:build"), np.array([2, 3, 1], np.float32))
    assert TfliteModel(files["model.tflite"]).predict(np.ones((2, 2)))[0].tolist() == [[6], [6]]


def test_weights_of_another_model_are_refused(small_source):
    with pytest.raises(FedlingError, match="the run has 5"):
        final_files(small_source, np.zeros(5, np.float32))


def test_a_bad_tflite_file_or_input_is_named(small_source, small_export, tmp_path):
    with pytest.raises(FedlingError, match="cannot read"):
        TfliteModel(tmp_path / "missing.tflite")
    file = final_files(small_source, small_export.weights)["model.tflite"]
    for damaged in (b"", b"not a model", file[:200]):
        with pytest.raises(FedlingError, match="not a usable"):
            TfliteModel(damaged)
    with pytest.raises(FedlingError, match=r"\(6,\)"):
        TfliteModel(file).predict(np.zeros((2, 5)))
    assert TfliteModel(file).predict(np.zeros((0, 6)))[0].shape == (0, 3)
