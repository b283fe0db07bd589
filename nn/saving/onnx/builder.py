"""Collects ONNX nodes and constants, and computes the sizes that vary."""

import ast
import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

Size = Any
"""An integer, or one of JAX's expressions in the sizes of the varying axes."""

_ARITHMETIC = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}
_FUNCTIONS = {"mod": "Mod", "max": "Max", "min": "Min"}


class Value(NamedTuple):
    """A tensor of the graph.

    Attributes:
        fixed: Whether it depends on constants alone.
        scalar: Its value, if it is a single number that the program states.
    """

    name: str
    shape: tuple[Size, ...]
    dtype: Any
    fixed: bool = False
    scalar: object = None


Operand = Value | str | np.ndarray[Any, Any] | None


@dataclasses.dataclass
class OnnxNode:
    """An operator, and the layer that it is part of. A `refusal` says why it cannot be written."""

    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    layer: str | None
    refusal: str | None = None


@dataclasses.dataclass
class Subgraph:
    """The whole graph, or that of a loop or a branch, which may read the tensors around it."""

    inputs: list[Value] = dataclasses.field(default_factory=list)
    outputs: list[Value] = dataclasses.field(default_factory=list)
    nodes: list[OnnxNode] = dataclasses.field(default_factory=list)

    def prune(self) -> set[str]:
        """Drop the nodes that no output needs, and give the names that are read."""
        needed = {value.name for value in self.outputs}
        kept = []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                kept.append(node)
                needed.update(node.inputs, *(body.prune() for body in _bodies(node)))
        self.nodes = kept[::-1]
        return needed

    def all_nodes(self) -> Iterator[OnnxNode]:
        for node in self.nodes:
            yield node
            for body in _bodies(node):
                yield from body.all_nodes()


def _bodies(node: OnnxNode) -> list[Subgraph]:
    return [value for value in node.attributes.values() if isinstance(value, Subgraph)]


class Builder:
    """An ONNX graph in the making. Its own names start with a slash, unlike those of users."""

    def __init__(self) -> None:
        self.main = self._body = Subgraph()
        self.layer: str | None = None
        self._constants: dict[str, Any] = {}
        self._constant_names: dict[object, str] = {}
        self._sizes: dict[str, str] = {}
        self._axis_names: dict[str, str] = {}
        self._numbers = itertools.count()

    def fresh(self, hint: str) -> str:
        return f"/{self.layer + '/' if self.layer else ''}{hint}_{next(self._numbers)}"

    def input(self, name: str, shape: Sequence[Size], dtype: Any, axes: Sequence[object]) -> Value:
        """Add an input. `axes` has the name to show for each size that varies."""
        self.main.inputs.append(value := Value(name, tuple(shape), np.dtype(dtype)))
        for i, size in enumerate(shape):
            if not isinstance(size, int) and str(size) not in self._sizes:
                self._sizes[str(size)] = self.op("Shape", value, start=i, end=i + 1)
                self._axis_names[str(size)] = str(axes[i])
        return value

    def output(self, name: str, value: Value) -> None:
        self._body.nodes.append(OnnxNode("Identity", [value.name], [name], {}, None))
        self._body.outputs.append(value._replace(name=name))

    def op(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        """Add an operator with one output."""
        return self.ops(op, 1, *inputs, **attributes)[0]

    def ops(self, op: str, outputs: int, *inputs: Operand, **attributes: Any) -> list[str]:
        names = [self.fresh(op) for _ in range(outputs)]
        input_names = [self.name(operand) for operand in inputs]
        self._body.nodes.append(OnnxNode(op, input_names, names, attributes, self.layer))
        return names

    def refuse(self, reason: str, outputs: int, *inputs: Operand) -> list[str]:
        """Stand in for something that cannot be written. It is an error only if it is needed."""
        names = self.ops("Refused", outputs, *inputs)
        self._body.nodes[-1].refusal = reason
        return names

    def name(self, operand: Operand) -> str:
        if isinstance(operand, np.ndarray):
            return self.constant(operand)
        return operand.name if isinstance(operand, Value) else operand or ""

    def constant(self, array: Any) -> str:
        """Store an array once, however often it is used."""
        host = np.asarray(array)
        key = (host.dtype, host.shape, host.tobytes()) if host.size <= 64 else id(array)
        if key not in self._constant_names:
            self._constant_names[key] = self.fresh("constant")
            self._constants[self._constant_names[key]] = array
        return self._constant_names[key]

    def cast(self, x: Operand, dtype: Any) -> str:
        if isinstance(x, Value) and x.dtype == dtype:
            return x.name
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def transpose(self, x: Operand, order: Iterable[int]) -> str:
        order = list(map(int, order))
        if order == sorted(order):
            return self.name(x)
        if isinstance(x, Value) and 1 in x.shape:  # Axes of 1 keep a runtime from its fast paths.
            kept = [axis for axis, size in enumerate(x.shape) if size != 1]
            squeezed = self.reshape(x, [x.shape[axis] for axis in kept])
            moved = self.transpose(squeezed, [kept.index(axis) for axis in order if axis in kept])
            return self.reshape(moved, [x.shape[axis] for axis in order])
        return self.op("Transpose", x, perm=order)

    def reshape(self, x: Operand, shape: Sequence[Size]) -> str:
        varying = [not isinstance(size, int | np.integer) for size in shape]
        if any(size == 0 for size in shape):
            return self.op("Reshape", x, self.sizes(shape), allowzero=1)
        if sum(varying) == 1:  # A constant shape lets a runtime optimise more.
            shape = [-1 if varies else size for size, varies in zip(shape, varying, strict=True)]
        return self.op("Reshape", x, self.sizes(shape))

    def sizes(self, sizes: Iterable[Size]) -> str:
        """Sizes as an int64 vector."""
        sizes = list(sizes)
        if all(isinstance(size, int | np.integer) for size in sizes):
            return self.constant(np.array(sizes, np.int64))
        with self.inside(self.main):
            trees = (ast.parse(str(size).replace("^", "**"), mode="eval") for size in sizes)
            return self.op("Concat", *(self._size(tree.body) for tree in trees), axis=0)

    @contextlib.contextmanager
    def inside(self, body: Subgraph) -> Iterator[Subgraph]:
        """Add the nodes that are made meanwhile to another body."""
        outer, self._body = self._body, body
        try:
            yield body
        finally:
            self._body = outer

    def _size(self, tree: ast.expr) -> str:
        if (text := ast.unparse(tree)) not in self._sizes:
            self._sizes[text] = self._compute(tree)
        return self._sizes[text]

    def _compute(self, tree: ast.expr) -> str:
        match tree:
            case ast.Constant(value=int(number)):
                return self.sizes([number])
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return self.op("Neg", self._size(operand))
            case ast.BinOp(left=left, op=op, right=right):
                return self.op(_ARITHMETIC[type(op)], self._size(left), self._size(right))
            case ast.Call(func=ast.Name(id="floordiv"), args=[left, right]):
                a, b = self._size(left), self._size(right)
                return self.op("Div", self.op("Sub", a, self.op("Mod", a, b)), b)
            case ast.Call(func=ast.Name(id=name), args=arguments) if name in _FUNCTIONS:
                return self.op(_FUNCTIONS[name], *map(self._size, arguments))
        return self.refuse(f"the size {ast.unparse(tree)}", 1)[0]

    def constants(self, names: set[str]) -> dict[str, Any]:
        """The stored arrays among these names."""
        return {name: array for name, array in self._constants.items() if name in names}

    def proto(self, body: Subgraph, constants: dict[str, Any]) -> onnx.GraphProto:
        """A body in ONNX's own form."""

        def node_proto(node: OnnxNode) -> onnx.NodeProto:
            attributes: dict[str, Any] = {
                key: self.proto(value, {}) if isinstance(value, Subgraph) else value
                for key, value in node.attributes.items()
            }
            attributes.setdefault("name", node.outputs[0])
            return helper.make_node(node.op, node.inputs, node.outputs, **attributes)

        def value_info(value: Value) -> onnx.ValueInfoProto:
            shape = [
                int(size) if isinstance(size, int | np.integer) else self._axis_names.get(str(size))
                for size in value.shape
            ]
            kind = helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))
            return helper.make_tensor_value_info(value.name, kind, shape)

        return helper.make_graph(
            list(map(node_proto, body.nodes)),
            "axonal" if body is self.main else self.fresh("body"),
            list(map(value_info, body.inputs)),
            list(map(value_info, body.outputs)),
            [numpy_helper.from_array(np.asarray(a), name) for name, a in constants.items()],
        )
