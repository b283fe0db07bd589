"""What holds for all routines: checked arrays, the same bits on any threads, and no exports."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from native_cases import CASES, Example

from axonal import nn
from axonal.nn.kernels.native import fused_layers, library
from axonal.nn.kernels.native.cross_entropy import cross_entropy

DIGESTS = """
import hashlib, itertools, os, pathlib
import jax
from native_cases import CASES, Example, large_images
from axonal.nn.kernels.native import fused_layers, library

fused_layers._pays_off = lambda *_: True
for case in CASES:
    for seed in range(2):
        example = Example(case, seed, rows=5 if case is large_images else (24, 300)[seed])
        run = jax.jit(example.native)
        for _ in range(2):
            leaves = jax.tree.leaves(jax.device_get(run(example.weights, example.inputs)))
            print(case.__name__, hashlib.sha1(b"".join(x.tobytes() for x in leaves)).hexdigest())
x, kernel = jax.random.normal(jax.random.key(0), (2, 900, 900))
for rows, transposed, _ in itertools.product((3, 200), (0, 1), range(2)):
    given = {"x": x[:rows], "kernel": kernel.astype("bfloat16")}
    y = library.call("stored_product", given, {"y": (rows, 900)}, 0, transposed=transposed)["y"]
    print(rows, hashlib.sha1(y.tobytes()).hexdigest())
print(sum("Eigen" in path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")))
"""


def calls_of(run, monkeypatch):
    """The arguments of each routine that a function calls."""
    calls, real = [], library.call

    def recording(routine, inputs, outputs, flops, **options):
        zeros = {name: np.zeros(x.shape, x.dtype) for name, x in inputs.items()}
        calls.append((routine, zeros, dict(outputs), options))
        return real(routine, inputs, outputs, flops, **options)

    with monkeypatch.context() as patch:
        patch.setattr(library, "call", recording)
        patch.setattr(fused_layers, "_pays_off", lambda *_: True)
        jax.eval_shape(run)
    return calls


def attempt(routine, inputs, outputs, options):
    return jax.block_until_ready(library.call(routine, inputs, outputs, 0, **options))


def shrunk(shape):
    return (*shape[:-1], shape[-1] - 1)


@pytest.mark.slow
@pytest.mark.parametrize("case", [*CASES, cross_entropy], ids=lambda case: case.__name__)
def test_a_routine_refuses_any_result_that_is_too_small_and_a_short_input(case, monkeypatch):
    def run():
        if case is cross_entropy:
            return jax.grad(lambda x: case(x, np.zeros(3, int)).sum())(np.ones((3, 5), "float32"))
        return example.native(example.weights, example.inputs)

    example = None if case is cross_entropy else Example(case, 0)
    calls = {call[0]: call for call in calls_of(run, monkeypatch)}
    assert len(calls) >= 2
    for routine, inputs, outputs, options in calls.values():
        attempt(routine, inputs, outputs, options)
        for name, spec in outputs.items():
            shape, dtype = getattr(spec, "shape", spec), getattr(spec, "dtype", "float32")
            small = {name: jax.ShapeDtypeStruct(shrunk(shape), dtype)}
            with pytest.raises(Exception, match=f"{name} has the wrong shape"):
                attempt(routine, inputs, outputs | small, options)
        for name in {"x", "query", "logits", "by_y"} & set(inputs):
            with pytest.raises(Exception, match=r"in a native kernel, \w+ has the wrong shape"):
                attempt(routine, inputs | {name: inputs[name][1:]}, outputs, options)


@pytest.mark.parametrize(
    ("routine", "changes", "message"),
    [
        ("sorting", {}, "there is no routine sorting"),
        ("cross_entropy", {"labels": None}, "labels is missing"),
        ("cross_entropy", {"labels": np.zeros(3, "float32")}, "labels has the wrong dtype"),
        ("cross_entropy", {"labels": np.zeros(2, "int32")}, "labels has the wrong shape"),
        ("cross_entropy", {"logits": np.zeros((3, 0), "float32")}, "logits has the wrong shape"),
    ],
)
def test_the_handler_refuses_a_bad_call_with_an_error(routine, changes, message):
    inputs = {"logits": np.zeros((3, 5), "float32"), "labels": np.zeros(3, "int32")} | changes
    inputs = {name: x for name, x in inputs.items() if x is not None}
    with pytest.raises(Exception, match=f"in a native kernel, {message}"):
        attempt(routine, inputs, dict.fromkeys(("loss", "peak", "sum"), (3,)), {})


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it counts the threads in /proc")
def test_every_bit_is_the_same_on_any_number_of_threads():
    def digests(threads):
        paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
        environment = os.environ | {"PYTHONPATH": paths.strip(os.pathsep), "NPROC": str(threads)}
        printed = subprocess.check_output([sys.executable, "-P", "-c", DIGESTS], env=environment)
        *lines, pool = printed.decode().splitlines()
        assert int(pool) == threads
        assert lines[::2] == lines[1::2]
        return lines

    assert digests(1) == digests(2) == digests(7)


def test_an_export_holds_no_native_kernel(tmp_path):
    model = nn.Model(nn.Input("x", (None, 6, 4)) >> nn.Conv(4, 3) >> nn.LayerNorm() >> nn.GRU(3))
    assert "@axonal" in model.trace("stablehlo")
    nn.export(tmp_path / "model", model, model.init())
    exported = jax.export.deserialize(bytearray((tmp_path / "model").read_bytes()))
    assert "@axonal" not in exported.mlir_module()
