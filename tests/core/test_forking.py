"""A forked child either works or is refused. It never hangs."""

import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, sys
import numpy as np
from axonal import DeviceError, data, nn, train

model = nn.Model(nn.Input("x", (None, 2)) >> nn.Dense(1))
x = np.ones((4, 2))
if sys.argv[1] == "preload":
    weights = model.init()
    model.predict(weights, x)
calls = {
    "preload": [
        lambda: model.predict(weights, x),
        lambda: model.init(),
        lambda: train.Trainer(model, "mse").fit(data.from_arrays(x, x[:, 0]).batch(2)),
    ],
    "import only": [lambda: model.predict(model.init(), x)],
}
if os.fork() == 0:
    signal.alarm(60)
    for call in calls[sys.argv[1]]:
        try:
            print(call().shape, flush=True)
        except DeviceError as error:
            print("spawn" in str(error), flush=True)
    os._exit(0)
os.wait()
print(model.predict(model.init(), x).shape)
"""


@pytest.mark.parametrize(
    ("before_fork", "in_child"), [("preload", ["True"] * 3), ("import only", ["(4, 1)"])]
)
def test_a_child_is_refused_only_if_jax_had_started(before_fork, in_child, tmp_path):
    command = [sys.executable, "-W", "ignore", "-c", SCRIPT, before_fork]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert printed.splitlines() == [*in_child, "(4, 1)"]
