"""Seeded random graphs for each native kernel."""

import jax
import numpy as np
from kernel_cases import gappy_inputs, noisy_weights, outputs_and_gradients, pick, sizes, window

from axonal import nn

FAST = nn.Plan(fast="*")


def coin(rng):
    return pick(rng, True, False)


def width(rng):
    """Around the ends of vectors and strips."""
    return pick(rng, 1, 3, 8, 13, 16, 17, 32, 41, 70)


def sequence(rng, name, length, features, axis="time"):
    """An input that is perhaps masked. Its length varies, so the test passes it on."""
    mask = nn.Input(f"{name}_mask", (None, f"{axis}_{length}"), bool) if coin(rng) else None
    return nn.Input(name, (None, f"{axis}_{length}", features), mask=mask)


def ending(rng, y, pools=True):
    if coin(rng):
        y = y >> nn.BatchNorm(use_scale=coin(rng), use_bias=coin(rng), name="norm")
    if coin(rng):
        other = nn.Input("other", y.shape)
        y = pick(rng, y + other, other + y)
    activations = nn.ReLU(), nn.ReLU(), nn.ReLU6(), nn.GELU(), nn.GELU(True), nn.SiLU()
    y = y >> pick(rng, *activations) if rng.random() < 0.8 else y
    if pools and len(y.shape) in (3, 4) and min(y.shape[1:-1]) >= 3 and coin(rng):
        options = {"stride": pick(rng, None, None, 1, 2), "padding": pick(rng, "valid", "same", 1)}
        y = y >> nn.MaxPool(sizes(rng, len(y.shape) - 2, 2, 4), **options)
    return y


def dense(rng):
    shape = *sizes(rng, pick(rng, 0, 0, 1, 2, 3), 2, 8), pick(rng, width(rng), width(rng), 401)
    layer = nn.Dense(pick(rng, width(rng), width(rng), 150), coin(rng))
    return ending(rng, nn.Input("x", (None, *shape)) >> layer), pick(rng, 9, 17, 40)


def convolution(rng):
    rank = pick(rng, 1, 2, 2)
    x = nn.Input("x", (None, *sizes(rng, rank, 5, 14), width(rng)))
    return ending(rng, x >> nn.Conv(width(rng), **window(rng, rank))), pick(rng, 1, 3, 21)


def depthwise(rng):
    rank = pick(rng, 1, 2, 2)
    x = nn.Input("x", (None, *sizes(rng, rank, 5, 14), width(rng)))
    return ending(rng, x >> nn.DepthwiseConv(**window(rng, rank))), pick(rng, 1, 3, 21)


def winograd(rng):
    x = nn.Input("x", (None, *sizes(rng, 2, 7, 13), pick(rng, 16, 19, 48, 70)))
    padding = pick(rng, "valid", "same", "causal", 3)
    return ending(rng, x >> nn.Conv(pick(rng, 16, 23, 70), 3, padding=padding)), pick(rng, 11, 19)


def large_images(rng):
    """They are worked on in bands of lines."""
    x = nn.Input("x", (None, *sizes(rng, 2, 55, 70), 21))
    layers = nn.Conv(18, 3, padding="same"), nn.Conv(18, **window(rng, 2))
    return ending(rng, x >> pick(rng, *layers, nn.DepthwiseConv(**window(rng, 2)))), pick(rng, 1, 2)


def attention(rng):
    causal, groups, size = coin(rng), pick(rng, 1, 2, 4), pick(rng, 1, 5, 16, 35)
    keys = sequence(rng, "keys", pick(rng, 1, 7, 33, 70, 401), groups * size, "keys")
    query = keys >> nn.Dense(4 * size) if causal else nn.Input("x", (None, width(rng), 4 * size))
    value = keys >> nn.Dense(groups * pick(rng, size, 3))
    layer = nn.Attention(4, causal, pick(rng, 0.0, 0.3))
    return layer(query, keys, value, **pairs(rng, query.shape[1], keys.shape[1])), 3


def pairs(rng, queries, keys):
    """Any of attention's `bias`, `mask` and `segments`, some of them shared along axes."""
    shape = pick(rng, 1, 4), pick(rng, 1, queries, queries), keys
    nodes = {"bias": nn.Input("bias", (None, *shape))}
    nodes["mask"] = nn.Input("pair_mask", (None, pick(rng, 1, queries, queries), keys), bool)
    if queries == keys:
        nodes["segments"] = nn.Input("segments", (None, keys), "int32")
    return {name: node for name, node in nodes.items() if coin(rng)}


def recurrence(rng):
    flags = {key: coin(rng) for key in ("return_sequences", "reverse", "use_bias")}
    layer = pick(rng, nn.LSTM, nn.GRU)(width(rng), return_state=True, **flags)
    state = [nn.Input(name, (None, layer.units)) for name in layer.state_names] * coin(rng)
    outputs = layer(sequence(rng, "x", pick(rng, 1, 6, 11), width(rng)), *state)
    return dict(zip("yhc", outputs, strict=False)), pick(rng, 2, 7, 37)


def layer_norm(rng):
    layer = pick(rng, nn.LayerNorm, nn.RMSNorm)(use_scale=coin(rng), use_bias=coin(rng))
    shape = *sizes(rng, pick(rng, 0, 1, 2), 2, 9), 2 + width(rng)
    return nn.Input("x", (None, *shape)) * 3 + 10 >> layer, pick(rng, 2, 50)


CASES = {
    dense: "native_dense",
    convolution: "native_convolution",
    depthwise: "native_convolution",
    winograd: "native_convolution",
    large_images: "native_convolution",
    attention: "native_attention",
    recurrence: "native_recurrence",
    layer_norm: "native_layer_norm",
}


class Example:
    """A random graph, weights and inputs, in training, with a frozen norm, or in inference."""

    def __init__(self, case, seed, rows=None):
        self.rng = rng = np.random.default_rng([seed, *case.__name__.encode()])
        outputs, usual = case(rng)
        self.model = nn.Model(outputs)
        axes = {a for x in self.model.graph.inputs.values() for a in x.shape if isinstance(a, str)}
        lengths = {axis: int(axis.split("_")[1]) for axis in axes}
        self.inputs = gappy_inputs(self.model, rows or usual, rng, lengths)
        self.weights = jax.tree.map(np.float32, noisy_weights(self.model, rng, 0.1))
        self.mode, self.frozen = pick(
            rng, *[("training", ())] * 3, ("training", ("norm",)), ("inference", ())
        )

    def native(self, weights, inputs):
        return outputs_and_gradients(self.model, FAST, self.mode, weights, inputs, self.frozen)

    def reference(self):
        """A function of the inputs."""
        wide = self.model.with_precision("float64")
        run = jax.jit(
            lambda *given: outputs_and_gradients(wide, nn.Plan(), self.mode, *given, self.frozen),
            # XLA's library for large reductions loses the NaN in a maximum.
            compiler_options={"xla_cpu_experimental_ynn_fusion_type": ""},
        )

        def call(inputs):
            given = jax.tree.map(
                lambda x: np.float64(x) if x.dtype.kind == "f" else x, (self.weights, inputs)
            )
            with wide.precision.scope():
                return jax.device_get(run(*given))

        return call
