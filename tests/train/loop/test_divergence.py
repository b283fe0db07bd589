"""A run that stops being finite says where, and gives back its last good state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from axonal import DivergenceError, data, nn, train
from axonal.train.step import update

X = np.random.default_rng(0).uniform(1, 2, (200, 2))
BAD_STEP = 77


def with_bad_row(value):
    x = X.copy()
    x[2 * BAD_STEP + 1] = value
    return x


def trainer_with(fn, loss="mse", optimizer="adam", precision="float32", **options):
    hidden = nn.Input("x", (None, 2)) >> nn.PReLU() >> nn.Lambda(fn, name="culprit")
    return train.Trainer(nn.Model(hidden >> nn.Dense(1), precision), loss, optimizer, **options)


def batches(x):
    return data.from_arrays(x, np.ones(len(x))).batch(2)


def diverge(trainer, dataset, **options):
    with pytest.raises(DivergenceError) as caught:
        trainer.fit(dataset, 2, progress=False, **options)
    error = caught.value
    assert len(str(error).splitlines()) < 25
    assert f"step {error.step}" in str(error)
    assert error.state.step == error.step
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(error.state))
    return error


LOG = trainer_with(jnp.log)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_bad_value_names_its_step_and_layer_and_keeps_the_state_before_it(streamed):
    def dataset(x):
        return batches(x).map(lambda batch: batch) if streamed else batches(x)

    error = diverge(LOG, dataset(with_bad_row(-1)))
    assert (error.step, error.layer) == (BAD_STEP, "culprit")
    assert "non-finite value" in str(error)

    # Going on from there with sound data ends where a run on sound data does.
    resumed = LOG.fit(dataset(X), state=error.state, progress=False)
    expected = LOG.fit(dataset(X), progress=False)
    jax.tree.map(np.testing.assert_array_equal, resumed.state, expected.state)


@pytest.mark.parametrize("accumulate", [1, 4])
def test_a_bad_gradient_under_a_finite_loss_names_its_layer(accumulate):
    error = diverge(trainer_with(jnp.sqrt, accumulate=accumulate), batches(with_bad_row(0)))
    assert (error.step, error.layer) == (BAD_STEP, "culprit")
    assert "non-finite gradient" in str(error)


def test_a_step_that_runs_outside_a_device_loop_is_found_as_exactly():
    graph = nn.Input("x", (None, 2)) >> nn.Lambda(jnp.log, name="culprit") >> nn.Reshape((2, 1))
    graph = graph >> nn.ConvTranspose(1, 2) >> nn.Flatten() >> nn.Dense(1)
    error = diverge(train.Trainer(nn.Model(graph), "mse"), batches(with_bad_row(-1)))
    assert (error.step, error.layer) == (BAD_STEP, "culprit")


@pytest.mark.parametrize("size", [3, 20_000])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_bad_value_in_a_leaf_of_any_size_makes_a_state_unsound(size, dtype):
    state, is_sound = LOG.init(), jax.jit(update.is_sound)
    for value in (3e38, np.inf, -np.inf, np.nan):
        leaf = np.full(size, 3e38, np.float32)
        leaf[-1] = value
        found = is_sound(state.replace(opt_state=[leaf.astype(dtype)]))
        assert found == np.isfinite(value)


def test_a_bad_loss_blames_no_layer():
    trainer = trainer_with(jnp.abs, lambda prediction, target: jnp.exp(prediction**2 / 100))
    error = diverge(trainer, batches(with_bad_row([1e4, 0])))
    assert (error.step, error.layer) == (BAD_STEP, None)
    assert "the loss is not" in str(error)


def test_a_bad_update_blames_the_optimizer_even_in_the_last_step():
    optimizer = optax.sgd(lambda count: jnp.where(count == 199, jnp.inf, 1e-3))
    error = diverge(trainer_with(jnp.abs, optimizer=optimizer), batches(X))
    assert (error.step, error.layer) == (199, None)
    assert "update is not" in str(error)


def test_a_bad_update_from_an_epochs_last_short_group_is_caught():
    trainer = trainer_with(jnp.abs, optimizer=optax.sgd(np.inf), accumulate=4)
    error = diverge(trainer, batches(X[:6]))
    assert (error.step, error.state.batch, error.state.accumulator.batches) == (3, 3, 3)


def test_an_infinite_moment_does_not_stop_a_parameter_in_silence():
    # The gradient is finite and its square is not, so Adam's updates would be 0 from here on.
    error = diverge(trainer_with(jnp.abs, "mae"), batches(with_bad_row([1e25, 0])))
    assert error.step == BAD_STEP
    assert "clip the gradients" in str(error)


def test_a_float16_overflow_advises_a_pin_that_works():
    graph = nn.Input("x", (None, 2)) >> nn.Dense(1, kernel_init="ones") >> nn.LayerNorm()
    model, dataset = nn.Model(graph, "mixed_float16"), batches(with_bad_row(6e4))
    error = diverge(train.Trainer(model, "mse"), dataset)
    assert (error.step, error.layer) == (BAD_STEP, "dense_0")
    assert "precision.pin('dense_0')" in str(error)
    pinned = train.Trainer(model.with_precision(model.precision.pin("dense_0")), "mse")
    assert pinned.fit(dataset, progress=False).state.step == 100


def test_eager_training_shows_a_layer_its_values_once_a_step_and_agrees_with_compiled():
    seen = []

    def spy(x):
        if not isinstance(x, jax.core.Tracer):
            seen.append(np.asarray(x))
        return x

    trainer = trainer_with(spy, optimizer="sgd")
    eager = trainer.fit(batches(X[:6]), mode="eager", progress=False)
    np.testing.assert_allclose(np.concatenate(seen), X[:6], rtol=1e-6)
    compiled = trainer.fit(batches(X[:6]), progress=False)
    assert len(seen) == 3
    for a, b in zip(*map(jax.tree.leaves, (eager.state, compiled.state)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5)


def test_the_advice_fits_a_formula_without_a_value_or_a_derivative():
    for fn, advice in [
        (lambda x: x / (x - x), "division by 0"),
        (lambda x: x + jnp.linalg.norm(0 * x, axis=1, keepdims=True), "no derivative"),
    ]:
        message = str(diverge(trainer_with(fn), batches(-X)))
        assert advice in message
        assert "learning rate" not in message
