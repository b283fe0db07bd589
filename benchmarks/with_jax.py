"""The workloads as a practised JAX user writes them by hand, with no metric, check or bar.

A model is a function of `(param, x)`, where `param(shape, init)` hands out the next parameter.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import workloads as w


def dense(param, x, units):
    return x @ param((x.shape[-1], units), "glorot") + param((units,), 0.0)


def conv(param, x, filters, size, stride=1, padding="SAME"):
    kernel = param((size, size, x.shape[-1], filters), "glorot")
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=layout
    )


def norm(param, x, axis=-1):
    features = x.shape[-1:]
    return jax.nn.standardize(x, axis, epsilon=1e-5) * param(features, 1.0) + param(features, 0.0)


def forecast(param, x):
    return dense(param, jax.nn.relu(dense(param, x.reshape(len(x), -1), 128)), 1)


def mlp(param, x):
    for units in (256, 128):
        x = jax.nn.relu(dense(param, x, units))
    return dense(param, x, 10)


def cnn(param, x):
    for filters in (32, 64):
        x = jax.nn.relu(conv(param, x, filters, 3, padding="VALID") + param((filters,), 0.0))
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return dense(param, x.reshape(len(x), -1), 10)


def lstm(param, x):
    recurrent = param((64, 256), "orthogonal")

    def cell(carry, projected):
        h, c = carry
        i, f, g, o = jnp.split(projected + h @ recurrent, 4, axis=-1)
        c = jax.nn.sigmoid(f + 1) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

    zeros = jnp.zeros((len(x), 64))
    (h, _), _ = jax.lax.scan(cell, (zeros, zeros), dense(param, x.swapaxes(0, 1), 256))
    return dense(param, h, 1)


def resnet(param, x):
    def normed(x, filters, size, stride=1):  # It keeps no running statistics, which cost little.
        return norm(param, conv(param, x, filters, size, stride), axis=(0, 1, 2))

    x = jax.nn.relu(normed(x, 16, 3))
    for _, filters, stride in w.RESIDUAL_BLOCKS:
        shortcut = normed(x, filters, 1, stride) if stride > 1 else x
        x = jax.nn.relu(normed(jax.nn.relu(normed(x, filters, 3, stride)), filters, 3) + shortcut)
    return dense(param, x.mean(axis=(1, 2)), 10)


def transformer(param, ids):
    x = param((w.VOCABULARY, w.WIDTH), "table")[ids] + param((w.TOKENS, w.WIDTH), "table")
    for _ in range(2):
        h = norm(param, x)
        q, k, v = (dense(param, h, w.WIDTH).reshape(*ids.shape, w.HEADS, -1) for _ in "qkv")
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += dense(param, attended.reshape(x.shape), w.WIDTH)
        h = jax.nn.gelu(dense(param, norm(param, x), w.HIDDEN), approximate=False)
        x += dense(param, h, w.WIDTH)
    return dense(param, norm(param, x), w.VOCABULARY)


def draw(rng, shape, init):
    if init == "glorot":
        limit = np.sqrt(6 / (np.prod(shape[:-2]) * sum(shape[-2:])))
        return rng.uniform(-limit, limit, shape)
    if init == "orthogonal":
        return np.linalg.qr(rng.standard_normal(shape[::-1]))[0].T
    return (
        w.EMBEDDING_LIMIT * rng.uniform(-1, 1, shape) if init == "table" else np.full(shape, init)
    )


def build(workload):
    network, params, rng = globals()[workload.model], [], np.random.default_rng(0)

    def create(shape, init):
        params.append(draw(rng, shape, init).astype(np.float32))
        return jnp.zeros(shape)

    dtype = jnp.int32 if workload.task == "tokens" else jnp.float32
    example = jax.ShapeDtypeStruct((1, *workload.shape), dtype)
    jax.eval_shape(functools.partial(network, create), example)
    return network, params


def count_parameters(model):
    return sum(param.size for param in model[1])


def fit(model, workload, x, y, epochs, epoch_end, *, scan):
    """Keep the data on the device, donate the state, and make one call per epoch or per step."""
    network, params = model
    optimizer = optax.adam(workload.rate, eps=w.ADAM_EPSILON)

    def loss(params, inputs, target):
        unused = iter(params)
        output = network(lambda shape, init: next(unused), inputs)
        if workload.task == "regression":
            return jnp.mean((output - target) ** 2)
        return optax.softmax_cross_entropy_with_integer_labels(output, target).mean()

    def step(state, rows, x, y):
        params, moments = state
        value, gradients = jax.value_and_grad(loss)(params, x[rows], y[rows])
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(params, updates), moments), value

    def epoch(state, batches, x, y):
        return jax.lax.scan(functools.partial(step, x=x, y=y), state, batches)

    run = jax.jit(epoch if scan else step, donate_argnums=0)
    state, x, y = jax.device_put(((params, jax.jit(optimizer.init)(params)), x, y))
    rng = np.random.default_rng(0)
    for _ in range(epochs):
        batches = rng.permutation(len(x)).astype(np.int32).reshape(-1, workload.batch)
        losses = []
        for rows in [batches] if scan else batches:
            state, value = run(state, rows, x, y)
            losses.append(value)
        epoch_end(float(np.mean(jax.device_get(losses))))
