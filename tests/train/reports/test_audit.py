"""The audit, the training summary, the trace and sample batches."""

import dataclasses
import importlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from axonal import ConfigError, nn, train

ROWS = [
    row
    for path in sorted((Path(__file__).parents[2] / "nn/layers/rows").glob("*.py"))
    for row in importlib.import_module(f"rows.{path.stem}").ROWS
]


class Own(nn.Layer):
    fn: object

    def forward(self, scope, x):
        return self.fn(x, scope.param("kernel", (4, 4))).astype(scope.dtype)


def audit(fn, precision, dtype=None, loss="mse", optimizer="adam"):
    x = nn.Input("x", (None, 4), dtype)
    graph = x >> nn.Block(Own(fn, name="own (1)"), name="block") >> nn.Dense(1)
    return train.Trainer(nn.Model(graph, precision), loss, optimizer).audit()


def flagged(report):
    return [(finding.layer, finding.kind) for finding in report.findings]


def wide(x, kernel):
    return x.astype(jnp.float32) @ kernel


def detour(x, kernel):
    return jnp.tanh(x.astype(jnp.float32)).astype(x.dtype) @ kernel


def with_custom_gradient(fn):
    wrapped = jax.custom_vjp(lambda x, kernel: x @ kernel)

    def backward(saved, grad):
        return grad @ saved[1].T, fn(saved[0].T @ grad, saved[1]).astype(grad.dtype)

    wrapped.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), backward)
    return wrapped


HIDING_PLACES = {
    "plain": lambda fn: fn,
    "jit": lambda fn: jax.jit(fn),
    "checkpoint": lambda fn: jax.checkpoint(fn),
    "scan": lambda fn: lambda x, k: jax.lax.map(lambda row: fn(row, k), x),
    "cond": lambda fn: (
        lambda x, k: jax.lax.cond(x.sum() > 0, lambda: x, lambda: fn(x, k).astype(x.dtype))
    ),
    "backward": with_custom_gradient,
}


@pytest.mark.parametrize("place", HIDING_PLACES)
@pytest.mark.parametrize(
    ("fn", "preset", "kind"),
    [(wide, "mixed_bfloat16", "wide_product"), (detour, "float64", "narrow_detour")],
)
def test_a_leak_in_a_users_layer_is_found_wherever_it_hides(place, fn, preset, kind):
    report = audit(HIDING_PLACES[place](fn), preset)
    assert not report.ok
    assert flagged(report) == [("block/own (1)", kind)]
    assert ("backward" in report.findings[0].problem) == (place == "backward")
    assert report.findings[0].source.startswith("test_audit.py:")
    assert "FLAGGED" in str(report)


def test_rows_give_the_dtypes_that_each_layer_computes_in():
    graph = nn.Input("x", (None, 4)) >> nn.Dense(3) >> nn.LayerNorm() >> nn.Dense(3) >> nn.Dense(1)
    model = nn.Model(graph, nn.Precision.of("mixed_float16").pin("dense_1"))
    report = train.Trainer(model, "mse").audit((np.zeros((5, 4)), np.zeros(5)))
    assert report.ok
    half, full = ("float16",), ("float32",)
    assert dataclasses.astuple(report["dense_0"]) == ("dense_0", half, half, half, "")
    assert dataclasses.astuple(report["layer_norm_0"])[1:] == (full, full, (), "full")
    assert dataclasses.astuple(report["dense_1"])[1:] == (full, full, full, "pinned")
    assert report["(loss)"].forward == report["(optimizer)"].forward == full
    assert "pinned to f32" in str(model.summary())


def test_pinning_makes_a_wide_product_legitimate_and_a_half_one_a_leak():
    pinned = nn.Precision.of("bfloat16").pin("block")
    assert audit(wide, pinned).ok
    report = audit(lambda x, k: x.astype(jnp.bfloat16) @ k.astype(jnp.bfloat16), pinned)
    assert flagged(report) == [("block/own (1)", "narrow_detour")]


def test_an_integer_that_passes_through_a_float_is_flagged():
    def halved(ids, table):
        return table[jnp.floor(ids / 2).astype(jnp.int32)].sum(1)

    def looped(ids, table):
        def turn(carry, _):
            return ids.astype(jnp.float32), table[carry.astype(jnp.int32)].sum(1)

        return jax.lax.scan(turn, jnp.zeros(ids.shape), length=2)[1][1]

    for fn in (halved, looped):
        assert flagged(audit(fn, "float32", "int32")) == [("block/own (1)", "integer_round_trip")]
    assert audit(lambda ids, table: table[ids // 2].sum(1), "float32", "int32").ok
    assert audit(lambda ids, table: (ids @ table).astype(jnp.int32) @ table, "float32", "int32").ok


def test_a_round_trip_across_layers_names_both():
    ids = nn.Input("ids", (None, 2), "int32")
    there = nn.Lambda(lambda ids: ids * 1.0, name="there")
    back = nn.Lambda(lambda x: x.astype(jnp.int32), name="back")
    graph = ids >> there >> back >> nn.Embedding(999, 1)
    (finding,) = train.Trainer(nn.Model(graph, "bfloat16"), "mse").audit().findings
    assert (finding.layer, "from there" in finding.problem) == ("back", True)


def test_the_loss_and_the_optimizer_are_audited_but_its_scalars_are_exempt():
    def loss(prediction, target):
        return (prediction - target).astype(jnp.float32) ** 2

    assert flagged(audit(jnp.matmul, "float64", loss=loss)) == [("(loss)", "narrow_detour")]
    rounding = optax.stateless_with_tree_map(lambda g, _: -g.astype(jnp.float32).astype(g.dtype))
    report = audit(jnp.matmul, "float64", optimizer=rounding)
    assert flagged(report) == [("(optimizer)", "narrow_detour")]
    assert audit(jnp.matmul, "float64", optimizer=optax.adam(optax.linear_schedule(1, 0, 9))).ok


@pytest.mark.slow
@pytest.mark.parametrize(
    "row",
    # Whole numbers have no way back.
    [row for row in ROWS if not isinstance(row.layer, nn.ArgMax | nn.PoolCategories)],
    ids=lambda row: type(row.layer).__name__,
)
@pytest.mark.parametrize("preset", ["float64", "mixed_bfloat16"])
def test_no_built_in_layer_leaks_on_the_way_back_to_its_inputs(row, preset):
    def wire(layer, *inputs):
        return row.wire(layer, *(x >> nn.PReLU() if x.dtype is None else x for x in inputs))

    outputs = dataclasses.replace(row, wire=wire).outputs()
    loss = {name: lambda prediction, target: prediction for name in outputs}
    assert train.Trainer(nn.Model(outputs, preset), loss, "sgd").audit(batch_size=3).findings == ()


def test_attention_keeps_its_backward_products_in_half_precision():
    graph = nn.Input("x", (None, 5, 4)) >> nn.MultiHeadAttention(2)
    assert train.Trainer(nn.Model(graph, "bfloat16"), "mse").audit().findings == ()


FORECAST = nn.Input("x", (None, 30, 3)) >> nn.Flatten() >> nn.Dense(128) >> nn.ReLU() >> nn.Dense(1)


def test_the_summary_counts_flops_and_bytes():
    summary = train.Trainer(nn.Model(FORECAST), "mse").summary(32)
    product, bias = 2 * 32 * 90 * 128, 32 * 128
    assert summary.forward_flops["dense_0"] == product + bias
    # The first layer needs no gradient by its input, and the second does.
    assert summary.backward_flops["dense_0"] == pytest.approx(product + bias, rel=1e-3)
    assert summary.backward_flops["dense_1"] == pytest.approx(2 * 2 * 32 * 128, rel=1e-2)
    assert summary.flops > 2 * product + 10 * 11_777
    assert summary.param_bytes == summary.gradient_bytes == 47_108
    assert summary.optimizer_bytes == 2 * 47_108 + 4
    assert summary.batch_bytes == 32 * 91 * 4
    assert summary.working_bytes >= 32 * 128 * 4
    assert max(map(len, str(summary).splitlines())) <= 80
    assert "741,376 forward" in summary._repr_html_()


def test_the_summary_shows_frozen_layers_and_counts_every_turn_of_a_loop():
    graph = nn.Input("x", (None, "time", 3)) >> nn.Conv(4, 3) >> nn.SimpleRNN(8) >> nn.Dense(1)
    trainer = train.Trainer(nn.Model(graph, "bfloat16"), "mse", frozen=["conv_0", "simple_rnn_0"])
    summary = trainer.summary(2, sizes={"time": 102})
    assert summary.forward_flops["conv_0"] == 2 * 100 * 4 * (2 * 3 * 3 + 1)
    assert summary.forward_flops["simple_rnn_0"] == pytest.approx(200 * 2 * 8 * (4 + 8), rel=0.2)
    assert summary.backward_flops["conv_0"] == summary.backward_flops["simple_rnn_0"] == 0
    assert (summary.trainable_params, summary.gradient_bytes) == (9, 9 * 4)
    assert str(summary).count("(frozen)") == 2


def test_the_trace_names_layers_in_both_passes():
    trainer = train.Trainer(nn.Model(FORECAST), "mse")
    for form, product in (("jaxpr", "dot_general"), ("stablehlo", "stablehlo.dot_general")):
        text = trainer.trace(form, batch_size=7)
        assert all(s in text for s in (product, "transpose(jvp(layer:dense_1))", "optimizer"))
    with pytest.raises(ConfigError, match="stablehlo"):
        trainer.trace("hlo")


def test_sample_batches_hold_valid_targets_for_each_loss():
    hidden = nn.Input("ids", (None, "time"), "int32") >> nn.Embedding(7, 4)
    outputs = {name: hidden >> nn.Dense(3) for name in ("tag", "flags", "value", "unscored")}
    loss = {"tag": "cross_entropy", "flags": "binary_cross_entropy", "value": "mse"}
    trainer = train.Trainer(nn.Model(outputs), loss, metrics={"tag": ["accuracy"]})
    batch = trainer.sample_batch(20, 1, sizes={"time": 5})
    assert {name: (y.shape, y.dtype.name) for name, y in batch.y.items()} == {
        "tag": ((20, 5), "int32"),
        "flags": ((20, 5, 3), "float32"),
        "value": ((20, 5, 3), "float32"),
    }
    assert (set(batch.y["tag"].flat), set(batch.y["flags"].flat)) == ({0, 1, 2}, {0, 1})
    assert trainer.audit(batch).ok
    for seed, same in ((1, True), (2, False)):
        other = trainer.sample_batch(20, seed, sizes={"time": 5})
        assert np.array_equal(other.y["value"], batch.y["value"]) == same


def test_a_function_that_takes_labels_is_asked_for_their_range():
    model = nn.Model(nn.Input("x", (None, 4)) >> nn.Dense(3))
    trainer = train.Trainer(model, lambda scores, y: -jnp.take_along_axis(scores, y[:, None], 1))
    with pytest.raises(ConfigError, match="target_range"):
        trainer.sample_batch(8)
    assert set(trainer.sample_batch(50, target_range=(0, 3)).y) == {0, 1, 2}
    assert trainer.audit().ok


def test_sample_labels_for_ctc_fit_into_the_sequence():
    mask = nn.Input("mask", (None, "time"), bool)
    trainer = train.Trainer(
        nn.Model(nn.Input("x", (None, "time", 2), mask=mask) >> nn.Dense(3)), "ctc"
    )
    batch = trainer.sample_batch(40)
    assert batch.y.shape == (40, 8)
    assert trainer.audit(batch).ok  # A batch is checked as in `fit`.
