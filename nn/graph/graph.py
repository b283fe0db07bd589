"""A graph as data: its calls in order, its inputs, and the name and variables of each layer."""

import fnmatch
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property

from axonal.core.errors import ConfigError, ShapeError, unknown
from axonal.nn.graph.composite import Composite
from axonal.nn.layer import Layer
from axonal.nn.node import Call, Input, Node
from axonal.nn.scope import Variable

Outputs = Node | Mapping[str, Node]
Variables = dict[str, dict[str, Variable]]


class Graph:
    """Everything that a set of output nodes depends on.

    Args:
        outputs: A node, or nodes by name.
        names: Names that layers already have and keep.
        retired: Names of removed layers, which no other layer may take.

    Attributes:
        outputs: The outputs by name; a single unnamed output has the name `None`.
        inputs: The inputs by name.
        calls: The layer calls, each after those that it depends on.
        names: The name of each layer that owns a name (see `Layer.owner`).
        params: The declared parameters, as `{layer: {name: Variable}}`.
        state: The declared state, in the same form.
    """

    def __init__(
        self, outputs: Outputs, names: Mapping[Layer, str] = {}, retired: Iterable[str] = ()
    ) -> None:
        self.outputs = _check_outputs(outputs)
        inputs, self.calls = walk(self.outputs.values())
        self.inputs = _by_name(inputs)
        used = {call.layer.owner for call in self.calls}
        self.retired = frozenset(retired) | {names[layer] for layer in names if layer not in used}
        kept = {layer: name for layer, name in names.items() if layer in used}
        self.names = _Namer(self.calls, kept, self.retired).names
        self.params: Variables = {}
        self.state: Variables = {}
        for call in self.calls:
            self._declare(self.params, call, call.facts.params)
            self._declare(self.state, call, call.facts.state)

    def name(self, call: Call) -> str:
        """The name of a call's layer."""
        return self.names[call.layer.owner]

    def source(self, node: Node) -> str:
        """The name of the input or layer that gives a node."""
        return self.name(node.call) if node.call else getattr(node, "name", "")

    @cached_property
    def mixes_rows(self) -> bool:
        """Whether any row's result may depend on the rest of its batch."""
        return any(
            call.layer.mixes_rows or call.facts.draws_per_batch or call.facts.updates_state
            for call in self.calls
        )

    @cached_property
    def mixes_rows_in_inference(self) -> bool:
        """The same outside training, where nothing is random and no state changes."""
        return any(call.layer.mixes_rows_in_inference for call in self.calls)

    @cached_property
    def masks(self) -> frozenset[Node]:
        """The nodes that the inputs have as their masks."""
        return frozenset(mask for node in self.inputs.values() for mask in node.masks.values())

    @cached_property
    def readers(self) -> Counter[Node]:
        """How often each node is read: as a layer's input, as a mask or as an output."""
        nodes = [*self.outputs.values(), *(node for call in self.calls for node in call.inputs)]
        return Counter([*nodes, *{mask for node in nodes for mask in node.masks.values()}])

    def matching(self, pattern: str) -> set[str]:
        """The layers, if any, that match a layer's or block's name, or a glob pattern."""
        names = self.names.values()
        return {name for name in names if f"{name}/".startswith(f"{pattern}/")} or {
            name
            for name in names
            if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}/*")
        }

    def select(self, patterns: str | Iterable[str]) -> frozenset[str]:
        """The layers that match these patterns, each of which must match some."""
        chosen: set[str] = set()
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            if not isinstance(pattern, str):
                raise ConfigError(f"layers are chosen by name, but got {pattern!r}.")
            if not (matched := self.matching(pattern)):
                names = list(self.names.values())
                if self.matching(f"*/{pattern}"):
                    raise ConfigError(
                        f"unknown layer {pattern!r}. For all of that name within blocks, write "
                        f"'*/{pattern}'."
                    )
                raise ConfigError(unknown("layer", pattern, [*names, *_block_names(names)]))
            chosen |= matched
        return frozenset(chosen)

    def _declare(self, table: Variables, call: Call, declared: dict[str, Variable]) -> None:
        layer = self.name(call)
        for name, variable in declared.items():
            first = table.setdefault(layer, {}).setdefault(name, variable)
            if first.shape != variable.shape:
                raise ShapeError(
                    f"layer {layer!r} is shared, but needs {name!r} of shape {first.shape} in one "
                    f"place and {variable.shape} in another.\n"
                    "Give it inputs of the same width, or use two layer objects."
                )


def walk(nodes: Iterable[Node]) -> tuple[list[Input], list[Call]]:
    """The inputs and calls that nodes depend on, in dependency order and without recursion."""
    order: list[Input | Call] = []
    seen: set[Input | Call] = set()

    def origin(node: Node) -> Input | Call:
        source = node.call or node
        assert isinstance(source, Input | Call)
        return source

    stack = [(origin(node), False) for node in reversed(list(nodes))]
    while stack:
        item, ready = stack.pop()
        if ready:
            order.append(item)
        elif item not in seen:
            seen.add(item)
            needs = item.inputs if isinstance(item, Call) else tuple(item.masks.values())
            stack += [(item, True), *((origin(node), False) for node in reversed(needs))]
    inputs = [item for item in order if isinstance(item, Input)]
    return inputs, [item for item in order if isinstance(item, Call)]


def _check_outputs(outputs: object) -> dict[str | None, Node]:
    named = dict(outputs) if isinstance(outputs, Mapping) else {None: outputs}
    for name, node in named.items():
        if not isinstance(node, Node):
            fix = "Name several outputs in a dict: {'a': a, 'b': b}."
            if isinstance(node, Layer):
                fix = "Start the chain with an input: nn.Input('x', (None, 3)) >> ..."
            raise ConfigError(f"a model's output is a node, not {type(node).__name__}. {fix}")
        if isinstance(outputs, Mapping) and not isinstance(name, str):
            raise ConfigError(f"an output's name is text, not {name!r}.")
        if node.shape[:1] != (None,):
            raise ShapeError(f"an output starts with the batch axis, but has shape {node.shape}.")
    if not named:
        raise ConfigError("a model needs at least one output.")
    return named  # type: ignore[return-value]


def _by_name(inputs: list[Input]) -> dict[str, Input]:
    named: dict[str, Input] = {}
    for node in inputs:
        if named.setdefault(node.name, node) is not node:
            raise ConfigError(f"two inputs are named {node.name!r}. Reuse one, or rename one.")
    return named


def _block_names(names: Iterable[str]) -> dict[str, None]:
    """The blocks, at every depth, that hold these layers."""
    return {name[:i]: None for name in names for i, letter in enumerate(name) if letter == "/"}


class _Namer:
    """Names layers and blocks in graph order, so that names depend on nothing but the graph."""

    def __init__(self, calls: list[Call], kept: dict[Layer, str], retired: frozenset[str]) -> None:
        self.names = dict(kept)
        self._retired = retired
        self._taken = {*kept.values(), *retired}
        self._old_blocks = _block_names(self._taken)
        self._counts: Counter[str] = Counter()
        self._prefixes: dict[tuple[Composite, ...], str] = {(): ""}
        # An automatic name must not take a place that an explicit one claims later.
        self._explicit = {
            (path[:depth], layer.name)
            for call in calls
            for path in [(*call.blocks, call.layer.owner)]
            for depth, layer in enumerate(path)
        }
        for call in calls:
            if call.layer.owner not in self.names:
                self.names[call.layer.owner] = self._name(call.blocks, call.layer.owner)

    def _name(self, blocks: tuple[Composite, ...], layer: Layer) -> str:
        if blocks not in self._prefixes:
            self._prefixes[blocks] = self._name(blocks[:-1], blocks[-1]) + "/"
        prefix = self._prefixes[blocks]
        explicit = (blocks[-1].inner_names.get(layer) if blocks else None) or layer.name
        name = prefix + (explicit or self._automatic(blocks, prefix, layer.op))
        if name in self._taken:
            reason = "belonged to a removed layer" if name in self._retired else "is used twice"
            raise ConfigError(
                f"the name {name!r} {reason}. Choose another; to share weights, apply one layer "
                "object twice."
            )
        self._taken.add(name)
        return name

    def _automatic(self, blocks: tuple[Composite, ...], prefix: str, op: str) -> str:
        while True:
            name = f"{op}_{self._counts[prefix + op]}"
            self._counts[prefix + op] += 1
            taken = prefix + name in self._taken or prefix + name in self._old_blocks
            if not taken and (blocks, name) not in self._explicit:
                return name
