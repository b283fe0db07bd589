"""A generator or loader that resumes gives each row once an epoch, and other rows are refused."""

import argparse
import itertools
import sqlite3

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from axonal import AxonalWarning, CheckpointError, DataError, data, train

ROWS, SIZE = 64, 8
FRESH_SEEDS = itertools.count()


def count_rows(counts, batch, key):
    return counts.at[batch.y].add(1), {"loss": jnp.zeros(())}


TRAINER = train.CustomTrainer(count_rows)


def fit(dataset, epochs, *handlers, state=None, **options):
    """A run whose weights say how often it has trained on each row."""
    state = np.zeros(ROWS, np.int32) if state is None else state
    return TRAINER.fit(dataset, epochs, state=state, handlers=handlers, progress=False, **options)


class Loader:
    """As PyTorch's: it has a length, and each pass draws from a generator that it keeps."""

    def __init__(self, *, shuffle=True, noise=0.0, seed=None, offset=0.0):
        self.rng = np.random.default_rng(next(FRESH_SEEDS) if seed is None else seed)
        self.shuffle, self.noise, self.offset = shuffle, noise, offset

    def __len__(self):
        return ROWS // SIZE

    def __iter__(self):
        order = self.rng.permutation(ROWS) if self.shuffle else np.arange(ROWS)
        for ids in order.reshape(-1, SIZE):
            yield ids + self.offset + self.noise * self.rng.normal(size=SIZE), ids


def stop_at(step):
    return train.on("step", lambda e: e.step == step and e.stop_run(resumable=True), every_steps=1)


@pytest.mark.parametrize("noise", [0.0, 1.0])
@pytest.mark.parametrize(("step", "back_to"), [(3, 0), (11, 8)])
@pytest.mark.parametrize("every_steps", [None, 1])
def test_one_that_shuffles_goes_back_to_the_start_of_its_epoch(
    noise, step, back_to, every_steps, tmp_path
):
    savers = [train.Checkpoint(tmp_path, every_steps, keep=1)] if every_steps else []
    log = train.CSVLog(tmp_path / "log.csv")
    fit(Loader(noise=noise), 3, log, stop_at(step), *savers, resume=tmp_path)
    with pytest.warns(AxonalWarning, match=f"back from step {step} to step {back_to},"):
        run = fit(Loader(noise=noise), 3, log, *savers, resume=tmp_path)
    assert run.weights.tolist() == [3] * ROWS
    assert data.read_table(tmp_path / "log.csv")["epoch"].to_pylist() == [1, 2, 3]
    assert fit(Loader(noise=noise), 3, resume=tmp_path).weights.tolist() == [3] * ROWS


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({"shuffle": False}, 11),
        ({"shuffle": False, "noise": 1.0}, 3),
        ({"shuffle": False, "noise": 1.0}, 11),
        ({"seed": 5, "noise": 1.0}, 3),  # Its first epoch repeats in a new process.
        ({}, 16),  # Nothing is left of the epoch.
    ],
)
def test_one_that_repeats_its_order_goes_on_where_it_stopped(options, step, tmp_path):
    fit(Loader(**options), 3, stop_at(step), resume=tmp_path)
    starts = []
    watch = train.on("run_start", lambda event: starts.append(event.step))
    run = fit(Loader(**options), 3, watch, resume=tmp_path)
    assert (starts, run.weights.tolist()) == ([step], [3] * ROWS)


@pytest.mark.parametrize("step", [3, 8, 11])
def test_other_rows_in_any_order_are_refused(step, tmp_path):
    fit(Loader(), 3, stop_at(step), resume=tmp_path)
    with pytest.raises(CheckpointError, match=r"data +as it was +(other rows|a change in offset)"):
        fit(Loader(offset=0.5), 3, resume=tmp_path)


def test_a_generator_that_may_be_endless_is_refused_until_it_is_said_to_be_iid(tmp_path):
    def draws():
        return itertools.chain.from_iterable(map(iter, itertools.repeat(Loader(noise=1.0))))

    fit(data.from_generator(draws), 1, stop_at(20), resume=tmp_path)
    with pytest.raises(CheckpointError, match="iid=True"):
        fit(data.from_generator(draws), 1, train.StepLimit(50), resume=tmp_path)
    for _ in range(2):
        run = fit(data.from_generator(draws, iid=True), 1, train.StepLimit(50), resume=tmp_path)
        assert int(run.weights.sum()) == 50 * SIZE


@pytest.mark.parametrize("source", ["generator", "map"])
def test_random_rows_are_told_apart_by_their_code(source, tmp_path):
    def dataset(noise):
        rng, ids = np.random.default_rng(next(FRESH_SEEDS)), np.arange(ROWS)
        if source == "generator":
            return data.from_generator(lambda: [(rng.normal(size=ROWS) * noise, ids)])
        rows = data.from_arrays(ids * 1.0, ids).shuffle(0).batch(SIZE)
        return rows.map(lambda b: b._replace(x=b.x + rng.normal(size=SIZE) * noise))

    fit(dataset(0.1), 1, resume=tmp_path)
    assert fit(dataset(0.1), 2, resume=tmp_path).weights.tolist() == [2] * ROWS
    with pytest.raises(CheckpointError, match="a change in noise"):
        fit(dataset(0.2), 2, resume=tmp_path)


def noisy(ids, scale=1.0):
    return ids + scale * np.random.default_rng(next(FRESH_SEEDS)).normal(size=len(ids))


def test_a_loader_of_random_rows_is_told_apart_by_its_attributes(tmp_path):
    fit(Loader(noise=1.0), 1, resume=tmp_path)
    with pytest.raises(CheckpointError, match="a change in offset"):
        fit(Loader(noise=1.0, offset=9.0), 1, resume=tmp_path)


def test_random_rows_of_a_dataframe_are_told_apart_by_its_numbers(tmp_path):
    def dataset(offset):
        frame = pd.DataFrame({"x": np.arange(ROWS) + offset, "id": np.arange(ROWS), "note": "a"})
        return data.from_generator(lambda: [(noisy(frame["x"].to_numpy()), frame["id"].to_numpy())])

    fit(dataset(0.0), 1, resume=tmp_path)
    assert fit(dataset(0.0), 2, resume=tmp_path).weights.tolist() == [2] * ROWS
    with pytest.raises(CheckpointError, match="a change in frame"):
        fit(dataset(9.0), 2, resume=tmp_path)


@pytest.mark.parametrize("kind", [argparse.Namespace, dict])
def test_only_the_settings_that_random_code_names_count(kind, tmp_path):
    def dataset(**settings):
        options, ids = kind(**settings), np.arange(ROWS)
        if kind is dict:
            return data.from_generator(lambda: [(noisy(ids, options["noise"]), ids)])
        return data.from_generator(lambda: [(noisy(ids, options.noise), ids)])

    fit(dataset(noise=0.1, epochs=1), 1, resume=tmp_path)
    assert fit(dataset(noise=0.1, epochs=2), 2, resume=tmp_path).weights.tolist() == [2] * ROWS
    with pytest.raises(CheckpointError, match="a change in noise"):
        fit(dataset(noise=0.2, epochs=2), 2, resume=tmp_path)


def test_random_rows_from_a_file_are_told_apart_by_it_wherever_it_lies(tmp_path):
    def dataset(name, offset):
        np.save(path := tmp_path / name, np.arange(ROWS) + offset)
        return data.from_generator(lambda: [(noisy(np.load(path)), np.arange(ROWS))])

    fit(dataset("x.npy", 0.0), 1, resume=tmp_path)
    assert fit(dataset("moved.npy", 0.0), 2, resume=tmp_path).weights.tolist() == [2] * ROWS
    with pytest.raises(CheckpointError, match="a change in the files of path"):
        fit(dataset("x.npy", 9.0), 2, resume=tmp_path)


def test_a_global_with_the_name_of_an_attribute_does_not_count(tmp_path, monkeypatch):
    for epochs in (1, 2):
        monkeypatch.setitem(globals(), "offset", epochs)
        assert fit(Loader(noise=1.0), epochs, resume=tmp_path).weights.tolist() == [epochs] * ROWS


def test_what_random_code_changes_as_it_runs_does_not_count(tmp_path):
    ids, seen = np.arange(ROWS), {"passes": 0}

    def batches():
        seen["passes"] += 1
        np.random.default_rng(next(FRESH_SEEDS)).shuffle(ids)
        yield noisy(ids), ids

    for epochs in (1, 2, 3):
        run = fit(data.from_generator(batches), epochs, resume=tmp_path)
        assert run.weights.tolist() == [epochs] * ROWS


@pytest.mark.parametrize(
    ("change", "message"), [({"size": 4}, "other batch sizes"), ({"seed": 1}, "a change in seed")]
)
def test_the_same_rows_in_other_batches_are_refused(change, message, tmp_path):
    def dataset(size=SIZE, seed=0):
        def batches():
            for ids in np.random.default_rng(seed).permutation(ROWS).reshape(-1, size):
                yield ids * 1.0, ids

        return data.from_generator(batches)

    fit(dataset(), 1, resume=tmp_path)
    with pytest.raises(CheckpointError, match=message):
        fit(dataset(**change), 1, resume=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offset": 9.0}, "a change in tensors"),
        ({"weight": 2.0}, "a change in weights"),
        ({"size": 9}, "other batch sizes"),
    ],
)
def test_a_pytorch_loader_of_random_rows_resumes_as_itself_alone(change, message, tmp_path):
    torch = pytest.importorskip("torch")
    tools = torch.utils.data

    def loader(offset=0.0, weight=1.0, size=SIZE, **options):
        ids = torch.arange(ROWS)
        sampler = tools.WeightedRandomSampler([weight] + [1.0] * (ROWS - 1), ROWS)
        rows = tools.TensorDataset(ids + offset, ids)
        return tools.DataLoader(rows, size, sampler=sampler, **options)

    torch.manual_seed(0)
    fit(loader(), 1, resume=tmp_path)
    assert int(fit(loader(in_order=False), 2, resume=tmp_path).weights.sum()) == 2 * ROWS
    with pytest.raises(CheckpointError, match=message):
        fit(loader(**change), 2, resume=tmp_path)


def test_a_state_goes_on_within_an_epoch_only_in_the_same_order():
    state = fit(Loader(shuffle=False), 1, stop_at(3)).state
    assert fit(Loader(shuffle=False), 1, state=state).weights.tolist() == [1] * ROWS
    with pytest.raises(DataError, match=r"state.replace\(batch=np.int32\(0\)\)"):
        fit(Loader(), 1, state=state)
    again = fit(Loader(), 1, state=state.replace(batch=np.int32(0)))
    assert again.weights.tolist() == [2] * 24 + [1] * 40


def test_a_pass_stays_in_one_thread(tmp_path):
    def batches():
        database = sqlite3.connect(":memory:")
        for batch in Loader(shuffle=False):
            database.execute("select 1")
            yield batch
        database.close()

    fit(data.from_generator(batches), 1, stop_at(3), resume=tmp_path)
    assert fit(data.from_generator(batches), 1, resume=tmp_path).weights.tolist() == [1] * ROWS


def test_a_loader_with_a_collect_method_is_not_taken_for_a_lazy_dataframe():
    class Rollouts(Loader):
        def collect(self):
            return list(self)

    assert fit(Rollouts(), 1).weights.tolist() == [1] * ROWS
