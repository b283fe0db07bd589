"""A model as an ONNX file: its inputs, its traced program, and the checks before it is written."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import Array
from onnx import helper

from axonal.core.errors import ConfigError
from axonal.nn.execution import compiler, unrounded
from axonal.nn.execution.result import spoil
from axonal.nn.model import Model, boundary_of
from axonal.nn.saving import container, symbolic
from axonal.nn.saving.onnx import arithmetic, control, indexing, kernels, movement, products
from axonal.nn.saving.onnx.builder import Value
from axonal.nn.saving.onnx.translator import Translator
from axonal.nn.weights import Weights

OPSETS, IR_VERSION = {"": 19, "ai.onnx.ml": 3, "com.microsoft": 1}, 9
_OPSET_OF_PATTERNS = 20
_MAX_BYTES = 2**31 - 2**24  # Protocol buffers end at 2 GiB.
_RULES = arithmetic.RULES | movement.RULES | indexing.RULES | products.RULES | control.RULES
_RULES |= kernels.RULES


class Export(Translator):
    """The ONNX graph around one model.

    Attributes:
        model: In float32, unless it is in float64: runtimes have few kernels for half precision.
        specs: The shape and dtype of each of its inputs, with symbols for the sizes that vary.
    """

    def __init__(self, model: Model, weights: Weights, sizes: Mapping[str, symbolic.Size]) -> None:
        super().__init__(_RULES)
        self.model = model.with_precision(model.precision.full.name)
        self._weights = self.model.cast(weights).with_encoding(None)
        self.specs = symbolic.inputs(self.model, self._weights, sizes)
        self._bounds = sizes

    def model_input(self, name: str) -> Value:
        """Add an input that the model takes as it is."""
        spec, axes = self.specs[name], self.model.graph.inputs[name].shape
        value = self.input(name, spec.shape, spec.dtype, [axis or "batch" for axis in axes])
        for axis, size in zip(axes, spec.shape, strict=True):
            if isinstance(bounds := self._bounds.get(str(axis)), tuple | list):
                value = self._bounded(value, size, str(axis), *bounds)
        return value

    def apply(self, inputs: Mapping[str, Value]) -> Any:
        """Add the model, and give its output or a dict of them."""
        narrow, remainders = dict(inputs), {}
        with jax.enable_x64(True):
            for name in sorted(unrounded.input_names(self.model.graph, self._weights) & {*inputs}):
                narrow[name], remainders[name] = self.call(symbolic.rounded, inputs[name])
        with self.model.precision.scope(), symbolic.explaining():
            return self.call(self._outputs, narrow, remainders)

    def _outputs(self, inputs: dict[str, Array], remainders: dict[str, Array]) -> Any:
        """The model's outputs, with NaN in each row that `predict` would refuse."""
        graph, precision = self.model.graph, self.model.precision
        named = boundary_of(self.model).on_device(inputs)
        lowering = kernels.lowering(graph)
        result = compiler.run(
            graph, precision, self._weights, named, lowering=lowering, remainders=remainders
        )
        result.raise_faults()
        rows = next(iter(inputs.values())).shape[:1]
        # Some of a runtime's operations, such as a max pool, would pass over a NaN.
        floats = (result.values[node] for node in graph.inputs.values() if node.dtype is None)
        conditions = [*(fault.valid for fault in result.faults), *map(jnp.isfinite, floats)]
        failed = jnp.zeros(rows, bool)
        for valid in conditions:
            is_by_row = valid.shape[:1] == rows and not graph.mixes_rows_in_inference
            failed |= ~valid.all(tuple(range(is_by_row, valid.ndim)))
        result.failed = None
        return jax.tree.map(
            lambda y: spoil(y, failed.reshape(*rows, *[1] * (y.ndim - 1))) if conditions else y,
            result.outputs(graph, precision),
        )

    def write(self, path: container.FilePath) -> None:
        """Check the graph and write it, atomically."""
        constants = self.constants(self.main.prune())
        for node in self.main.all_nodes():
            if node.refusal:
                fix = "Write it with other operations, or export StableHLO: a name without .onnx."
                if "float64" in node.refusal:
                    fix = "Export model.with_precision('float32'), with its cast of the weights."
                who = f"layer {node.layer!r}" if node.layer else "this model"
                raise ConfigError(
                    f"{who} cannot be exported to ONNX: it uses {node.refusal}.\n{fix}"
                )
        if (size := sum(array.nbytes for array in constants.values())) > _MAX_BYTES:
            raise ConfigError(
                f"an ONNX file holds 2 GiB, and these weights take {size / 2**30:.1f} GiB.\n"
                "Make them smaller with nn.quantize, or export StableHLO."
            )
        domains = {node.attributes.get("domain", "") for node in self.main.nodes} | {""}
        has_patterns = any(node.op == "RegexFullMatch" for node in self.main.nodes)
        versions = OPSETS | ({"": _OPSET_OF_PATTERNS} if has_patterns else {})
        proto = helper.make_model(
            self.proto(self.main, constants),
            opset_imports=[helper.make_opsetid(name, versions[name]) for name in sorted(domains)],
            ir_version=IR_VERSION,
            producer_name="axonal",
        )
        data = proto.SerializeToString()
        onnx.checker.check_model(data)
        with container.writing(path) as temporary:
            temporary.write_bytes(data)

    def free_name(self, name: str) -> str:
        """A name for an output, which ONNX does not let share one with an input."""
        taken = {value.name for value in (*self.main.inputs, *self.main.outputs)}
        return self.free_name(f"{name}_output") if name in taken else name

    def _bounded(self, x: Value, size: Any, axis: str, least: int, most: int | None) -> Value:
        """An input that fails to run outside an axis's bounds, as the program would be wrong."""
        actual = self.sizes([size])
        clipped = self.op("Clip", actual, *(np.array(n, np.int64) for n in (least, most or 2**62)))
        excess = self.op("Abs", self.op("Sub", actual, clipped))
        shape = self.op("Add", self.op("Shape", x), excess)
        rule = f"{x.name}: axis {axis} takes sizes from {least}" + f" to {most}" * bool(most)
        return x._replace(name=self.op("Reshape", x, shape, name=rule))


def export(
    path: container.FilePath, model: Model, weights: Weights, sizes: Mapping[str, symbolic.Size]
) -> None:
    """Write a model with its own inputs and outputs. An unnamed output is called `output`."""
    graph = Export(model, weights, sizes)
    outputs = graph.apply({name: graph.model_input(name) for name in graph.specs})
    for name in model.graph.outputs:
        graph.output(graph.free_name(name or "output"), outputs if name is None else outputs[name])
    graph.write(path)
