"""A user's own model and files, through the whole of a run."""

import numpy as np
import pytest

from fedling.experiment import load_task
from fedling.firmware_sim import simulate
from fedling.models import TfliteModel
from support.fleets import CLASSES, FEATURES, Fleet


@pytest.fixture
def own(task):
    """The small task with a model file that has a frozen layer, BatchNormalization and Dropout."""
    import keras

    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((FEATURES,)),
            layers.Dense(2000, trainable=False),
            layers.Dense(8),
            layers.BatchNormalization(momentum=0.5),
            layers.Dropout(0.1),
            layers.Dense(CLASSES, activation="softmax"),
        ]
    )
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    model.save(task.parent / "own.keras")
    task.write_text(task.read_text().replace('"mlp"\nsize = 0.5', '"own.keras"'))
    return task, model


def test_running_statistics_are_the_devices_weighted_mean_whatever_the_optimizer(own):
    task, model = own
    training = {"rounds": 1, "batch_size": 128, "server_optimizer": "adam"}
    fleet = Fleet(task, training=training, compression={"preset": "none"}).run()
    hidden = [
        model.layers[1](model.layers[0](np.load(file)["x"])).numpy()
        for file in (task.parent / "train").iterdir()
    ]
    moving = [np.append(0.5 * rows.mean(axis=0), 0.5 + 0.5 * rows.var(axis=0)) for rows in hidden]
    np.testing.assert_allclose(
        fleet.weights[-16:], np.average(moving, axis=0, weights=list(map(len, hidden))), atol=1e-5
    )


def test_a_frozen_layer_is_sent_once_and_comes_back_unchanged(own, tmp_path):
    import keras

    task, model = own
    records = []
    summary = simulate(load_task(task, training={"rounds": 15}), tmp_path / "run", on_round=records.append)
    trained = keras.saving.load_model(tmp_path / "run/model.keras")
    assert (trained.layers[0].kernel.numpy() == model.layers[0].kernel.numpy()).all()
    frozen_bytes = model.layers[0].kernel.numpy().nbytes
    assert records[0].bytes.down > 4 * 0.8 * frozen_bytes > summary.bytes.down - records[0].bytes.down
    test = np.load(task.parent / "test.npz")
    assert trained.evaluate(test["x"], test["y"], verbose=0) == pytest.approx(
        list(summary.metrics.values()), abs=1e-4
    )
    assert summary.metrics["accuracy"] > 0.85


def test_a_regression_on_windows_of_one_csv_needs_no_central_data(tmp_path):
    rng = np.random.default_rng(0)
    lines = ["Engine wear, spring", "", "Engine;Heat;Noise;Life"]
    for engine in range(5):
        for life in range(150, 0, -1):
            heat, noise = 900 - life + rng.normal(0, 3), rng.normal()
            lines.append(f"e{engine};{heat:.2f};{noise:.2f};{life // 30}".replace(".", ","))
    (tmp_path / "wear.csv").write_text("\n".join(lines) + "\n")
    (tmp_path / "task.toml").write_text(
        '[model]\nsource = "maintenance"\n[data]\ntrain = "wear.csv"\nuser = "engine"\nlabel = "life"\n'
        "window = 8\nstride = 1\nstandardize = true\nholdout = 0.2\n"
        "[training]\nrounds = 30\nlearning_rate = 0.02\n"
    )
    summary = simulate(tmp_path, tmp_path / "run")
    assert summary.evaluated_on == "the devices' held-out data" and summary.metrics["rmse"] < 0.5
    window = np.stack([900 - np.arange(82, 74, -1), np.zeros(8)], axis=1)
    assert TfliteModel(tmp_path / "run/model.tflite").predict(window[None])[0] == pytest.approx(2, abs=0.5)
