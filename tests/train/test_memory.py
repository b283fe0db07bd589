"""What a run keeps on its device, and what it says when that is too much."""

import re

import jax
import numpy as np
import pytest

from axonal import DeviceError, data, nn, train
from axonal.core.hardware import memory
from axonal.train.checkpoints import arrays
from axonal.train.loop import capacity
from axonal.train.loop.compiled_loop import CompiledLoop


def copies_on_device(shape):
    """A handler, and the numbers of arrays of a shape that it finds."""
    found = []
    return lambda _: found.append(sum(x.shape == shape for x in jax.live_arrays())), found


def copies_of(rows):
    """The same for arrays that begin with these rows, as data on a device has spare ones."""
    found = []

    def holds(x):
        fits = x.shape[1:] == rows.shape[1:] and len(x) >= len(rows)
        return fits and np.allclose(np.asarray(x)[: len(rows)], rows)

    return lambda _: found.append(sum(map(holds, jax.live_arrays()))), found


def test_both_parts_of_a_split_share_one_copy(trainer):
    x = np.random.default_rng(0).normal(size=(37, 3))
    first, rest = data.from_arrays(x, x[:, 0]).split(at=32)
    handler, found = copies_of(x)
    trainer.fit(first.batch(4), validation=rest.batch(4), handlers=[handler], progress=False)
    assert found == [1]


@pytest.mark.slow
def test_data_that_is_too_large_is_streamed_with_the_same_result(fit, bits, monkeypatch):
    x = np.random.default_rng(1).normal(size=(39, 3))
    noisy = data.from_arrays(x, x[:, 0]).augment(lambda key, x, y: (x * jax.random.uniform(key), y))
    dataset, (handler, found) = noisy.shuffle(1).batch(4), copies_of(x)
    expected = fit(2, handler, dataset=dataset)
    monkeypatch.setattr(memory, "capacity", lambda device: 500)
    streamed = fit(2, handler, dataset=dataset)
    assert bits(streamed.state) == bits(expected.state)
    np.testing.assert_allclose(*(run.history.to_dataframe() for run in (streamed, expected)), 1e-6)
    assert found == [1, 1, 0, 0]


def test_a_resumed_run_has_one_state_on_the_device(make_trainer, fit, bits, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_GROUP_BYTES", 400)  # Read in several parts.
    trainer, (handler, found) = make_trainer(units=23), copies_on_device((3, 23))
    fit(1, handler, trainer=trainer, resume=tmp_path)
    resumed = bits(fit(3, handler, trainer=trainer, resume=tmp_path))
    assert found == [3] * 3  # The kernel and its two moments.
    assert resumed == bits(fit(3, trainer=trainer))


def test_a_large_state_that_a_handler_replaces_is_not_kept_twice(make_trainer, fit, monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda device: 10_000)
    monkeypatch.setattr("axonal.train.loop.rewind._PATIENCE", 1e12)
    handler, found = copies_on_device((3, 29))
    fit(2, lambda event: event.replace_state(event.state), handler, trainer=make_trainer(units=29))
    assert found == [3, 3]


@pytest.mark.slow
def test_remat_keeps_state_losses_and_random_bits():
    x = nn.Input("ids", (None, 3), "int32") >> nn.Embedding(4, 4) >> nn.Flatten() >> nn.Dense(6)
    shared = nn.BatchNorm()
    for _ in range(3):
        x = x + (x >> shared >> nn.Dropout(0.3) >> nn.Dense(6) >> nn.Tanh())
    model = nn.Model(nn.GaussianSample()(x, x * 0.1) >> nn.Dense(1), "float64")
    plain, saving = (train.Trainer(model, "mse", plan=nn.Plan(remat=r)) for r in (False, True))
    state, batch = plain.init(), plain.sample_batch(5)
    found, expected = saving.step(state, batch), plain.step(state, batch)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-6, 1e-9), found, expected)
    with model.precision.scope():
        invalid = jax.tree.map(jax.numpy.asarray, batch._replace(x=batch.x + 4))
    assert np.isnan(saving.step(state, invalid)[1]["loss"])


def deep(layers=16):
    x = nn.Input("x", (None, 64, 8))
    for _ in range(layers):
        x = x >> nn.Dense(8) >> nn.Tanh()
    return nn.Model(x)


@pytest.fixture
def full_device(monkeypatch):
    """Makes every call fail as XLA's do, on a device of so many bytes."""

    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying\n" * 99)

    monkeypatch.setattr(CompiledLoop, "send", exhausted)
    return lambda size: monkeypatch.setattr(memory, "capacity", lambda device: size)


def failure(trainer):
    x = np.zeros((32, 64, 8), np.float32)
    with pytest.raises(DeviceError) as caught:
        trainer.fit(data.from_arrays(x, x).batch(32), progress=False)
    assert len(str(caught.value).splitlines()) < 8
    return str(caught.value)


@pytest.mark.slow
def test_the_error_gives_the_sizes_and_changes_that_fit(full_device):
    trainer = train.Trainer(deep(), "mse", plan=nn.Plan())
    room = int(0.95 * trainer.summary(32).working_bytes)
    full_device(room)
    told = failure(trainer)
    assert "The weights take 4.5 KiB" in told
    assert "plan=nn.Plan(fast=(), tile=None, unroll=1, remat=True)" in told
    rows, times = map(int, re.search(r"batches of (\d+) with accumulate=(\d+)", told).groups())
    assert rows * times == 32
    smaller = train.Trainer(trainer.model, "mse", accumulate=times, plan=nn.Plan())
    assert smaller.summary(rows).working_bytes < room


@pytest.mark.parametrize(("size", "fix"), [(15_000, "shard=True"), (1 << 30, "another process")])
def test_a_cause_other_than_the_batch_is_named(full_device, size, fix):
    full_device(size)
    assert fix in failure(train.Trainer(deep(), "mse"))


def test_a_real_lack_of_memory_is_short_too():
    vast = nn.Lambda(lambda x: jax.numpy.sort(x + jax.numpy.zeros((1, 1 << 30)), 0)[:, :1])
    model, x = nn.Model(nn.Input("x", (None, 1)) >> vast), np.zeros((1 << 16, 1))
    with pytest.raises(DeviceError, match=r"out of memory, of which it has .*\n.*batch_size"):
        model.predict(model.init(), x, batch_size=len(x))


@pytest.mark.parametrize("accumulate", [1, 3])
def test_frozen_weights_are_shared_and_never_copied(accumulate, tmp_path):
    base = nn.Model(nn.Input("x", (None, 4)) >> nn.Dense(3, name="a") >> nn.Dense(1, name="b"))
    model, weights = nn.quantize(base, base.init(), "a")
    trainer = train.Trainer(model, "mse", trainable="b", accumulate=accumulate)

    def addresses(weights):
        arrays = weights.state["a"]["kernel"], weights.params["a"]["bias"]
        return [array.unsafe_buffer_pointer() for array in arrays]

    seen, before = [], np.array(weights.params["b"]["kernel"])
    handlers = [lambda event: seen.extend([event.weights, event.state.weights])]
    rows = data.from_arrays(np.eye(4), np.ones(4)).batch(2)
    run = trainer.fit(rows, 2, weights=weights, handlers=handlers, resume=tmp_path, progress=False)
    assert [addresses(each) for each in (*seen, run.weights)] == [addresses(weights)] * 5
    np.testing.assert_array_equal(weights.params["b"]["kernel"], before)
    assert not np.array_equal(run.weights.params["b"]["kernel"], before)


def test_a_run_does_not_follow_later_changes_to_frozen_numpy_weights():
    model = nn.Model(nn.Input("x", (None, 4)) >> nn.Dense(3, name="a") >> nn.Dense(1))
    # Aligned, so that a CPU could read them in place.
    weights = jax.tree.map(lambda w: capacity.padded(np.asarray(w), len(w)), model.init())
    rows = data.from_arrays(np.eye(4), np.ones(4)).batch(2)
    run = train.Trainer(model, "mse", frozen="a").fit(rows, weights=weights, progress=False)
    weights.params["a"]["kernel"][...] = 0
    assert run.weights.params["a"]["kernel"].all()
