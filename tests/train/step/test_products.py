"""The precision of products is part of the policy. A GPU's program shows it on any machine."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import axonal
from axonal import data, nn, train
from axonal.nn.execution.tolerances import rounding


def network(policy):
    x = nn.Input("x", (None, 6, 2)) >> nn.Conv(4, 3) >> nn.GRU(4, True) >> nn.MultiHeadAttention(2)
    return nn.Model(x >> nn.Flatten() >> nn.Dense(3, name="last"), policy)


def levels(function, *arguments):
    """The precision of every product and convolution in the program for an NVIDIA GPU."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    lines = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    return {next(iter(re.findall("HIGHEST|HIGH", line)), "DEFAULT") for line in lines}


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("float32", "HIGHEST"), ("tensorfloat32", "HIGH"), ("mixed_bfloat16", "DEFAULT")],
)
def test_the_policy_decides_whatever_jax_is_set_to(policy, expected):
    model = network(policy)
    trainer = train.Trainer(model, "mse", plan=nn.Plan())
    state, batch = trainer.init(), jax.tree.map(jnp.asarray, trainer.sample_batch(2))
    with jax.default_matmul_precision("bfloat16" if policy == "float32" else "highest"):
        assert levels(model.apply, state.weights, batch.x) == {expected}
        assert levels(trainer.step, state, batch) == {expected}


def test_kernels_losses_and_optimizers_are_exact_too():
    def loss(prediction, target):
        return (prediction - target) @ jnp.ones(3)

    trainer = train.Trainer(network("float32"), loss, optax.contrib.muon(1e-3))
    assert levels(trainer.step, trainer.init(), (jnp.ones((2, 6, 2)), jnp.ones((2, 3)))) == {
        "HIGHEST"
    }


@pytest.mark.parametrize(
    ("policy", "expected"), [("float32", "highest"), ("tensorfloat32", "high")]
)
def test_a_custom_step_follows_its_policy(policy, expected):
    seen = set()

    def step(state, batch, key):
        seen.add(jax.default_matmul_precision.value)
        return state, {"loss": 0.0}

    batches = data.from_arrays(np.ones((1, 1))).batch(1)
    train.CustomTrainer(step, precision=policy).fit(batches, state=0.0, progress=False)
    assert seen == {expected}


def test_pins_the_audit_and_the_summary_know_the_difference():
    model = network(nn.Precision.of("tensorfloat32").pin("last"))
    audit = train.Trainer(model, "mse", plan=nn.Plan()).audit()
    assert (audit["conv_0"].products, audit["last"].products) == (("tensorfloat32",), ("float32",))
    assert audit.ok
    assert "Model (tensorfloat32)" in str(model.summary())
    assert [rounding(model.precision, platform) for platform in ("cpu", "gpu")] == ["f4", "f2"]


@pytest.mark.parametrize(("policy", "given"), [("float32", "high"), ("tensorfloat32", "default")])
def test_the_audit_flags_a_rougher_product(policy, given):
    own = nn.Lambda(lambda x: jnp.matmul(x, jnp.eye(2), precision=given), name="own")
    audit = train.Trainer(
        nn.Model(nn.Input("x", (None, 2)) >> nn.Dense(2) >> own, policy), "mse"
    ).audit()
    assert [(f.layer, f.kind) for f in audit.findings] == [("own", "narrow_product")]


def test_the_policy_is_saved_and_needs_float32(tmp_path):
    model = network("tensorfloat32")
    nn.save(tmp_path / "m.safetensors", model, model.init())
    assert nn.load(tmp_path / "m.safetensors")[0].precision == model.precision
    assert model.precision != nn.Precision.of("float32")
    with pytest.raises(axonal.ConfigError, match="needs compute='float32'"):
        nn.Precision("float32", "bfloat16", "float32", "float32", tensorfloat32=True)
