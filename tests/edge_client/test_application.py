import numpy as np
import pytest

from fedling.edge_client import LocalModel, LocalWork
from fedling.edge_client.state_folder import StateFolder
from fedling.foundation import FedlingError
from fedling.models import TfliteModel
from fedling.models.data import DataSource
from fedling.models.standalone import standalone_tflite
from support.fleets import Fleet, labelled_rows

ROWS = labelled_rows(40, np.random.default_rng(3))


def with_device(task, folder, **changes):
    fleet = Fleet(task, **changes)
    fleet.network.kill(fleet.devices["d1"])
    for name in ("state", "data"):
        (folder / name).mkdir(exist_ok=True)
    fleet.start_device("d1", LocalWork("d1", DataSource(folder / "data"), StateFolder(folder / "state")))
    return fleet


def test_the_application_predicts_as_the_finished_file_does_and_follows_a_new_task(task, tmp_path):
    model = LocalModel(tmp_path / "state", tmp_path / "data")
    assert not model.ready
    with pytest.raises(FedlingError, match="no model yet"):
        model.predict(ROWS["x"])
    for size in (0.5, 0.3):
        changes = {"model": {"size": size}, "data": {"standardize": True}}
        fleet = with_device(task, tmp_path, **changes).run()  # it has no data, and gets the model even so
        assets = fleet.training.assets
        tflite = TfliteModel(
            standalone_tflite(assets.bundle, fleet.weights, assets.preprocessing.scaling.arrays())
        )
        np.testing.assert_allclose(
            model.predict(ROWS["x"].tolist())[0], tflite.predict(ROWS["x"])[0], atol=1e-5
        )
        assert model.round == 6 and (model.predict(ROWS["x"])[0].argmax(1) == ROWS["y"]).mean() > 0.6
    assert len(list((tmp_path / "state").glob("assets-*"))) == 1
    with pytest.raises(FedlingError, match=r"shapes \[\(12,\)\]"):
        model.predict(ROWS["x"][0])


def test_added_examples_are_trained_on_and_bad_ones_are_refused(task, tmp_path, caplog, monkeypatch):
    caplog.set_level("INFO")
    monkeypatch.setattr("fedling.edge_client.application.SHARD_BYTES", 1500)
    fleet, model = (
        with_device(task, tmp_path).run(rounds=2),
        LocalModel(tmp_path / "state", tmp_path / "data"),
    )
    for x, y in zip(ROWS["x"], ROWS["y"], strict=True):
        model.add_examples([x], [y])
    for x, y, cause in [
        (ROWS["x"][:1], [7], "The new examples"),
        (ROWS["x"][:1, :5], [0], "The new examples"),
        (ROWS["x"][:2], [0], "equally many rows"),
    ]:
        with pytest.raises(FedlingError, match=cause):
            model.add_examples(x, y)
    assert fleet.run().records[-1].updates == 4 and "trained on 40 examples" in caplog.text
    assert len(list((tmp_path / "data").glob("*.npz"))) == 3
