"""Every layer of the contract traces with a symbolic batch size, as `jax.export` needs."""

import importlib
from pathlib import Path

import jax
import numpy as np
import pytest
from running import assert_equal, build, masked

from axonal import nn

ROWS = [
    row
    for path in sorted(Path(__file__).with_name("rows").glob("*.py"))
    for row in importlib.import_module(f"rows.{path.stem}").ROWS
]


def export(model, weights, inputs, sizes="batch, ..."):
    specs = jax.export.symbolic_args_specs(inputs, sizes)
    return jax.export.export(jax.jit(lambda given: model.apply(weights, given)))(specs)


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.layer.op)
def test_the_batch_size_may_be_symbolic(row):
    model = nn.Model(row.outputs(masked=not row.refuses_masks))
    inputs = model.sample_inputs(3, sizes=dict.fromkeys(row.axes, 6), ranges=row.ranges)
    exported = export(model, model.init(), inputs)
    assert {str(y.shape[0]) for y in exported.out_avals} == {"batch"}


def test_a_sequence_model_exports_for_any_batch_size_and_length():
    x = masked("x", (None, "time", 4)) >> nn.LearnedPositions(6)
    x = x >> nn.MultiHeadAttention(2, causal=True, rotary=True) >> nn.LSTM(2, True)
    model, weights = build(nn.Concatenate()(x >> nn.Mean("time"), x >> nn.Max("time")), "float32")
    inputs = model.sample_inputs(3, sizes={"time": 5})
    exported = export(model, weights, inputs, "batch, time, ...")
    assert_equal(exported.call(inputs), model.predict(weights, inputs), 1e-5)
    too_long = {"x": np.ones((1, 7, 4), np.float32), "time": np.ones((1, 7), bool)}
    assert np.isnan(exported.call(too_long)).all()
