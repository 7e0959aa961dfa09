"""Turns a Keras 3 model into a bundle that trains on the stock TFLite interpreter, and back into files.

TensorFlow traces the model (`tracing`). Its operations become a few primitives (`tf_graph`, `expression`),
which are differentiated (`gradients`) and written as TFLite builtins (`lowering`). The result is checked
against Keras (`exporter`). Importing this package does not import TensorFlow.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..bundle import Export
from ..examples import Examples, InputScaling
from .cache import cache_path, recall, remember
from .source import PLAIN_ENCODER, ModelSource, Part
from .startup import quiet_tensorflow


def load_model(source: ModelSource) -> Any:
    """The compiled keras.Model. Its initial weights follow from the source's seed."""
    with quiet_tensorflow():
        from .building import build_model

        return build_model(source)


def export_model(
    model: Any, batch_size: int, input_shapes: Sequence[tuple[int, ...]] | None = None, part: Part = "whole"
) -> Export:
    """Export a compiled keras.Model and check the result against it. Its optimizer is ignored."""
    with quiet_tensorflow():
        from .exporter import build_export

        return build_export(model, batch_size, input_shapes, part)


def export_source(source: ModelSource, batch_size: int, *, cache: Path | None = None) -> Export:
    """As `export_model`. Zoo models and plain .keras files are cached, and then need no TensorFlow.

    `cache` is a folder to use in place of the user's cache.
    """
    path = cache_path(source, batch_size, cache)
    if path and (cached := recall(path)):
        return cached
    export = export_model(load_model(source), batch_size, source.input_shapes, source.part)
    if source.kind == "zoo":
        export = dataclasses.replace(
            export, fresh=tuple(tensor.trainable for tensor in export.bundle.tensors)
        )
    if path and path == cache_path(source, batch_size, cache):  # unless the file changed meanwhile
        remember(path, export)
    return export


def final_files(
    source: ModelSource,
    weights: np.ndarray,
    *,
    scaling: InputScaling | None = None,
    calibration: Examples | None = None,
) -> dict[str, bytes]:
    """model.keras, model.tflite and model.int8.tflite with these weights.

    `scaling` has, for each input, the mean and deviation that devices standardized it by. The files take
    raw features, as `calibration` holds them.
    """
    with quiet_tensorflow():
        from .finished import finish

        return finish(load_model(source), source.input_shapes, weights, scaling, calibration)


def joined_files(
    encoders: Mapping[str, tuple[ModelSource, np.ndarray]],
    head: tuple[ModelSource, np.ndarray],
    scaling: InputScaling,
) -> dict[str, bytes]:
    """As `final_files`, for encoders and their head as one model, with an input for each encoder."""
    with quiet_tensorflow():
        from .finished import finish
        from .split import joined

        return finish(joined(encoders, head), None, None, scaling, None)


def tflite_metrics(source: ModelSource, tflite: bytes, examples: Examples) -> dict[str, float]:
    """The model's own Keras metrics, and its loss without regularizers, on a finished file's outputs."""
    with quiet_tensorflow():
        from .finished import measure

        return measure(load_model(source), source.input_shapes, tflite, examples)
