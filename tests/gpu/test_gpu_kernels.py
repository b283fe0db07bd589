"""A GPU's kernels against the plain definitions, and their trial on first use."""

import dataclasses
import re

import jax
import numpy as np
import pytest

import axonal
from axonal import nn, train
from axonal.nn.execution import compiler, kernel_selftest, marks
from axonal.nn.execution.lowering import lower
from axonal.nn.execution.tolerances import difference
from axonal.nn.kernels import KERNELS
from axonal.nn.kernels.gpu import attention, cards, recurrence, time_steps
from axonal.nn.model import boundary_of

# A CPU interprets the kernels, which takes long.
pytestmark = [] if jax.default_backend() == "gpu" else pytest.mark.slow


@pytest.fixture
def untried(monkeypatch):
    monkeypatch.setattr(kernel_selftest, "passes", lambda *_: True)


@pytest.fixture(autouse=True)
def recent_card():
    if not cards.are_ampere_or_later():
        pytest.skip("these kernels need an NVIDIA card of compute capability 8 or more")


def sequence(width, masked=False, name="x"):
    mask = nn.Input("mask", (None, "time"), bool) if masked else None
    return nn.Input(name, (None, "time", width), mask=mask)


def gradient(model, plan, platform):
    def total(params, floats, others):
        lowering = lower(model.graph, plan, platform, "training")
        given = model.graph, model.precision, nn.Weights(params), floats | others
        result = compiler.run(*given, lowering=lowering, key=jax.random.key(0))
        outputs = jax.tree.leaves(result.outputs(model.graph, model.precision))
        return sum((y * np.cos(np.arange(y.size)).reshape(y.shape)).sum() for y in outputs), outputs

    return jax.jit(jax.grad(total, (0, 1), has_aux=True))


def arguments(model, rows, steps):
    random = np.random.default_rng(0)
    inputs = boundary_of(model).by_name(model.sample_inputs(rows, sizes={"time": steps}))
    masks = (
        {"mask": random.random((rows, steps)) < 0.7} if inputs.pop("mask", None) is not None else {}
    )
    noisy = jax.tree.map(
        lambda p: p + random.normal(0, 0.05, p.shape).astype("f4"), model.init().params
    )
    return noisy, inputs, masks


def gap(model, kernel, platform, rows, steps):
    """How far a kernel is from the plain definition in float32, in outputs or gradients."""
    given, fast = arguments(model, rows, steps), gradient(model, nn.Plan(fast="*"), platform)
    assert kernel in [mark.kernel for mark in marks.kernels_in(fast.trace(*given).jaxpr.jaxpr)]
    expected = gradient(model.with_precision("float32"), nn.Plan(), platform)(*given)
    return max(map(difference, *map(jax.tree.leaves, (fast(*given), expected))))


RECURRENT = [
    (nn.LSTM(70, True, return_state=True), False, 19, "float32"),
    (nn.LSTM(5, return_state=True, reverse=True, use_bias=False), True, 3, "float32"),
    (nn.GRU(33, True, return_state=True, reverse=True), True, 17, "float32"),
    (nn.SimpleRNN(8, True, "relu", return_state=True), True, 1, "float32"),
    (nn.GRU(16, True, return_state=True), False, 4, "mixed_bfloat16"),
]


def recurrent(layer, masked, policy):
    state = [nn.Input(name, (None, layer.units)) for name in layer.state_names]
    return nn.Model(dict(zip("yhc", layer(sequence(3, masked), *state), strict=False)), policy)


@pytest.mark.parametrize(("layer", "masked", "rows", "policy"), RECURRENT, ids=str)
def test_the_fused_recurrence_matches(layer, masked, rows, policy, gpu, untried):
    found = gap(recurrent(layer, masked, policy), "fused_recurrence", gpu, rows, 7)
    assert found < (1e-5 if policy == "float32" else 5e-2)


@pytest.mark.parametrize(("layer", "masked", "rows", "policy"), RECURRENT[::2], ids=str)
def test_a_time_step_is_one_launch_in_a_cuda_program(
    layer, masked, rows, policy, untried, monkeypatch
):
    monkeypatch.setattr(time_steps, "INTERPRET", False)
    model = recurrent(layer, masked, policy)
    given, card = (
        arguments(model, rows, 16),
        jax.sharding.AbstractDevice("NVIDIA H100", None, "gpu"),
    )
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=card)):
        traced = gradient(model, nn.Plan(fast="*"), "gpu").trace(*given)
        assert "triton" in traced.lower(lowering_platforms=("cuda",)).as_text()
    loops = [e for e in marks.equations(traced.jaxpr.jaxpr) if e.params.get("length") == 16]
    bodies = [[e.primitive.name for e in loop.params["jaxpr"].eqns] for loop in loops]
    assert bodies == [["pallas_call"]] * 2


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
@pytest.mark.parametrize(("causal", "groups"), [(True, 4), (False, 2)])
def test_the_fused_attention_matches(causal, groups, policy, gpu):
    if (gpu, policy) == ("cpu", "mixed_float16"):
        pytest.skip("JAX's own attention has no float16 on a CPU")
    inputs = sequence(64), *(sequence(16 * groups, name=name) for name in "kv")
    model = nn.Model(nn.Attention(4, causal)(*inputs), policy)
    assert gap(model, "cudnn_attention", gpu, 2, 37) < 5e-2


@pytest.mark.parametrize(
    ("policy", "masked", "dropout", "deterministic", "kernel"),
    [
        ("mixed_float16", False, 0.0, False, "cudnn_attention"),
        ("mixed_float16", False, 0.0, True, "blockwise_attention"),
        ("mixed_float16", False, 0.1, False, "blockwise_attention"),
        ("mixed_float16", True, 0.0, False, "blockwise_attention"),
        ("float32", False, 0.0, False, "blockwise_attention"),
    ],
)
def test_long_attention_never_goes_without_a_kernel(
    policy, masked, dropout, deterministic, kernel, untried
):
    model = nn.Model(sequence(16, masked) >> nn.MultiHeadAttention(2, dropout=dropout), policy)
    trainer = train.Trainer(model, "mse", deterministic=deterministic)
    assert re.findall(r"kernel (\w+):", trainer.trace(sizes={"time": 1024})) == [kernel]


def broken(site):
    raise RuntimeError("no such engine")


@pytest.mark.parametrize(
    ("run", "told"),
    [
        (broken, "failed on a small input.*no such engine"),
        (lambda site: 1.01 * site.layer.forward(site.scope, *site.inputs), "differs .* by 1.0e-02"),
        (
            lambda site: jax.lax.stop_gradient(site.layer.forward(site.scope, *site.inputs)),
            "differs",
        ),
    ],
    ids=["fails", "outputs", "gradients"],
)
def test_a_faulty_kernel_gives_way_with_one_warning(run, told, gpu, monkeypatch):
    monkeypatch.setitem(KERNELS, gpu, [dataclasses.replace(recurrence.KERNEL, run=run)])
    model = nn.Model(sequence(2) >> nn.SimpleRNN(3) >> nn.Dense(1))
    trainer = train.Trainer(model, "mse")
    with pytest.warns(axonal.AxonalWarning, match=f"'fused_recurrence' {told}") as caught:
        programs = [trainer.trace(sizes={"time": steps}) for steps in (5, 6)]
    assert sum(each.category is axonal.AxonalWarning for each in caught) == 1
    assert not any("kernel fused_recurrence" in program for program in programs)


def test_a_sound_kernel_passes_its_trial_and_the_audit():
    x = sequence(2, masked=True) >> nn.LSTM(3) >> nn.Dense(1)
    trainer = train.Trainer(nn.Model(x, "mixed_bfloat16"), "mse")
    assert "kernel fused_recurrence" in trainer.trace(sizes={"time": 5})
    audit = trainer.audit(sizes={"time": 5})
    assert (audit.findings, audit["lstm_0"].products) == ((), ("bfloat16",))


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "tensorfloat32"])
def test_a_recurrence_with_a_kink_passes_its_trial_and_predicts(policy):
    model = nn.Model(sequence(3) >> nn.SimpleRNN(128, True, "relu"), policy)
    assert "kernel fused_recurrence" in train.Trainer(model, "mse").trace(sizes={"time": 5})
    weights, x = model.init(), model.sample_inputs(2, sizes={"time": 5})
    assert difference(model.predict(weights, x), model.predict(weights, x, plan=nn.Plan())) < 5e-2


def test_cudnn_on_a_machine_without_it_falls_back(gpu, monkeypatch):
    if gpu == "gpu":
        pytest.skip("this machine has it")
    monkeypatch.setattr(attention, "IMPLEMENTATION", "cudnn")
    model = nn.Model(sequence(16) >> nn.MultiHeadAttention(2), "mixed_bfloat16")
    weights, x = model.init(), model.sample_inputs(2, sizes={"time": 4})
    with pytest.warns(axonal.AxonalWarning, match="'cudnn_attention' failed"):
        found = model.predict(weights, x)
    np.testing.assert_array_equal(found, model.predict(weights, x, plan=nn.Plan()))
