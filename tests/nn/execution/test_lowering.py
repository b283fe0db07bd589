"""Which kernel covers which layers, and that no grouping changes what a graph computes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from axonal import ConfigError, data, nn, train
from axonal.nn.execution import xla
from axonal.nn.execution.default_plan import default_plan
from axonal.nn.execution.lowering import lower

FAST = nn.Plan(fast="*")
X = nn.Input("x", (None, 6, 4))


def covered(text):
    """The kernels that a trace lists, as `{(layer, ...): kernel}`."""
    lines = re.findall(r"^(?:#|//) kernel (\w+): (.*)$", text, re.MULTILINE)
    return {tuple(re.findall("'(.*?)'", layers)): kernel for kernel, layers in lines}


def groups(outputs, plan=FAST, platform="cpu", mode="inference"):
    graph = nn.Model(outputs).graph
    found = lower(graph, plan, platform, mode).groups
    return ["+".join(map(graph.name, group.calls)) + "*" * bool(group.kernel) for group in found]


def test_a_kernel_needs_its_platform_its_mode_and_all_its_layers_in_the_plan():
    y = X >> nn.Conv(4, 3, name="conv") >> nn.BatchNorm(name="norm") >> nn.ReLU(name="relu")
    assert groups(y) == ["conv+norm*", "relu"]
    assert groups(y, mode="training") == ["conv*", "norm*", "relu"]
    assert groups(y, nn.Plan(fast="conv")) == ["conv*", "norm", "relu"]
    assert groups(y, nn.Plan()) == groups(y, platform="tpu") == ["conv", "norm", "relu"]


def test_a_value_that_is_read_elsewhere_is_never_folded_away():
    dense = X >> nn.Dense(4, name="dense")
    normed = dense >> nn.BatchNorm(name="norm")
    assert groups({"a": normed, "b": dense}) == ["dense*", "norm"]
    assert groups(normed + dense) == ["dense*", "norm", "add_0"]


def test_a_subclass_keeps_its_own_forward():
    class Doubled(nn.Dense):
        def forward(self, scope, x):
            return 2 * super().forward(scope, x)

    assert groups(X >> Doubled(4) >> nn.BatchNorm()) == ["doubled_0", "batch_norm_0"]


def test_only_the_projections_of_one_sequence_are_joined():
    attention, other = nn.MultiHeadAttention(2, rotary=True, name="a"), nn.Input("c", (None, 5, 4))
    assert groups(attention(X))[0] == "a/query+a/key+a/value*"
    assert [g for g in groups(attention(X, other)) if "+" in g] == ["a/key+a/value*"]
    assert [g for g in groups(attention(X, other, other >> nn.Tanh())) if "+" in g] == []


def test_a_chain_runs_after_all_that_its_later_layers_read(add_kernel):
    def dense_and_add(dense, add):
        return dense.layer.forward(dense.scope, *dense.inputs) + add.inputs[0]

    add_kernel(dense_and_add, nn.Dense, nn.Add)
    y = (X >> nn.Dense(4)) + (X >> nn.Tanh())
    assert groups(y) == ["tanh_0", "dense_0+add_0*"]
    model = nn.Model(y)
    weights, x = model.init(), model.sample_inputs(3)
    expected = x @ weights.params["dense_0"]["kernel"] + np.tanh(x)
    np.testing.assert_allclose(model.predict(weights, x), expected, atol=1e-6)


def test_the_uses_of_a_shared_layer_with_state_keep_their_order_in_training(add_kernel):
    add_kernel(None, nn.BatchNorm, nn.Add)
    norm = nn.BatchNorm()
    y = (X >> norm) + (X >> nn.Tanh() >> norm)
    assert "batch_norm_0+add_0*" in groups(y)
    assert "batch_norm_0+add_0*" not in groups(y, mode="training")


@pytest.mark.parametrize("form", ["jaxpr", "stablehlo"])
def test_a_trace_lists_the_kernels_that_really_run(form):
    model = nn.Model(X >> nn.Dense(4) >> nn.BatchNorm() >> nn.GELU(approximate=True))
    assert covered(model.trace(form)) == {("dense_0", "batch_norm_0"): "folded_batch_norm"}
    in_training = {("dense_0",): "dense", ("batch_norm_0",): "batch_norm"}
    assert covered(model.trace(form, training=True)) == in_training
    assert covered(train.Trainer(model, "mse").trace(form)) == in_training
    assert covered(model.trace(form, plan=nn.Plan())) == {}
    # In half precision the fold declines, and each layer falls back on its own.
    assert covered(model.with_precision("mixed_bfloat16").trace(form)) == {("dense_0",): "dense"}


def test_large_weights_are_not_copied_for_a_few_rows():
    model = nn.Model(nn.Input("x", (None, 256)) >> nn.Dense(256) >> nn.BatchNorm())
    assert set(covered(model.trace(batch_size=8)).values()) == {"dense"}
    assert set(covered(model.trace(batch_size=256)).values()) == {"folded_batch_norm"}


def test_the_joined_projections_are_one_product_unless_they_differ_in_dtype_or_in_training():
    model = nn.Model(X >> nn.MultiHeadAttention(2, name="a"), "mixed_bfloat16")
    products = [model.trace(plan=plan).count("dot_general") for plan in (nn.Plan(), None)]
    assert products == [6, 4]
    pinned = model.with_precision(model.precision.pin("a/key"))
    assert "query_key_value" in train.Trainer(model, "mse").trace()
    for trainer in train.Trainer(pinned, "mse"), train.Trainer(model, "mse", frozen="a/value"):
        assert covered(trainer.trace())[("a/query",)] == "dense"


def test_the_summary_and_the_audit_credit_a_kernel_to_each_of_its_layers(monkeypatch):
    monkeypatch.setenv("COLUMNS", "160")
    model = nn.Model(X >> nn.MultiHeadAttention(2, name="a"), "mixed_bfloat16")
    trainer = train.Trainer(model, "mse")
    summary, audit = trainer.summary(2), trainer.audit()
    assert summary.kernels[0] == (("a/query", "a/key", "a/value"), "query_key_value")
    assert re.search(r"kernel query_key_value\s+with query, value", str(summary))
    assert summary.forward_flops["a/key"] == summary.forward_flops["a/query"] == 12 * 4 * (8 + 1)
    assert [audit[f"a/{name}"].products for name in ("query", "key")] == [("bfloat16",)] * 2


def test_every_way_to_run_uses_the_kernels_and_the_compiler_options(add_kernel, monkeypatch):
    # A kernel that is wrong on purpose shows in the results wherever it runs.
    add_kernel(lambda site: site.inputs[0] + 1 + 0 * site.scope.param("bias", (1,)), nn.Bias)
    compiled, real = [], jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *a: compiled.append(a[1]) or real(*a))
    model = nn.Model(nn.Input("x", (None, 1)) >> nn.Bias())
    trainer, weights, x = train.Trainer(model, "mae"), model.init(), np.zeros((4, 1))
    dataset = data.from_arrays(x, x).batch(4)
    assert trainer.fit(dataset, progress=False).history["loss"] == [1]
    assert trainer.evaluate(weights, dataset) == {"loss": 1}
    assert trainer.step(trainer.init(), (x, x))[1]["loss"] == 1
    assert model.predict(weights, x).tolist() == [[1]] * 4
    assert [options["xla_cpu_prefer_vector_width"] for options in compiled] == [512, 512]
    for y in model.apply(weights, x), model.predict(weights, x, mode="eager"):
        assert not y.any()

    monkeypatch.setattr(xla, "compiler_options", lambda *_: {"no_such_option": True})
    for call in (
        lambda: trainer.step(trainer.init(), (x[:2], x[:2])),
        lambda: model.predict(weights, x[:2]),
    ):
        with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
            call()


def test_a_step_still_works_inside_the_users_own_transformations():
    trainer = train.Trainer(nn.Model(X >> nn.Dense(1)), "mse")
    state, batch = trainer.init(), trainer.sample_batch(2)
    expected = trainer.step(state, batch)[1]["loss"]
    closed = jax.jit(lambda: trainer.step(state, batch)[1]["loss"])()
    traced = jax.jit(trainer.step)(state, jax.tree.map(jnp.asarray, batch))[1]["loss"]
    with jax.disable_jit():
        eager = trainer.step(state, batch)[1]["loss"]
    np.testing.assert_allclose([closed, traced, eager], expected, rtol=1e-6)


def test_the_default_plan_tiles_large_batches_of_independent_rows_on_one_cpu_only():
    x = nn.Input("x", (None, 40, 40, 3)) >> nn.Conv(32, 3)
    graph, normed = nn.Model(x).graph, nn.Model(x >> nn.BatchNorm()).graph
    large = {"x": (256, 40, 40, 3)}
    assert 1 < default_plan(graph, large, "cpu", "training").tile < 256
    assert default_plan(graph, {"x": (4, 40, 40, 3)}, "cpu", "training") == FAST
    assert default_plan(normed, large, "cpu", "training") == FAST
    assert 1 < default_plan(normed, large, "cpu", "inference").tile < 256
    assert default_plan(graph, large, "cpu", "inference") == FAST  # XLA pipelines this one.
    small = nn.Model(nn.Input("x", (None, 28, 28, 3)) >> nn.Conv(32, 3) >> nn.BatchNorm()).graph
    assert default_plan(small, {"x": (256, 28, 28, 3)}, "cpu", "inference") == nn.Plan()
    assert default_plan(graph, large, "gpu", "training") == FAST
    assert default_plan(graph, large, "cpu", "inference", devices=2) == FAST


@pytest.mark.parametrize("option", [{"tile": 0}, {"tile": 2.5}, {"unroll": None}])
def test_invalid_plans_are_refused(option):
    with pytest.raises(ConfigError, match="whole number above 0"):
        nn.Plan(**option)
