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


def conv(filters, size, stride=1):
    layer = nn.Conv(filters, size, stride=stride, padding="same", use_bias=False)
    return layer >> nn.BatchNorm()


def resnet(x):
    return residual_blocks(x >> conv(16, 3) >> nn.ReLU(), w.RESIDUAL_BLOCKS)


def stem(x, width):
    return x >> conv(width, 7, 2) >> nn.ReLU() >> nn.MaxPool(3, stride=2, padding=1)


def resnet18(x):
    return residual_blocks(stem(x, 64), w.RESNET18_BLOCKS)


def mobilenet(x):
    x = x >> conv(16, 3, 2) >> nn.ReLU()
    for _, filters, stride in w.MOBILENET_BLOCKS:
        x = x >> nn.DepthwiseConv(3, stride, "same", use_bias=False) >> nn.BatchNorm() >> nn.ReLU()
        x = x >> conv(filters, 1) >> nn.ReLU()
    return x >> nn.GlobalAveragePool() >> nn.Dense(10)


def residual_blocks(x, blocks):
    for _, filters, stride in blocks:
        shortcut = x >> conv(filters, 1, stride) if stride > 1 else x
        branch = x >> conv(filters, 3, stride) >> nn.ReLU() >> conv(filters, 3)
        x = (branch + shortcut) >> nn.ReLU()
    return x >> nn.GlobalAveragePool() >> nn.Dense(10)


def transformer(x):
    x = x >> nn.Embedding(w.VOCABULARY, w.WIDTH) >> nn.LearnedPositions(w.TOKENS)
    for _ in range(2):
        x = x >> nn.TransformerBlock(heads=w.HEADS, hidden=w.HIDDEN, causal=True)
    return x >> nn.LayerNorm() >> nn.Dense(w.VOCABULARY)


def gpt2(x, vocabulary, width, heads, layers, tokens):
    table = nn.Embedding(vocabulary, width)
    x = x >> table >> nn.LearnedPositions(tokens)
    for _ in range(layers):
        x = x >> nn.TransformerBlock(heads=heads, hidden=4 * width, causal=True)
    return x >> nn.LayerNorm() >> nn.TiedProjection(table)


def resnet50(x, width, stages):
    x = stem(x, width)
    for before, inner, stride in w.bottlenecks(width, stages):
        shortcut = x if before == 4 * inner else x >> conv(4 * inner, 1, stride)
        branch = x >> conv(inner, 1) >> nn.ReLU() >> conv(inner, 3, stride) >> nn.ReLU()
        x = ((branch >> conv(4 * inner, 1)) + shortcut) >> nn.ReLU()
    return x >> nn.GlobalAveragePool() >> nn.Dense(1000)


def lstm2(x, features, units):
    return x >> nn.LSTM(units, return_sequences=True) >> nn.LSTM(units) >> nn.Dense(1)


def build(workload):
    x = nn.Input("x", (None, *workload.shape), "int32" if workload.task == "tokens" else None)
    graph = globals()[workload.model](x, **workload.sizes)
    return nn.Model(graph, "mixed_bfloat16" if workload.sizes else "float32")


def gpu_memory():
    return jax.devices()[0].memory_stats()["peak_bytes_in_use"]


def count_parameters(model):
    return sum(leaf.size for leaf in jax.tree.leaves(model.weight_specs.params))


def fit(model, workload, x, y, epochs, epoch_end):
    loss, metric = (
        ("mse", "mae") if workload.task == "regression" else ("cross_entropy", "accuracy")
    )
    optimizer = optax.adam(workload.rate, eps=w.ADAM_EPSILON)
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
