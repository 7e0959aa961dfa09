"""Compiled Keras models that between them use every layer, loss and metric that the exporter promises."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L
from keras import losses, metrics, ops, regularizers

ARCHITECTURES = {}


def architecture(build):
    ARCHITECTURES[build.__name__] = build
    return build


def chain(shape, *layers, dtype="float32", loss="sparse_categorical_crossentropy", **settings):
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *layers])
    model.compile(loss=loss, **settings)
    return model


def classifier(shape, *layers, **settings):
    return chain(shape, *layers, L.Flatten(), L.Dense(3, "softmax"), metrics=["accuracy"], **settings)


@architecture
def dense_with_regularizers():
    return classifier(
        (6,),
        L.Dense(8, "relu", kernel_regularizer=regularizers.L1L2(0.01, 0.02), bias_regularizer="l2"),
        L.Dense(5, "tanh", activity_regularizer=regularizers.L2(0.01)),
        L.Dense(4, kernel_regularizer=regularizers.OrthogonalRegularizer(0.01)),
    )


@architecture
def every_activation():
    names = (
        "celu elu exponential gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid log_softmax mish "
        "relu relu6 selu sigmoid silu softmax softplus softsign squareplus tanh tanh_shrink soft_shrink"
    )
    x = keras.Input((5,))
    hidden = L.Dense(4)(x) * 2
    branches = [L.Activation(name)(hidden) for name in names.split()]
    branches += [L.PReLU()(hidden), L.ELU(0.5)(hidden), L.ReLU(2.0, 0.1, 0.3)(hidden)]
    branches.append(keras.activations.gelu(hidden, approximate=True))
    model = keras.Model(x, L.Dense(2)(L.Concatenate()(branches) * 0.1))
    model.compile(loss="huber", metrics=["mae"])
    return model


@architecture
def conv1d():
    return classifier(
        (23, 3),
        L.Conv1D(4, 3, padding="causal", dilation_rate=2, activation="relu"),
        L.Conv1D(5, 4, strides=3, padding="same"),
        L.MaxPooling1D(3, 2, "same"),
        L.Conv1D(4, 2),
        L.AveragePooling1D(2, 1, "same"),
    )


@architecture
def conv2d():
    return classifier(
        (13, 11, 2),
        L.Conv2D(4, (3, 2), strides=(2, 1), padding="same", activation="relu"),
        L.Conv2D(6, 2, dilation_rate=(1, 3), groups=2),
        L.Conv2D(3, 1, strides=2),
    )


@architecture
def conv3d():
    return classifier((5, 4, 6, 2), L.Conv3D(3, 2, padding="same"), L.MaxPooling3D(), L.AveragePooling3D(1))


@architecture
def depthwise_and_separable():
    return classifier(
        (10, 9, 2),
        L.DepthwiseConv2D(3, strides=2, padding="same", depth_multiplier=2),
        L.SeparableConv2D(4, 2, dilation_rate=2, padding="same", activation="elu"),
        L.Reshape((25, 4)),
        L.DepthwiseConv1D(3, dilation_rate=2),
        L.SeparableConv1D(3, 4, strides=2, depth_multiplier=2),
    )


def keras_dilates_transposed_convolutions():
    """TensorFlow does so only with oneDNN, which it leaves off on some processors."""
    try:
        ops.conv_transpose(ops.ones((1, 2, 2, 1)), ops.ones((2, 2, 1, 1)), strides=1, dilation_rate=2)
    except tf.errors.InvalidArgumentError:
        return False
    return True


@architecture
def transposed_convolutions():
    return chain(
        (3, 4, 2),
        L.Conv2DTranspose(3, 3, strides=2, padding="same", activation="relu"),
        L.Conv2DTranspose(2, (2, 3), strides=(3, 1)),
        L.Conv2DTranspose(2, 2, dilation_rate=2 if keras_dilates_transposed_convolutions() else 1),
        L.Reshape((-1, 2)),
        L.Conv1DTranspose(1, 3, strides=2, activation="sigmoid"),
        loss="binary_crossentropy",
    )


@architecture
def pooling_with_ties():
    """Rounding, with the gradient passed straight through, makes most windows hold equal maxima."""
    x = keras.Input((7, 8, 2))
    y = L.Conv2D(3, 1)(x)
    y = ops.stop_gradient(ops.round(y)) + (y - ops.stop_gradient(y))
    pooled = [
        L.MaxPooling2D()(y),
        L.MaxPooling2D(3, 2, "same")(y),
        L.MaxPooling2D((2, 3), 1)(y),
        L.AveragePooling2D(3, 2, "same")(y),
        L.GlobalMaxPooling2D()(y),
        L.GlobalAveragePooling2D()(y),
    ]
    model = keras.Model(x, L.Dense(1)(L.Concatenate()([L.Flatten()(p) for p in pooled]) * 0.2))
    model.compile(loss="mse")
    return model


@architecture
def padding_and_upsampling():
    return classifier(
        (4, 3, 2),
        L.Conv2D(2, 1),
        L.ZeroPadding2D(((1, 0), (2, 1))),
        L.UpSampling2D((2, 1)),
        L.Cropping2D(1),
        L.UpSampling2D(2, interpolation="bilinear"),
        L.Resizing(5, 6, "nearest"),
        L.Permute((2, 3, 1)),
        L.Reshape((12, 5)),
        L.UpSampling1D(),
        L.ZeroPadding1D(),
        L.Cropping1D(2),
    )


@architecture
def batch_normalization():
    return classifier(
        (6, 6, 2),
        L.Conv2D(4, 3),
        L.BatchNormalization(momentum=0.8),
        L.ReLU(),
        L.Flatten(),
        L.Dense(5),
        L.BatchNormalization(scale=False, epsilon=0.1),
    )


@architecture
def other_normalizations():
    scaled = L.Normalization(mean=[0.1] * 4, variance=[2.0] * 4)
    return classifier(
        (5, 4),
        scaled,
        L.Dense(6),
        L.LayerNormalization(),
        L.GroupNormalization(2),
        L.RMSNormalization(),
        L.UnitNormalization(),
    )


@architecture
def dropout():
    return classifier(
        (6, 4),
        L.GaussianNoise(0.1),
        L.Dense(8, "relu"),
        L.SpatialDropout1D(0.3),
        L.Dropout(0.4),
        L.GaussianDropout(0.2),
        L.AlphaDropout(0.1),
    )


@architecture
def simple_rnn():
    return classifier((7, 3), L.SimpleRNN(5, return_sequences=True), L.SimpleRNN(4, go_backwards=True))


@architecture
def gru_with_dropout():
    return classifier(
        (5, 3),
        L.GRU(4, dropout=0.2, recurrent_dropout=0.3, return_sequences=True),
        L.GRU(3, reset_after=False),
    )


@architecture
def masked_lstm():
    return classifier((6,), L.Embedding(11, 4, mask_zero=True), L.LSTM(5), dtype="int32")


@architecture
def bidirectional_tagger():
    return chain(
        (5,),
        L.Embedding(9, 4, mask_zero=True),
        L.Bidirectional(L.LSTM(3, return_sequences=True)),
        L.Bidirectional(L.GRU(3, return_sequences=True), merge_mode="sum"),
        L.TimeDistributed(L.Dense(4)),
        loss=losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1),
        weighted_metrics=["accuracy"],
    )


@architecture
def sequence_autoencoder():
    return chain(
        (4, 2),
        L.Masking(),
        L.LSTM(3, unroll=True),
        L.RepeatVector(4),
        L.GRU(2, return_sequences=True),
        loss="mae",
    )


@architecture
def convolutional_lstm():
    return classifier((3, 5, 2), L.ConvLSTM1D(2, 2, padding="same"))


@architecture
def transformer():
    tokens = keras.Input((6,), dtype="int32")
    x = L.Embedding(13, 8, mask_zero=True)(tokens)
    attended = L.MultiHeadAttention(2, 4, dropout=0.1)(x, x, use_causal_mask=True)
    x = L.LayerNormalization()(L.Add()([x, attended]))
    x = L.Add()([x, L.Dense(8)(L.Dense(12, "gelu")(x))])
    model = keras.Model(tokens, L.Dense(3)(L.GlobalAveragePooling1D()(ops.copy(x))))
    model.compile(
        loss=losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1), metrics=["accuracy"]
    )
    return model


@architecture
def cross_attention():
    query, memory = keras.Input((3, 4)), keras.Input((5, 4))
    q = L.Dense(4)(query)
    parts = [
        L.MultiHeadAttention(2, 3)(q, memory),
        L.GroupQueryAttention(2, 4, 2)(q, memory),
        L.Attention(use_scale=True)([q, memory]),
        L.AdditiveAttention()([q, memory]),
    ]
    model = keras.Model(
        [query, memory], L.EinsumDense("abc,bcd->ad", (2,), bias_axes="d")(L.Average()(parts))
    )
    model.compile(loss="log_cosh")
    return model


@architecture
def shared_layers_and_merges():
    left, right = keras.Input((4,), name="left"), keras.Input((4,), name="right")
    shared = L.Dense(5, "tanh")
    pair = [shared(left), shared(right)]
    merges = (L.Add(), L.Subtract(), L.Multiply(), L.Maximum(), L.Minimum(), L.Dot(1, normalize=True))
    joined = L.Concatenate()([merge(pair) for merge in merges])
    model = keras.Model({"right": right, "left": left}, L.Dense(1, "sigmoid")(joined))
    scores = [metrics.AUC(), metrics.AUC(curve="PR", name="pr"), metrics.Precision(), metrics.Recall()]
    model.compile(loss="binary_crossentropy", metrics=["accuracy", *scores, metrics.F1Score(threshold=0.5)])
    return model


@architecture
def several_outputs():
    user, features = keras.Input((), dtype="int32"), keras.Input((3,))
    x = L.Dense(6, "relu")(L.Concatenate()([L.Embedding(7, 2)(user), features]))
    model = keras.Model(
        [user, features], [L.Dense(4, "softmax", name="kind")(x), L.Dense(2, name="price")(x)]
    )
    model.compile(
        loss={"kind": "categorical_crossentropy", "price": "mse"},
        loss_weights={"kind": 1.0, "price": 0.3},
        metrics={
            "kind": [
                metrics.F1Score("macro"),
                metrics.TopKCategoricalAccuracy(2),
                metrics.Precision(top_k=2),
            ],
            "price": [metrics.R2Score(), metrics.RootMeanSquaredError(), metrics.CosineSimilarity()],
        },
    )
    return model


@architecture
def every_loss():
    names = "mae mape msle hinge squared_hinge categorical_hinge poisson kl_divergence cosine_similarity"
    chosen = [*names.split(), losses.BinaryFocalCrossentropy(), losses.CategoricalFocalCrossentropy()]
    chosen += [losses.BinaryCrossentropy(from_logits=True), losses.MeanSquaredError(reduction="sum")]
    x = keras.Input((4,))
    hidden = L.Dense(5, "tanh")(x)
    model = keras.Model(x, [L.Dense(3, "sigmoid")(hidden) * 0.9 for _ in chosen])
    model.compile(loss=chosen, loss_weights=[1e-4 if loss == "mape" else 0.2 for loss in chosen])
    return model


@architecture
def segmentation():
    return chain(
        (4, 4, 2),
        L.Conv2D(3, 3, padding="same", activation="softmax"),
        metrics=[metrics.MeanIoU(3, sparse_y_pred=False)],
    )


@architecture
def dice_loss():
    return chain((4, 4, 2), L.Conv2D(1, 3, padding="same", activation="sigmoid"), loss=losses.Dice())


@architecture
def frozen_backbone():
    backbone = keras.Sequential(
        [
            L.Conv2D(4, 3, strides=2, padding="same", activation="relu"),
            L.BatchNormalization(moving_mean_initializer="random_normal"),
            L.DepthwiseConv2D(3, padding="same"),
            L.MaxPooling2D(2, 1),
            L.AveragePooling2D(3, 2, "same"),
        ]
    )
    backbone.trainable = False
    frozen_middle = L.Conv2D(3, 2, padding="same", trainable=False)
    return classifier((10, 10, 3), backbone, L.Conv2D(4, 1), frozen_middle, L.Dense(4, trainable=False))


@architecture
def constrained():
    return classifier(
        (5,),
        L.Dense(6, "relu", kernel_constraint=keras.constraints.MaxNorm(0.5), bias_constraint="non_neg"),
        L.Dense(4, kernel_constraint=keras.constraints.UnitNorm()),
    )


class Gate(L.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=(), initializer="ones")
        self.table = self.add_weight(shape=(shape[-1], 3))

    def call(self, x):
        x = ops.cumsum(ops.flip(x, 1), axis=1) * self.gain
        x = ops.where(x > 0, ops.sqrt(ops.maximum(x, 1e-3)), ops.sin(x))
        x = x - ops.mean(x, axis=0) * 0.5  # rows depend on each other
        return ops.einsum("bi,ij->bj", ops.roll(x, 1, 1), self.table) + ops.logsumexp(
            x[:, ::2], 1, keepdims=True
        )


class Variational(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.gate, self.decoder = L.Dense(8), Gate(), L.Dense(5)
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, x, training=False):
        mean, log_variance = ops.split(self.encoder(x), 2, axis=-1)
        self.add_loss(0.1 * ops.mean(ops.square(mean) + ops.exp(log_variance) - log_variance))
        if training:
            mean += ops.exp(log_variance / 2) * keras.random.normal(ops.shape(mean), seed=self.seeds)
        return self.decoder(self.gate(mean))


@architecture
def subclassed_with_custom_layer():
    model = Variational()
    model(np.zeros((1, 5), np.float32))
    model.compile(loss=lambda y, y_pred: ops.mean(ops.abs(y - y_pred) ** 1.5, axis=-1))
    return model


class Contrast(L.Layer):
    def call(self, x):
        similarity = ops.matmul(x, ops.transpose(x))
        own = ops.take_along_axis(ops.log_softmax(similarity), ops.arange(ops.shape(x)[0])[:, None], axis=1)
        self.add_loss(-ops.mean(own) + ops.mean(ops.square(similarity)))
        return x


@architecture
def rows_against_rows():
    return classifier((4,), L.Dense(3, "tanh"), Contrast())


def random_architecture(seed):
    """A stack of layers drawn for an image, then for a sequence, then for a vector."""
    rng = np.random.default_rng(seed)

    def one(*choices):
        return choices[rng.integers(len(choices))]

    def sliding(x):
        size = one(1, 2, 3)
        fits = min(x.shape[1:-1]) > 2 * size
        spacing = one({}, {"strides": one(2, 3)}, {"dilation_rate": 2})
        return {"kernel_size": size, "padding": one("same", "valid") if fits else "same", **spacing}

    def anywhere():
        return one(
            L.Activation(one("relu", "gelu", "silu", "tanh", "softplus")),
            L.BatchNormalization(epsilon=0.1),
            L.LayerNormalization(epsilon=0.1),
            L.Dropout(0.25),
            L.Dense(one(3, 4), one(None, "elu")),
        )

    def on_images(x):
        return one(
            L.Conv2D(one(2, 4), **sliding(x)),
            L.SeparableConv2D(3, **sliding(x)),
            L.DepthwiseConv2D(**sliding(x)),
            L.Conv2DTranspose(2, one(2, 3), strides=one(1, 2)),
            one(L.MaxPooling2D, L.AveragePooling2D)(one(2, 3), one(1, 2), "same"),
        )(x)

    def on_sequences(x):
        recurrent = one(L.SimpleRNN, L.GRU, L.LSTM)(3, return_sequences=True)
        return one(
            lambda: L.Conv1D(4, **sliding(x))(x),
            lambda: recurrent(x),
            lambda: L.Bidirectional(recurrent)(x),
            lambda: x + L.MultiHeadAttention(2, 2)(x, x),
        )()

    x = image = keras.Input((one(6, 7, 9), one(5, 8), one(1, 3)))
    for _ in range(one(1, 2, 3)):
        x = anywhere()(on_images(x))
    x = L.Dense(4)(L.Reshape((x.shape[1], -1))(x[:, :6]) if x.shape[1] <= 6 else ops.mean(x[:, :6], axis=2))
    for _ in range(one(0, 1, 2)):
        x = anywhere()(on_sequences(x))
    x = one(L.GlobalMaxPooling1D, L.GlobalAveragePooling1D, L.Flatten)()(x)
    activation, loss = one(
        ("softmax", "categorical_crossentropy"), ("sigmoid", "binary_crossentropy"), (None, "mse")
    )
    model = keras.Model(image, L.Dense(3, activation)(x))
    model.compile(loss=loss)
    return model


ARCHITECTURES |= {f"random_{seed}": lambda seed=seed: random_architecture(seed) for seed in range(10)}
