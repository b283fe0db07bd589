import errno
import json
import logging
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import optax
import pytest

from axonal import CheckpointError, ConfigError, data, train
from axonal.train.checkpoints import store, tensor_file

FORMAT_1 = Path(__file__).with_name("checkpoint-format-1")


def steps_in(directory):
    return [int(name.rsplit("-", 1)[1]) for name in sorted(os.listdir(directory))]


@pytest.fixture(scope="module")
def saved(fit, tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    fit(2, train.Checkpoint(directory))
    return directory


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def test_resuming_in_mid_epoch_is_bit_identical_handlers_included(
    fit, bits, pause, scripted, tmp_path
):
    def handlers():
        return (
            scripted(5, 3, 4, 4, 4, 4, 4, 4),
            train.Validate(3),
            train.ReduceOnPlateau("score_loss", patience=2),
            train.AverageWeights(every_steps=2),
            train.EarlyStopping("score_loss", patience=3, restore_best=False),
        )

    whole = fit(8, *handlers())
    assert int(fit(8, *handlers(), pause(17), resume=tmp_path).state.step) == 17
    assert bits(fit(8, *handlers(), resume=tmp_path)) == bits(whole)
    assert whole.history["lr_scale"] == pytest.approx([1, 1, 1, 1, 0.1])


@pytest.mark.parametrize("precision", ["float64", "mixed_float16", "bfloat16"])
def test_other_policies_resume_exactly_within_an_accumulation(
    fit, make_trainer, bits, pause, tmp_path, precision
):
    options = {"trainer": make_trainer(precision, accumulate=2), "validation": None}
    fit(2, pause(3), resume=tmp_path, **options)
    assert bits(fit(2, resume=tmp_path, **options)) == bits(fit(2, **options))


def test_a_longer_run_goes_on_from_the_latest_weights_not_the_restored_best(
    fit, bits, scripted, tmp_path
):
    handlers = scripted(1, 2, 3, 0), train.EarlyStopping("score_loss", patience=9)
    fit(2, *handlers, resume=tmp_path)
    assert bits(fit(4, *handlers, resume=tmp_path)) == bits(fit(4, *handlers))


def test_a_finished_run_comes_back_without_training(fit, bits, scripted, tmp_path):
    handlers = scripted(1, 2), train.EarlyStopping("score_loss", patience=1)
    first, before, epochs = fit(9, *handlers, resume=tmp_path), os.listdir(tmp_path), []
    again = fit(9, *handlers, train.on("epoch_start", epochs.append), resume=tmp_path)
    assert (bits(again), epochs, os.listdir(tmp_path)) == (bits(first), [], before)


def test_resume_alone_lets_short_epochs_pass_but_saves_the_last_if_the_run_fails(fit, tmp_path):
    def fail(event):
        raise RuntimeError

    with pytest.raises(RuntimeError):
        fit(9, train.on("step", fail, every_steps=22), resume=tmp_path)
    assert steps_in(tmp_path) == [5, 20]


def test_the_latest_and_the_best_are_kept_and_load(fit, trainer, bits, scripted, tmp_path):
    seen, checkpoint = [], train.Checkpoint(tmp_path, keep=1, monitor="score_loss")
    fit(4, checkpoint, scripted(5, 3, 4, 4), lambda event: seen.append(event.weights))
    assert steps_in(tmp_path) == [10, 20]
    assert bits(train.checkpoint_weights(tmp_path, "best")) == bits(seen[1])
    assert bits(train.checkpoint_weights(tmp_path)) == bits(seen[3])
    assert trainer.model.predict(train.checkpoint_weights(tmp_path), np.ones((2, 3))).shape == (
        2,
        1,
    )


def test_weights_that_are_not_there_are_refused(saved, tmp_path):
    with pytest.raises(CheckpointError, match="no best checkpoint"):
        train.checkpoint_weights(saved, "best")
    with pytest.raises(CheckpointError, match="no checkpoint in"):
        train.checkpoint_weights(tmp_path)
    with pytest.raises(CheckpointError, match="is one checkpoint"):
        train.checkpoint_weights(store.folders(saved)[0])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"units": 5}, r"layer dense_0 .*units=4.*units=5"),
        ({"precision": "mixed_bfloat16"}, r"precision .*compute='float32'.*compute='bfloat16'"),
        ({"optimizer": optax.sgd(0.1)}, r"opt_state.0.mu.dense_0.kernel +float32\[3, 4\] +absent"),
    ],
)
def test_another_trainer_is_refused_with_the_differences(fit, make_trainer, saved, change, words):
    with pytest.raises(CheckpointError, match=words) as error:
        fit(3, trainer=make_trainer(**change), resume=saved)
    assert str(error.value).count("\n") < 25


def test_other_batching_is_refused(fit, examples, saved):
    with pytest.raises(CheckpointError, match=r"batch_size +4 +5\n +data shuffle_seed +1 +2"):
        fit(3, dataset=examples.shuffle(2).batch(5), resume=saved)


def test_a_new_run_does_not_overwrite_another(fit, saved, tmp_path):
    (log := tmp_path / "log.csv").write_text("theirs")
    with pytest.raises(CheckpointError, match=r"(?s)another run.*resume="):
        fit(1, train.CSVLog(log), train.Checkpoint(saved))
    assert (steps_in(saved), log.read_text()) == ([5, 10], "theirs")


@pytest.mark.parametrize("step", [7, 10])
def test_a_stream_resumes_within_an_epoch_and_at_its_last_batch(
    fit, examples, bits, pause, tmp_path, step
):
    stream = data.from_generator(lambda: iter(examples.batch(4)))
    fit(3, pause(step), dataset=stream, resume=tmp_path)
    assert bits(fit(3, dataset=stream, resume=tmp_path)) == bits(fit(3, dataset=stream))


def test_two_live_runs_cannot_share_a_directory(fit, tmp_path):
    def second(event):
        with pytest.raises(CheckpointError, match="another run is writing"):
            fit(1, resume=tmp_path)

    fit(1, train.on("epoch_start", second), resume=tmp_path)
    assert steps_in(tmp_path) == [5]


def test_damage_to_any_file_is_detected(copy):
    newest, random = store.folders(copy)[0], np.random.default_rng(0)
    for path in [path for path in newest.rglob("*") if path.is_file()]:
        good = path.read_bytes()
        flipped = bytearray(good)
        flipped[random.integers(len(good))] ^= 1
        for bad in (bytes(flipped), good[: len(good) // 2], None):
            path.unlink() if bad is None else path.write_bytes(bad)
            with pytest.raises(store.Damaged):
                store.verify(newest)
        path.write_bytes(good)
    assert store.verify(newest)["step"] == 10


def test_a_damaged_newest_checkpoint_falls_back_with_a_warning(fit, bits, copy):
    newest = store.folders(copy)[0]
    (newest / "arrays" / "arrays.safetensors").write_bytes(b"")
    with pytest.warns(UserWarning, match="step-10 is damaged.*step-5 instead"):
        resumed = fit(3, resume=copy)
    assert bits(resumed) == bits(fit(3))
    assert newest.with_suffix(".damaged").is_dir()


def test_a_run_does_not_start_afresh_over_checkpoints_that_are_all_damaged(fit, copy):
    for folder in store.folders(copy):
        (folder / "checkpoint.json").write_text("[]")
    with pytest.raises(CheckpointError, match="no usable checkpoint"):
        fit(3, resume=copy)


def test_a_newer_format_is_refused(fit, copy):
    folder = store.folders(copy)[0]
    manifest = store.read_manifest(folder) | {"version": 5}
    text = json.dumps(manifest | {"sha256": store._digest(manifest)})
    (folder / "checkpoint.json").write_text(text)
    with pytest.raises(CheckpointError, match=r"(?s)format 5.*Upgrade"):
        fit(3, resume=copy)


def test_a_failed_save_in_the_background_raises_and_spoils_nothing(fit, bits, copy, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(CheckpointError, match=r"(?s)No space left.*Free some space"):
            fit(3, train.Checkpoint(copy, keep=1), resume=copy)
    assert steps_in(copy) == [5, 10]
    assert bits(train.interrupted_run()) == bits(fit(3, resume=copy))


def test_a_failure_of_another_kind_is_not_blamed_on_a_full_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(CheckpointError, match="read-only") as caught:
        store.Writer(tmp_path, is_main=True)
    assert "Free some space" not in str(caught.value)


def test_a_disk_that_fills_up_within_a_file_raises_and_spoils_nothing(fit, copy):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit(event):
        resource.setrlimit(resource.RLIMIT_FSIZE, (400, limits[1]))

    try:
        with pytest.raises(CheckpointError, match="cannot write a checkpoint"):
            fit(3, limit, train.Checkpoint(copy, keep=1), resume=copy)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [store.verify(folder)["step"] for folder in store.folders(copy)] == [10, 5]
    fit(3, resume=copy)
    assert steps_in(copy) == [5, 10, 15]


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_a_checkpoint_that_resumes_exactly(fit, bits, tmp_path, number, raised):
    before = signal.getsignal(number)
    send = train.on("step", lambda event: signal.raise_signal(number), every_steps=7)
    average = train.AverageWeights(every_steps=7)
    with pytest.raises(raised):
        fit(3, send, average, train.Checkpoint(tmp_path, every_steps=100))
    assert (steps_in(tmp_path), signal.getsignal(number)) == ([7], before)
    assert bits(fit(3, average, resume=tmp_path)) == bits(fit(3, average))


def test_a_memory_comes_back_as_it_was_kept(fit, tmp_path):
    memory = {1: (2.5, None), "list": [True, "text", float("inf")], "none": np.ones((0, 2))}
    odd_dtypes = complex, ">f4", ml_dtypes.int4, ml_dtypes.float8_e5m2, ml_dtypes.bfloat16
    memory["odd"] = [np.arange(6).reshape(2, 3).T.astype(dtype) for dtype in odd_dtypes]
    seen = []

    def keep(event):
        seen.append(repr(event.memory))
        event.memory.update(memory, wide=np.array([0.1]))

    for _ in range(2):
        fit(1, train.on("run_start", keep), resume=tmp_path)
    assert seen == ["{}", repr(memory | {"wide": np.array([0.1])})]


def test_a_memory_that_cannot_be_stored_is_named(fit, tmp_path):
    with pytest.raises(ConfigError, match=r"(?s)lambda.*holds a set.*scratch"):
        fit(1, lambda event: event.memory.update(seen={1}), resume=tmp_path)


LOGGING = """
import logging, sys
from axonal import train

train.checkpoint_weights(sys.argv[1])
logging.basicConfig(filename="log.txt")
logging.warning("kept")
"""


def test_saving_and_resuming_leave_logging_as_it_was(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    fit(1, resume=tmp_path)
    fit(2, resume=tmp_path)
    assert logging.root.handlers == []


def test_importing_orbax_for_an_older_checkpoint_leaves_logging_as_it_was(tmp_path):
    subprocess.run([sys.executable, "-c", LOGGING, FORMAT_1], cwd=tmp_path, check=True)
    assert (tmp_path / "log.txt").read_text() == "WARNING:root:kept\n"


AWKWARD_NAMES = ["hidden=[64, 32]", "back\\slash", "*?#%20 ü"]


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_a_directory_may_have_any_name(fit, bits, tmp_path, name):
    fit(2, train.Checkpoint(tmp_path / name, keep=1))
    assert bits(fit(3, resume=tmp_path / name)) == bits(fit(3))
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_an_older_checkpoint_opens_under_any_name(bits, tmp_path, name):
    moved = shutil.copytree(FORMAT_1, tmp_path / name)
    assert bits(train.checkpoint_weights(moved)) == bits(train.checkpoint_weights(FORMAT_1))


def test_nothing_is_pruned_for_a_checkpoint_that_does_not_read_back(fit, copy, monkeypatch):
    write = tensor_file.write

    def write_zeros(path, arrays):
        write(path, {name: np.zeros_like(array) for name, array in arrays.items()})

    monkeypatch.setattr(tensor_file, "write", write_zeros)
    with pytest.raises(CheckpointError, match=r"(?s)read back.*Earlier checkpoints are intact"):
        fit(3, train.Checkpoint(copy, keep=1), resume=copy)
    assert steps_in(copy) == [5, 10]


def test_a_checkpoint_of_format_1_still_resumes(fit, tmp_path):
    # Written by `fit(2, EarlyStopping(), pause(7), Checkpoint(directory, 100))`. Never rewrite it.
    directory = shutil.copytree(FORMAT_1, tmp_path / "old")
    starts = []
    start = train.on("run_start", lambda event: starts.append(event.step))
    run = fit(2, train.EarlyStopping(), start, resume=directory)
    assert (starts, int(run.state.step), len(run.history["val_loss"])) == ([7], 10, 2)
    kernel = train.checkpoint_weights(FORMAT_1).params["dense_1"]["kernel"]
    assert kernel[:, 0] == pytest.approx([-0.767495, 0.440979, 0.589873, 0.888511], abs=1e-5)
