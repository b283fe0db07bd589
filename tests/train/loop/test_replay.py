"""The search for a diverged step, where the data was not kept or the replay differs."""

import itertools

import jax
import numpy as np
import pytest

from axonal import DivergenceError, data, nn, train
from axonal.train.devices import host_batches
from axonal.train.loop import rewind

X = np.random.default_rng(0).uniform(1, 2, (10, 2, 2))


@pytest.fixture
def copies(monkeypatch):
    """Every batch is too large to keep, and a copy too slow to repeat. Gives the copies made."""
    made, renew = [], rewind.Rewind.renew
    monkeypatch.setattr(rewind, "_KEPT_BYTES", 0)
    monkeypatch.setattr(rewind, "_PATIENCE", 1e12)
    monkeypatch.setattr(host_batches, "CHUNK_STEPS", 1)
    monkeypatch.setattr(rewind.Rewind, "renew", lambda *a: made.append(1) or renew(*a))
    return made


def trainer(function=jax.numpy.log, **options):
    graph = nn.Input("x", (None, 2)) >> nn.Lambda(function, name="culprit") >> nn.Dense(1)
    return train.Trainer(nn.Model(graph), "mse", **options)


def stream(*epochs):
    """Gives these batches in turn on each pass."""
    passes = iter(epochs)

    def batches():
        yield from ((x, np.ones(2)) for x in next(passes))

    return data.from_generator(batches)


def spoilt(step):
    return np.where(np.arange(10)[:, None, None] == step, -1, X)


def diverge(trainer, dataset, **options):
    with pytest.raises(DivergenceError) as caught:
        trainer.fit(dataset, 3, progress=False, **options)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(caught.value.state))
    return caught.value


@pytest.mark.parametrize("handler_steers", [False, True])
def test_one_copy_serves_a_run_whose_batches_are_read_again(copies, handler_steers):
    halve = train.on(
        "step",
        lambda e: e.replace_state(e.state.replace(lr_scale=e.state.lr_scale / 2)),
        every_steps=4,
    )
    own, handlers = trainer(accumulate=3), [halve] * handler_steers
    error = diverge(own, stream(X, spoilt(7), X, X), handlers=handlers)
    assert (error.step, error.layer, len(copies)) == (17, "culprit", 1)
    pause = train.on("step", lambda event: event.stop_run(resumable=True), every_steps=17)
    expected = own.fit(stream(X, X), 2, handlers=[*handlers, pause], progress=False)
    jax.tree.map(np.testing.assert_array_equal, error.state, expected.state)


@pytest.mark.parametrize(
    ("again", "caveat"),
    [([X[::-1]], "may differ"), ([X[:2]], "lacks 4 steps"), ([], "lacks 6 steps")],
)
def test_the_bad_batch_is_found_though_the_source_gives_others(copies, again, caveat):
    error = diverge(trainer(), stream(spoilt(7), *again))
    assert (error.step, int(error.state.step), error.layer) == (7, 7, "culprit")
    assert caveat in str(error)


def test_a_replay_that_fails_sooner_gives_a_finite_state(copies):
    assert diverge(trainer(), stream(spoilt(7), spoilt(2), spoilt(2))).step == 2


def test_a_failure_that_does_not_repeat_is_told_as_such(copies):
    calls = itertools.count()

    def flaky(x):
        def on_host(x):
            return np.full_like(x, np.nan) if next(calls) == 5 else x

        return jax.pure_callback(on_host, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    error = diverge(trainer(flaky), stream(X, X))
    assert (error.step, error.layer) == (5, None)
    assert "deterministic=True" in str(error)
