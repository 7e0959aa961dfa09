import dataclasses
import zipfile

import keras
import numpy as np
import pytest

from fedling.foundation import FedlingError
from fedling.models import keras_export
from fedling.models.keras_export import ModelSource, export_source

from .architectures import chain

CUSTOM = """
import keras

class Double(keras.layers.Layer):
    def call(self, x):
        return 2 * x

class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = keras.layers.Embedding(9, 2), keras.layers.Dense(2)

    def call(self, inputs):
        ids, features = inputs
        return self.head(keras.ops.concatenate([self.embedding(ids), features], axis=-1))

def unbuilt():
    model = Net()
    model.compile(loss="mse")
    return model

def doubling():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2), Double()])
    model.compile(loss="mse")
    return model

def number():
    return 3

def broken():
    return 1 / 0
"""


@pytest.fixture
def custom(tmp_path):
    (tmp_path / "custom.py").write_text(CUSTOM)
    return tmp_path / "custom.py"


def save_constant(path, value):
    chain(
        (3,), keras.layers.Dense(2, kernel_initializer=keras.initializers.Constant(value)), loss="mse"
    ).save(path)


def test_a_file_is_cached_by_its_content(tmp_path, monkeypatch):
    source = ModelSource(str(tmp_path / "model.keras"))
    for value in (0.5, 0.25):
        save_constant(source.source, value)
        export = export_source(source, 4)
        assert export.weights.tolist() == [value] * 6 + [0, 0]
        assert not any(export.fresh)
    assert export_source(source, 2).bundle.batch_size == 2
    monkeypatch.setattr(keras_export, "export_model", None)
    assert export_source(source, 4).bundle == export.bundle


def test_a_corrupt_or_unwritable_cache_is_harmless_and_exports_repeat_exactly(tmp_path, small_source):
    first = export_source(small_source, 4, cache=tmp_path)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    for folder in (tmp_path, entry / "under-a-file"):
        again = export_source(small_source, 4, cache=folder)
        assert again.bundle.to_bytes() == first.bundle.to_bytes()
        np.testing.assert_array_equal(again.weights, first.weights)
    other = export_source(dataclasses.replace(small_source, seed=1), 4, cache=tmp_path)
    assert all(other.fresh)
    assert not np.array_equal(other.weights, first.weights)


def test_an_edit_to_a_file_that_the_source_imports_is_seen(tmp_path):
    (tmp_path / "net.py").write_text(
        "import keras\nfrom widths import UNITS\n"
        "def build():\n"
        "    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(UNITS)])\n"
        "    model.compile(loss='mse')\n"
        "    return model\n"
    )
    for units in (2, 5):
        (tmp_path / "widths.py").write_text(f"UNITS = {units}\n")
        assert export_source(ModelSource(f"{tmp_path}/net.py:build"), 4).bundle.size == 4 * units


def test_an_unbuilt_model_takes_its_shapes_and_seed_from_the_source(custom):
    with pytest.raises(FedlingError, match="does not say what shape"):
        export_source(ModelSource(f"{custom}:unbuilt"), 4)
    source = ModelSource(f"{custom}:unbuilt", input_shapes=((), (3,)))
    export = export_source(source, 4)
    assert [(spec.shape, spec.ids) for spec in export.bundle.signature.inputs] == [((), 9), ((3,), 0)]
    np.testing.assert_array_equal(export.weights, export_source(source, 4).weights)


def test_an_open_axis_is_fixed_by_the_given_shape():
    model = chain((None, 3), keras.layers.GRU(2), loss="mse")
    assert keras_export.export_model(model, 2, [(4, 3)]).bundle.signature.inputs[0].shape == (4, 3)
    with pytest.raises(FedlingError, match="open shape"):
        keras_export.export_model(model, 2, [(4, 2)])


def test_a_files_custom_layers_come_from_the_named_module(custom, tmp_path):
    path = str(tmp_path / "model.keras")
    keras_export.load_model(ModelSource(f"{custom}:doubling")).save(path)
    with pytest.raises(FedlingError, match=r"'Double'.*custom_objects"):
        export_source(ModelSource(path), 4)
    assert export_source(ModelSource(path, custom_objects=str(custom)), 4).bundle.size == 8


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing.keras", "no such model file"),
        ("text.keras", "not a Keras 3 file"),
        ("hollow.keras", "Keras cannot load it"),
        ("lambda.keras", "Lambda"),
        ("model.h5", "model.save"),
        ("custom.py", "custom.py:build"),
        ("missing.py:build", "no such file"),
        ("custom.py:dubling", "Did you mean 'doubling'"),
        ("custom.py:number", "not int"),
        ("custom.py:broken", "ZeroDivisionError"),
        ("syntax.py:build", "SyntaxError"),
        ("keybord", "Did you mean 'keyboard'"),
    ],
)
def test_a_bad_source_is_named_with_its_fix(custom, tmp_path, name, message):
    (tmp_path / "text.keras").write_text("hello")
    (tmp_path / "syntax.py").write_text("def build(:")
    zipfile.ZipFile(tmp_path / "hollow.keras", "w").close()
    if name == "lambda.keras":
        chain((3,), keras.layers.Lambda(lambda x: x), keras.layers.Dense(2)).save(tmp_path / name)
    with pytest.raises(FedlingError, match=message) as error:
        export_source(ModelSource(str(tmp_path / name)), 4)
    assert name.partition(":")[0] in str(error.value)
