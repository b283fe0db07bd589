"""Where numbers are hard, a CPU kernel's error stays within a few times the plain definition's."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hard_numbers import (
    ACTIVATION_TAILS,
    DRAWS,
    EXACT_PRODUCTS,
    FAR_FROM_UNIT_SCALE,
    HARD_LOGITS,
    Comparison,
    assert_as_accurate,
    attention,
    attention_sink,
    hard_gates,
    huge_masked_keys,
    large_mean_and_gradient_mean,
    ordinary,
    pressure_column,
    sequence,
    stacked,
)

from axonal import data, nn, train
from axonal.nn.execution import marks
from axonal.nn.kernels import KERNELS, native, xla
from axonal.nn.kernels.native import fused_layers, library
from axonal.nn.kernels.native.cross_entropy import cross_entropy
from axonal.train.objective import blocks


@dataclasses.dataclass(frozen=True)
class Case:
    """A graph that a kernel covers, and the hardships to try it on."""

    kernel: str
    output: nn.Node
    rows: int
    hardships: Sequence[Callable] = tuple(FAR_FROM_UNIT_SCALE)
    mode: str = "training"
    frozen: tuple[str, ...] = ()
    draws: int = DRAWS


def x(*shape):
    return nn.Input("x", (None, *shape))


def norm():
    """With no momentum, its state is the last batch's mean and variance."""
    return nn.BatchNorm(momentum=0.0, name="norm")


def dense_norm():
    return x(5) >> nn.Dense(20) >> norm()


def convolution_norm(side=10, filters=20):
    return x(side, side, 3) >> nn.Conv(filters, 3) >> norm()


def winograd_norm(side=10):
    return x(side, side, 16) >> nn.Conv(20, 3) >> norm()


def depthwise_norm(side=10):
    return x(side, side, 20) >> nn.DepthwiseConv(3) >> norm()


def activation(layer):
    return Case("native_dense", x(5) >> nn.Dense(20, name="linear") >> layer, 32, ACTIVATION_TAILS)


def recurrence(kernel, kind, steps=8, masked=False):
    output = sequence("x", steps, 5, masked) >> kind(20, return_sequences=True, name="cell")
    return Case(kernel, output, 4, hard_gates(len(kind.gate_biases)))


def large(kernel, output, rows):
    """Its sums are long."""
    hardships = ordinary, pressure_column, large_mean_and_gradient_mean
    return Case(kernel, output, rows, hardships, draws=2)


MASKED_LOGITS = [*HARD_LOGITS, huge_masked_keys]

QUICK = {
    "dense_norm": Case("native_dense", dense_norm(), 256),
    "dense_folded_norm": Case("native_dense", dense_norm(), 64, mode="inference"),
    "convolution_norm": Case("native_convolution", convolution_norm() >> nn.SiLU(), 4),
    "winograd_norm": Case("native_convolution", winograd_norm(), 4),
    "depthwise_norm": Case("native_convolution", depthwise_norm(), 4),
    "gelu": activation(nn.GELU()),
    "tanh_gelu": activation(nn.GELU(approximate=True)),
    "silu": activation(nn.SiLU()),
    # The dense layer's gradient sums the norm's over a row, and multiplies it by the input.
    "dense_layer_norm": Case(
        "native_layer_norm", x(70, 6) >> nn.Dense(1, False) >> nn.Flatten() >> nn.LayerNorm(), 16
    ),
    "wide_layer_norm": Case("native_layer_norm", x(4096) >> nn.LayerNorm(), 4),
    "wide_rms_norm": Case("native_layer_norm", x(4096) >> nn.RMSNorm(), 4),
    "masked_attention": Case("native_attention", attention(40, True, True), 2, MASKED_LOGITS),
    "lstm": recurrence("native_recurrence", nn.LSTM),
    "gru": recurrence("native_recurrence", nn.GRU),
    "jax_dense_norm": Case("batch_norm", dense_norm(), 256),
    "jax_gelu": Case("gelu", x(40) >> nn.GELU(), 32, ACTIVATION_TAILS),
    "jax_lstm": recurrence("lstm", nn.LSTM),
}
SLOW = {
    "deep_dense": Case("native_dense", x(3000) >> nn.Dense(20), 16),
    "dense_norm_on_few_rows": Case("native_dense", dense_norm(), 8),
    "dense_norm_on_many_rows": large("native_dense", dense_norm(), 30_000),
    "dense_frozen_norm": Case("native_dense", dense_norm() >> nn.SiLU(), 256, frozen=("norm",)),
    "padded_winograd": Case("native_convolution", x(9, 9, 16) >> nn.Conv(20, 3, padding="same"), 4),
    "convolution_norm_pool": Case(
        "native_convolution", convolution_norm() >> nn.ReLU() >> nn.MaxPool(2), 4, EXACT_PRODUCTS
    ),
    "convolution_folded_norm_pool": Case(
        "native_convolution", convolution_norm() >> nn.ReLU() >> nn.MaxPool(2), 4, mode="inference"
    ),
    "convolution_folded_norm": Case("native_convolution", convolution_norm(), 4, mode="inference"),
    "winograd_folded_norm": Case("native_convolution", winograd_norm(), 4, mode="inference"),
    "depthwise_folded_norm": Case("native_convolution", depthwise_norm(), 4, mode="inference"),
    "large_convolution_norm": large("native_convolution", convolution_norm(224, 72), 2),
    "large_winograd_norm": large("native_convolution", winograd_norm(112), 2),
    "large_depthwise_norm": large("native_convolution", depthwise_norm(112), 2),
    "large_convolution_pool": Case(
        "native_convolution",
        x(120, 120, 3) >> nn.Conv(72, 3) >> nn.MaxPool(2),
        2,
        EXACT_PRODUCTS,
        draws=2,
    ),
    "relu6": activation(nn.ReLU6()),
    "layer_norm": Case("native_layer_norm", x(4, 70) >> nn.LayerNorm(), 16),
    "very_wide_layer_norm": Case("native_layer_norm", x(16_385) >> nn.LayerNorm(), 4),
    "layer_norm_on_many_rows": large("native_layer_norm", x(8000, 32) >> nn.LayerNorm(), 16),
    "few_rows": Case("native_stored_product", x(4096) >> nn.Dense(40), 2, mode="inference"),
    "few_rows_transposed": Case(
        "native_stored_product",
        x(4096) >> nn.TiedProjection(nn.Embedding(40, 4096)),
        2,
        mode="inference",
    ),
    "attention": Case("native_attention", attention(70), 2, HARD_LOGITS),
    "long_attention": Case("native_attention", attention(3000), 1, [attention_sink], draws=1),
    "long_masked_lstm": recurrence("native_recurrence", nn.LSTM, 200, masked=True),
    "long_masked_gru": recurrence("native_recurrence", nn.GRU, 200, masked=True),
    "jax_norm": Case("batch_norm", x(10, 10, 8) >> norm(), 16),
    "jax_dense": Case("dense", x(20) >> nn.Dense(20), 512),
    "jax_convolution_norm": Case("convolution", convolution_norm(), 4),
    "jax_direct_convolution": Case("convolution", x(100, 32) >> nn.Conv(20, 5), 4),
    "jax_im2col": Case("im2col", x(10, 10, 20) >> nn.DepthwiseConv(3), 4, mode="inference"),
    "jax_pool": Case("max_pool", x(8, 8, 4) >> nn.MaxPool(2), 4),
    "jax_attention": Case(
        "blockwise_attention", attention(600, True, True), 1, MASKED_LOGITS, draws=2
    ),
}


def test_every_kernel_has_a_case():
    covered = {case.kernel for case in (QUICK | SLOW).values()}
    assert covered == {kernel.name for kernel in KERNELS["cpu"]}


def fit_running_statistics(case, samples):
    """Gives the norm the statistics of its own input, as training would have."""
    model = nn.Model(case.output)
    for sample in samples:
        given = jax.tree.map(np.float32, (nn.Weights(sample.params, sample.state), sample.inputs))
        _, trained = model.forward(*given, key=jax.random.key(0))
        sample.state = jax.device_get(trained.state)


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_a_kernel_is_about_as_accurate_as_the_plain_definition(name, instruction_sets, monkeypatch):
    case = (QUICK | SLOW)[name]
    is_native = case.kernel.startswith("native_")
    monkeypatch.setitem(KERNELS, "cpu", native.KERNELS if is_native else xla.KERNELS)
    monkeypatch.setattr(
        fused_layers, "_pays_off", lambda *_: case.kernel != "native_stored_product"
    )
    comparison = Comparison(case.output, case.rows, case.mode, case.frozen)
    assert case.kernel in comparison.kernels
    variants = list(instruction_sets) if is_native else [library.start()]

    for hardship in case.hardships:
        samples = comparison.samples(hardship, case.draws)
        if samples[0].state and (case.frozen or case.mode == "inference"):
            fit_running_statistics(case, samples)
        plain, exact = comparison.plain(samples), comparison.exact(samples)
        for variant in filter(library.choose, variants):
            label = f"{hardship.__name__}, {variant}"
            assert_as_accurate(comparison.fast(samples), plain, exact, label)


@pytest.mark.parametrize("classes", [10, 50_257])
@pytest.mark.parametrize(
    ("mean", "deviation", "lead"),
    [(0, 1, 0), (1e4, 1, 0), (0, 100, 0), (0, 1, 12), (0, 1, 18)],
    ids=["ordinary", "large_mean", "wide", "confident", "certain"],
)
def test_the_cross_entropy_is_about_as_accurate(classes, mean, deviation, lead, instruction_sets):
    rng = np.random.default_rng(0)
    logits = np.float32(rng.normal(mean, deviation, (16, classes)))
    labels = rng.integers(10, size=len(logits))
    logits[np.arange(len(logits)), labels] += lead

    def results(loss, logits):
        losses, backward = jax.vjp(lambda logits: loss(logits, labels), logits)
        return {"loss": losses, "gradient": backward(jnp.ones_like(losses))[0]}

    run = jax.jit(results, static_argnums=0)
    program = run.trace(cross_entropy, logits).jaxpr.jaxpr
    assert sum(map(library.is_call, marks.equations(program))) == 2
    plain = jax.device_get(run(train.CrossEntropy(), logits))
    with nn.Precision.of("float64").scope():
        exact = jax.device_get(run(train.CrossEntropy(), np.float64(logits)))
    for variant in instruction_sets:
        assert_as_accurate(jax.device_get(run(cross_entropy, logits)), plain, exact, variant)


@pytest.mark.slow
@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (1000, 1), (0, 100)])
def test_the_blockwise_loss_is_about_as_accurate(mean, deviation, monkeypatch):
    monkeypatch.setitem(blocks.BLOCK_VALUES, "cpu", 16 * blocks.FEWEST_CLASSES)
    model = nn.Model(x(64, 8) >> nn.Dense(blocks.FEWEST_CLASSES))
    rng = np.random.default_rng(0)
    features = np.float32(rng.normal(mean, deviation, (DRAWS, 4, 64, 8)))
    labels = rng.integers(blocks.FEWEST_CLASSES, size=features.shape[:-1])
    weights = model.init()

    def gradients(model, plan):
        # From a state of zeros, one step leaves the gradient in the momentum.
        trainer = train.Trainer(model, "cross_entropy", optax.trace(0.9), plan=plan)
        assert ("kernel blockwise_loss" in trainer.trace(batch_size=4)) == bool(plan.fast)
        state = trainer.init(weights=model.cast(weights))
        steps = [trainer.step(state, batch)[0] for batch in zip(features, labels, strict=True)]
        return stacked([step.opt_state for step in steps])

    exact = gradients(model.with_precision("float64"), nn.Plan())
    assert_as_accurate(gradients(model, nn.Plan(fast="*")), gradients(model, nn.Plan()), exact)


@pytest.mark.slow
def test_a_model_learns_from_raw_pressures_as_well_with_kernels():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(2048, 4))
    target = features.sum(1) + 0.3 * rng.normal(size=len(features))
    features[:, 0] = 101_325 + 5 * features[:, 0]
    model = nn.Model(x(4) >> nn.Dense(32) >> nn.BatchNorm() >> nn.ReLU() >> nn.Dense(1))

    def final_loss(plan):
        trainer = train.Trainer(model, "mse", optax.sgd(0.02), plan=plan)
        assert ("kernel native_dense" in trainer.trace(batch_size=128)) == bool(plan.fast)
        run = trainer.fit(data.from_arrays(features, target).batch(128), 20, progress=False)
        return run.history["loss"][-1]

    assert final_loss(nn.Plan(fast="*")) < 1.1 * final_loss(nn.Plan())
