"""Tests that need four devices. `test_four_devices.py` runs them in another process."""

import re

import jax
import numpy as np
import optax
import pytest
from problem import (
    X,
    Y,
    assert_close,
    assert_same_run,
    bytes_per_device,
    dataset,
    model,
    steering,
    stop_at,
    trainer,
)

from axonal import DataError, DivergenceError, data, nn, train
from axonal.train.trainer import runner_of


def fit(trainer, dataset, epochs=2, **options):
    return trainer.fit(dataset, epochs, progress=False, **options)


@pytest.fixture(scope="module")
def plain():
    net = model(nn.Dropout(0.3))
    one = trainer(net)
    return net, one, fit(one, dataset(8), validation=dataset(8))


@pytest.fixture(scope="module")
def sharded(plain):
    four = trainer(plain[0], device="all", shard=True)
    return four, fit(four, dataset(8), validation=dataset(8))


def test_a_sharded_run_with_dropout_and_a_last_batch_of_one_row_matches(plain, sharded):
    assert_same_run(sharded[1], plain[2])


def test_batch_norm_sees_the_whole_of_batches_that_the_devices_do_not_divide():
    net = model(nn.BatchNorm(), nn.Dropout(0.3), precision="float64")
    four = fit(trainer(net, device="all"), dataset(13))
    assert_same_run(four, fit(trainer(net), dataset(13)), 1e-11)
    assert all(len(leaf.devices()) == 4 for leaf in jax.tree.leaves(four.state))


@pytest.mark.parametrize("devices", [["cpu:3", "cpu:1"], ["cpu:0", "cpu:1", "cpu:2"]])
def test_a_stream_matches_on_a_list_of_devices(plain, devices):
    run = fit(trainer(plain[0], device=devices), dataset(8).map(lambda batch: batch))
    assert_close(run.state, plain[2].state)
    assert {f"cpu:{device.id}" for device in run.state.step.devices()} == set(devices)


def test_accumulation_and_augmentation_match_in_float64():
    net = model(precision="float64")
    noisy = dataset(6).augment(lambda key, x, y: (x + jax.random.normal(key, x.shape), y))
    four = fit(trainer(net, accumulate=3, device="all", shard=True), noisy)
    assert_same_run(four, fit(trainer(net, accumulate=3), noisy), 1e-12)
    assert four.weights.params["dense_0"]["kernel"].dtype == np.float64


def test_a_single_step_matches_from_a_state_on_another_device(plain, sharded):
    (_, one, run), four = plain, sharded[0]
    batch = X[:7], Y[:7]
    state, logs = four.step(run.state, batch)
    assert_close((state, logs), one.step(run.state, batch))
    assert bytes_per_device(state) == bytes_per_device(sharded[1].state)


def test_sharded_weights_evaluate_predict_save_and_train_anywhere(plain, sharded, tmp_path):
    (net, one, _), (four, run) = plain, sharded
    nn.save(tmp_path / "model.safetensors", net, run.weights)
    loaded = nn.load(tmp_path / "model.safetensors")[1]
    assert_close(loaded, run.weights, 0)
    expected = net.predict(loaded, X)
    for weights, device in [(run.weights, None), (run.weights, "all"), (loaded, "all")]:
        assert_close(net.predict(weights, X, batch_size=41, device=device), expected)
    assert_close(net.predict(run.weights, X[:1], device=["cpu:1", "cpu:2"]), expected[:1])
    for each in one, four:
        assert each.evaluate(run.weights, dataset(8))["mae"] == pytest.approx(
            np.abs(expected - Y).mean(), rel=1e-5
        )
    moved = fit(one, dataset(8), 3, state=run.state)
    assert_same_run(moved, fit(four, dataset(8), 3, state=run.state))


def test_a_checkpoint_resumes_on_another_number_of_devices(plain, sharded, tmp_path):
    one, four = plain[1], sharded[0]
    options = {"dataset": dataset(8), "validation": dataset(8)}
    for each, step in (four, 4), (one, 9):
        part = fit(each, handlers=[*steering(), stop_at(step)], resume=tmp_path, **options)
        assert part.state.step == step
    seen = []
    watch = train.on("run_start", lambda event: seen.append(event.step))
    run = fit(four, handlers=[*steering(), watch], resume=tmp_path, **options)
    assert seen == [9]
    assert_same_run(run, fit(one, handlers=steering(), **options))
    assert bytes_per_device(run.state) == bytes_per_device(sharded[1].state)


def test_a_contrastive_loss_and_a_frozen_tower_match_across_devices_and_resume(tmp_path):
    def contrast(a, b):
        return optax.softmax_cross_entropy(a @ b.T / 64, np.eye(len(a)))

    x = nn.Input("x", (None, 16))
    net = nn.Model({name: x >> nn.Dense(64, name=name) for name in "ab"})
    one, four = (
        train.Trainer(net, train.JointLoss(contrast), "sgd", frozen="a", logs="gradient_norm", **on)
        for on in ({}, {"device": "all", "shard": True})
    )
    rows = data.from_arrays(X).batch(12)

    def run(trainer, epochs, **options):
        average = train.AverageWeights(validate=True)
        return fit(trainer, rows, epochs, validation=rows, handlers=[average], **options)

    run(four, 1, resume=tmp_path)
    assert_same_run(run(four, 2, resume=tmp_path), run(one, 2))


def test_sharding_divides_the_bytes_per_device_before_and_after_training():
    net = nn.Model(nn.Input("x", (None, 16)) >> nn.Dense(1024) >> nn.Dense(1))
    four = train.Trainer(net, "mse", device="all", shard=True)
    whole = 3 * net.summary().param_bytes  # The parameters, and Adam's two moments.
    for state in four.init(), fit(four, dataset(8), 1).state:
        assert whole / 4 <= bytes_per_device(state) < whole / 4 + 100
    assert bytes_per_device(train.Trainer(net, "mse", device="all").init()) >= whole


@pytest.mark.parametrize(("rows", "each"), [(40, 10), (37, 10)])
def test_each_device_computes_only_its_rows(rows, each):
    four = train.Trainer(model(), "mse", "sgd", device="all")
    fit(four, dataset(rows), 1)
    (loop,) = runner_of(four).training._compiled.values()
    program = loop.function.as_text()
    assert f"f32[{each},64]" in program
    assert f"f32[{rows},64]" not in program
    assert set(re.findall(r" (all-\w+|collective-\w+)(?:-start)?\(", program)) == {"all-reduce"}


def test_predict_divides_its_rows_too():
    seen = []

    class Spy(nn.Layer):
        def forward(self, scope, x):
            jax.debug.inspect_array_sharding(x, callback=seen.append)
            return x * 2

    net = nn.Model(nn.Input("x", (None, 16)) >> Spy())
    assert_close(net.predict(net.init(), X[:8], device="all"), X[:8].astype(np.float32) * 2)
    assert seen[-1].shard_shape((8, 16)) == (2, 16)


def test_divergence_is_found_at_the_same_step_with_a_usable_state():
    net, errors = model(), []
    y = Y.copy()
    y[27] = 1e30
    for options in {}, {"device": "all", "shard": True}:
        with pytest.raises(DivergenceError, match="step 3") as caught:
            fit(
                train.Trainer(net, "mse", optax.sgd(0.01), **options),
                data.from_arrays(X, y).batch(8),
            )
        errors.append(caught.value)
    assert str(errors[1]) == str(errors[0])
    assert_close(errors[1].state, errors[0].state)


def test_an_embedding_table_is_sharded_and_its_ids_are_checked():
    net = nn.Model(nn.Input("id", (None,), "int32") >> nn.Embedding(512, 4) >> nn.Dense(1))
    ids = np.arange(41) * 12
    four, batches = trainer(net, device="all", shard=True), data.from_arrays(ids, Y).batch(8)
    run = fit(four, batches)
    assert_same_run(run, fit(trainer(net), batches))
    assert bytes_per_device(run.weights.params["embedding_0"]) == 512 * 4
    with pytest.raises(DataError, match="512"):
        four.evaluate(run.weights, data.from_arrays(ids + 32, Y).batch(8))


@pytest.mark.parametrize("rows", [8, 7])
def test_several_devices_keep_their_kernels_and_their_own_rows(rows):
    x = nn.Input("x", (None, 16)) >> nn.Reshape((8, 2)) >> nn.Conv(5, 3) >> nn.LayerNorm()
    x = x >> nn.BatchNorm() >> nn.MaxPool(2) >> nn.MultiHeadAttention(1)
    net = nn.Model(x >> nn.LSTM(4) >> nn.Dense(1))
    four, batches = trainer(net, device="all"), data.from_arrays(X, Y).batch(rows, remainder="drop")
    kernels = {mark.kernel for mark in four.summary(rows).kernels}
    assert kernels == {mark.kernel for mark in trainer(net).summary(rows).kernels}
    assert len(kernels) == 7
    assert_same_run(fit(four, batches), fit(trainer(net, plan=nn.Plan()), batches))
    (loop,) = runner_of(four).training._compiled.values()
    assert rows % 4 or "all-gather" not in loop.function.as_text()


def test_a_model_larger_than_a_device_is_never_whole_on_one(tmp_path, monkeypatch):
    x = nn.Input("x", (None, 16))
    for _ in range(8):
        x = x >> nn.Dense(128)
    net, peaks, place = nn.Model(x >> nn.Dense(1)), [], jax.device_put
    earlier = jax.live_arrays()

    def watched(*arguments, **options):
        placed = place(*arguments, **options)
        own, known = {}, set(map(id, earlier))
        for array in (array for array in jax.live_arrays() if id(array) not in known):
            if array.shape == (128, 128):
                for device in array.devices():
                    size = np.prod(array.sharding.shard_shape(array.shape)) * 4
                    own[device] = own.get(device, 0) + size
        peaks.append(max(own.values(), default=0))
        return placed

    monkeypatch.setattr(jax, "device_put", watched)
    four = train.Trainer(net, "mse", device="all", shard=True)
    for epochs in (1, 2):
        assert fit(four, dataset(8), epochs, resume=tmp_path).history.epochs[-1] == epochs
    # A quarter of the parameters and of two moments, and an array on its way.
    assert 0.7 < max(peaks) / (7 * 128 * 128 * 4) < 0.85
