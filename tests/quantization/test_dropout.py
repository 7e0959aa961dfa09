import keras
import numpy as np
import pytest

from fedling.federated import layout_of
from fedling.foundation import FedlingError
from fedling.models import Trainer, export
from fedling.quantization import Layout, ModelBasis, SubModel, auto, cut
from support.fleets import Fleet, write_task


def network(filters, units):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((10, 3)),
            layers.Conv1D(filters, 3, activation="relu"),
            layers.Flatten(),
            layers.Dense(units, activation="tanh"),
            layers.Dense(9),
        ]
    )
    model.compile(loss="mse")
    return model


def test_a_sub_model_computes_what_a_narrower_keras_model_does():
    bundle, rng = export(network(8, 16), 4).bundle, np.random.default_rng(0)
    weights, x = rng.normal(0, 0.3, bundle.size).astype("f4"), rng.normal(size=(4, 10, 3)).astype("f4")
    part, narrow = cut(SubModel(50, 7), layout_of(bundle)), network(4, 8)
    masked = part.masked(weights)
    kept = np.split(masked[part.indices], part.layout.starts[1:])
    narrow.set_weights([values.reshape(own.shape) for values, own in zip(kept, narrow.weights, strict=True)])
    np.testing.assert_allclose(
        Trainer(bundle).predict(masked, (x,))[0], narrow.predict(x, verbose=0), atol=1e-5
    )
    assert np.count_nonzero(masked) == narrow.count_params()
    np.testing.assert_allclose(part.taken(masked), weights[part.indices])


@pytest.mark.parametrize("cohort", [2, 8])
def test_devices_hold_and_change_only_the_sub_model_and_the_whole_learns(tmp_path, cohort):
    task = write_task(tmp_path, devices=8, rounds=60)
    fleet = Fleet(task, compression={"dropout": 0.25}, training={"devices_per_round": cohort}).run(rounds=4)
    before = fleet.training.checkpoint.state.weights
    held = fleet.run(rounds=5).training.checkpoint
    kept = cut(SubModel(75, 5), fleet.training.assets.basis.layout).indices
    assert len(kept) < 0.62 * len(before) and set(np.flatnonzero(held.state.weights != before)) <= set(kept)
    trained = [fleet.work[name] for name in held.accepted_rounds]
    assert all(np.count_nonzero(work._model.weights) <= len(kept) for work in trained)
    assert fleet.run().accuracy > 0.85
    assert {work.held[1] for work in fleet.work.values()} == {fleet.training.checkpoint.state.model.digest}


def test_a_model_without_hidden_units_is_refused():
    with pytest.raises(FedlingError, match="no hidden layer"):
        auto(dropout=0.5).downlink.first(np.zeros(99), ModelBasis(Layout(((10, 9), (9,))), np.zeros(99)))
