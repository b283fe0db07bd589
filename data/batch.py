"""The batch, and the checks that any set of arrays passes on its way in."""

import dis
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from axonal.core import advice
from axonal.core.errors import DataError, brief, columns
from axonal.core.extras import from_torch
from axonal.core.guidance import WrongUnpacking
from axonal.identity.digests import array_digest, digest

Array: TypeAlias = NDArray[Any]
_INTO_TWO = bytes([dis.opmap["UNPACK_SEQUENCE"], 2])


class Batch(NamedTuple):
    """Inputs, targets and sample weights: each an array or a flat dict of arrays, rows first."""

    x: Any
    y: Any = None
    weight: Any = None

    def __iter__(self) -> Iterator[Any]:
        # Python's own error for `x, y = batch` does not say what the third value is.
        caller = getattr(inspect.currentframe(), "f_back", None)
        if caller and caller.f_code.co_code.startswith(_INTO_TWO, caller.f_lasti):
            raise WrongUnpacking(advice.CALLS["Batch"])
        return tuple.__iter__(self)


def place(row: int, index: tuple[int, ...] = ()) -> str:
    """Word the position of an element, as in "row 17, column 2"."""
    if not index:
        return f"row {row}"
    if len(index) == 1:
        return f"row {row}, column {index[0]}"
    return f"row {row}, position {tuple(map(int, index))}"


def leaves(batch: Batch) -> Iterator[tuple[str, Any]]:
    """Every array of a batch, with a label such as `x` or `x['price']`."""
    for field, value in zip(Batch._fields, batch, strict=True):
        if isinstance(value, Mapping):
            yield from ((f"{field}[{name!r}]", array) for name, array in value.items())
        elif value is not None:
            yield field, value


def each(fn: Callable[..., Any], *batches: Batch) -> Batch:
    """Apply `fn` to the corresponding arrays of batches that have one structure."""

    def apply(*values: Any) -> Any:
        if isinstance(values[0], dict):
            return {name: fn(*(value[name] for value in values)) for name in values[0]}
        return None if values[0] is None else fn(*values)

    return Batch(*map(apply, *batches))


def count(batch: Batch) -> int:
    """The number of rows in a batch."""
    return len(next(leaves(batch))[1])


def row_bytes(batch: Batch) -> int:
    """The memory that one row of a batch takes."""
    return max(1, sum(array[:1].nbytes for _, array in leaves(batch)))


def checksum(batch: Batch) -> str:
    """A digest of a batch's arrays."""
    return digest(sorted((label, array_digest(array)) for label, array in leaves(batch)))


def take(batch: Batch, rows: Any) -> Batch:
    """The rows of a batch that a slice or an index array selects."""
    return each(lambda array: array[rows], batch)


def join(batches: list[Batch]) -> Batch:
    """Concatenate the rows of several batches."""
    return batches[0] if len(batches) == 1 else each(lambda *a: np.concatenate(a), *batches)


def portion(rows: int, share: tuple[int, int] | None) -> slice:
    """The rows of a batch that fall to host `i` of `n`, for `share=(i, n)`."""
    index, hosts = share or (0, 1)
    size = -(-rows // hosts)
    return slice(index * size, (index + 1) * size)


def as_array(value: Any, label: str) -> Array:
    """View a value as a numeric NumPy array with a row axis, keeping its dtype."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        row, *index = np.argwhere(np.atleast_1d(np.ma.getmaskarray(value)))[0]
        raise DataError(
            f"{label} is a masked array with a hidden value at {place(row, tuple(index))}.\n"
            "Remove those rows, or choose their values with .filled(value)."
        )
    value = from_torch(value)
    if hasattr(value, "toarray"):
        raise DataError(f"{label} is a sparse matrix. Pass a dense one: {label}.toarray().")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise DataError(
            f"the rows of {label} differ in shape ({brief(error)})\n"
            "Use data.from_sequences for unequal lengths, and a dict for several inputs."
        ) from None
    if array.ndim == 0:
        raise DataError(
            f"{label} must be an array with one row per example, got {value!r:.60}.\n"
            "Pass an array, or a flat dict of arrays."
        )
    if array.dtype.kind not in "biuf" and "float" not in array.dtype.name:
        raise DataError(_not_numbers(array, label))
    return array


def _not_numbers(array: Array, label: str) -> str:
    non_numbers = (i for i, value in np.ndenumerate(array) if not isinstance(value, int | float))
    index = next(non_numbers, None)
    if index is None:
        return f"{label} has dtype {array.dtype}, not a numeric one. Convert it: .astype(float)."
    value = array[index]
    value = value.item() if isinstance(value, np.str_ | np.bytes_) else value
    kind, fix = f"values of dtype {array.dtype}", "Convert them to real numbers first."
    if isinstance(value, str | bytes):
        kind, fix = "text", "Convert it to numbers, or let data.from_table turn text into ids."
    elif isinstance(value, list | np.ndarray):
        kind, fix = "nested sequences", "Use data.from_sequences for unequal lengths."
    where = place(index[0], index[1:])
    return f"{label} must hold numbers, but holds {kind}: {value!r:.60} at {where}.\n{fix}"


def as_batch(x: Any, y: Any = None, weight: Any = None, *, where: str = "") -> Batch:
    """Make a batch of numeric arrays of one length. `where` prefixes the messages."""

    def convert(field: str, value: Any) -> Any:
        if value is None and field != "x":
            return None
        if not isinstance(value, Mapping):
            return as_array(value, where + field)
        if not value or not all(isinstance(name, str) for name in value):
            raise DataError(f"{where}{field} must map names to arrays, got keys {list(value)}.")
        return {name: as_array(v, f"{where}{field}[{name!r}]") for name, v in value.items()}

    batch = Batch(*map(convert, Batch._fields, (x, y, weight)))
    if len({len(array) for _, array in leaves(batch)}) > 1:
        shapes = [(label, len(array), array.shape) for label, array in leaves(batch)]
        raise DataError(
            f"{where}the arrays differ in their number of rows\n\n"
            f"{columns([('array', 'rows', 'shape'), *shapes])}\n\n"
            "Give each one row per example on its first axis. Several inputs go in a dict."
        )
    return batch


def from_item(item: Any, where: str) -> Batch:
    """Read what a generator, a loader or a mapped function gave as a batch."""
    if isinstance(item, Mapping) and "x" in item and "y" in item and set(item) <= {*Batch._fields}:
        return as_batch(**item, where=where)
    if item is None or (isinstance(item, tuple | list) and not 1 <= len(item) <= 3):
        received = "None" if item is None else f"{len(item)} items"
        raise DataError(f"{where}expected (x,), (x, y) or (x, y, weight), got {received}.")
    return as_batch(*(item if isinstance(item, tuple | list) else (item,)), where=where)
