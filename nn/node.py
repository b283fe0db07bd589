"""Nodes: the values that flow through a graph, and the layer calls that make them."""

import dataclasses
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from axonal.core.errors import ConfigError, PrecisionError, ShapeError, unknown
from axonal.core.guidance import guided
from axonal.nn.layer import Axis, Layer, as_layer
from axonal.nn.precision import DType, is_float

if TYPE_CHECKING:
    from axonal.nn.graph.composite import Composite
    from axonal.nn.model import Model
    from axonal.nn.scope import Facts

Shape = tuple[int | str | None, ...]
"""`None` is the batch axis, and a string names an axis of varying size."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A symbolic value in a graph.

    Attributes:
        shape: Sizes, with `None` for the batch axis and a name for an axis of varying size.
        dtype: An integer or bool dtype, or `None` for floating, which the policy decides.
        masks: The bool node that marks the real positions of each masked axis, by axis name.
        call: The layer call that makes this node; `None` for an input.
    """

    shape: Shape
    dtype: DType | None
    masks: Mapping[str, "Node"]
    call: "Call | None"

    # Makes NumPy scalars defer to the reflected operators below.
    __array_ufunc__ = None

    def axis(self, axis: Axis) -> int:
        """The position of an axis given by name or by a possibly negative number."""
        if isinstance(axis, str):
            if axis not in self.shape:
                names = [size for size in self.shape if isinstance(size, str)]
                raise ShapeError(unknown("axis", axis, names))
            return self.shape.index(axis)
        if type(axis) is not int or not -len(self.shape) <= axis < len(self.shape):
            raise ShapeError(f"there is no axis {axis!r} in shape {self.shape}.")
        return axis % len(self.shape)

    def __repr__(self) -> str:
        source = repr(self.call.layer) if self.call else "input"
        return f"<Node {self.shape} {self.dtype or 'float'} from {source}>"

    def __rshift__(self, layer: "Layer | Model") -> "Node":
        if isinstance(layer, Node):
            raise ConfigError("the right side of >> is a node. Write node >> layer.")
        return as_layer(layer)(self)

    def __add__(self, other: "Node | float") -> "Node":
        return _arithmetic("+", self, other)

    def __radd__(self, other: float) -> "Node":
        return _arithmetic("+", other, self)

    def __sub__(self, other: "Node | float") -> "Node":
        return _arithmetic("-", self, other)

    def __rsub__(self, other: float) -> "Node":
        return _arithmetic("-", other, self)

    def __mul__(self, other: "Node | float") -> "Node":
        return _arithmetic("*", self, other)

    def __rmul__(self, other: float) -> "Node":
        return _arithmetic("*", other, self)

    def __truediv__(self, other: "Node | float") -> "Node":
        return _arithmetic("/", self, other)

    def __rtruediv__(self, other: float) -> "Node":
        return _arithmetic("/", other, self)

    def __neg__(self) -> "Node":
        return _arithmetic("*", self, -1)

    # A layer with several outputs returns a tuple; these let type checkers accept unpacking it.
    def __iter__(self) -> Iterator["Node"]:
        self._not_a_tuple()

    def __getitem__(self, index: int) -> "Node":
        self._not_a_tuple()

    def _not_a_tuple(self) -> NoReturn:
        raise ConfigError(f"{self!r} is a single node. Use nn.Slice or nn.Split to take parts.")


def aliases(node: Node, axis: str) -> set[Axis]:
    """The ways to say a named axis: its name, and its position from either end."""
    position = node.axis(axis)
    return {axis, position, position - len(node.shape)}


@dataclasses.dataclass(eq=False, repr=False)
class Call:
    """One application of a layer to nodes.

    Attributes:
        blocks: The enclosing blocks that prefix the layer's name, outermost first.
        facts: What abstract evaluation saw the layer declare.
    """

    layer: Layer
    inputs: tuple[Node, ...]
    blocks: tuple["Composite", ...]
    facts: "Facts"
    outputs: tuple[Node, ...] = ()


@guided
class Input(Node):
    """An input of a graph.

    Args:
        name: The key under which the data is passed when there are several inputs.
        shape: Starts with the batch axis, `None`. A string names an axis of varying size.
        dtype: An integer or bool dtype for ids or masks. Leave it out for floating data.
        mask: A bool node of shape `(None, axis_name)`, true at the real positions of that
            axis, or one for each of several axes.
        default: Makes the input optional: the value that fills it when it is left out.

    Examples:
        >>> tokens = nn.Input("tokens", (None, "time"), "int32")
        >>> (tokens >> nn.Embedding(1000, 16)).shape
        (None, 'time', 16)
    """

    name: str
    default: float | None

    def __init__(
        self,
        name: str,
        shape: Sequence[int | str | None],
        dtype: DTypeLike | None = None,
        *,
        mask: Node | Sequence[Node] | None = None,
        default: float | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigError(
                f"an Input starts with its name: Input('x', (None, 3)); got {name!r}."
            )
        sizes = _input_shape(name, shape)
        masks = () if mask is None else mask if isinstance(mask, tuple | list) else (mask,)
        by_axis = {_masked_axis(name, sizes, node): node for node in masks}
        super().__init__(sizes, _input_dtype(name, dtype), by_axis, None)
        if default is not None and not (isinstance(default, numbers.Real) and np.isfinite(default)):
            raise ConfigError(f"input {name!r}: default must be a number, but is {default!r}.")
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "default", None if default is None else np.array(default).item())

    def __repr__(self) -> str:
        return f"<Input {self.name!r} {self.shape} {self.dtype or 'float'}>"


def _input_shape(name: str, shape: Any) -> Shape:
    sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if not sizes or sizes[0] is not None:
        raise ShapeError(
            f"input {name!r}: the shape starts with the batch axis, None, but is {shape!r}.\n"
            f"For examples of that shape, write {(None, *sizes)}."
        )
    for size in sizes[1:]:
        if not (isinstance(size, str) or (isinstance(size, numbers.Integral) and int(size) > 0)):
            raise ShapeError(
                f"input {name!r}: {size!r} in {sizes} is not a size. Give a number above 0, or "
                "name an axis of varying size, as in (None, 'time', 3)."
            )
    return tuple(int(size) if isinstance(size, numbers.Integral) else size for size in sizes)


def _input_dtype(name: str, dtype: DTypeLike | None) -> DType | None:
    if dtype is None:
        return None
    try:
        resolved = np.dtype(dtype)
    except TypeError:
        raise ConfigError(f"input {name!r}: {dtype!r} is not a dtype.") from None
    if is_float(resolved):
        raise PrecisionError(
            f"input {name!r} asks for {resolved}, but the policy decides floating dtypes.\n"
            "Leave dtype out, and pass precision= to nn.Model. Data of any width is accepted."
        )
    if resolved.kind not in "biu":
        raise ConfigError(f"input {name!r}: dtype must be an integer type or bool, not {resolved}.")
    return resolved


def _masked_axis(name: str, shape: Shape, mask: object) -> str:
    if isinstance(mask, Node) and mask.dtype == np.bool_ and len(mask.shape) == 2:
        batch, axis = mask.shape
        if batch is None and isinstance(axis, str) and axis in shape:
            return axis
    raise ShapeError(
        f"input {name!r} of shape {shape}: a mask is a bool node over the batch and one named "
        f"axis of the input, but got {mask!r}.\n"
        "Write mask = Input('mask', (None, 'time'), bool), and name that axis 'time' here too."
    )


def _arithmetic(symbol: str, left: object, right: object) -> Node:
    from axonal.nn.layers.arithmetic import BY_SYMBOL, Arithmetic

    if isinstance(left, Layer) or isinstance(right, Layer) or (left is right and symbol in "+-"):
        raise ConfigError(
            f"{symbol} binds tighter than >>, so Python reads `x {symbol} x >> block` as "
            f"`(x {symbol} x) >> block`, and a layer is not a value.\n"
            f"Write x {symbol} (x >> block), or nn.Residual(block). To double a node, write 2 * x."
        )
    if isinstance(left, Node) and isinstance(right, Node):
        return BY_SYMBOL[symbol]()(left, right)
    node, scalar = (left, right) if isinstance(left, Node) else (right, left)
    if not (isinstance(node, Node) and isinstance(scalar, numbers.Real)):
        raise ConfigError(
            f"a node combines with a scalar or a node, not {type(scalar).__name__}. "
            "Wrap an array as nn.Constant(array)."
        )
    return Arithmetic(symbol, scalar, reflected=node is right)(node)  # type: ignore[arg-type]
