"""Every layer of the contract runs in ONNX Runtime, at any size and with its masks."""

import importlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import disturbed

from axonal import nn

onnxruntime = pytest.importorskip("onnxruntime")

ROWS = [
    row
    for path in sorted(Path(__file__).with_name("rows").glob("*.py"))
    for row in importlib.import_module(f"rows.{path.stem}").ROWS
]


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.layer.op)
def test_a_layer_gives_the_same_in_onnx_runtime(row, tmp_path):
    model = nn.Model(row.outputs(masked=not row.refuses_masks))
    weights, path = disturbed(model.init()), tmp_path / "layer.onnx"
    nn.export(path, model, weights, sizes=dict.fromkeys(row.axes, (6, None)))
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    for batch, length in [(3, 6), (1, 7)]:
        sizes = dict.fromkeys(row.axes, length)
        inputs = model.sample_inputs(batch, sizes=sizes, ranges=row.ranges)
        inputs = inputs if isinstance(inputs, dict) else dict.fromkeys(model.graph.inputs, inputs)
        for axis in set(row.axes) & set(inputs):
            inputs[axis] = np.arange(length) < length - 2 + np.arange(batch)[:, None]
        expected = model.predict(weights, inputs, plan=nn.Plan())
        wide = [each.name for each in session.get_inputs() if each.type == "tensor(double)"]
        # Their disturbed offsets are not 0.
        assert bool(wide) == (row.layer.op in ("standardize", "number_embedding"))
        inputs |= {name: np.float64(inputs[name]) for name in wide}
        for name, found in zip(expected, session.run(list(expected), inputs), strict=True):
            assert found.dtype == expected[name].dtype
            np.testing.assert_allclose(found, expected[name], rtol=0, atol=1e-4, equal_nan=False)
