"""One tiny run that the tests share, since a trainer keeps what it has compiled."""

import jax
import numpy as np
import optax
import pytest

from axonal import data, nn, train


def build(precision="float32", units=4, optimizer=None, **options):
    graph = nn.Input("x", (None, 3)) >> nn.Dense(units) >> nn.BatchNorm() >> nn.Dropout(0.25)
    model = nn.Model(graph >> nn.Dense(1), precision=precision)
    optimizer = optimizer or optax.adam(optax.cosine_decay_schedule(0.05, 40))
    return train.Trainer(model, "mse", optimizer, ["mae"], deterministic=True, **options)


@pytest.fixture(scope="session")
def make_trainer():
    return build


@pytest.fixture(scope="session")
def trainer():
    return build()


@pytest.fixture(scope="session")
def examples():
    x = np.random.default_rng(0).normal(size=(20, 3))
    return data.from_arrays(x, x @ [1.0, -2.0, 0.5])


@pytest.fixture(scope="session")
def fit(trainer, examples):
    """Trains with five steps an epoch, with dropout, shuffling, a schedule and validation."""

    def fit(epochs, *handlers, trainer=trainer, dataset=None, **options):
        options = {"validation": examples.batch(4), "progress": False} | options
        dataset = dataset or examples.shuffle(1).batch(4)
        return trainer.fit(dataset, epochs, handlers=handlers, **options)

    return fit


@pytest.fixture(scope="session")
def bits():
    """The exact contents of a tree of arrays, or of a run with its history."""

    def bits(tree):
        if isinstance(tree, train.Run):
            return bits(tree.state), repr(tree.history), repr(tree.history.by_step)
        leaves = jax.tree.leaves(tree)
        plain = (jax.random.key_data(x) if "key" in str(x.dtype) else x for x in leaves)
        return [(x.dtype, x.shape, np.asarray(x).tobytes()) for x in plain]

    return bits


@pytest.fixture(scope="session")
def pause():
    """A handler that ends the call after a step, in a way that resuming goes on from."""
    return lambda step: train.on("step", lambda e: e.stop_run(resumable=True), every_steps=step)


@pytest.fixture(scope="session")
def scripted():
    """A handler that logs these values as `score_loss`, one after each epoch."""
    return lambda *values: train.on(
        "epoch_end", lambda event: event.log(score_loss=values[event.epoch - 1]), adds="score_loss"
    )
