"""Predictive maintenance: a value, such as remaining life, from a window of sensor rows."""

from collections.abc import Callable

import keras
from keras import layers


def build(width: Callable[[int], int], shape: tuple[int, ...], outputs: int) -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input(shape, name="window"),
            layers.Conv1D(width(32), 5, strides=2, padding="same", activation="relu", name="conv_1"),
            layers.Conv1D(width(32), 3, strides=2, padding="same", activation="relu", name="conv_2"),
            layers.Flatten(),  # not pooled: when in the window something happens shows the trend
            layers.Dense(width(64), activation="relu", name="hidden"),
            layers.Dense(outputs, name="value"),
        ],
        name="maintenance",
    )
    model.compile(optimizer="sgd", loss="mse", metrics=[keras.metrics.RootMeanSquaredError(name="rmse")])
    return model
