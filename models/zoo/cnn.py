"""A small image classifier: two convolutions, each followed by pooling."""

from collections.abc import Callable

import keras
from keras import layers


def build(width: Callable[[int], int], shape: tuple[int, ...], outputs: int) -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input(shape, name="image"),
            layers.Reshape((*shape[:2], shape[2] if len(shape) == 3 else 1)),
            layers.Conv2D(width(16), 3, padding="same", activation="relu", name="conv_1"),
            layers.MaxPooling2D(padding="same"),
            layers.Conv2D(width(32), 3, padding="same", activation="relu", name="conv_2"),
            layers.MaxPooling2D(padding="same"),
            layers.Flatten(),
            layers.Dense(width(32), activation="relu", name="hidden"),
            layers.Dense(outputs, activation="softmax", name="classes"),
        ],
        name="cnn",
    )
    model.compile(optimizer="sgd", loss=keras.losses.SparseCategoricalCrossentropy(), metrics=["accuracy"])
    return model
