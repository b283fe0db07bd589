"""The loop of an accelerator: it never waits for the host, and loses nothing by that."""

import re
import signal

import jax
import numpy as np
import optax
import pytest

from axonal import DivergenceError, data, nn, train
from axonal.nn.execution import xla
from axonal.train.loop.compiled_loop import BLOCK_STEPS, CompiledLoop
from axonal.train.trainer import runner_of

X = np.random.default_rng(0).uniform(1, 2, (400, 2))
Y = X @ [1.0, -2.0]


def linear(**options):
    logs = nn.Input("x", (None, 2)) >> nn.Lambda(jax.numpy.log, name="culprit")
    model = nn.Model(logs >> nn.Dense(1, use_bias=False, kernel_init="zeros"))
    return train.Trainer(model, "mse", optax.sgd(0.1), **options)


def by_hand(steps):
    w = np.zeros(2)
    for x, y in list(zip(np.log(X).reshape(-1, 2, 2), Y.reshape(-1, 2), strict=True))[:steps]:
        w -= 0.1 * (x @ w - y) @ x
    return w


def kernel(weights):
    return np.ravel(weights.params["dense_0"]["kernel"])


def batches(x=X):
    return data.from_arrays(x, Y).batch(2)


def test_every_loop_has_a_known_length_and_a_handler_sees_its_step():
    trainer, seen = linear(), {}
    watch = train.on("step", lambda e: seen.update({e.step: kernel(e.weights)}), every_steps=70)
    run = trainer.fit(batches(), handlers=[watch], progress=False)
    for step, found in (seen | {200: kernel(run.weights)}).items():
        np.testing.assert_allclose(found, by_hand(step), atol=1e-5)
    assert list(seen) == [70, 140]
    (loop,) = runner_of(trainer).training._compiled.values()
    assert " while(" not in loop.function.as_text()
    (line,) = (line for line in loop.block.as_text().splitlines() if " while(" in line)
    assert re.search(rf'known_trip_count":{{"n":"{BLOCK_STEPS}"', line)


def test_the_next_call_is_sent_before_the_last_is_read(monkeypatch):
    order = []
    for name in ("send", "receive"):
        method = getattr(CompiledLoop, name)
        monkeypatch.setattr(
            CompiledLoop, name, lambda *a, m=method: order.append(m.__name__) or m(*a)
        )
    monkeypatch.setattr("axonal.train.loop.rewind._PATIENCE", 1e12)
    monkeypatch.setattr("axonal.train.devices.host_batches.CHUNK_STEPS", 1)
    linear().fit(data.from_generator(lambda: [(X[:2], Y[:2])] * 3), progress=False)
    assert order == ["send", "send", "receive", "send", "receive", "receive"]


@pytest.mark.parametrize("step", [0, 77, 199])
def test_a_failure_sticks_while_the_steps_go_on(step):
    x = X.copy()
    x[2 * step] = -1
    with pytest.raises(DivergenceError) as caught:
        linear().fit(batches(x), 2, progress=False)
    assert (caught.value.step, caught.value.layer) == (step, "culprit")
    np.testing.assert_allclose(kernel(caught.value.state.weights), by_hand(step), atol=1e-5)


def test_an_interrupt_keeps_the_steps_that_were_under_way(monkeypatch):
    send = CompiledLoop.send

    def interrupted(loop, state, totals, chunk, start, stop):
        if start:
            signal.raise_signal(signal.SIGINT)
        return send(loop, state, totals, chunk, start, stop)

    monkeypatch.setattr(CompiledLoop, "send", interrupted)
    with pytest.raises(KeyboardInterrupt):
        linear().fit(batches(), progress=False)
    run = train.interrupted_run()
    assert int(run.state.step) == int(run.state.batch) > 1
    np.testing.assert_allclose(kernel(run.weights), by_hand(int(run.state.step)), atol=1e-5)


def test_a_deterministic_run_and_its_resume_repeat_bit_for_bit(tmp_path):
    ids = np.random.default_rng(0).integers(0, 5, (160, 8))
    x = nn.Input("ids", (None, 8), "int32") >> nn.Embedding(5, 16) >> nn.Dropout(0.1)
    x = x >> nn.Conv(16, 3) >> nn.MultiHeadAttention(2) >> nn.GlobalAveragePool() >> nn.Dense(5)
    model, dataset = nn.Model(x, "mixed_bfloat16"), data.from_arrays(ids, ids[:, 0]).batch(4)

    def fit(*handlers, **options):
        trainer = train.Trainer(model, "cross_entropy", deterministic=True)
        return trainer.fit(dataset, 2, handlers=handlers, progress=False, **options)

    fit(train.on("step", lambda e: e.stop_run(resumable=True), every_steps=37), resume=tmp_path)
    resumed, whole = fit(resume=tmp_path), fit()
    jax.tree.map(np.testing.assert_array_equal, resumed.state, whole.state)
    assert resumed.history == whole.history


def test_xla_knows_the_options_that_make_a_gpu_repeat():
    lowered = jax.jit(jax.numpy.sum).trace(np.ones(3))
    options = xla.compiler_options(lowered.jaxpr.jaxpr, "gpu", deterministic=True)
    assert options["xla_gpu_exclude_nondeterministic_ops"]
    assert lowered.lower().compile(options)(np.ones(3)) == 3
    assert xla.compiler_options(lowered.jaxpr.jaxpr, "gpu") == {}


def test_float32_products_keep_every_digit():
    model = nn.Model(nn.Input("x", (None, 256)) >> nn.Dense(256, name="d"))
    weights, x = model.init(), model.sample_inputs(256)
    expected = x.astype(np.float64) @ np.asarray(weights.params["d"]["kernel"])
    np.testing.assert_allclose(model.predict(weights, x), expected, atol=1e-5)  # TF32 gives 1e-3.
