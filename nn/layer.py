"""The base class of every layer."""

import dataclasses
import numbers
import re
from collections.abc import Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Literal,
    dataclass_transform,
    get_args,
    get_origin,
    overload,
)

import numpy as np

from axonal.core import advice
from axonal.core.errors import ConfigError, unknown
from axonal.core.guidance import guided

if TYPE_CHECKING:
    from axonal.nn.node import Node

Axis = int | str
"""An axis by number, counting the batch axis as 0, or by the name that an `Input` gave it."""

_KINDS: dict[Any, tuple[Any, str]] = {
    bool: ((bool, np.bool_), "True or False"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "text"),
}


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _LayerOptions:
    """Makes each subclass a frozen dataclass that is compared by identity."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        init = "__init__" not in vars(cls)
        dataclasses.dataclass(frozen=True, eq=False, repr=False, init=init)(cls)
        guided(cls)


class Layer(_LayerOptions):
    """A layer: its options as dataclass fields, and a pure `forward(self, scope, *inputs)`.

    That one definition yields the output shape, the summary row, the initial weights, the casts
    and the saved form. One object applied twice shares its weights; two equal objects do not.

    A subclass may state these facts as class attributes. The defaults are always safe.

    Attributes:
        computes_in: `"compute"` for the policy's compute dtype, `"full"` for its full dtype,
            or `"input"` for the widest floating dtype among the inputs.
        floats_only: Whether an integer or bool first input is a mistake.
        keeps_values: Whether the outputs only rearrange the inputs' values, as a reshape does.
            Index ranges and logits are followed through such layers.
        gives_mask: Whether the last input is the outputs' new mask on the axis that it has.

    Examples:
        >>> class Scale(nn.Layer):
        ...     start: float = 2.0
        ...
        ...     def forward(self, scope, x):
        ...         return x * scope.param("scale", x.shape[-1:], self.start)
        >>> model = nn.Model(nn.Input("x", (None, 2)) >> Scale())
        >>> model.predict(model.init(), [[1.0, 3.0]]).tolist()
        [[2.0, 6.0]]
    """

    name: str | None = dataclasses.field(default=None, kw_only=True)

    computes_in: ClassVar[Literal["compute", "full", "input"]] = "compute"
    floats_only: ClassVar[bool] = False
    keeps_values: ClassVar[bool] = False
    gives_mask: ClassVar[bool] = False

    if TYPE_CHECKING:
        # Each layer has its own number of inputs, which one signature cannot express.
        def forward(self, *args: Any, **kwargs: Any) -> Any: ...

    @property
    def mixes_rows(self) -> bool:
        """Whether a row's result depends on other rows. If not, a batch may be padded or tiled."""
        return True

    @property
    def mixes_rows_in_inference(self) -> bool:
        """The same outside training. It is `mixes_rows`, unless a layer says otherwise."""
        return self.mixes_rows

    @property
    def mixed_axes(self) -> Sequence[Axis] | None:
        """The input axes along which values are mixed or moved; `None` means any.

        A mask on such an axis must be honoured, by reading `scope.mask()`.
        """
        return None

    @property
    def owner(self) -> "Layer":
        """The layer whose name and weights this one uses: itself, unless it is tied to another."""
        return self

    def check(self) -> None:
        """Validate the options, usually with `require`. Called on construction."""

    def require(self, option: str, valid: bool, expected: str) -> None:
        """Raise a `ConfigError` about an option unless `valid`."""
        if not valid:
            value = getattr(self, option)
            problem = f"{self.title}: {option} must be {expected}, but is {value!r}."
            raise ConfigError(f"{problem}\n{advice.POSITIONS.get((self.op, option), '')}".rstrip())

    def require_positive(self, *options: str) -> None:
        """Require options, each `None`, a whole number or a tuple of them, to be at least 1."""
        for option in options:
            value = getattr(self, option)
            sizes = () if value is None else value if isinstance(value, tuple) else (value,)
            valid = all(type(size) is int and size > 0 for size in sizes)
            self.require(option, valid, "a whole number above 0")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = _plain(getattr(self, field.name))
            object.__setattr__(self, field.name, value)
            if field.type in _KINDS:
                kind, expected = _KINDS[field.type]
                is_flag = isinstance(value, bool)
                valid = isinstance(value, kind) and is_flag == (field.type is bool)
                self.require(field.name, valid, expected)
            elif get_origin(field.type) is Literal and value not in get_args(field.type):
                known = map(str, get_args(field.type))
                raise ConfigError(f"{self.title}: {unknown(field.name, value, known)}")
        named = isinstance(self.name, str) and self.name != "" and "/" not in self.name
        self.require("name", self.name is None or named, "text without '/'")
        self.check()

    @property
    def op(self) -> str:
        """The class name in snake case, from which automatic names are made."""
        words = type(self).__name__.strip("_").replace("ReLU", "Relu").replace("SiLU", "Silu")
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z])", "_", words).lower()

    @property
    def title(self) -> str:
        """The class and the given name, for messages."""
        return type(self).__name__ + (f" {self.name!r}" if self.name else "")

    def options(self) -> dict[str, str]:
        """The options that differ from their defaults, as short text."""
        return {
            field.name: show_option(value)
            for field in dataclasses.fields(self)
            for value in [getattr(self, field.name)]
            if field.name != "name"
            and not (type(value) is type(field.default) and value == field.default)
        }

    def __repr__(self) -> str:
        options = self.options() | ({"name": repr(self.name)} if self.name else {})
        return f"{type(self).__name__}({', '.join(f'{k}={v}' for k, v in options.items())})"

    def __call__(self, *inputs: "Node") -> "Node":
        """Add this layer to the graph. A layer with several outputs gives a tuple of nodes."""
        from axonal.nn.graph.building import apply

        return apply(self, inputs)

    def __rshift__(self, other: "Layer") -> "Layer":
        from axonal.nn.graph.composite import Block

        return Block(self, other)

    @overload
    def __rrshift__(self, inputs: "tuple[Node, ...]") -> "Node": ...
    @overload
    def __rrshift__(self, inputs: "type[Layer]") -> "Layer": ...
    def __rrshift__(self, inputs: Any) -> Any:
        if isinstance(inputs, tuple | list):
            return self(*inputs)
        return as_layer(inputs) >> self


def as_layer(value: object) -> Layer:
    """The layer that `value` stands for, or an error that names the usual slip."""
    if isinstance(value, Layer):
        return value
    if isinstance(value, type) and issubclass(value, Layer):
        name = value.__name__
        raise ConfigError(f"{name} is a class, not a layer. Write {name}(...), with parentheses.")
    if hasattr(value, "as_layer"):
        return as_layer(value.as_layer())
    hint = " Wrap a function as nn.Lambda(fn)." if callable(value) else ""
    raise ConfigError(f"expected a layer, but got {type(value).__name__}.{hint}")


def _plain(value: Any) -> Any:
    """An option as an immutable, plain Python value."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        value = np.array(value)
        value.flags.writeable = False
    return tuple(map(_plain, value)) if type(value) in (list, tuple) else value


def show_option(value: object) -> str:
    """An option as short text: a literal where it is one, and otherwise its name or shape."""
    if isinstance(value, np.ndarray):
        return f"array{list(value.shape)}"
    if isinstance(value, Layer):
        return value.title
    if value is None or isinstance(value, str | tuple | numbers.Number | np.dtype):
        return repr(value)
    return str(getattr(value, "__name__", type(value).__name__))


class Pointwise(Layer):
    """A layer whose result at a position depends on its inputs at that position alone."""

    mixes_rows = False
    mixed_axes = ()
