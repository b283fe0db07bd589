"""The workloads in Keras on JAX."""

import math

import keras
import workloads as w
from keras import layers


def forecast(x):
    return layers.Dense(1)(layers.Dense(128, activation="relu")(layers.Flatten()(x)))


def mlp(x):
    for units in (256, 128):
        x = layers.Dense(units, activation="relu")(x)
    return layers.Dense(10)(x)


def cnn(x):
    for filters in (32, 64):
        x = layers.MaxPooling2D(2)(layers.Conv2D(filters, 3, activation="relu")(x))
    return layers.Dense(10)(layers.Flatten()(x))


def lstm(x):
    return layers.Dense(1)(layers.LSTM(64)(x))


def resnet(x):
    def conv(x, filters, size, stride=1):
        x = layers.Conv2D(filters, size, stride, padding="same", use_bias=False)(x)
        return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)

    x = layers.ReLU()(conv(x, 16, 3))
    for _, filters, stride in w.RESIDUAL_BLOCKS:
        shortcut = conv(x, filters, 1, stride) if stride > 1 else x
        branch = conv(layers.ReLU()(conv(x, filters, 3, stride)), filters, 3)
        x = layers.ReLU()(branch + shortcut)
    return layers.Dense(10)(layers.GlobalAveragePooling2D()(x))


class Positions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=shape[1:], initializer="uniform")

    def call(self, x):
        return x + self.table


def transformer(x):
    def norm(x):
        return layers.LayerNormalization(epsilon=1e-5)(x)

    x = Positions()(layers.Embedding(w.VOCABULARY, w.WIDTH)(x))
    limit = math.sqrt(3 / w.WIDTH)  # Glorot's for a square matrix, however the heads divide it.
    for _ in range(2):
        glorot = keras.initializers.RandomUniform(-limit, limit)
        attend = layers.MultiHeadAttention(w.HEADS, w.WIDTH // w.HEADS, kernel_initializer=glorot)
        h = norm(x)
        x = x + attend(h, h, use_causal_mask=True)
        x = x + layers.Dense(w.WIDTH)(layers.Dense(w.HIDDEN, activation="gelu")(norm(x)))
    return layers.Dense(w.VOCABULARY)(norm(x))


def build(workload):
    keras.utils.set_random_seed(0)
    x = keras.Input(workload.shape, dtype="int32" if workload.task == "tokens" else "float32")
    return keras.Model(x, globals()[workload.model](x))


def count_parameters(model):
    return sum(math.prod(weight.shape) for weight in model.trainable_weights)


def fit(model, workload, x, y, epochs, epoch_end, *, best=False):
    """At its best, Keras runs many steps per call, and has neither a metric nor a bar."""
    if workload.task == "regression":
        loss, metric = "mse", "mae"
    else:
        loss, metric = keras.losses.SparseCategoricalCrossentropy(from_logits=True), "accuracy"
    # A divisor of the epoch, since Keras runs a remainder step by step.
    fused = max(n for n in range(1, 201) if workload.steps % n == 0)
    model.compile(
        keras.optimizers.Adam(workload.rate, epsilon=w.ADAM_EPSILON),
        loss,
        metrics=None if best else [metric],
        steps_per_execution=fused if best and not workload.convolutional else 1,
    )
    report = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: epoch_end(logs["loss"]))
    verbose = 0 if best else "auto"
    model.fit(x, y, workload.batch, epochs, verbose=verbose, callbacks=[report])


def predictor(model, workload, x, *, best=False):
    """At its best, Keras is called on the batch, without the data pipeline of `predict`."""
    if best:
        model.compile()  # With several steps per execution, predict_on_batch fails.
        return lambda: model.predict_on_batch(x)
    return lambda: model.predict(x, batch_size=len(x), verbose=0)
