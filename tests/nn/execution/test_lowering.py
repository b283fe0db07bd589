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

FAST, FLOAT32 = nn.Plan(fast="*"), nn.Precision.of("float32")
X = nn.Input("x", (None, 6, 4))


def covered(text):
    """The kernels that a trace lists, as `{(layer, ...): kernel}`."""
    lines = re.findall(r"^(?:#|//) kernel (\w+): (.*)$", text, re.MULTILINE)
    return {tuple(re.findall("'(.*?)'", layers)): kernel for kernel, layers in lines}


def groups(outputs, plan=FAST, platform="cpu", mode="inference"):
    graph = nn.Model(outputs).graph
    found = lower(graph, plan, platform, mode).groups
    return ["+".join(map(graph.name, group.calls)) + "*" * bool(group.kernel) for group in found]


def test_a_kernel_needs_its_platform_its_mode_and_all_its_layers_in_the_plan(request):
    y = X >> nn.Conv(4, 3, name="conv") >> nn.BatchNorm(name="norm") >> nn.ReLU(name="relu")
    assert groups(y) == groups(y, mode="training") == ["conv+norm+relu*"]
    assert groups(y, nn.Plan(fast="conv")) == ["conv*", "norm", "relu"]
    assert groups(y, nn.Plan(fast=["conv", "relu"])) == ["conv*", "norm", "relu"]
    assert groups(y, nn.Plan()) == groups(y, platform="tpu") == ["conv", "norm", "relu"]
    request.getfixturevalue("without_native_kernels")
    assert groups(y) == ["conv*", "norm", "relu"]
    assert groups(y, mode="training") == ["conv*", "norm*", "relu"]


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


def test_a_run_takes_its_followers_in_their_order_from_either_side_of_a_sum():
    def conv(name):
        return X >> nn.Conv(4, 1, name=name)

    long = conv("long") >> nn.BatchNorm(name="norm")
    y = (conv("short") + long) >> nn.ReLU(name="relu") >> nn.MaxPool(2, name="pool")
    assert groups(y) == ["short*", "long+norm+add_0+relu+pool*"]
    y = conv("conv") >> nn.ReLU(name="relu") >> nn.BatchNorm(name="norm")
    assert groups(y) == ["conv+relu*", "norm"]
    twice = conv("conv")
    assert groups(nn.Add()(twice, twice)) == ["conv*", "add_0"]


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
    fused = {("dense_0", "batch_norm_0", "gelu_0"): "native_dense"}
    assert covered(model.trace(form)) == covered(model.trace(form, training=True)) == fused
    assert covered(train.Trainer(model, "mse").trace(form)) == fused
    assert covered(model.trace(form, plan=nn.Plan())) == {}
    assert covered(model.with_precision("mixed_bfloat16").trace(form)) == fused
    # In float16 the joint kernels decline, and each layer falls back on its own.
    assert covered(model.with_precision("mixed_float16").trace(form)) == {("dense_0",): "dense"}


def test_native_kernels_are_left_out_where_a_call_would_cost_more_than_it_saves():
    def kernels(width, rows, training):
        model = nn.Model(nn.Input("x", (None, width)) >> nn.Dense(width))
        return set(covered(model.trace(batch_size=rows, training=training)).values())

    assert kernels(16, 64, training=True) == kernels(256, 8, training=True) == {"dense"}
    assert kernels(512, 64, training=True) == kernels(2048, 64, training=False) == {"dense"}
    assert kernels(1024, 16, training=False) == {"native_stored_product"}
    assert kernels(1024, 64, training=False) == {"native_dense"}
    assert kernels(256, 64, training=True) == kernels(16, 1, training=False) == {"native_dense"}
    assert kernels(256, 1, training=True) == kernels(256, 1, training=False) == set()


def test_the_summary_and_the_audit_credit_a_kernel_to_each_of_its_layers(monkeypatch):
    monkeypatch.setenv("COLUMNS", "160")
    trainer = train.Trainer(nn.Model(X >> nn.Dense(4) >> nn.BatchNorm() >> nn.ReLU()), "mse")
    summary, audit = trainer.summary(2), trainer.audit()
    assert summary.kernels[0] == (("dense_0", "batch_norm_0", "relu_0"), "native_dense")
    assert re.search(r"kernel native_dense\s+with dense_0, relu_0", str(summary))
    assert summary.forward_flops["dense_0"] == 12 * 4 * (8 + 1)
    assert audit["dense_0"].products == ("float32",)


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


def test_the_default_plan_tiles_for_native_kernels_only_to_bound_the_largest_activation():
    x = nn.Input("x", (None, 32, 32, 3)) >> nn.Conv(32, 3, padding="same") >> nn.ReLU()
    graph, pooled = nn.Model(x).graph, nn.Model(x >> nn.MaxPool(2)).graph
    for mode in "training", "inference":
        assert default_plan(graph, FLOAT32, {"x": (64, 32, 32, 3)}, "cpu", mode) == FAST  # 8 MiB.
        assert default_plan(graph, FLOAT32, {"x": (256, 32, 32, 3)}, "cpu", mode).tile == 32
        assert default_plan(pooled, FLOAT32, {"x": (256, 32, 32, 3)}, "cpu", mode) == FAST


@pytest.mark.parametrize(
    ("shape", "layers", "precision"),
    [
        ((256, 16), nn.TransformerBlock(8, 32), "mixed_float16"),
        ((256, 16), nn.TransformerBlock(8, 32), "float64"),
        ((64, 64, 3), nn.Conv(32, 3) >> nn.GELU() >> nn.MaxPool(4), "float32"),
    ],
)
def test_the_default_plan_sees_the_large_arrays_of_the_step_that_runs(shape, layers, precision):
    model = nn.Model(nn.Input("x", (None, *shape)) >> layers, precision)
    plan = default_plan(model.graph, model.precision, {"x": (128, *shape)}, "cpu", "training")
    assert plan.tile <= 16


@pytest.mark.usefixtures("without_native_kernels")
def test_the_default_plan_tiles_large_batches_of_independent_rows_on_one_cpu_only():
    x = nn.Input("x", (None, 40, 40, 3)) >> nn.Conv(32, 3)
    graph, normed = nn.Model(x).graph, nn.Model(x >> nn.BatchNorm()).graph
    large = {"x": (256, 40, 40, 3)}
    assert 1 < default_plan(graph, FLOAT32, large, "cpu", "training").tile < 256
    assert default_plan(graph, FLOAT32, {"x": (4, 40, 40, 3)}, "cpu", "training") == FAST
    assert default_plan(normed, FLOAT32, large, "cpu", "training") == FAST
    grouped = nn.Input("x", (None, 40, 40, 3)) >> nn.Conv(33, 3, groups=3) >> nn.BatchNorm()
    assert 1 < default_plan(nn.Model(grouped).graph, FLOAT32, large, "cpu", "inference").tile < 256
    assert (
        default_plan(graph, FLOAT32, large, "cpu", "inference") == FAST
    )  # XLA pipelines this one.
    assert default_plan(graph, FLOAT32, large, "gpu", "training") == FAST
    assert default_plan(graph, FLOAT32, large, "cpu", "inference", devices=2) == FAST


@pytest.mark.parametrize("option", [{"tile": 0}, {"tile": 2.5}, {"unroll": None}])
def test_invalid_plans_are_refused(option):
    with pytest.raises(ConfigError, match="an integer of at least 1"):
        nn.Plan(**option)
