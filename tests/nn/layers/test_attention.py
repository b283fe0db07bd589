import jax
import numpy as np
import pytest
from running import assert_equal, build, masked, normal, run

from axonal import ConfigError, ShapeError, nn

SEQUENCE = (None, "time", 4)
LEFT_PADDED = np.array([[1, 1, 1, 1], [0, 0, 1, 1]], bool)


def test_grouped_causal_attention_matches_numpy_and_gives_zeros_without_keys():
    q, k, v = normal(3, 4, 8), normal(3, 4, 4, seed=1), normal(3, 4, 6, seed=2)
    mask = np.array([[1, 1, 0, 1], [0, 0, 1, 1], [0, 0, 0, 0]], bool)
    nodes = (
        nn.Input("q", (None, "time", 8)),
        masked("k", (None, "time", 4)),
        nn.Input("v", (None, "time", 6)),
    )
    expected = np.zeros((3, 4, 4, 3))
    for row, step, head in np.ndindex(3, 4, 4):
        seen = np.flatnonzero(mask[row, : step + 1])
        keys = k.reshape(3, 4, 2, 2)[row, seen, head // 2]
        scores = np.exp(keys @ q.reshape(3, 4, 4, 2)[row, step, head] / np.sqrt(2))
        expected[row, step, head] = (
            scores / scores.sum() @ v.reshape(3, 4, 2, 3)[row, seen, head // 2]
        )
    y = run(nn.Attention(4, causal=True)(*nodes), {"q": q, "k": k, "v": v, "time": mask})
    assert_equal(y, expected.reshape(3, 4, 12))


@pytest.mark.parametrize("length", [3, 4, 600])  # The native kernel, the plain one, and by blocks.
def test_a_sliding_window_sees_only_the_latest_positions(length):
    x, node = normal(1, length, 4), nn.Input("x", SEQUENCE)
    expected = np.zeros((length, 4))
    for step in range(length):
        seen = x[0, max(0, step - 2) : step + 1]
        scores = np.exp(seen @ x[0, step] / 2)
        expected[step] = scores / scores.sum() @ seen
    model = nn.Model(nn.Attention(1, causal=True, window=3)(node, node, node))
    assert_equal(model.predict(model.init(), x)[0], expected, 1e-5)


def test_relative_positions_have_a_bucket_for_each_near_key_and_ranges_beyond():
    layer = nn.RelativePositionBias(1, 8, 8, embedding_init=np.arange(8.0)[:, None])
    x, v = nn.Input("x", (None, 12, 1)), nn.Input("v", (None, 12, 12))
    inputs = {"x": np.zeros((1, 12, 1)), "v": np.eye(12)[None]}
    model = nn.Model(nn.Attention(1)(x, x, v, bias=layer(x)))
    scores = np.log(model.predict(model.init(), inputs)[0])
    assert_equal(scores[0] - scores[0, 0], [0, 5, 6, 6, *[7] * 8], 1e-4)
    assert_equal(scores[-1] - scores[-1, -1], [*[3] * 8, 2, 2, 1, 0], 1e-4)


def test_float16_survives_large_scores_overflowed_padding_and_an_empty_row():
    x = masked("x", SEQUENCE)
    model = nn.Model(nn.Attention(1)(nn.Input("q", (None, 1, 4)), x, x), "mixed_float16")
    mask = np.array([[1, 1, 0], [0, 0, 0]], bool)
    values = np.where(mask[..., None], np.full((2, 3, 4), 300.0), 1e6)

    def total(q):
        y = model.apply(model.init(), {"q": q, "x": values, "time": mask})
        return y.sum(), y

    gradient, y = jax.jit(jax.grad(total, has_aux=True))(np.full((2, 1, 4), 300.0))
    assert_equal(y[:, 0], [[300] * 4, [0] * 4])
    assert np.isfinite(gradient).all()


def test_attention_dropout_drops_weights_in_training_only():
    x, v = nn.Input("x", (None, 16, 2)), nn.Input("v", (None, 16, 16))
    model = nn.Model(nn.Attention(1, dropout=0.25)(x, x, v))
    inputs = {"x": np.zeros((8, 16, 2)), "v": np.tile(np.eye(16), (8, 1, 1))}
    weights = np.asarray(jax.jit(model.forward)(model.init(), inputs, jax.random.key(0))[0])
    assert_equal(np.unique(weights), [0, 1 / 12], 1e-6)
    assert np.mean(weights == 0) == pytest.approx(0.25, abs=0.04)
    assert (model.predict(model.init(), inputs) == 1 / 16).all()


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_positions_multiply_by_complex_phases(interleaved):
    x = normal(2, 4, 8)
    layer = nn.RotaryPositions(2, base=100, interleaved=interleaved)
    y = run(masked("x", (None, "time", 8)) >> layer, {"x": x, "time": LEFT_PADDED})

    def as_complex(values):
        heads = values[LEFT_PADDED].reshape(-1, 2, 4)
        a, b = ([0, 2], [1, 3]) if interleaved else ([0, 1], [2, 3])
        return heads[..., a] + 1j * heads[..., b]

    positions = np.array([0, 1, 2, 3, 0, 1])[:, None, None]
    assert_equal(as_complex(y), as_complex(x) * np.exp(1j * positions * np.array([1, 0.1])))


def test_learned_positions_count_real_steps_and_refuse_a_longer_sequence():
    model, weights = build(masked("x", SEQUENCE) >> nn.LearnedPositions(4, name="place"))
    x, table = normal(2, 4, 4), weights.params["place"]["embedding"]
    y = model.predict(weights, {"x": x, "time": LEFT_PADDED})
    assert_equal((y - x)[LEFT_PADDED], table[[0, 1, 2, 3, 0, 1]])
    with pytest.raises(ShapeError, match=r"'place'.*5 positions, but max_length is 4"):
        model.predict(weights, {"x": normal(2, 5, 4), "time": np.ones((2, 5), bool)})


def test_a_causal_block_sees_neither_the_future_nor_left_padding():
    block = nn.TransformerBlock(2, 4, causal=True, kv_heads=1, rotary=True)
    x = np.tile(normal(1, 4, 4), (2, 1, 1))
    x[1] = np.roll(x[1], 2, 0)
    y = run(masked("x", SEQUENCE) >> block, {"x": x, "time": LEFT_PADDED})
    assert_equal(y[1, 2:], y[0, :2])


def test_inner_layers_have_stable_names_and_a_reused_block_shares_them():
    block = nn.TransformerBlock(2, 6, kv_heads=1, name="block")
    context = nn.Input("context", (None, "source", 3))
    model = nn.Model(block(block(nn.Input("x", SEQUENCE), context), context))
    shapes = {
        name.removeprefix("block/"): params.get("kernel", params["bias"]).shape
        for name, params in model.weight_specs.params.items()
    }
    assert shapes == {
        "attention_norm": (4,),
        "attention/query": (4, 4),
        "attention/key": (4, 2),
        "attention/value": (4, 2),
        "attention/output": (4, 4),
        "cross_attention_norm": (4,),
        "cross_attention/query": (4, 4),
        "cross_attention/key": (3, 4),
        "cross_attention/value": (3, 4),
        "cross_attention/output": (4, 4),
        "mlp_norm": (4,),
        "mlp_in": (4, 6),
        "mlp_out": (6, 4),
    }
    projections = [layer for layer, name in model.graph.names.items() if name.endswith("query")]
    assert [type(layer) for layer in projections] == [nn.Dense] * 2


def test_head_size_and_units_are_free_of_the_width():
    y = nn.Input("x", SEQUENCE) >> nn.MultiHeadAttention(3, head_size=2, units=5, name="a")
    assert y.shape == (None, "time", 5)
    assert nn.Model(y).weight_specs.params["a/output"]["kernel"].shape == (6, 5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Attention(0), "heads"),
        (lambda: nn.MultiHeadAttention(4, kv_heads=3), "a divisor of heads"),
        (lambda: nn.MultiHeadAttention(2, dropout=1), "below 1"),
        (lambda: nn.TransformerBlock(2, 0), "hidden"),
        (lambda: nn.TransformerBlock(2, 4, activation="gellu"), "Did you mean 'gelu'"),
        (lambda: nn.TransformerBlock(2, 4, activation=nn.Mish), "with parentheses"),
        (lambda: nn.Attention(2, window=4), "unless causal"),
        (lambda: nn.TransformerBlock(2, 4, causal=True, window=0), "window"),
        (lambda: nn.RelativePositionBias(2, buckets=6), "multiple of 4"),
        (lambda: nn.TransformerBlock(2, 4, layer_scale=False), "layer_scale"),
        (lambda: nn.LearnedPositions(0), "max_length"),
        (lambda: nn.RotaryPositions(base=0), "base"),
    ],
)
def test_invalid_options_are_explained(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize(
    ("layer", "shapes", "message"),
    [
        (nn.MultiHeadAttention(3), [(5, 4)], "4 features do not split into 3 heads"),
        (nn.TransformerBlock(2, 4), [(4,)], r"TransformerBlock.*\(batch, time, features\)"),
        (nn.MultiHeadAttention(2, causal=True), [(5, 4), (6, 4)], "same length"),
        (nn.Attention(2), [(5, 4), (6, 4), (7, 4)], "key and the value"),
        (nn.Attention(2), [(5, 4), (6, 3), (6, 4)], "key's width"),
        (nn.Attention(3), [(5, 4)] * 3, "multiple of 3"),
        (nn.RotaryPositions(2), [(5, 6)], "even size"),
        (nn.LearnedPositions(4), [(5, 6)], "max_length is 4"),
    ],
)
def test_impossible_shapes_are_explained(layer, shapes, message):
    with pytest.raises(ShapeError, match=message):
        layer(*(nn.Input(f"x{i}", (None, *shape)) for i, shape in enumerate(shapes)))
