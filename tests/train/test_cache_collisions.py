"""Two trainers that differ in one thing each give what they give with the program cache emptied."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from axonal import data, nn, train
from axonal.nn.execution import sharing

X = np.random.default_rng(0).normal(size=(8, 2))
GLOBAL = None
# JAX writes small arrays into a program's text, and may pass those over 1,024 bytes as arguments.
SIZES = 1, 7, 256, 257, 20_000, 300_000


def outcome(layer=None, loss="mse", optimizer=None, augment=None, classes=0, **options):
    """Everything that a small run computes: training, validation, weights and predictions."""
    node = nn.Input("x", (None, 2)) >> nn.Dense(2)
    model = nn.Model((layer(node) if layer else node) >> nn.Dense(classes or 1))
    rows = data.from_arrays(X, np.full(8, classes - 1) if classes else X.sum(1)).batch(4)
    trainer = train.Trainer(model, loss, optimizer or optax.sgd(0.01), **options)
    training = rows.augment(augment) if augment else rows
    run = trainer.fit(training, validation=rows, progress=False)
    arrays = [*jax.tree.leaves(run.weights), model.predict(run.weights, X)]
    return dict(run.history), [np.asarray(array).tobytes() for array in arrays]


def largest(values):
    """A traced number that depends on all of an array, which so cannot be folded away."""
    return lambda x: x * (0 * x.sum() + values).max()


def from_global(values):
    global GLOBAL
    GLOBAL = values
    return {"layer": nn.Lambda(lambda x: largest(GLOBAL)(x))}


def from_reference(values):
    reference = jax.new_ref(jnp.asarray(values))
    return {"metrics": [lambda p, y: p * reference[...].max()]}


def in_own_layer(values):
    class Scale(nn.Layer):
        def forward(self, scope, x):
            return largest(values)(x)

    return {"layer": Scale()}


def in_branch(values):
    scale = jax.jit(largest(jnp.asarray(values)))
    return {"layer": nn.Lambda(lambda x: jax.lax.cond(x.sum() < 1e9, scale, jnp.negative, x))}


def in_optimizer(values):
    step = jax.jit(largest(jnp.asarray(values)))
    scaled = optax.stateless(lambda grads, _: jax.tree.map(step, grads))
    return {"optimizer": optax.apply_if_finite(optax.chain(scaled, optax.sgd(0.01)), 1)}


def with_constant(values):
    dense = nn.Dense(2, kernel_init=0.5 / len(values), name="of_constant")
    return {"layer": lambda x: x * (nn.Constant(values[None]) >> dense), "frozen": "of_constant"}


def class_weights(values):
    classes = min(len(values) + 1, 400)
    weights = dict(enumerate([1.0, *values[-(classes - 1) :].tolist()]))
    return {"loss": "cross_entropy", "classes": classes, "class_weight": weights}


# Each makes a trainer's options from an array, whose last value is its largest.
PLACES = {
    "constant": with_constant,
    "class weights": class_weights,
    "closure of a loss": lambda v: {"loss": lambda p, y: largest(v)((p - y) ** 2)},
    "jitted loss": lambda v: {"loss": jax.jit(lambda p, y: largest(v)((p - y) ** 2))},
    "partial": lambda v: {"loss": functools.partial(lambda p, y, v: largest(v)(abs(p - y)), v=v)},
    "metric": lambda v: {"metrics": [lambda p, y: largest(v)(p)]},
    "global": from_global,
    "reference": from_reference,
    "own layer": in_own_layer,
    "branch": in_branch,
    "key": lambda v: {
        "layer": nn.Lambda(
            functools.partial(
                lambda x, key: x * jax.random.normal(key), key=jax.random.key(int(v[-1] * 100))
            )
        )
    },
    "augmentation": lambda v: {"augment": lambda key, x, y: (largest(v)(x), y)},
    "built-in augmentation": lambda v: {"augment": data.random_flip(0, float(v[-1] > 3))},
    "optimizer": in_optimizer,
    "schedule": lambda v: {"optimizer": optax.sgd(lambda step: largest(v)(0.01 + 0 * step))},
    "rate": lambda v: {"optimizer": optax.adam(float(v[-1]) / 100)},
    "option of a layer": lambda v: {"layer": nn.LeakyReLU(float(v[-1]))},
    "option of a loss": lambda v: {"loss": train.Huber(float(v[-1]) / 10)},
    "penalty": lambda v: {"penalties": [train.Penalty(l2=float(v[-1]))]},
}


QUICK = "constant", "jitted loss", "reference"


def pair(size):
    """Two arrays that differ in their last value alone."""
    rng = np.random.default_rng(size)
    first = rng.random(size, np.float32)
    second = first.copy()
    first[-1], second[-1] = rng.uniform(1, 2), rng.uniform(4, 5)
    return first, second


def cases():
    """Each place with an array of over 1,024 bytes, and with one of a size drawn at random."""
    rng = np.random.default_rng(0)
    for place in PLACES:
        yield pytest.param(place, 300, marks=() if place in QUICK else pytest.mark.slow)
        yield pytest.param(place, int(rng.choice(SIZES)), marks=pytest.mark.slow)


def alone(make, values):
    sharing.forget()
    return outcome(**make(values))


@pytest.mark.parametrize(("place", "size"), list(cases()))
def test_the_second_of_a_pair_does_not_get_the_program_of_the_first(place, size):
    make, (first, second) = PLACES[place], pair(size)
    before = alone(make, first)
    after_the_first = outcome(**make(second))
    assert after_the_first == alone(make, second) != before


@pytest.mark.slow
@pytest.mark.parametrize("place", ["constant", "closure of a loss"])
def test_an_array_that_is_changed_in_place_does_not_change_a_kept_program(place):
    make, (first, second) = PLACES[place], pair(20_000)
    room = np.empty(len(first) + 16, np.float32)
    values = room[-room.ctypes.data % 64 // 4 :][: len(first)]  # XLA copies what is not aligned.
    values[:] = first
    expected = alone(make, values)
    values[:] = second
    assert outcome(**make(values)) == outcome(**make(second)) != expected
    assert outcome(**make(first)) == expected


def test_class_weights_count_as_they_were_when_the_trainer_was_made():
    model = nn.Model(nn.Input("x", (None, 2)) >> nn.Dense(2))
    rows, weights, trainers = data.from_arrays(X, np.arange(8) % 2).batch(8), {}, []
    for weights[0] in (2.0, 5.0):
        trainers.append(train.Trainer(model, "cross_entropy", class_weight=weights))
    first, second = (trainer.fit(rows, progress=False).history["loss"] for trainer in trainers)
    assert first != second


def test_one_trainer_follows_a_value_that_changes_between_its_calls():
    settings = {"loss": 1.0}
    model = nn.Model(nn.Input("x", (None, 2)) >> nn.Dense(1, kernel_init="zeros"))
    trainer = train.Trainer(model, lambda p, y, s=settings: s["loss"] * (p - y) ** 2, optax.sgd(0))
    rows = data.from_arrays(X, np.ones(8)).batch(8)
    shift = {"by": 0.0}
    shifted = rows.augment(lambda key, x, y: (x, y + shift["by"]))
    for settings["loss"], shift["by"] in [(1.0, 0.0), (3.0, 0.0), (3.0, 1.0)]:
        expected = settings["loss"] * (1 + shift["by"]) ** 2
        assert trainer.fit(shifted, progress=False).history["loss"] == [expected]
    for settings["loss"] in (3.0, 5.0):
        assert trainer.evaluate(model.init(), rows)["loss"] == settings["loss"]
