"""Attention with a bias, a pairwise mask and packed sequences; a token before a masked axis."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from axonal import nn, train
from axonal.core.errors import ShapeError
from axonal.nn.kernels import KERNELS, xla

RNG = np.random.default_rng(0)
X = nn.Input("x", (None, "time", 8))
BIAS = nn.Input("bias", (None, 4, "time", "time"))
PAIRS = nn.Input("pairs", (None, "time", "time"), bool)
SEGMENTS = nn.Input("segments", (None, "time"), "int32")


def test_a_bias_and_a_mask_act_as_in_numpy():
    shared = X >> nn.Slice(0, 4)
    model = nn.Model(nn.Attention(4, causal=True)(X, shared, shared, bias=BIAS, mask=PAIRS))
    x, bias = RNG.standard_normal((2, 5, 8)), RNG.standard_normal((2, 4, 5, 5))
    pairs = RNG.random((2, 5, 5)) < 0.7
    pairs[0, 2] = False
    query, key = x.reshape(2, 5, 4, 2), x[..., :4].reshape(2, 5, 2, 2).repeat(2, 2)
    odds = (
        np.exp(np.einsum("bqhd,bkhd->bhqk", query, key) / 2**0.5 + bias) * np.tril(pairs)[:, None]
    )
    shares = odds / np.maximum(odds.sum(-1, keepdims=True), 1e-30)
    expected = np.einsum("bhqk,bkhd->bqhd", shares, key).reshape(2, 5, 8)
    found = model.predict(model.init(), {"x": x, "bias": bias, "pairs": pairs})
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert not found[0, 2].any()


def test_a_bias_of_minus_infinity_hides_a_key():
    bias = np.where(np.tri(3, k=-1), 0, -np.inf)[None, None]
    x = nn.Input("x", (None, 3, 2))
    model, values = (
        nn.Model(nn.Attention(1)(x, x, x, bias=nn.Constant(bias))),
        RNG.random((1, 3, 2)),
    )
    found = model.predict(model.init(), values)
    np.testing.assert_allclose(found[0, :2], [[0, 0], values[0, 0]], atol=1e-6)


@pytest.mark.parametrize("plan", [nn.Plan(), None])
def test_an_additive_mask_of_the_lowest_number_or_minus_infinity_may_be_an_input(plan):
    bias = nn.Input("bias", (None, 1, 1, "time"))
    model, x = nn.Model(nn.Attention(1, causal=True)(X, X, X, bias=bias)), RNG.random((2, 3, 8))
    # Two positions of padding on the left. Where all of a query's keys are lowest, they are equal.
    added = np.array([[np.finfo("float32").min] * 2 + [0], [-np.inf] * 2 + [0]])
    found = model.predict(model.init(), {"x": x, "bias": added[:, None, None]}, plan=plan)
    expected = [[x[0, 0], x[0, :2].mean(0), x[0, 2]], [0 * x[1, 0], 0 * x[1, 0], x[1, 2]]]
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_rows_share_a_learned_bias_of_any_length_that_its_table_has():
    def corner(table, x):
        return table[..., : x.shape[1], : x.shape[1]]

    x = nn.Input("x", (None, "time", 8), mask=nn.Input("real", (None, "time"), bool))
    table = nn.Parameter((1, 2, 20, 20), "normal", name="table")
    bias = nn.Lambda(corner, mixes_rows=False, mixed_axes=())(table, x)
    model = nn.Model(nn.Attention(2)(x, x, x, bias=bias))
    weights, values = model.init(), RNG.standard_normal((3, 18, 8))
    inputs = {"x": values, "real": np.tile(np.arange(18) < 5, (3, 1))}
    heads, (learned,) = values[:, :5].reshape(3, 5, 2, 4), weights.params["table"].values()
    odds = np.exp(np.einsum("bqhd,bkhd->bhqk", heads, heads) / 2 + np.asarray(learned)[..., :5, :5])
    expected = np.einsum("bhqk,bkhd->bqhd", odds / odds.sum(-1, keepdims=True), heads)
    # 18 positions would be padded to 24.
    found = model.predict(weights, inputs)
    np.testing.assert_allclose(found[:, :5], expected.reshape(3, 5, 8), atol=1e-5)
    trainer = train.Trainer(model, "mse", plan=nn.Plan(fast="*", tile=2))
    state, _ = trainer.step(trainer.init(weights=weights), (inputs, values))
    (moved,) = state.weights.params["table"].values()
    assert (jnp.sum(moved != learned), jnp.sum((moved != learned)[..., :5, :5])) == (50, 50)


def test_predict_pads_the_further_inputs_with_the_masked_sequence(compilations):
    x = nn.Input("x", (None, "time", 8), mask=nn.Input("real", (None, "time"), bool, default=True))
    model = nn.Model(nn.Attention(4)(x, x, x, bias=BIAS, mask=PAIRS, segments=SEGMENTS))
    weights, ranges = model.init(), {"segments": (0, 2)}
    batches = [model.sample_inputs(2, sizes={"time": n}, ranges=ranges) for n in (3, 5, 8)]
    with compilations() as names:
        found = [model.predict(weights, batch) for batch in batches]
    assert len(names) == 1
    np.testing.assert_allclose(found[1], jax.jit(model.apply)(weights, batches[1]), atol=1e-5)


@pytest.mark.parametrize("lengths", [(3, 4, 1), pytest.param((300, 290), marks=pytest.mark.slow)])
def test_packed_sequences_give_what_each_gives_alone(lengths, monkeypatch):
    if sum(lengths) > 512:  # For the blockwise kernel.
        monkeypatch.setitem(KERNELS, "cpu", xla.KERNELS)
    positions = nn.LearnedPositions(max(lengths))
    block = nn.TransformerBlock(2, 4, causal=True, rotary=True)
    alone = nn.Model(X >> positions >> block)
    packed = nn.Model(block(positions(X, segments=SEGMENTS), segments=SEGMENTS))
    weights, parts = alone.init(), [RNG.standard_normal((1, n, 8)) for n in lengths]
    numbers = np.repeat(np.arange(len(lengths)), lengths)[None]
    found = packed.predict(weights, {"x": np.concatenate(parts, 1), "segments": numbers})
    expected = np.concatenate([alone.predict(weights, part) for part in parts], 1)
    np.testing.assert_allclose(found, expected, atol=2e-4)
    assert ("blockwise" in packed.trace(sizes={"time": sum(lengths)})) == (sum(lengths) > 512)


@pytest.mark.parametrize(
    ("wire", "message"),
    [
        (lambda b: b(X, mask=nn.Input("m", (None, "time"), bool)), "padding goes on the input"),
        (lambda b: b(X, mask=nn.Input("m", (None, "time", "time"))), "mask= must be bool"),
        (
            lambda b: b(X, bias=nn.Input("m", (None, 3, "time", "time"))),
            "for 3 heads, but the layer has 2",
        ),
        (lambda b: b(X, segments=nn.Input("m", (None, 7), "int32")), "segments= must be"),
        (lambda b: b(X, SEGMENTS), "by name"),
    ],
)
def test_a_mistake_is_named(wire, message):
    with pytest.raises(ShapeError, match=message):
        wire(nn.TransformerBlock(2, 4))


def test_a_token_before_a_masked_axis_is_real_and_the_padding_stays_hidden(tmp_path):
    mask = nn.Input("mask", (None, "time"), bool, default=True)
    x = nn.Input("x", (None, "time", 8), mask=mask)
    joined = nn.Concatenate("time")(nn.Parameter((1, 1, 8), "ones"), x)
    attended = joined >> nn.LearnedPositions(9) >> nn.TransformerBlock(2, 4) >> nn.Select(0, "time")
    model = nn.Model({"mean": joined >> nn.Mean("time"), "token": attended})
    nn.save(tmp_path / "m", model, model.init())
    model, weights = nn.load(tmp_path / "m")
    values, real = RNG.standard_normal((2, 4, 8)), np.array([[1, 1, 0, 0], [0, 1, 1, 0]], bool)
    found = model.predict(weights, {"x": values, "mask": real})
    short = values[real].reshape(2, 2, 8)
    np.testing.assert_allclose(found["mean"], (1 + short.sum(1)) / 3, atol=1e-6)
    np.testing.assert_allclose(found["token"], model.predict(weights, short)["token"], atol=1e-5)


def test_stochastic_depth_drops_whole_examples_and_scales_the_rest():
    model = nn.Model(nn.Input("x", (None, 3, 2)) >> nn.StochasticDepth(0.25))
    y, _ = model.forward(model.init(), np.ones((2000, 3, 2)), jax.random.key(0))
    rows, counts = np.unique(np.asarray(y).reshape(2000, 6), axis=0, return_counts=True)
    np.testing.assert_allclose(rows, [[0] * 6, [4 / 3] * 6], rtol=1e-6)
    assert counts[0] / 2000 == pytest.approx(0.25, abs=0.03)


def test_no_gradient_passes_a_stop():
    x = nn.Input("x", (None, 2))
    model = nn.Model(x * (x >> nn.StopGradient()))
    assert model.gradients(model.init(), [[2, 3]], "x")["x"].tolist() == [[2, 3]]
