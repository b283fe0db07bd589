"""Compiled programs that equal models and trainers share within a process.

A program is found by its text, which is always safe. One that is made of Axonal's own parts alone
is also found by their values, which saves tracing it. A user's function or class may read anything
when it is traced, so it is never taken to equal another, nor itself at another time.
"""

import dataclasses
import hashlib
import inspect
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache as persistent

from axonal.atomic import local
from axonal.errors import ConfigError, brief
from axonal.nn.graph.graph import Graph
from axonal.nn.node import Node

T = TypeVar("T")

MOST_PROGRAMS, MOST_BYTES = 64, 16 << 20
"""What is kept. The bytes are those of the programs' text, with which their memory grows."""
_LAYER_BYTES, _LARGEST_OPTION = 8 << 10, 1 << 16


class Key(NamedTuple):
    """What tells a program from others, and about how long its text is."""

    value: Hashable
    size: int


@dataclasses.dataclass
class _Entry:
    size: int
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    value: Any = None


class _Foreign(Exception):
    """A value that cannot be compared."""


_kept: OrderedDict[Hashable, _Entry] = OrderedDict()
_lock = threading.Lock()


def shared(key: Key | None, make: Callable[[], T]) -> T:
    """What `make` gave for this key under the same JAX settings. `None` is shared with nothing."""
    if key is None or key.size > MOST_BYTES:
        return make()
    name = key.value, repr(jax.config.values)
    with _lock:
        entry = _kept.setdefault(name, _Entry(key.size))
        _kept.move_to_end(name)
        while len(_kept) > MOST_PROGRAMS or sum(e.size for e in _kept.values()) > MOST_BYTES:
            _kept.popitem(last=False)
    with entry.lock:  # A second thread waits for the first, and does not compile too.
        if entry.value is None:
            entry.value = make()
        value: T = entry.value
        return value


def forget() -> None:
    """Let go of all that is shared."""
    with _lock:
        _kept.clear()


def joined(keys: Sequence[Key | None], *more: Hashable) -> Key | None:
    """A key for what depends on all of these."""
    known = [key for key in keys if key]
    whole = Key((*(key.value for key in known), *more), sum(key.size for key in known))
    return whole if len(known) == len(keys) else None


def by_text(traced: jax.stages.Traced, lowered: jax.stages.Lowered) -> Key | None:
    """A key for a program. It has none if it calls back into Python, which its text hides."""
    if sum(getattr(constant, "nbytes", 0) for constant in traced.jaxpr.consts) > MOST_BYTES:
        return None
    text = lowered.as_text()
    digest = hashlib.sha256(text.encode()).digest()
    key = Key((digest, lowered.in_tree, lowered.out_tree), len(text))
    return None if "callback" in text else key


def by_value(*parts: object) -> Key | None:
    """A key for graphs, layers, losses and their options. It has none if one is a user's own."""
    layers = sum(len(part.calls) for part in parts if isinstance(part, Graph))
    try:
        return Key(_value(parts), layers * _LAYER_BYTES)
    except _Foreign:
        return None


def _value(part: Any) -> Hashable:
    kind: Any = type(part)
    if part is None or kind in (bool, int, float, str) or isinstance(part, np.dtype):
        return repr(part)  # Unlike ==, this tells 1 from 1.0 and True, and 0.0 from -0.0.
    if kind in (tuple, list):
        return tuple(map(_value, part))
    if isinstance(part, Mapping):
        return Mapping, _value(list(part.items()))
    if isinstance(part, np.ndarray | np.generic) and part.nbytes <= _LARGEST_OPTION:
        return part.dtype, part.shape, part.tobytes()
    if isinstance(part, Graph):
        return _graph(part)
    if str(getattr(part, "__module__", "")).startswith("axonal."):
        if inspect.isfunction(part) and "<locals>" not in part.__qualname__:
            return part
        if dataclasses.is_dataclass(part) and not isinstance(part, type):
            return kind, _value([getattr(part, field.name) for field in dataclasses.fields(part)])
    raise _Foreign


def _graph(graph: Graph) -> Hashable:
    nodes = [*graph.inputs.values(), *(node for call in graph.calls for node in call.outputs)]
    number: dict[Node, int] = {node: i for i, node in enumerate(nodes)}
    return _value(
        [
            [(name, node.default) for name, node in graph.inputs.items()],
            [(n.shape, n.dtype, {k: number.get(m) for k, m in n.masks.items()}) for n in nodes],
            [(graph.name(c), c.layer, [number[node] for node in c.inputs]) for c in graph.calls],
            {name: number[node] for name, node in graph.outputs.items()},
        ]
    )


def compilation_cache(directory: str | os.PathLike[str] | None) -> None:
    """Keep compiled programs in a directory, so that later processes need not compile them.

    This turns on JAX's persistent cache, for all that the process compiles from now on. **Whoever
    can write to the directory can run code in your process**, so keep it to yourself.

    Args:
        directory: It is made if need be, for its owner alone. `None` turns the cache off again.
    """
    folder = None if directory is None else local(directory).resolve()
    try:
        if folder:
            folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot keep compiled programs in {folder}: {brief(error)}") from None
    persistent.reset_cache()
    jax.config.update("jax_compilation_cache_dir", folder and str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
