"""The "2NN" of McMahan et al. (2017): two hidden layers of 200 units."""

from collections.abc import Callable

import keras
from keras import layers


def build(width: Callable[[int], int], shape: tuple[int, ...], outputs: int) -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input(shape, name="features"),
            layers.Flatten(),
            layers.Dense(width(200), activation="relu", name="hidden_1"),
            layers.Dense(width(200), activation="relu", name="hidden_2"),
            layers.Dense(outputs, activation="softmax", name="classes"),
        ],
        name="mlp",
    )
    model.compile(optimizer="sgd", loss=keras.losses.SparseCategoricalCrossentropy(), metrics=["accuracy"])
    return model
