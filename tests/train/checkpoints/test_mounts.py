"""Places that cannot hold checkpoints are refused before the first step."""

import errno
import fcntl
import os
import sys
from pathlib import Path

import pytest

from axonal import CheckpointError, ConfigError, nn, train
from axonal.train.checkpoints import lock


def test_a_mount_that_cannot_rename_a_folder_is_refused_at_the_start(fit, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(Path, "rename", refuse)
    steps = []
    with pytest.raises(CheckpointError, match="cannot rename a folder"):
        fit(1, train.on("step", steps.append, every_steps=1), resume=tmp_path)
    assert (steps, os.listdir(tmp_path)) == ([], [])
    monkeypatch.undo()
    fit(1, resume=tmp_path)


def test_on_a_mount_without_locks_a_second_run_stops_the_first(fit, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    def second_run_begins(event):
        with lock.locked(tmp_path):
            pass

    monkeypatch.setattr(fcntl, "flock", refuse)
    fit(1, resume=tmp_path)
    before = sorted(tmp_path.glob("[!.]*"))
    with pytest.raises(CheckpointError, match="another run has begun"):
        fit(2, train.on("step", second_run_begins, every_steps=1), resume=tmp_path)
    assert sorted(tmp_path.glob("[!.]*")) == before != []


def test_windows_locks_with_a_temporary_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(os, "O_TEMPORARY", 0, raising=False)
    with lock.locked(tmp_path), pytest.raises(CheckpointError, match="another run"):
        lock.locked(tmp_path).__enter__()


@pytest.mark.parametrize("kind", [str, Path])
def test_a_url_never_becomes_a_local_folder(fit, trainer, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    url, run = kind("gs://bucket/name"), fit(1)
    for write in (
        lambda: nn.save(url, trainer.model, run.weights),
        lambda: nn.save_weights(url, run.weights),
        lambda: nn.export(url, trainer.model, run.weights),
        lambda: nn.load(url),
        lambda: run.history.plot(path=url),
        lambda: train.LivePlot(path=url),
        lambda: train.TensorBoard(url),
        lambda: train.CSVLog(url),
        lambda: train.Checkpoint(url),
        lambda: fit(1, resume=url),
    ):
        with pytest.raises(ConfigError, match="is a URL"):
            write()
    assert os.listdir(tmp_path) == []
