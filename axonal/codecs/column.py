"""What the codecs of a table's columns have in common."""

import dataclasses
import enum
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

from numpy.typing import NDArray

Array = NDArray[Any]
TracedEncoder = Callable[[Any], tuple[Any, Any]]
"""In JAX: from a raw column to its values, and where its row can get no answer."""
Saved = Mapping[str, Any]
"""What an encoding's JSON has for one column, under `columns`, `vocabularies` and so on."""


class Harm(enum.IntEnum):
    """How far a difference from the training data changes what the numbers mean."""

    UNKNOWN = 0
    """They may mean the same, as when windows are longer."""
    NEW_MEANING = 1
    """They mean something else, which only more training can teach the model."""
    MISPLACED = 2
    """What the model has learnt is there, but under another id or at another position."""


class Mismatch(NamedTuple):
    """One difference between some data and the training data."""

    harm: Harm
    text: str


class RawArray(NamedTuple):
    """Columns of one kind, side by side, as a table's reader has loaded them.

    A missing number is NaN. Text is an index into `words`, or -1 where it is missing.

    Attributes:
        names: The column at each position. A column of lists takes several.
        blocks: The rows to fit on, as arrays `(rows, positions)`. They can be read once.
        words: The distinct values of each column of text.
        has_gaps: Whether any of the columns lacks a value.
    """

    names: Sequence[str]
    blocks: Iterable[Array]
    words: Mapping[str, Collection[str]]
    has_gaps: bool


class OnnxInput(Protocol):
    """Adds a column to an ONNX graph, and gives its values and the rows without an answer."""

    def numbers(self, encode: TracedEncoder) -> Any:
        """An input of float64. In a window, a carried number has taken the last value."""

    def strings(
        self, encode: TracedEncoder, ids: Mapping[str, int], pattern: str, default: int, other: int
    ) -> Any:
        """An input of strings, which are looked up in `ids` before `encode` sees them.

        One that is not among them is `default` if it matches the pattern, and else `other`.
        """

    def word_hashes(
        self, encode: TracedEncoder, pattern: str, length: int, missing_values: Sequence[str]
    ) -> Any:
        """An input of strings, as the hashes of their first words, padded with 0 to `length`.

        They are negative for a text such as "nan", which may stand for a missing one.
        """


@dataclasses.dataclass(frozen=True)
class ColumnCodec:
    """How one column is read and becomes numbers.

    This base alone is text that is read but never encoded, as the group of windows may be.
    """

    @property
    def fills_gaps(self) -> bool:
        """Whether a missing value gets a substitute."""
        return False

    @property
    def cell_shape(self) -> tuple[int, ...]:
        """The shape of one row's value."""
        return ()

    @property
    def encoded_width(self) -> int:
        """How many numbers a model gets for that value."""
        return math.prod(self.cell_shape)

    @property
    def gap_values(self) -> Sequence[float]:
        """What each of those is for a missing value; NaN if the training rows had none."""
        return [math.nan] * self.encoded_width

    @classmethod
    def fit(
        cls, codecs: Mapping[str, Self], raw: RawArray, fills: Mapping[str, float] | None
    ) -> Mapping[str, Self]:
        """The codecs of an array's columns, fitted to its rows.

        Args:
            fills: The fill values that the user chose; None if nothing is to be filled.
        """
        return codecs

    @classmethod
    def encoder(cls, codecs: Mapping[str, Self], raw: RawArray) -> Callable[[Array], Array] | None:
        """A function from raw blocks to the model's numbers; None if they are those already."""
        return None

    def encode_value(self, value: Any) -> float:
        """The number for one Python value.

        Raises:
            LookupError: If the value could mean several things, so that a reader must judge.
        """
        raise LookupError

    def export(self, onnx: OnnxInput, missing_values: Sequence[str]) -> Any:
        """Add the column to an ONNX graph, with its encoding."""
        raise NotImplementedError

    def adopting(self, trained: "ColumnCodec") -> "ColumnCodec":
        """This codec with what `trained` was fitted to, in place of its own."""
        return self

    def merged(self, others: Sequence[Self]) -> Self:
        """One codec for the members of an ensemble, which were fitted on different folds."""
        return self

    def mismatches(self, trained: Self) -> Iterator[Mismatch]:
        """How this differs from the training's codec, in words that follow the column's name."""
        yield from ()

    def save(self) -> Saved:
        """The column's part of an encoding's JSON."""
        return {"columns": {"type": "text"}}


def changed_fields(codec: Any, *, without: Collection[str] = ()) -> dict[str, Any]:
    """The fields of a dataclass that do not have their default, which is all that JSON needs."""
    fields = (field for field in dataclasses.fields(codec) if field.name not in without)
    return {f.name: value for f in fields if (value := getattr(codec, f.name)) != f.default}
