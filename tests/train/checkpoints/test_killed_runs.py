"""A training process is killed again and again, and still ends as an undisturbed one does."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import hashlib, sys, time
import jax, numpy as np, optax
from axonal import data, nn, train

jax.config.update("jax_compilation_cache_dir", "compiled")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
name, pause = sys.argv[1], float(sys.argv[2])
x = np.random.default_rng(0).normal(size=(28, 3))
examples = data.from_arrays(x, x.sum(1))
graph = nn.Input("x", (None, 3)) >> nn.Dense(4) >> nn.Dropout(0.25) >> nn.Dense(1)
trainer = train.Trainer(nn.Model(graph), "mse", optax.adam(optax.cosine_decay_schedule(0.05, 900)))
handlers = [
    train.on("step", lambda e: (print(e.step, flush=True), time.sleep(pause)), every_steps=1),
    train.ReduceOnPlateau(factor=0.9, patience=4),
    train.EarlyStopping(patience=1000),
    train.CSVLog(f"{name}.csv"),
    train.Checkpoint(name, every_steps=10 if pause else 500, keep=2),
]
run = trainer.fit(
    examples.shuffle(0).batch(4), 120, validation=examples.batch(28),
    handlers=handlers, resume=name, progress=False,
)
digest = hashlib.sha256(repr(run.history).encode())
for leaf in jax.tree.leaves(run.state):
    digest.update(np.asarray(leaf).tobytes())
print(digest.hexdigest())
"""


def test_a_run_killed_twenty_times_ends_bit_identical(tmp_path):
    def start(name, pause):
        command = [sys.executable, "-c", SCRIPT, name, str(pause)]
        return subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)

    def finish(name):
        with start(name, 0) as process:
            return process.stdout.read().split()

    def saving():
        return any(name.startswith(".partial") for name in os.listdir(tmp_path / "killed"))

    expected, moments, in_save = finish("whole")[-1], random.Random(0), 0
    for kill in range(20):
        with start("killed", 0.02) as process:
            for _ in range(moments.randint(1, 30)):
                assert process.stdout.readline()
            while kill % 2 and not saving() and process.poll() is None:
                time.sleep(0.0001)
            # A save takes a few milliseconds, so some kills must not wait at all to land in one.
            time.sleep(moments.uniform(0, [0.03, 0, 0.03, 0.005][kill % 4]))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        in_save += saving()
    assert in_save >= 3

    with start("killed", 0.02) as process:
        assert int(process.stdout.readline()) > 1
        process.terminate()
        last = int(["0", *process.stdout.read().split()][-1])
    assert process.returncode == 128 + signal.SIGTERM
    steps = finish("killed")
    assert int(steps[0]) > last  # SIGTERM lost no step.
    assert steps[-1] == expected
    assert (tmp_path / "killed.csv").read_bytes() == (tmp_path / "whole.csv").read_bytes()


WITH_WORKERS = """
import time
import numpy as np, torch
from axonal import data, nn, train

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        time.sleep(0.1)
        return np.ones(3, np.float32), np.float32(1)

validation = torch.utils.data.DataLoader(Slow(), 2, num_workers=2, persistent_workers=True)
trainer = train.Trainer(nn.Model(nn.Input("x", (None, 3)) >> nn.Dense(1)), "mse")
handlers = [lambda e: print(e.epoch, flush=True), train.Checkpoint("run", every_steps=10**6)]
rows = data.from_arrays(np.ones((4, 3)), np.ones(4)).batch(4)
trainer.fit(rows, 1000, validation=validation, handlers=handlers, progress=False)
"""


def test_sigterm_to_a_group_with_loader_workers_leaves_a_checkpoint(tmp_path):
    pytest.importorskip("torch")
    command = [sys.executable, "-c", WITH_WORKERS]
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        assert int(process.stdout.readline()) == 1
        time.sleep(0.1)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(timeout=120) == 128 + signal.SIGTERM
    assert len(list((tmp_path / "run").glob("000001-step-*/checkpoint.json"))) == 1
