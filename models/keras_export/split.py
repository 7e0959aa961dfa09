"""The parties' trained encoders and their head, joined into one Keras model."""

import re
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from .building import build_model
from .exporter import prepared
from .finished import assign, compiled_like
from .source import ModelSource
from .tracing import Tracer


def joined(
    encoders: Mapping[str, tuple[ModelSource, np.ndarray]], head: tuple[ModelSource, np.ndarray]
) -> Any:
    parts = [_trained(*part) for part in (*encoders.values(), head)]
    inputs, embeddings, output_names = [], [], getattr(parts[-1], "output_names", None) or ()
    for number, (name, (source, _)) in enumerate(encoders.items()):
        assert source.input_shapes
        name = re.sub(r"[^A-Za-z0-9]", "_", name)
        is_usable = name[0].isalpha() and name not in [*(x.name for x in inputs), *output_names]
        inputs.append(
            keras.Input(source.input_shapes[0], name=name if is_usable else f"party_{number}_{name}")
        )
        parts[number].name = f"{inputs[-1].name}.encoder"
        embeddings.append(parts[number](inputs[-1]))
    parts[-1].name = "shared.head"
    both = keras.layers.Concatenate(name="shared.join")(embeddings) if len(inputs) > 1 else embeddings[0]
    whole = compiled_like(parts[-1], inputs if len(inputs) > 1 else inputs[0], parts[-1](both))
    for part in parts:  # or their losses and optimizers are saved too
        part.compiled, part.optimizer = False, None
    return whole


def _trained(source: ModelSource, weights: np.ndarray) -> Any:
    model = build_model(source)
    assign(Tracer(model, prepared(model, source.input_shapes)).held_variables(), weights)
    return model
