import keras


def head():
    """Without keras.Input, Fedling sizes it for the encoders' outputs."""
    model = keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(1, "sigmoid")])
    model.compile(loss="binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])
    return model
