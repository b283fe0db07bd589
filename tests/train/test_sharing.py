"""Equal models and trainers compile once, and those that differ never take each other's program."""

import gc
import os
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.metrics import roc_auc_score

from axonal import data, nn, train
from axonal.nn.execution import sharing
from axonal.train import totals
from axonal.train.loop import capacity
from axonal.train.trainer import program_of

X = np.random.default_rng(0).normal(size=(300, 2))
Y = X @ [1.0, -2.0]


def linear(*layers):
    node = nn.Input("x", (None, 2))
    for layer in layers:
        node >>= layer
    return nn.Model(node >> nn.Dense(1, use_bias=False, kernel_init="zeros"))


def kernel(trainer, rows=40, **options):
    dataset = data.from_arrays(X[:rows], Y[:rows]).batch(8)
    run = trainer.fit(dataset, progress=False, **options)
    return np.ravel(run.weights.params["dense_0"]["kernel"])


def by_hand(rate, rows=40, decay=0.0, scale=1.0, size=8):
    w = np.zeros(2)
    for first in range(0, rows, size):
        x, y = X[:rows][first : first + size] * scale, Y[:rows][first : first + size]
        w -= rate * (2 * (x @ w - y) @ x / len(x) + decay * w)
    return w


def decayed(rate, decay):
    return optax.chain(optax.add_decayed_weights(decay), optax.sgd(rate))


def test_other_rows_rates_and_decays_compile_nothing(compilations):
    def job(rows, rate, decay):
        trainer = train.Trainer(linear(), "mse", decayed(rate, decay), ["mae"])
        found = kernel(trainer, rows, validation=data.from_arrays(X[:rows], Y[:rows]).batch(16))
        np.testing.assert_allclose(found, by_hand(rate, rows, decay), atol=1e-5)
        trainer.model.predict(trainer.model.init(), X[:5])

    job(40, 0.1, 0.01)
    with compilations() as names:
        job(39, 0.1, 0.01)
        job(300, 0.03, 0.5)
        job(17, 0.2, 0.2)
    assert names == []


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (lambda rate: optax.sgd(optax.linear_schedule(rate, rate, int(9 / rate))), {}),
        (optax.inject_hyperparams(optax.sgd), {}),
        (lambda rate: optax.sgd(jnp.float32(rate)), {}),
        (optax.sgd, {"accumulate": 2}),
    ],
)
def test_a_rate_is_an_argument_in_any_form(optimizer, options, compilations):
    first, second = (train.Trainer(linear(), "mse", optimizer(r), **options) for r in (0.1, 0.2))
    kernel(first)
    with compilations() as names:
        found = kernel(second)
    assert names == []
    size = 8 * options.get("accumulate", 1)
    np.testing.assert_allclose(found, by_hand(0.2, size=size), atol=1e-5)


def test_a_users_function_shares_only_what_it_really_computes(compilations):
    setting = {"scale": 1.0}
    layer = nn.Lambda(lambda x: x * setting["scale"])
    kernel(train.Trainer(linear(layer), "mse", optax.sgd(0.1)))
    with compilations() as names:
        kernel(train.Trainer(linear(layer), "mse", optax.sgd(0.2)))
    assert names == []
    setting["scale"] = 0.5
    found = kernel(train.Trainer(linear(layer), "mse", optax.sgd(0.1)))
    np.testing.assert_allclose(found, by_hand(0.1, scale=0.5), atol=1e-5)


def test_each_trainer_calls_its_own_callback():
    def trainer(seen):
        def loss(prediction, target):
            jax.debug.callback(lambda: seen.append(1))
            return (prediction - target) ** 2

        return train.Trainer(linear(), loss, optax.sgd(0.1))

    first, second = [], []
    kernel(trainer(first))
    kernel(trainer(second))
    jax.effects_barrier()
    assert len(first) == len(second) >= 5


def test_whatever_changes_the_step_changes_its_key():
    def key(layer=None, loss="mse", optimizer="adam", precision="float32", **options):
        x = nn.Input("x", (None, 2))
        hidden = x >> nn.Dense(2, name="first")
        node = layer(x, hidden) if callable(layer) else hidden
        model = nn.Model(node >> nn.Dense(2), precision)
        return program_of(train.Trainer(model, loss, optimizer, **options)).key(trains=True)

    keys = [
        key(),
        key(lambda x, h: h - x),
        key(lambda x, h: x - h),
        key(lambda x, h: h * 2),
        key(lambda x, h: h * 3),
        key(lambda x, h: h + nn.Constant([[0.0, 1.0]])),
        key(lambda x, h: h + nn.Constant([[0.0, 2.0]])),
        key(lambda x, h: h >> nn.Dropout(0.1)),
        key(lambda x, h: h >> nn.Dropout(0.2)),
        key(loss=train.Huber(1.0)),
        key(loss=train.Huber(2.0)),
        key(loss="cross_entropy", class_weight={0: 2.0}),
        key(loss="cross_entropy", class_weight={0: 3.0}),
        key(optimizer="nadam"),
        key(precision="mixed_bfloat16"),
        key(metrics=["mae"]),
        key(frozen="first"),
        key(frozen="first/bias"),
        key(trainable="*/bias"),
        key(inference="first"),
        key(logs="gradient_norm"),
        key(logs="learning_rate"),
        key(accumulate=2),
        key(penalties=[train.Penalty(l2=0.1)]),
        key(penalties=[train.Penalty(l2=0.2)]),
        key(plan=nn.Plan()),
        key(deterministic=True),
    ]
    assert None not in keys
    assert len(set(keys)) == len(keys)
    assert key() == keys[0]


def test_other_settings_of_jax_share_nothing():
    key = sharing.Key("program", 1)
    with jax.default_matmul_precision("bfloat16"):
        sharing.shared(key, lambda: "narrow")
    assert sharing.shared(key, lambda: "plain") == "plain"


@pytest.mark.parametrize(
    ("count", "size"), [(sharing.MOST_PROGRAMS, 1), (4, sharing.MOST_BYTES // 4)]
)
def test_what_is_kept_is_bounded_and_the_least_recently_used_goes(count, size):
    class Program:
        pass

    def get(name):
        return weakref.ref(sharing.shared(sharing.Key(name, size), Program))

    sharing.forget()
    kept = [get(name) for name in range(count)]
    assert get(0)() is kept[0]()
    get("one more")
    gc.collect()
    assert [name for name, program in enumerate(kept) if program() is None] == [1]


def test_an_epoch_of_several_chunks_is_the_same_and_resumes_in_any(monkeypatch):
    monkeypatch.setattr(capacity, "chunk_steps", lambda size: 4)
    trainer, states = train.Trainer(linear(), "mse", optax.sgd(0.02)), []
    keep = train.on("step", lambda event: states.append(event.state), every_steps=3)
    expected = by_hand(0.02, 101)
    np.testing.assert_allclose(kernel(trainer, 101, handlers=[keep]), expected, atol=1e-5)
    assert len(states) == 4
    for state in states:
        np.testing.assert_allclose(kernel(trainer, 101, state=state), expected, atol=1e-5)


def test_an_area_is_exact_over_more_samples_than_a_call_holds(monkeypatch):
    monkeypatch.setattr(totals, "_SAMPLES_AT_ONCE", 24)
    monkeypatch.setattr(capacity, "chunk_steps", lambda size: 7)
    model, y = nn.Model(nn.Input("x", (None, 2)) >> nn.Dense(1)), X[:, 0] > 0
    trainer, weights = (
        train.Trainer(model, "binary_cross_entropy", metrics=["roc_auc"]),
        model.init(),
    )
    found = trainer.evaluate(weights, data.from_arrays(X, y).batch(8))["roc_auc"]
    assert found == pytest.approx(roc_auc_score(y, model.predict(weights, X)), abs=1e-9)


CACHED = """
import sys, jax, numpy as np, axonal
from axonal import data, nn, train
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
if sys.argv[1:]:
    axonal.compilation_cache(sys.argv[1])
trainer = train.Trainer(nn.Model(nn.Input("x", (None, 2)) >> nn.Dense(1)), "mse")
run = trainer.fit(data.from_arrays(np.ones((4, 2)), np.ones(4)).batch(2), progress=False)
print(events.count("cache_hits"), events.count("cache_misses"), run.history["loss"][0])
"""


@pytest.mark.slow
def test_the_persistent_cache_serves_a_later_process_when_asked_for(tmp_path):
    def run(*folder):
        command = [sys.executable, "-c", CACHED, *folder]
        return subprocess.check_output(command, cwd=tmp_path, text=True).split()

    without, first, second = run(), run("cache"), run("cache")
    assert without[:2] == ["0", "0"]
    assert (first[0], second[1], second[0]) == ("0", "0", first[1]) != ("0", "0", "0")
    assert without[2] == first[2] == second[2]
    assert os.stat(tmp_path / "cache").st_mode & 0o777 == 0o700
