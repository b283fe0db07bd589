"""Tokenized examples as a dataset, in the buckets that pad them least."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from axonal.codecs.encoding import schema_of
from axonal.codecs.schema import Schema
from axonal.codecs.text import TextCodec, TokenRows, warn_of_cuts
from axonal.core.errors import ConfigError, DataError, warn
from axonal.core.options import whole
from axonal.data.batch import Array, Batch, each
from axonal.data.dataset import Dataset
from axonal.data.sources.sequences import Sequences, Steps

# Each bucket compiles a step of its own, in about the time that training takes on so many tokens.
_TOKENS_FOR_A_BUCKET = 8000
_MOST_BUCKETS = 6


@dataclass(frozen=True)
class Examples:
    """What some of a source's rows became.

    Attributes:
        rows: The source's row of each example.
        token_targets: On the last axis, each token's target, and whether it counts.
        cut: The source's rows that were cut short, to `longest` tokens.
        packed_rows: If an example holds several rows, all that are in any. `rows` has its first.
    """

    axes: Sequence[TokenRows]
    rows: Sequence[int]
    token_targets: tuple[Sequence[Array], Sequence[Array]] | None = None
    cut: Sequence[int] = ()
    longest: int | None = None
    packed_rows: Sequence[int] = ()


@dataclass(frozen=True)
class SourceRows:
    """What is known of each row of the source, besides its text.

    Attributes:
        column: Reads any column of the table.
    """

    total: int
    y: Any = None
    weight: Any = None
    column: Any = None


def text_schema(encoding: Mapping[str, Any] | None, function: str) -> tuple[Schema, TextCodec]:
    """The schema of a text model's encoding, and its codec."""
    schema = schema_of(encoding)
    if not (schema and schema.text):
        raise ConfigError(
            f"{function} needs a tokenizer: pass encoding=weights.encoding, of a text model from "
            "nn.pretrained."
        )
    return replace(schema, mapped=False), schema.text


def checked_length(max_length: object, text: TextCodec) -> int | None:
    """The user's longest length, or else the model's."""
    if max_length is None:
        return text.max_length
    longest = whole("max_length", max_length, 2)
    if text.positions and longest > text.positions:
        raise ConfigError(f"this model reads at most {text.positions} tokens. Lower max_length=.")
    return longest


def dataset(examples: Examples, source: SourceRows, schema: Schema, *, quiet: bool) -> Dataset:
    """The dataset, with a warning of what was cut or left out."""
    rows = np.asarray(examples.rows, int)
    if not len(rows):
        raise DataError("no row has anything to learn from. Check the columns and max_length=.")
    dropped = source.total - len({*examples.rows, *examples.packed_rows})
    counts = {"cut_texts": len(examples.cut), "dropped_rows": dropped}
    if not quiet:
        warn_of_cuts(examples.cut, source.total, examples.longest)
    if dropped and not quiet:
        warn(
            f"Left out {dropped:,} of {source.total:,} rows, which lack a value or have nothing to "
            "learn from.\nPass quiet=True if that is intended."
        )
    axes = [Steps.of(*axis) for axis in examples.axes[:-1]]
    axes.append(Steps.of(*examples.axes[-1], *examples.token_targets or ()))
    lengths = np.stack([axis.lengths for axis in axes], 1)
    bucket = _edges(sizes := lengths.sum(1)).searchsorted(sizes)
    widths = np.stack([lengths[bucket <= number].max(0) for number in range(bucket.max() + 1)])
    by_example = each(lambda values: values[rows], Batch(None, source.y, source.weight))
    return Dataset(
        Texts(
            by_example._replace(x=sizes),
            np.arange(len(rows)),
            counts=tuple((name, count) for name, count in counts.items() if count),
            names=schema,
            column=source.column and (lambda name: source.column(name)[rows]),
            axes=axes,
            bucket=bucket,
            widths=widths,
            source_rows=rows,
        )
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class Texts(Sequences):
    """Sequences that know their rows in the source."""

    source_rows: Array

    def keys(self) -> Any:
        return super().keys().set_column(0, "row", [self.source_rows[self.ids]])


def _edges(sizes: Array) -> Array:
    """The largest size in each bucket. Each one that is added is that which saves most padding."""
    distinct, counts = np.unique(sizes, return_counts=True)
    up_to, edges = counts.cumsum(), distinct[-1:]
    while len(edges) < _MOST_BUCKETS:
        bucket = edges.searchsorted(distinct)
        in_earlier_buckets = np.r_[0, up_to[distinct.searchsorted(edges)]][bucket]
        saved = (edges[bucket] - distinct) * (up_to - in_earlier_buckets)
        if saved.max() < _TOKENS_FOR_A_BUCKET:
            break
        edges = np.sort(np.append(edges, distinct[saved.argmax()]))
    return edges
