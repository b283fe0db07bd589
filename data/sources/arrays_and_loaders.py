"""Datasets from arrays, generators and other libraries' loaders."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from axonal.codecs import compare
from axonal.codecs.schema import Schema, Selection
from axonal.core import frames
from axonal.core.errors import ConfigError, DataError
from axonal.core.guidance import guided
from axonal.data.batch import Array, as_batch, count, each, from_item, portion, take
from axonal.data.dataset import Dataset
from axonal.data.source import Batches, Batching, Share, Source, Splitting
from axonal.data.sources.indexed import Indexed
from axonal.data.sources.memory_maps import memory_map

_ONE_SHOT = (
    "an iterator can be read only once, and a dataset is read once per epoch.\n"
    "Pass a function that makes a new one: data.from_generator(make_batches), without calling it."
)
_SAME_COLUMNS = "Give every batch the columns of the first, in the same order."


@guided
def from_arrays(x: Any, y: Any = None, weight: Any = None) -> Dataset:
    """A dataset of the rows of arrays, memory maps, or flat dicts of them.

    The arrays are not copied, and keep their dtypes. A dataframe's column names become the
    dataset's `encoding`.

    Args:
        x: Inputs, `(examples, ...)`.
        y: Targets, `(examples, ...)`.
        weight: Sample weights, matching the leading axes of `y`.

    Examples:
        >>> dataset = data.from_arrays(np.zeros((100, 3)), np.arange(100))
        >>> [len(batch.x) for batch in dataset.shuffle(seed=0).batch(40)]
        [40, 40, 20]
    """
    arrays = each(native, as_batch(x, y, weight))
    if not count(arrays):
        raise DataError("x has no rows. Check the filter or slice that made it.")
    return Dataset(Indexed(arrays, range(count(arrays)), names=_names((x, y))))


def _names(batch: object) -> Schema | None:
    """The schema of `(x, y)`, if `x` has named columns."""
    x, y, *_ = (*batch, None, None) if isinstance(batch, tuple | list) else (batch, None)
    return Schema(features, _columns(y)) if (features := _columns(x)) else None


def _columns(value: object) -> Selection:
    """The column names of a dataframe, or of each one in a dict."""
    if isinstance(value, Mapping):
        return {
            key: names for key, part in value.items() if (names := frames.column_names(part))
        } or None
    return frames.column_names(value)


def from_generator(factory: Callable[[], Iterable[Any]], *, iid: bool = False) -> Dataset:
    """A dataset of the `(x,)`, `(x, y)` or `(x, y, weight)` batches that `factory()` yields.

    The factory is called for every pass, and must start afresh each time.

    Args:
        factory: Takes no argument, and gives an iterator of batches.
        iid: Whether the batches are independent random draws, as from a simulator or a live feed.
            A resumed run then takes whichever come, and does not look for the earlier ones.

    Examples:
        >>> def batches():
        ...     for size in (4, 2):
        ...         yield np.zeros((size, 3)), np.ones(size)
        >>> [batch.x.shape for batch in data.from_generator(batches)]
        [(4, 3), (2, 3)]
    """
    if not isinstance(iid, bool):
        raise ConfigError(f"iid is True or False, not {iid!r}.")
    if isinstance(factory, Iterator):
        raise DataError(_ONE_SHOT)
    if not callable(factory):
        raise DataError(
            f"from_generator takes a function, got {type(factory).__name__}.\n"
            "A list or loader of batches can go straight to fit."
        )
    if not inspect.isgeneratorfunction(factory):
        batches = factory()
        # Python's own iterators never restart; a loader's may.
        is_builtin = type(batches).__module__ in ("builtins", "itertools")
        if is_builtin and isinstance(batches, Iterator) and batches is factory():
            raise DataError(f"the factory returns the same iterator every time: {_ONE_SHOT}")
    return Dataset(Generated(factory, iid=iid))


def as_dataset(source: Any) -> Dataset:
    """A `Dataset` as it is, or any re-iterable of batches wrapped as one."""
    if isinstance(source, Dataset):
        return source
    if isinstance(source, Iterator):
        raise DataError(_ONE_SHOT)
    kind, fix = type(source).__name__, None
    if isinstance(source, str | os.PathLike) or frames.has_columns(source):
        fix = "data.from_table(source, features, target).batch(32)"
    elif hasattr(source, "shape") or isinstance(source, Mapping):
        fix = "data.from_arrays(x, y).batch(32)"
    elif isinstance(source, tuple | list) and any(hasattr(item, "shape") for item in source[:3]):
        kind, fix = f"{kind} of arrays", "data.from_arrays(x, y).batch(32)"
    elif not isinstance(source, Iterable):
        fix = "data.from_generator(function)" if callable(source) else "data.from_arrays(x, y)"
        fix = "a loader that batches it" if hasattr(source, "__getitem__") else fix
    if fix:
        raise DataError(f"expected a dataset or a loader of batches, got a {kind}.\nUse {fix}.")
    try:
        length = len(source)
    except (TypeError, NotImplementedError):
        length = None
    if length == 0:
        raise DataError(f"the {kind} has no batches. Check what fills it.")
    endless = length is not None and length >= sys.maxsize // 2**20
    names = _names(source[0]) if isinstance(source, list | tuple) else None
    return Dataset(Generated(functools.partial(iter, source), None if endless else length, names))


def native(array: Array) -> Array:
    """An array in the machine's byte order. Memory maps are converted as they are read."""
    if array.dtype.isnative or memory_map(array) is not None:
        return array
    return array.astype(array.dtype.newbyteorder("="))


@dataclass(frozen=True, eq=False)
class Generated(Source):
    """Batches that someone else makes."""

    factory: Callable[[], Iterable[Any]]
    length: int | None = None
    names: Schema | None = None
    iid: bool = False

    @property
    def host_code(self) -> tuple[object, ...]:
        return (self.factory,)

    @property
    def is_iid(self) -> bool:
        return self.iid

    @property
    def schema(self) -> Schema | None:
        return self.names

    def steps(self, batching: Batching) -> int | None:
        return self.length

    def batches(self, batching: Batching, epoch: int, start: int, share: Share) -> Batches:
        batches = self.factory()
        if not isinstance(batches, Iterable):
            raise DataError(f"the factory must yield batches, but returned {batches!r:.60}.")
        items, step, first = iter(batches), 0, None
        try:
            for item in items:
                batch = from_item(item, f"batch {step}: ")
                if not (rows := count(batch)):
                    raise DataError(f"batch {step} has no rows. Skip it in the generator.")
                if names := _names(item):
                    compare.check(first := first or names, names, f"batch {step}", _SAME_COLUMNS)
                if step >= start:
                    yield each(_copy, take(batch, portion(rows, share)))
                step += 1
        finally:
            if close := getattr(items, "close", None):
                close()
        if step == 0:
            raise DataError(
                f"the generator or loader gave no batches in epoch {epoch + 1}.\n"
                "It must start afresh, with at least one batch, each time that it is read."
            )

    def split(self, cut: Splitting) -> NoReturn:
        raise ConfigError("cannot split a generator or loader. Make one for each part.")


def _copy(array: Array) -> Array:
    # A generator may refill its buffer while this batch still waits in a queue.
    return np.array(array, array.dtype.newbyteorder("="), order="C")
