"""Builds or loads the Keras model that a `ModelSource` names."""

import random
import zipfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

from ...foundation import FedlingError
from ...foundation.user_code import importing_beside, run_user_file, user_errors, user_function
from ..zoo import ZOO
from .interface import describe
from .source import PLAIN_ENCODER, ModelSource

_ENCODER_UNITS = 64


def build_model(source: ModelSource) -> Any:
    keras.backend.clear_session(free_memory=False)  # so that automatic layer names repeat
    python_state, numpy_state = random.getstate(), np.random.get_state()
    keras.utils.set_random_seed(source.seed % 2**32)
    try:
        model = _build(source) if source.part == "whole" else _as_part(_build(source), source)
        if not model.built:  # its weights are drawn now, under the seed
            describe(model, source.input_shapes)
        return model
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _build(source: ModelSource) -> Any:
    if source.source == PLAIN_ENCODER and source.part != "whole":
        hidden = keras.layers.Dense(_ENCODER_UNITS, activation="relu", name="hidden")
        return keras.Sequential(
            [hidden, keras.layers.Dense(source.outputs, name="embedding")], name="encoder"
        )
    if source.kind == "zoo":
        return ZOO[source.source].build(source.size, source.input_shapes, source.outputs)
    if source.kind == "file":
        return _load(Path(source.source), source.custom_objects)
    path, _, name = source.source.rpartition(":")
    function = user_function(source.source)
    with user_errors(f"{path}: {name}() failed"), importing_beside(Path(path)):
        model = function()
    if not isinstance(model, keras.Model):
        raise FedlingError(
            f"{path}: {name}() must return a compiled keras.Model, not {type(model).__name__}."
        )
    return model


def _load(path: Path, custom_objects: str | None) -> Any:
    if not path.is_file():
        raise FedlingError(f'{path}: no such model file. Write it with model.save("{path.name}").')
    if not zipfile.is_zipfile(path):
        raise FedlingError(f"{path}: not a Keras 3 file, or cut short. Save it again with model.save().")
    names = vars(run_user_file(Path(custom_objects))) if custom_objects else {}
    known = {name: value for name, value in names.items() if callable(value) and not name.startswith("_")}
    try:
        with user_errors(f"{path}: Keras cannot load it"):
            return keras.saving.load_model(path, custom_objects=known)
    except FedlingError as error:
        cause = str(error.__cause__)
        if "Could not locate" in cause:
            missing = cause[cause.rindex("Could not locate") :].split(".")[0]
            raise FedlingError(
                f"{path}: {missing}. Name the .py file that defines it as `custom_objects`, or build the "
                'model in a "file.py:function" source.'
            ) from error
        if "lambda" in cause.lower() and "safe_mode" in cause:
            raise FedlingError(
                f"{path}: it holds a Lambda layer's Python code, which is not loaded from files. Build the "
                'model in a "file.py:function" source instead.'
            ) from error
        raise


def _as_part(model: Any, source: ModelSource) -> Any:
    """Sized by the source's one input shape. An encoder is compiled here, with the chain rule as its loss."""
    assert source.input_shapes
    shape, what = source.input_shapes[0], "columns" if source.part == "encoder" else "outputs of the encoders"
    with user_errors(f"The {source.part} {model.name!r} must take one input, with the {shape[0]} {what}"):
        if isinstance(model, keras.Sequential) and not model.built:
            model.build((None, *shape))
        outputs = keras.tree.flatten(model(np.zeros((2, *shape), np.float32)))
    if len(outputs) != 1 or not model.trainable_variables:
        raise FedlingError(f"The {source.part} {model.name!r} must have one output, and weights to train.")
    if source.part == "encoder":
        if (found := tuple(outputs[0].shape[1:])) != (source.outputs,):
            raise FedlingError(
                f"The encoder {model.name!r} gives outputs of shape {found}, and [parties] width is "
                f"{source.outputs}. Change one to match the other."
            )
        model.compile(loss=_Chained())
    return model


class _Chained(keras.Loss):
    def call(self, y_true: Any, y_pred: Any) -> Any:
        return keras.ops.sum(y_true * y_pred, axis=-1)
