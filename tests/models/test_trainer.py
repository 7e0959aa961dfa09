import dataclasses
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

from fedling.foundation import FedlingError
from fedling.models.examples import Examples
from fedling.models.keras_export import export_model, load_model
from fedling.models.trainer import Trainer

from .architectures import ARCHITECTURES, classifier


def in_order(examples, size=8):
    return np.split(np.arange(len(examples)), range(size, len(examples), size))


def flat(model):
    return np.concatenate([w.ravel() for w in model.get_weights()])


def rng(seed=0):
    return np.random.default_rng(seed)


def test_two_epochs_equal_keras_fit(small_source, small_export, small_rows):
    model = load_model(small_source)
    model.compile(optimizer=keras.optimizers.SGD(0.1), loss=model.loss, jit_compile=False)
    losses = model.fit(*small_rows.x, *small_rows.y, batch_size=8, epochs=2, shuffle=False, verbose=0).history
    batches = iter(in_order(small_rows) * 2)
    fit = Trainer(small_export.bundle).fit(small_export.weights, small_rows, batches, 0.1, rng=rng())
    np.testing.assert_allclose(fit.weights, flat(model), atol=1e-5)
    assert (fit.rows, fit.steps) == (90, 12)
    assert fit.loss_sum / fit.rows == pytest.approx(np.mean(losses["loss"]), rel=1e-5)


def test_fedprox_is_sgd_on_the_loss_with_a_proximal_term(small_source, small_export, small_rows):
    model = load_model(small_source)
    for variable in model.trainable_variables:
        start = variable.numpy()
        variable.regularizer = lambda w, start=start: 0.7 / 2 * keras.ops.sum((w - start) ** 2)
    model.compile(optimizer=keras.optimizers.SGD(0.1), loss=model.loss, jit_compile=False)
    model.fit(*small_rows.x, *small_rows.y, batch_size=8, shuffle=False, verbose=0)
    trainer = Trainer(small_export.bundle)
    fit = trainer.fit(small_export.weights, small_rows, in_order(small_rows), 0.1, proximal=0.7, rng=rng())
    np.testing.assert_allclose(fit.weights, flat(model), atol=1e-5)


@pytest.mark.parametrize("memory_bytes", [0, 2**30])
def test_a_call_leaves_no_trace_in_its_arguments_or_the_next(small_export, small_rows, memory_bytes):
    trainer, weights = Trainer(small_export.bundle, memory_bytes), small_export.weights.copy()
    weights.flags.writeable = False

    def fit(start):
        return trainer.fit(start, small_rows, in_order(small_rows), 0.1, rng=rng()).weights

    first = fit(weights)
    assert np.isnan(fit(np.full_like(weights, np.nan))).any()
    trainer.evaluate(weights, small_rows)
    with ThreadPoolExecutor(1) as pool:
        np.testing.assert_array_equal(pool.submit(fit, weights).result(), first)


def test_no_rows_change_nothing(small_export, small_rows):
    trainer, none = Trainer(small_export.bundle), small_rows.take(slice(0))
    fit = trainer.fit(small_export.weights, none, [], 0.1, rng=rng())
    np.testing.assert_array_equal(fit.weights, small_export.weights)
    assert not trainer.evaluate(small_export.weights, none).any()
    assert trainer.predict(small_export.weights, none.x)[0].shape == (0, 3)


def test_dropout_varies_by_step_and_follows_the_generator(small_rows):
    export = export_model(classifier((6,), keras.layers.Dense(30), keras.layers.Dropout(0.5)), 8)
    trainer, rows = Trainer(export.bundle), np.arange(8)

    def loss(steps, seed):
        return trainer.fit(export.weights, small_rows, [rows] * steps, 0.0, rng=rng(seed)).loss_sum

    assert loss(1, 0) == loss(1, 0) != loss(1, 1)
    assert loss(2, 0) != pytest.approx(2 * loss(1, 0))


def test_devices_sums_give_keras_metrics_on_the_pooled_rows():
    keras.utils.set_random_seed(0)
    model = ARCHITECTURES["shared_layers_and_merges"]()
    export = export_model(model, 8)
    assert [spec.name for spec in export.bundle.signature.inputs] == ["left", "right"]
    left, right = rng().standard_normal((2, 50, 4), np.float32)
    rows = Examples((left, right), ((left[:, :1] > 0).astype(np.float32),))
    trainer = Trainer(export.bundle)
    sums = sum(trainer.evaluate(export.weights, rows.take(part)) for part in np.split(np.arange(50), [1, 20]))
    expected = model.evaluate({"left": left, "right": right}, *rows.y, return_dict=True, verbose=0)
    assert trainer.metrics(sums) == pytest.approx({k: np.mean(v) for k, v in expected.items()}, abs=1e-5)


def test_frozen_weights_travel_once_in_the_bundle_and_not_in_the_vector():
    frozen = keras.layers.Dense(200, trainable=False)
    model = classifier((6,), keras.layers.Dense(100), frozen, keras.layers.BatchNormalization())
    bundle = export_model(model, 4).bundle
    assert bundle.trainable_size == 7 * 100 + 2 * 200 + 201 * 3
    assert [(t.size, t.nonnegative) for t in bundle.tensors if not t.trainable] == [(200, False), (200, True)]
    assert bundle.parameters == bundle.size + 101 * 200
    assert 4 * 100 * 200 < sum(map(len, bundle.constants)) < 1.1 * 4 * 100 * 200


def test_rows_that_do_not_fit_are_refused(small_export, small_rows):
    trainer, weights = Trainer(small_export.bundle), small_export.weights
    with pytest.raises(FedlingError, match="shapes"):  # numpy would broadcast this one
        trainer.evaluate(weights, dataclasses.replace(small_rows, x=(small_rows.x[0][:, :1],)))
    with pytest.raises(FedlingError, match="Sample weights"):
        trainer.evaluate(weights, dataclasses.replace(small_rows, sample_weight=np.ones((45, 2), np.float32)))
    with pytest.raises(ValueError, match="1 to 8 rows"):
        trainer.fit(weights, small_rows, [np.arange(9)], 0.1, rng=rng())
    with pytest.raises(ValueError, match="vector"):
        trainer.evaluate(weights[1:], small_rows)


def test_a_device_trains_silently_and_a_cached_export_needs_no_tensorflow(small_source, small_export):
    program = f"""
import sys
import numpy as np
from fedling.models.keras_export import ModelSource, export_source
from fedling.models.trainer import Trainer
export = export_source({small_source!r}, 8)
Trainer(export.bundle).predict(export.weights, (np.zeros((1, 6), np.float32),))
assert not {{"tensorflow", "keras"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
