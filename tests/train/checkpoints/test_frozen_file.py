"""Frozen parameters are on the disk once, and every checkpoint still has them."""

import errno
import os
import shutil

import pytest

from axonal import train
from axonal.core.errors import AxonalWarning
from axonal.train.checkpoints import arrays, store


@pytest.fixture(scope="module")
def tuner(make_trainer):
    return make_trainer("bfloat16", frozen=["dense_0", "dense_1/bias"])


@pytest.fixture
def saving(fit, tuner, tmp_path):
    def saving(epochs, *handlers, directory=tmp_path):
        saver = train.Checkpoint(directory, keep=2)
        return fit(epochs, saver, *handlers, trainer=tuner, resume=directory)

    return saving


def files(directory):
    return [(folder / arrays.FROZEN_FILE).stat().st_ino for folder in store.folders(directory)]


def test_one_file_outlasts_pruning_and_resuming_and_a_lone_copy_is_whole(
    saving, fit, tuner, bits, tmp_path, tmp_path_factory
):
    saving(1)
    first = files(tmp_path)
    saving(4)
    assert files(tmp_path) == first * 2
    newest, alone = store.folders(tmp_path)[0], tmp_path_factory.mktemp("alone")
    shutil.copytree(newest, alone / newest.name)
    assert bits(saving(5, directory=alone)) == bits(fit(5, trainer=tuner))


@pytest.mark.slow
def test_the_copies_of_handlers_add_no_frozen_arrays(saving, fit, tuner, bits, tmp_path):
    handlers = train.AverageWeights(validate=True), train.EarlyStopping("average_val_loss")
    saving(2, *handlers)
    manifest = store.read_manifest(store.folders(tmp_path)[0])
    assert len(manifest["frozen"]) == 3
    assert all(str(manifest["memories"]).count(name) == 2 for name in manifest["frozen"])
    assert bits(saving(3, *handlers)) == bits(fit(3, *handlers, trainer=tuner))


@pytest.mark.slow
def test_a_frozen_weight_that_a_handler_changes_is_saved_anew(saving, bits, tmp_path):
    def change(event):
        state = event.state
        state.weights.params["dense_0"]["bias"] += 1
        event.replace_state(state)

    run = saving(2, change)
    assert len(set(files(tmp_path))) == 2
    assert bits(train.checkpoint_weights(tmp_path)) == bits(run.weights)


@pytest.mark.slow
def test_a_damaged_file_is_noticed_and_never_linked_to(saving, bits, tmp_path):
    def damage(folder):
        path = folder / arrays.FROZEN_FILE
        path.write_bytes(path.read_bytes()[:-1] + b"\x55")

    saving(1)
    run = saving(2, lambda event: damage(store.folders(tmp_path)[0]))
    assert bits(train.checkpoint_weights(tmp_path)) == bits(run.weights)
    saving(3)
    newest = store.folders(tmp_path)[0]
    (newest / arrays.FROZEN_FILE).unlink()
    with pytest.warns(AxonalWarning, match="frozen.safetensors is missing"):
        assert bits(train.checkpoint_weights(tmp_path)) == bits(run.weights)


@pytest.mark.slow
def test_a_file_system_without_links_gets_copies(saving, bits, tmp_path, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    run = saving(2)
    assert len(set(files(tmp_path))) == 2
    assert bits(train.checkpoint_weights(tmp_path)) == bits(run.weights)
