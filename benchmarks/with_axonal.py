"""The workloads in Axonal, through plain `fit`: default settings, a metric and the progress bar."""

import statistics
import time

import jax
import optax
import workloads as w

from axonal import data, nn, train


def forecast(x):
    return x >> nn.Flatten() >> nn.Dense(128) >> nn.ReLU() >> nn.Dense(1)


def mlp(x):
    return x >> nn.Dense(256) >> nn.ReLU() >> nn.Dense(128) >> nn.ReLU() >> nn.Dense(10)


def cnn(x):
    for filters in (32, 64):
        x = x >> nn.Conv(filters, 3) >> nn.ReLU() >> nn.MaxPool(2)
    return x >> nn.Flatten() >> nn.Dense(10)


def lstm(x):
    return x >> nn.LSTM(64) >> nn.Dense(1)


def resnet(x):
    def conv(filters, size, stride=1):
        layer = nn.Conv(filters, size, stride=stride, padding="same", use_bias=False)
        return layer >> nn.BatchNorm()

    x = x >> conv(16, 3) >> nn.ReLU()
    for _, filters, stride in w.RESIDUAL_BLOCKS:
        shortcut = x >> conv(filters, 1, stride) if stride > 1 else x
        branch = x >> conv(filters, 3, stride) >> nn.ReLU() >> conv(filters, 3)
        x = (branch + shortcut) >> nn.ReLU()
    return x >> nn.GlobalAveragePool() >> nn.Dense(10)


def transformer(x):
    x = x >> nn.Embedding(w.VOCABULARY, w.WIDTH) >> nn.LearnedPositions(w.TOKENS)
    for _ in range(2):
        x = x >> nn.TransformerBlock(heads=w.HEADS, hidden=w.HIDDEN, causal=True)
    return x >> nn.LayerNorm() >> nn.Dense(w.VOCABULARY)


def build(workload):
    dtype = "int32" if workload.task == "tokens" else None
    return nn.Model(globals()[workload.model](nn.Input("x", (None, *workload.shape), dtype)))


def count_parameters(model):
    return sum(leaf.size for leaf in jax.tree.leaves(model.init().params))


def fit(model, workload, x, y, epochs, epoch_end):
    loss, metric = (
        ("mse", "mae") if workload.task == "regression" else ("cross_entropy", "accuracy")
    )
    optimizer = optax.adam(w.LEARNING_RATE, eps=w.ADAM_EPSILON)
    trainer = train.Trainer(model, loss=loss, optimizer=optimizer, metrics=[metric])
    dataset = data.from_arrays(x, y).shuffle(seed=0).batch(workload.batch)
    trainer.fit(dataset, epochs, handlers=[lambda event: epoch_end(event.logs["loss"])])


def predictor(model, workload, x):
    """A function that predicts these rows, from NumPy to NumPy."""
    weights = model.init()
    return lambda: model.predict(weights, x)


def time_predict(model, row):
    """Median seconds for `predict` on one row, and for a jitted call on plain dicts of arrays."""
    weights = model.init()
    jitted = jax.jit(lambda p, s, x: model.apply(weights.replace(params=p, state=s), x))
    calls = {
        "predict": lambda: model.predict(weights, row),
        "jitted": lambda: jitted(weights.params, weights.state, row).block_until_ready(),
    }
    times = {name: [] for name in calls}
    for _ in range(200):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}
