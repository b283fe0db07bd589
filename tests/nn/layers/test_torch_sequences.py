"""Outputs and gradients of the sequence, shape and index layers against PyTorch, in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import jit
from running import assert_equal, build, masked, normal

from axonal import nn

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture(params=range(4))
def rng(request):
    return np.random.default_rng(request.param)


def flags(rng, count):
    return (rng.random(count) < 0.5).tolist()


def sizes(rng, count, low=2, high=5):
    return rng.integers(low, high, count).tolist()


def compare(torch, nodes, inputs, reference, tolerance=1e-10):
    """Compare a tuple of nodes with `reference(params, **inputs)`, which works on tensors."""
    model, weights = build(nodes)
    floats = {name: x for name, x in inputs.items() if x.dtype.kind == "f"}
    leaves = jax.tree.map(lambda x: torch.tensor(x, requires_grad=True), (weights.params, floats))
    tensors = {name: torch.tensor(x) for name, x in inputs.items()} | leaves[1]
    expected = reference(leaves[0], **tensors)
    directions = [normal(*y.shape, seed=i) for i, y in enumerate(expected)]
    sum((y * torch.tensor(d)).sum() for y, d in zip(expected, directions, strict=True)).backward()

    def project(params, floats):
        outputs = model.apply(weights.replace(params=params), inputs | floats)
        found = [outputs[str(i)] for i in range(len(nodes))]
        return sum(jnp.sum(y * d) for y, d in zip(found, directions, strict=True)), found

    with model.precision.scope():
        gradient = jit(jax.grad(project, (0, 1), has_aux=True))
        gradients, found = jax.device_get(gradient(weights.params, floats))
    for y, tensor in zip(found, expected, strict=True):
        assert_equal(y, tensor.detach().numpy(), tolerance)
    jax.tree.map(lambda g, leaf: assert_equal(g, leaf.grad.numpy(), tolerance), gradients, leaves)


def inputs_like(arrays):
    return [
        nn.Input(name, (None, *x.shape[1:]), None if x.dtype.kind == "f" else x.dtype)
        for name, x in arrays.items()
    ]


def right_padded(rng, length):
    return np.arange(length) < np.array([[length], [1], sizes(rng, 1, 1, length)])


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_recurrent_layers(torch, rng, kind):
    (length, width, units), (both, bias, relu) = sizes(rng, 3), flags(rng, 3)
    activation = ["relu" if relu else "tanh"] * (kind == "RNN")
    layer = getattr(nn, kind.replace("RNN", "SimpleRNN"))(
        units, True, *activation, return_state=True, use_bias=bias, name="forward"
    )
    module = getattr(torch.nn, kind)(
        width, units, 1, *activation, bias=bias, batch_first=True, bidirectional=both
    ).double()
    parts, directions = len(layer.state_names), 1 + both
    state = {f"s{i}": normal(3, units, seed=i) for i in range(parts * directions)}
    layer = nn.Bidirectional(layer, name="both") if both else layer
    nodes = layer(masked("x", (None, "time", width)), *inputs_like(state))

    def reference(params, x, time, **state):
        given = {}
        for name, own in params.items():
            end = "l0_reverse" if name.endswith("backward") else "l0"
            given[f"weight_ih_{end}"] = own["kernel"].T
            given[f"weight_hh_{end}"] = own["recurrent_kernel"].T
            if bias:
                last = own.get("recurrent_bias", x.new_zeros(units))
                given[f"bias_ih_{end}"] = own["bias"]
                given[f"bias_hh_{end}"] = torch.cat([x.new_zeros(len(own["bias"]) - units), last])
        start = tuple(torch.stack(list(state.values())[i::parts]) for i in range(parts))
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, time.sum(1), True, False)
        y, last = torch.func.functional_call(
            module, given, (packed, start if parts > 1 else start[0])
        )
        last = last if parts > 1 else [last]
        y, _ = torch.nn.utils.rnn.pad_packed_sequence(y, True)
        return [y, *(part[direction] for direction in range(directions) for part in last)]

    inputs = {"x": normal(3, length, width), "time": right_padded(rng, length), **state}
    compare(torch, nodes, inputs, reference)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutional_lstm(torch, rank):
    rng = np.random.default_rng(rank)
    inputs = {"x": normal(2, 3, *sizes(rng, rank), 2)}
    layer = nn.ConvLSTM(2, sizes(rng, rank, 1, 4), name="own")

    def conv(x, kernel):
        function = getattr(torch.nn.functional, f"conv{rank}d")
        kernel = kernel.permute(-1, -2, *range(rank))
        return function(x.movedim(-1, 1), kernel, padding="same").movedim(1, -1)

    def reference(params, x):
        own, h, c = params["own"], 0 * x[:, 0], 0
        for step in x.unbind(1):
            gates = conv(step, own["kernel"]) + conv(h, own["recurrent_kernel"]) + own["bias"]
            i, f, g, o = gates.chunk(4, -1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        return [h]

    compare(torch, (layer(*inputs_like(inputs)),), inputs, reference)


def test_grouped_attention(torch, rng):
    (groups, share), (size, value_size, length) = sizes(rng, 2, 1, 4), sizes(rng, 3)
    (causal,), heads = flags(rng, 1), groups * share
    inputs = {
        "q": normal(2, length if causal else 5, heads * size),
        "k": normal(2, length, groups * size, seed=1),
        "v": normal(2, length, groups * value_size, seed=2),
    }

    def reference(params, q, k, v):
        parts = zip((q, k, v), (heads, groups, groups), strict=True)
        y = torch.nn.functional.scaled_dot_product_attention(
            *(x.unflatten(2, (count, -1)).transpose(1, 2) for x, count in parts),
            is_causal=causal,
            enable_gqa=True,
        )
        return [y.transpose(1, 2).flatten(2)]

    compare(torch, (nn.Attention(heads, causal)(*inputs_like(inputs)),), inputs, reference)


def affine(params, ours, theirs):
    own = params[ours]
    weight = own["kernel"].T if "kernel" in own else own["scale"]
    return {f"{theirs}.weight": weight, f"{theirs}.bias": own["bias"]}


def attention(torch, params, ours, theirs=""):
    projections = [params[f"{ours}/{name}"] for name in ("query", "key", "value")]
    return affine(params, f"{ours}/output", f"{theirs}out_proj") | {
        f"{theirs}in_proj_weight": torch.cat([own["kernel"].T for own in projections]),
        f"{theirs}in_proj_bias": torch.cat([own["bias"] for own in projections]),
    }


def test_cross_attention(torch, rng):
    heads, size, length = sizes(rng, 3)
    width = heads * size
    module = torch.nn.MultiheadAttention(width, heads, batch_first=True).double()
    arrays = {"q": normal(3, 5, width), "k": normal(3, length, width, seed=1)}
    arrays |= {"v": normal(3, length, width, seed=2), "time": right_padded(rng, length)}
    shape = (None, "time", width)
    nodes = nn.Input("q", (None, 5, width)), masked("k", shape), nn.Input("v", shape)

    def reference(params, q, k, v, time):
        given = attention(torch, params, "own")
        return torch.func.functional_call(module, given, (q, k, v, ~time))[:1]

    compare(torch, (nn.MultiHeadAttention(heads, name="own")(*nodes),), arrays, reference)


@pytest.mark.parametrize("decoder", [False, True])
def test_transformer_block(torch, rng, decoder):
    (heads, size, hidden, length), (causal, first, relu) = sizes(rng, 4), flags(rng, 3)
    width, activation, epsilon = heads * size, "relu" if relu else "gelu", 10.0 ** -rng.integers(13)
    block = nn.TransformerBlock(heads, hidden, causal, first, 0.0, activation, epsilon, name="b")
    kind = torch.nn.TransformerDecoderLayer if decoder else torch.nn.TransformerEncoderLayer
    module = kind(width, heads, hidden, 0.0, activation, float(epsilon), True, first).double()
    context = {"context": normal(3, 5, width, seed=1)} if decoder else {}

    def reference(params, x, time, **context):
        given = attention(torch, params, "b/attention", "self_attn.")
        given |= affine(params, "b/mlp_in", "linear1") | affine(params, "b/mlp_out", "linear2")
        for number, name in enumerate(["attention", *["cross_attention"] * decoder, "mlp"], 1):
            given |= affine(params, f"b/{name}_norm", f"norm{number}")
        if decoder:
            given |= attention(torch, params, "b/cross_attention", "multihead_attn.")
        future = torch.ones(length, length, dtype=bool).triu(1) & causal
        side = "tgt" if decoder else "src"
        masks = {f"{side}_mask": future, f"{side}_key_padding_mask": ~time}
        x = x * time[..., None]  # Axonal reads padding as 0.
        return [torch.func.functional_call(module, given, (x, *context.values()), masks)]

    y = block(masked("x", (None, "time", width)), *inputs_like(context))
    inputs = {"x": normal(3, length, width), "time": right_padded(rng, length), **context}
    compare(torch, (y,), inputs, reference)


def test_padding_and_resizing(torch, rng):
    inputs, functional = {"x": normal(2, *sizes(rng, 2, 4, 8), 2)}, torch.nn.functional
    (top, bottom, left, right), size = sizes(rng, 4, 0, 4), sizes(rng, 2, 2, 12)
    pads = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
    resizes = [
        ("nearest", "nearest-exact", False),
        ("linear", "bilinear", False),
        ("linear", "bilinear", True),
        ("cubic", "bicubic", True),
    ]
    layers = [nn.Pad(((top, bottom), (left, right)), mode=mode) for mode in pads]
    layers += [nn.Resize(size, method=ours, antialias=smooth) for ours, _, smooth in resizes]

    def reference(params, x):
        x = x.movedim(-1, 1)
        images = [functional.pad(x, (left, right, top, bottom), mode) for mode in pads.values()]
        images += [functional.interpolate(x, size, mode=m, antialias=a) for _, m, a in resizes]
        return [y.movedim(1, -1) for y in images]

    (x,) = inputs_like(inputs)
    compare(torch, tuple(x >> layer for layer in layers), inputs, reference)


def test_rearranging_and_reducing(torch, rng):
    # Rounding makes ties, whose gradient both sides share out evenly.
    inputs = {"x": normal(2, *sizes(rng, 3, 3)).round() + 0.5}
    order, (keep,) = (rng.permutation(3) + 1).tolist(), flags(rng, 1)
    axis, axes = order[0], order[: rng.integers(1, 4)]
    (x,) = inputs_like(inputs)
    pairs = [
        (nn.Transpose(order), lambda x: x.permute(0, *order)),
        (nn.Reshape((-1, x.shape[1])), lambda x: x.reshape(2, -1, x.shape[1])),
        (nn.Slice(1, 3, axis=axis), lambda x: x.narrow(axis, 1, 2)),
        (nn.Select(-2, axis), lambda x: x.select(axis, -2)),
        (
            nn.Split((2, x.shape[axis] - 2), axis) >> nn.Concatenate(axis),
            lambda x: torch.cat(x.tensor_split([2], axis), axis),
        ),
        (nn.Sum(axes, keep), lambda x: x.sum(axes, keep)),
        (nn.Mean(axes, keep), lambda x: x.mean(axes, keep)),
        (nn.Variance(axes, keep), lambda x: x.var(axes, correction=0, keepdim=keep)),
        (nn.Max(axes, keep), lambda x: x.amax(axes, keep)),
        (nn.Min(axes, keep), lambda x: x.amin(axes, keep)),
        (nn.Product(axis, keep), lambda x: x.prod(axis, keep)),
        (nn.ArgMax(axis, keep), lambda x: x.argmax(axis, keep)),
    ]
    nodes = tuple(x >> layer for layer, _ in pairs)
    compare(torch, nodes, inputs, lambda params, x: [function(x) for _, function in pairs])


def test_gathering_scattering_and_choosing(torch, rng):
    count, width = sizes(rng, 2)
    inputs = {
        "table": normal(2, 5, width),
        "new": normal(2, count, width, seed=1),
        "ids": rng.integers(0, 5, (2, count)),
        "unique": np.stack([rng.permutation(5)[:count] for _ in range(2)]),
        "choice": rng.random((2, count, 1)) < 0.5,
    }
    table, new, ids, unique, choice = inputs_like(inputs)
    nodes = (
        nn.Where()(choice, new, nn.Gather()(nn.Parameter((5, width), name="own"), ids)),
        nn.Gather(batched=True)(table, ids),
        nn.Scatter()(table, ids, new),
        nn.Scatter("overwrite")(table, unique, new),
    )

    def reference(params, table, new, ids, unique, choice):
        wide, unique = (each[..., None].expand_as(new) for each in (ids, unique))
        return [
            torch.where(choice, new, params["own"]["value"][ids]),
            table.gather(1, wide),
            table.scatter_add(1, wide, new),
            table.scatter(1, unique, new),
        ]

    compare(torch, nodes, inputs, reference)
