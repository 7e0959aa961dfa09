import dataclasses
import subprocess
import sys

import numpy as np
import pytest

from fedling.firmware_sim.benchmarks.step_time import step_time
from fedling.foundation import FedlingError
from fedling.models.inference import TfliteModel
from fedling.models.keras_export import ModelSource, export_source, final_files
from fedling.models.keyboard.vocabulary import RESERVED, Vocabulary
from fedling.models.trainer import Trainer
from fedling.models.zoo import ZOO

TEXT = "The cat sat on the mat. The dog, too, sat on a zebra. " * 12


@pytest.mark.parametrize("name", ZOO)
def test_a_zoo_bundle_is_a_few_kilobytes(name):
    assert len(export_source(ModelSource(name), 16).bundle.to_bytes()) < 4000


def test_the_mlp_is_mcmahans():
    assert ZOO["mlp"].build().count_params() == 199_210  # as the paper counts it


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("keyboard", (3,)),
        ("mlp", (2, 3, 4)),
        ("activity", (5, 3)),
        ("cnn", (7, 9)),
        ("maintenance", (30, 24)),
    ],
)
def test_size_shape_and_outputs_are_honoured(name, shape):
    small, large = (ZOO[name].build(size, [shape], 7) for size in (0.25, 0.5))
    assert small.count_params() < large.count_params()
    assert (small.input_shape[1:], small.output_shape[-1]) == (shape, 7)


@pytest.mark.parametrize(
    "settings", [{"input_shapes": [(5,)]}, {"input_shapes": [(5, 3)] * 2}, {"size": 0.0}, {"outputs": 1}]
)
def test_impossible_settings_are_refused(settings):
    with pytest.raises(FedlingError, match="'activity'"):
        ZOO["activity"].build(**settings)


@pytest.fixture(scope="module")
def keyboard():
    source = ModelSource("keyboard", size=0.25, input_shapes=((6,),), outputs=80)
    rows = Vocabulary(("the", "cat", "sat", "on", "mat", "dog", "too", "a")).examples(TEXT, 6)
    export, rng = export_source(source, 8), np.random.default_rng(0)
    trainer = Trainer(export.bundle)
    weights = trainer.fit(export.weights, rows, rng.integers(0, len(rows), (400, 8)), 1.0, rng=rng).weights
    return source, trainer, weights, rows


def test_the_keyboard_learns_and_counts_unknown_words_as_misses(keyboard):
    _, trainer, weights, rows = keyboard
    (logits,), (y,), words = trainer.predict(weights, rows.x), rows.y, rows.sample_weight > 0
    best = np.argsort(-logits)[..., :3]
    assert best.min() >= RESERVED
    metrics = trainer.metrics(trainer.evaluate(weights, rows))
    assert metrics["top1"] == pytest.approx((best[..., 0] == y)[words].mean())
    assert metrics["top3"] == pytest.approx((best == y[..., None]).any(-1)[words].mean())
    assert 0.75 < metrics["top1"] <= metrics["top3"] <= 12 / 13 + 1e-6  # "zebra" is one word in 13


def test_sample_weights_may_be_by_row_or_absent(keyboard):
    _, trainer, weights, rows = keyboard
    sums = [
        trainer.evaluate(weights, dataclasses.replace(rows, sample_weight=weight))
        for weight in (None, np.ones(len(rows), np.float32), np.ones((len(rows), 6), np.float32))
    ]
    np.testing.assert_array_equal(sums[0], sums[2])
    np.testing.assert_array_equal(sums[1], sums[2])


def test_the_finished_keyboard_needs_no_fedling(keyboard, tmp_path):
    source, trainer, weights, rows = keyboard
    files = final_files(source, weights, scaling=None, calibration=rows)
    (expected,) = trainer.predict(weights, rows.x)
    np.testing.assert_allclose(TfliteModel(files["model.tflite"]).predict(*rows.x)[0], expected, 1e-4, 1e-4)
    assert (
        TfliteModel(files["model.int8.tflite"]).predict(*rows.x)[0].argmax(-1) == expected.argmax(-1)
    ).mean() > 0.9
    (tmp_path / "model.keras").write_bytes(files["model.keras"])
    np.save(tmp_path / "x.npy", rows.x[0])
    program = (
        "import keras, numpy as np; np.save('y', keras.saving.load_model('model.keras')(np.load('x.npy')))"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, timeout=120)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, 1e-4, 1e-4)


@pytest.mark.slow
def test_the_benchmark_measures_the_largest_model_within_a_devices_memory():
    row = step_time(ModelSource("keyboard"), steps=3)
    assert row.parameters == ZOO["keyboard"].build().count_params()
    assert 0 < row.graph_bytes <= row.bundle_bytes
    assert min(row.litert_ms, row.keras_ms, row.export_s, row.cached_export_s) > 0
    assert 20e6 < row.peak_memory_bytes < 90e6
