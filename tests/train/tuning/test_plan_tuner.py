import dataclasses

import jax
import numpy as np
import optax
import pytest

from axonal import ConfigError, data, nn, train
from axonal.train.trainer import runner_of
from axonal.train.tuning import plan_tuner


def small_trainer(**options):
    graph = nn.Input("x", (None, 3)) >> nn.Dense(4) >> nn.GELU() >> nn.Dense(3)
    return train.Trainer(nn.Model(graph), "cross_entropy", **options)


def test_wrong_and_failing_candidates_are_reported_and_never_chosen(add_kernel, capsys):
    def broken(site):
        raise RuntimeError("no such instruction")

    def wrong_gradient(site):
        y = site.layer.forward(site.scope, *site.inputs)
        return 2 * y - jax.lax.stop_gradient(y)

    add_kernel(wrong_gradient, nn.GELU)
    add_kernel(broken, nn.Dense)
    candidates = [nn.Plan(fast="gelu_0"), nn.Plan(fast="dense_0")]
    assert train.tune(small_trainer(), 8, candidates=candidates) == nn.Plan()
    table = " ".join(capsys.readouterr().out.split())
    assert "candidate 0 rejected: its gradient differs" in table
    assert "candidate 1 failed:" in table
    assert "no such instruction" in table


@pytest.mark.slow
def test_a_model_with_a_scatter_is_tuned_on_valid_indices_within_the_budget(capsys):
    base, updates = nn.Input("base", (None, 6, 2)), nn.Input("updates", (None, 4, 2))
    where = nn.Input("where", (None, 4), "uint16")
    x = nn.Scatter(mode="overwrite")(base, where, updates >> nn.Dense(2))
    trainer = train.Trainer(nn.Model(x >> nn.Flatten() >> nn.Standardize() >> nn.Dense(1)), "mse")
    plan = train.tune(trainer, 8, seconds=0)
    table = " ".join(capsys.readouterr().out.split())
    assert plan in (nn.Plan(), nn.Plan(fast="*"))
    assert "tiles of 4 not tried: out of time" in table
    assert "failed" not in table
    assert "rejected" not in table
    run = dataclasses.replace(trainer, plan=plan).fit([trainer.sample_batch(8)], progress=False)
    assert np.isfinite(run.history["loss"][0])


@pytest.mark.parametrize(("seconds", "is_adopted"), [(0.9, True), (0.99, False), (1.1, False)])
def test_a_plan_is_adopted_if_it_is_clearly_faster(seconds, is_adopted, monkeypatch):
    candidate = nn.Plan(tile=4)

    def time(bench, trainer):
        return seconds if trainer.plan == candidate else 1.0

    monkeypatch.setattr(plan_tuner._Bench, "_time", time)
    chosen = train.tune(small_trainer(), 8, seconds=600, candidates=[candidate])
    assert chosen == (candidate if is_adopted else nn.Plan())


@pytest.mark.slow
def test_the_search_tries_tiles_kernels_unrolling_and_rematerialisation(capsys, monkeypatch):
    # The search follows the winner, so real timings would change which plans it meets.
    monkeypatch.setattr(plan_tuner._Bench, "_time", lambda bench, trainer: 1e-3)
    graph = nn.Input("x", (None, 5, 2)) >> nn.LSTM(3) >> nn.Dropout(0.2) >> nn.Dense(1)
    train.tune(train.Trainer(nn.Model(graph), "mse"), 4, seconds=600)
    table = capsys.readouterr().out
    for label in ("tiles of 2", " LSTM", " Dense", "unroll 4", "rematerialise", "best"):
        assert label in table
    assert not any(word in table for word in ("failed", "rejected", "not tried"))


@pytest.mark.parametrize("plan", [None, nn.Plan(fast="*", tile=3, remat=True)])
def test_a_plan_trains_to_the_same_weights_as_the_reference(plan):
    graph = nn.Input("x", (None, 6, 6, 2)) >> nn.Conv(3, 3) >> nn.ReLU() >> nn.MaxPool(2)
    model = nn.Model(graph >> nn.Flatten() >> nn.Dropout(0.3) >> nn.Dense(3), "float64")
    reference = train.Trainer(model, "cross_entropy", optax.sgd(0.1), ["accuracy"], plan=nn.Plan())
    dataset = data.from_arrays(*reference.sample_batch(19)).shuffle(0).batch(8)
    expected = reference.fit(dataset, 2, progress=False)
    found = dataclasses.replace(reference, plan=plan).fit(dataset, 2, progress=False)
    assert found.history["loss"] == pytest.approx(expected.history["loss"], rel=1e-12)
    assert found.history["accuracy"] == expected.history["accuracy"]
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, 1e-9), found.weights, expected.weights
    )


@pytest.mark.parametrize("channels", [2, 40], ids=["patches", "direct"])
def test_a_tiled_convolution_trains_in_a_device_loop_as_the_reference_does(channels):
    graph = nn.Input("x", (None, 12, channels)) >> nn.Conv(4, 5, padding="causal") >> nn.Tanh()
    model = nn.Model(graph >> nn.Flatten() >> nn.Dense(1))
    runs = []
    for plan in nn.Plan(), nn.Plan(fast="*", tile=2):
        trainer = train.Trainer(model, "mse", optax.sgd(0.05), plan=plan)
        dataset = data.from_arrays(*trainer.sample_batch(12)).batch(4)
        runs.append(trainer.fit(dataset, progress=False))
        (loop,) = runner_of(trainer).training._compiled.values()
        assert loop.loops == bool(plan.fast)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), *(r.weights for r in runs)
    )


@pytest.mark.parametrize("plan", [None, nn.Plan(remat=True), nn.Plan(fast="*", tile=2)])
def test_a_loop_small_enough_for_xla_to_make_one_kernel_of_it_compiles(plan):
    model = nn.Model(nn.Input("x", (None, 4)) >> nn.Dense(1, use_bias=False))
    x, y = np.arange(32, dtype="float32").reshape(8, 4) / 32, np.ones((8, 1), "float32")
    trainer = train.Trainer(model, "mse", optax.sgd(0.1), plan=plan)
    weights = model.init(0)
    (before,) = jax.tree.leaves(jax.tree.map(np.float64, weights.params))
    run = trainer.fit(data.from_arrays(x, y).batch(8), weights=weights, progress=False)
    (after,) = jax.tree.leaves(run.weights.params)
    np.testing.assert_allclose(after, before - 0.1 * x.T @ (x @ before - y) / 4, atol=1e-6)


def test_a_plan_that_cannot_apply_is_refused_with_the_trainer():
    with pytest.raises(ConfigError, match="Did you mean 'dense_0'"):
        small_trainer(plan=nn.Plan(fast="dence_0"))
    model = nn.Model(nn.Input("x", (None, 3)) >> nn.BatchNorm())
    with pytest.raises(ConfigError, match="mixes rows"):
        train.Trainer(model, "mse", plan=nn.Plan(tile=2))
