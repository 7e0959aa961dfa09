"""Activity recognition from a window of accelerometer and gyroscope rows."""

from collections.abc import Callable

import keras
from keras import layers


def build(width: Callable[[int], int], shape: tuple[int, ...], outputs: int) -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input(shape, name="window"),
            layers.Conv1D(width(32), 8, strides=4, padding="same", activation="relu", name="conv_1"),
            layers.Conv1D(width(64), 4, strides=2, padding="same", activation="relu", name="conv_2"),
            layers.Conv1D(width(96), 4, strides=2, padding="same", activation="relu", name="conv_3"),
            layers.GlobalAveragePooling1D(),
            layers.Dense(width(64), activation="relu", name="hidden"),
            layers.Dense(outputs, activation="softmax", name="classes"),
        ],
        name="activity",
    )
    model.compile(optimizer="sgd", loss=keras.losses.SparseCategoricalCrossentropy(), metrics=["accuracy"])
    return model
