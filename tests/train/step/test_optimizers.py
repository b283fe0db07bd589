"""Every Optax optimizer holds each policy, or is refused with a fix that works."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

from axonal import ConfigError, PrecisionError, ShapeError, data, nn, train

PRESETS = ("float32", "float64", "mixed_bfloat16", "mixed_float16", "bfloat16")
GRAPH = nn.Input("x", (None, 4)) >> nn.Dense(3) >> nn.Dense(1)
X = np.random.default_rng(0).standard_normal((16, 4))
Y = X @ [1.0, -2.0, 0.5, 0.0]
SCHEDULE = optax.warmup_cosine_decay_schedule(1e-3, 3e-2, 2, 50)
ADAM = optax.adam(3e-2)
FIRST = {"dense_0": True, "dense_1": False}

# Whatever Optax defines beside Adam, with options for those that a rate of 0.03 does not suit.
OPTIONS = {
    "adadelta": {"learning_rate": 1.0},
    "lars": {"learning_rate": 3e-2, "trust_coefficient": 0.1},
    "lbfgs": {},
    "noisy_sgd": {"learning_rate": 3e-2, "key": 0},
    "polyak_sgd": {},
}
ALIASES = {
    name: value(**OPTIONS.get(name, {"learning_rate": 3e-2}))
    for name, value in vars(optax).items()
    if getattr(getattr(value, "func", value), "__module__", "") == optax.adam.__module__
    and name != "optimistic_adam"  # Deprecated for its v2.
}
CONTRIB = "acprop ademamix adopt cocob dadapt_adamw dog dowg momo momo_adam muon prodigy"
WRAPPERS = {name: getattr(contrib, name)(3e-2) for name in CONTRIB.split()} | {
    "clipped": optax.chain(optax.clip_by_global_norm(1.0), optax.clip(1.0), ADAM),
    "adaptive_clip": optax.chain(optax.zero_nans(), optax.adaptive_grad_clip(0.1), ADAM),
    "schedule": optax.adamw(SCHEDULE),
    "inject": optax.inject_hyperparams(optax.adam)(3e-2),
    "inject_schedule": optax.inject_hyperparams(optax.adamw)(SCHEDULE),
    "multi_steps": optax.MultiSteps(ADAM, 2),
    "partition": optax.partition({True: ADAM, False: optax.sgd(0.03)}, FIRST),
    "masked_decay": optax.adamw(3e-2, mask=FIRST),
    "ema": optax.chain(ADAM, optax.ema(0.5)),
    "adafactor_momentum": optax.adafactor(3e-2, momentum=0.9, min_dim_size_to_factor=2),
    "apply_if_finite": optax.apply_if_finite(ADAM, 3),
    "apply_every": optax.chain(ADAM, optax.apply_every(2)),
    "flatten": optax.flatten(ADAM),
    "lookahead": optax.lookahead(ADAM, 2, 0.5),
    "backtracking": optax.lbfgs(
        linesearch=optax.scale_by_backtracking_linesearch(30, decrease_factor=0.5)
    ),
    "plateau": optax.chain(ADAM, contrib.reduce_on_plateau()),
    "mechanize": contrib.mechanize(ADAM),
    "sam": optax.chain(optax.clip(5.0), contrib.sam(ADAM, optax.sgd(0.01))),
    "sam_opaque": contrib.sam(ADAM, optax.sgd(0.01), opaque_mode=True),
    "sophia": contrib.sophia(3e-2),
    "schedule_free": contrib.schedule_free_adamw(3e-2),
}
OPTIMIZERS = ALIASES | WRAPPERS
# What float64 refuses, and the optimizer that follows the message's advice.
FIXES = {
    "multi_steps": lambda: optax.MultiSteps(ADAM, 2, accumulator_dtype=jnp.float64),
    "adafactor_momentum": lambda: optax.adafactor(3e-2, momentum=0.9, dtype_momentum=jnp.float64),
}


def trainer_for(optimizer, preset="float32", **options):
    return train.Trainer(nn.Model(GRAPH, preset), "mse", optimizer, **options)


def assert_trains(trainer, steps=30):
    run = trainer.fit(data.from_arrays(X, Y).batch(16), steps, progress=False)
    assert run.history["loss"][-1] < 0.98 * run.history["loss"][0]
    trainer.validate(run.state)
    return run


def cases(names, presets, quick):
    """Every pair, of which the quick tests take those that `quick(number, name, preset)` picks."""
    return [
        pytest.param(name, preset, marks=() if quick(i, name, preset) else pytest.mark.slow)
        for i, name in enumerate(names)
        for preset in presets
    ]


def test_the_list_of_aliases_is_complete():
    assert {"adam", "lbfgs", "nadamw", "noisy_sgd", "polyak_sgd", "sm3", "yogi"} < ALIASES.keys()


@pytest.mark.parametrize(
    ("name", "preset"),
    cases(OPTIMIZERS, PRESETS, lambda i, name, preset: preset in ("float64", PRESETS[2 + i % 3])),
)
def test_an_optimizer_holds_the_policy_or_is_refused_with_a_fix(name, preset):
    trainer = trainer_for(OPTIMIZERS[name], preset)
    if preset == "float64" and name in FIXES:
        with pytest.raises(PrecisionError, match=r"(?s)dtype.*float64.*precision\.scope") as caught:
            trainer.init()
        assert len(str(caught.value).splitlines()) < 25
        with trainer.model.precision.scope():
            trainer = trainer_for(FIXES[name](), preset)
    # The audit validates the state, traces the whole step and proves it a fixed point.
    findings = trainer.audit(batch_size=16).findings
    # Sophia draws its exact +1 and -1 in float32.
    assert not findings or (name, preset) == ("sophia", "float64")


REAL = {
    ("adamw", "bfloat16"),
    ("noisy_sgd", "mixed_float16"),
    ("polyak_sgd", "mixed_float16"),
    ("lbfgs", "mixed_float16"),
    ("inject_schedule", "float64"),
    ("multi_steps", "mixed_bfloat16"),
}
COMMON = ["adamw", "sgd", "lbfgs", "noisy_sgd", "polyak_sgd"]
COMMON_WRAPPERS = "clipped inject_schedule multi_steps partition ema sam_opaque backtracking"


@pytest.mark.parametrize(
    ("name", "preset"),
    cases(ALIASES, PRESETS[:3], lambda *_: False)
    + cases(COMMON, PRESETS[3:], lambda i, *pair: pair in REAL)
    + cases(COMMON_WRAPPERS.split(), PRESETS, lambda i, *pair: pair in REAL),
)
def test_an_optimizer_trains(name, preset):
    with nn.Precision.of(preset).scope():
        optimizer = FIXES[name]() if preset == "float64" and name in FIXES else OPTIMIZERS[name]
    assert_trains(trainer_for(optimizer, preset))


def by_hand(optimizer, params, steps, fast=lambda params: params):
    def loss(p):
        hidden = X @ p["dense_0"]["kernel"] + p["dense_0"]["bias"]
        return jnp.mean((hidden @ p["dense_1"]["kernel"] + p["dense_1"]["bias"] - Y[:, None]) ** 2)

    def step(_, carry):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(fast(params)), state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(lambda p: jax.lax.fori_loop(0, steps, step, (p, optimizer.init(p))))(params)


def assert_close(found, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), found, expected)


def scaled_by_loss(required):
    """A transformation that takes the loss, and no other extra argument."""

    def needs(grads, state, params, *, value):
        return jax.tree.map(lambda grad: -0.1 * grad / value, grads), state

    def faulty(grads, state, params, value=None, **others):
        return needs(grads, state, params, value=1.0 if value is None else value + "a slip")

    return optax.GradientTransformationExtraArgs(lambda _: (), needs if required else faulty)


def test_an_optimizer_gets_just_the_extra_arguments_that_it_takes():
    model = nn.Model(nn.Input("x", (None, 1)) >> nn.Bias())
    trainer = train.Trainer(model, "mse", scaled_by_loss(required=True))
    state, _ = trainer.step(trainer.init(), (np.zeros((1, 1)), np.full((1, 1), 2.0)))
    assert state.weights.params["bias_0"]["bias"] == pytest.approx(0.1 * 4 / 4)
    with pytest.raises(ConfigError, match="update failed"):
        train.Trainer(model, "mse", scaled_by_loss(required=False)).init()
    with pytest.raises(ConfigError, match=r"within optax.chain, it needs \*\*extra_args"):
        train.Trainer(model, "mse", optax.chain(scaled_by_loss(required=True))).init()


def test_lookahead_matches_optax_on_its_pair_of_parameters():
    trainer = trainer_for(WRAPPERS["lookahead"])
    pair = optax.LookaheadParams.init_synced(trainer.model.init().params)
    expected, _ = by_hand(WRAPPERS["lookahead"], pair, 5, lambda pair: pair.fast)
    assert_close(assert_trains(trainer, 5).weights.params, expected.fast)


def test_a_schedule_free_run_gives_the_parameters_that_are_meant_for_evaluation():
    trainer = trainer_for(WRAPPERS["schedule_free"])
    params, state = by_hand(WRAPPERS["schedule_free"], trainer.model.init().params, 9)
    expected = contrib.schedule_free_eval_params(state, params)
    assert np.abs(expected["dense_1"]["bias"] - params["dense_1"]["bias"]).max() > 1e-3
    assert_close(assert_trains(trainer, 9).weights.params, expected)


def test_an_optimizer_that_differentiates_the_loss_gets_the_loss_scale():
    def descend(grads, state, params, *, value_fn, **_):
        return jax.tree.map(lambda g: -1e8 * g, jax.grad(value_fn)(params)), state

    # This gradient, 1e-9, is 0 in float16.
    model = nn.Model(nn.Input("x", (None, 1)) >> nn.Bias(), "mixed_float16")
    optimizer = optax.GradientTransformationExtraArgs(lambda params: (), descend)
    trainer = train.Trainer(model, lambda prediction, target: 1e-9 * prediction, optimizer)
    state, _ = trainer.step(trainer.init(), (np.zeros((1, 1)), np.zeros((1, 1))))
    assert state.weights.params["bias_0"]["bias"] == pytest.approx(-0.1, rel=0.01)


@pytest.mark.parametrize(
    ("refused", "options", "message", "fixed", "fixed_options"),
    [
        (optax.masked(ADAM, FIRST), {}, "dense_1.bias.*raise the loss", ADAM, {"frozen": "*_1"}),
        (
            optax.chain(optax.clip_by_global_norm(1.0), optax.masked(optax.sgd(0.1), FIRST)),
            {},
            "optax.partition",
            WRAPPERS["partition"],
            {},
        ),
        (
            optax.chain(optax.clip(1.0), WRAPPERS["lookahead"]),
            {},
            "outermost",
            optax.lookahead(optax.chain(optax.clip(1.0), ADAM), 2, 0.5),
            {},
        ),
        (
            contrib.dpsgd(0.1, 1.0, 1.0, key=0),
            {},
            "gradient for each example",
            optax.chain(optax.clip_by_global_norm(1.0), optax.noisy_sgd(0.1, key=0)),
            {},
        ),
        (optax.lbfgs(), {"accumulate": 2}, "accumulate=1", optax.lbfgs(), {}),
        (
            optax.adamw(0.1, mask=FIRST),
            {"frozen": "dense_0"},
            "without frozen layers",
            optax.adamw(0.1, mask={"dense_1": False}),
            {"frozen": "dense_0"},
        ),
        (optax.adam(0.1, mu_dtype=jnp.bfloat16), {}, "mu_dtype", optax.adam(0.1), {}),
    ],
    ids=["masked", "masked_chain", "lookahead", "dpsgd", "line_search", "mask", "mu_dtype"],
)
def test_a_refusal_names_a_fix_that_is_accepted(refused, options, message, fixed, fixed_options):
    with pytest.raises((ConfigError, PrecisionError), match=message):
        trainer_for(refused, **options).init()
    assert trainer_for(fixed, **fixed_options).audit().ok


def test_two_masks_that_cover_every_parameter_are_accepted():
    rest = jax.tree.map(lambda chosen: not chosen, FIRST)
    both = optax.chain(optax.masked(ADAM, FIRST), optax.masked(optax.sgd(0.1), rest))
    assert trainer_for(both).audit().ok


@pytest.mark.parametrize(("dtype", "reason"), [("float16", "underflow"), ("bfloat16", "0.999")])
def test_half_precision_moments_are_refused_with_the_reason(dtype, reason):
    for optimizer in (ADAM, WRAPPERS["inject"], WRAPPERS["flatten"]):
        with pytest.raises(PrecisionError, match=f"(?s){reason}.*optimizer='float32'.*SGD"):
            trainer_for(optimizer, nn.Precision(dtype, dtype, dtype, dtype)).init()
    assert trainer_for("sgd", nn.Precision(dtype, dtype, dtype, dtype)).audit().ok
    assert trainer_for(ADAM, nn.Precision(dtype, dtype, dtype, "float32")).audit().ok


def custom(init, update):
    return optax.GradientTransformation(init, lambda grads, state, params: update(grads, state))


def test_a_state_that_changes_dtype_is_refused_with_the_path_and_both_dtypes():
    drifting = custom(
        lambda _: {"count": jnp.zeros((), jnp.int32)}, lambda g, s: (g, {"count": s["count"] + 0.5})
    )
    with pytest.raises(PrecisionError, match=r"opt_state\.count +int32 +float32"):
        trainer_for(drifting).init()


def test_updates_of_a_narrower_dtype_or_another_shape_are_refused():
    def mapping(function):
        return custom(lambda _: (), lambda grads, state: (jax.tree.map(function, grads), state))

    with pytest.raises(PrecisionError, match=r"dense_0\.kernel +float64 +float32"):
        trainer_for(mapping(lambda g: -g.astype(jnp.float32)), "float64").init()
    with pytest.raises(ShapeError, match=r"dense_0\.kernel +\(4, 3\) +\(3,\)"):
        trainer_for(mapping(lambda g: -g.mean(0))).init()


def test_per_parameter_state_is_found_without_names_and_hyperparameters_are_not():
    def listed(params):
        return [jnp.zeros(p.shape, jnp.float32) for p in jax.tree.leaves(params)]

    with pytest.raises(PrecisionError, match="4 of 4 leaves"):
        trainer_for(custom(listed, lambda *same: same), "float64").init()
    # As many coefficients as the model has parameters.
    coefficients = custom(lambda _: jnp.ones(19, jnp.float32), lambda *same: same)
    assert trainer_for(coefficients, "float64").audit().ok
