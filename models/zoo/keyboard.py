"""Gboard's next-word model (Hard et al. 2018) at a small size.

Its cell is an LSTM with coupled input and forget gates (CIFG) and a projected output. It is unrolled from
stock layers, so that the saved model loads without Fedling.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

from ..keyboard.vocabulary import RESERVED, UNKNOWN

_NEVER = -1e4  # added to a logit


def build(width: Callable[[int], int], shape: tuple[int, ...], outputs: int) -> keras.Model:
    ops: Any = keras.ops  # untyped, and inferred to return None
    spread: Any = keras.initializers.RandomNormal(stddev=0.1)
    embedded, units = width(64), width(128)
    embedding = layers.ReversibleEmbedding(outputs, embedded, embeddings_initializer=spread, name="embedding")
    from_word = layers.Dense(3 * units, name="input_gates")
    from_past = layers.Dense(
        3 * units, use_bias=False, kernel_initializer="orthogonal", name="recurrent_gates"
    )
    projection = layers.Dense(embedded, name="projection")

    tokens = keras.Input(shape, dtype="int32", name="tokens")
    # Time goes first, so that each step's rows lie together in memory.
    steps = ops.unstack(from_word(embedding(ops.transpose(tokens))), shape[0])
    cell, states = None, []
    for gates in steps:
        admit, show, candidate = ops.split(gates + from_past(states[-1]) if states else gates, 3, axis=-1)
        admit, candidate = ops.sigmoid(admit), ops.tanh(candidate)
        cell = admit * candidate if cell is None else cell + admit * (candidate - cell)
        states.append(projection(ops.sigmoid(show) * ops.tanh(cell)))
    logits = embedding(ops.stack(states, axis=1), reverse=True)
    # The reserved tokens are never suggested, so an unknown target counts as a miss.
    never = np.where(np.arange(outputs) < RESERVED, _NEVER, 0.0).tolist()
    model = keras.Model(tokens, layers.Rescaling(1.0, never, name="next")(logits), name="keyboard")
    model.compile(
        optimizer="sgd",
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=UNKNOWN),
        weighted_metrics=[
            keras.metrics.SparseCategoricalAccuracy(name="top1"),
            keras.metrics.SparseTopKCategoricalAccuracy(3, name="top3"),
        ],
    )
    return model
