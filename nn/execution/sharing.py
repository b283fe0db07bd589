"""Compiled programs that equal models and trainers share within a process.

A program is found by its text and the arrays that it closes over. One that is made of Axonal's own
parts alone is also found by their facts, which saves tracing it. A user's function or class may
read anything when it is traced, so only its trace can tell it from another. What neither describes
in full is not shared.
"""

import dataclasses
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax.experimental.compilation_cache import compilation_cache as persistent

from axonal.core.atomic import local
from axonal.core.errors import ConfigError, brief
from axonal.identity import traces
from axonal.identity.digests import digest
from axonal.identity.facts import Facts, has_code, to_json

T = TypeVar("T")

MOST_PROGRAMS, MOST_BYTES = 64, 16 << 20
"""What is kept. The bytes are those of the programs' text and constants."""
_LAYER_BYTES = 8 << 10  # About how much text a layer makes.


class Key(NamedTuple):
    """What tells a program from others, and about how long its text is."""

    value: Hashable
    size: int


@dataclasses.dataclass
class _Entry:
    size: int
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    value: Any = None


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
    """A key for a traced program. It has none if it depends on something that may change later."""
    # The text may show a large array only as an argument, and without its values.
    arrays = traces.closed_over(traced.jaxpr)
    if any(isinstance(array, jax.Ref) for array in arrays):
        return None
    if (array_bytes := sum(getattr(array, "nbytes", 0) for array in arrays)) > MOST_BYTES:
        return None
    text, values = lowered.as_text(), list(map(traces.constant_text, arrays))
    if "callback" in text or None in values:
        return None
    # A program reads such an argument where it lies, and a NumPy array may be changed in place.
    if "jax.const" in text and not all(isinstance(array, jax.Array) for array in arrays):
        return None
    name = digest(text, values), lowered.in_tree, lowered.out_tree
    return Key(name, len(text) + array_bytes)


def by_value(facts: Facts) -> Key | None:
    """A key for the program that these facts decide. It has none if they hold the user's code."""
    if has_code(facts):
        return None
    size = sum(_LAYER_BYTES * bool(fact.inputs) + fact.array_bytes for fact in facts.values())
    return Key(digest(to_json(facts)), size)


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
