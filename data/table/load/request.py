"""What a user asks of a table, checked, and completed from an encoding."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from axonal.codecs.category import CategoryCodec
from axonal.codecs.column import ColumnCodec
from axonal.codecs.date import DateCodec
from axonal.codecs.number import NumberCodec
from axonal.codecs.schema import Schema
from axonal.codecs.window import WindowCodec
from axonal.codecs.words import WordsCodec
from axonal.core.errors import ConfigError, DataError, lookup, unknown
from axonal.core.options import is_number
from axonal.data.batch import Array, Batch, leaves
from axonal.data.splits import Ids
from axonal.data.table.infer.convert import Converter
from axonal.data.table.infer.survey import Survey
from axonal.data.table.load.encoder import TableEncoder, fit
from axonal.data.table.load.loader import ColumnLoader, columns_of, selection
from axonal.data.table.read.fragments import ReadOptions


def as_trained(options: ReadOptions, trained: Schema | None) -> ReadOptions:
    """The options, with what a schema knows of its files."""
    if trained is None:
        return options
    if trained.images:
        raise ConfigError("this encoding is one of images. Pass it to data.from_images.")
    if trained.text:
        raise ConfigError("this encoding is a text model's. Pass it to data.from_texts.")
    words = dict.fromkeys([*trained.missing_values, *options.missing_values])
    return replace(options, missing_values=list(words), trained=trained.file_options)


@dataclass(frozen=True)
class TableRequest:
    """The columns that a user asked for, and what to do with missing and unseen values.

    Attributes:
        trained: The schema to read them with; None to fit one.
        refuses_missing: Whether a missing value is an error even where that schema has a fill.
        dates: The features that are dates, and `free_text` those whose words are hashed. Both take
            missing values, whatever `missing` says.
    """

    spec: Batch
    trained: Schema | None
    missing: str
    fills: dict[str, float] | None
    warns_unseen: bool
    quiet: bool
    refuses_missing: bool = False
    dates: frozenset[str] = frozenset()
    free_text: frozenset[str] = frozenset()

    @classmethod
    def checked(
        cls,
        spec: Batch,
        trained: Schema | None,
        missing: str,
        fill: Any,
        unseen: str,
        quiet: bool,
    ) -> "TableRequest":
        lookup("choice for missing", missing, dict.fromkeys(("raise", "drop", "fill")))
        warns_unseen = lookup("choice for unseen", unseen, {"warn": True, "keep": False})
        features = trained.features if trained and spec.x is None else spec.x
        spec = Batch(
            selection(features, "features"),
            None if spec.y is None else selection(spec.y, "target"),
            None if spec.weight is None else selection(spec.weight, "weight"),
        )
        for option, asked in (("features", spec.x), ("target", spec.y)):
            if trained and asked is not None and asked != getattr(trained, option):
                raise ConfigError(
                    f"{option}={asked!r:.200} differs from the encoding's "
                    f"{getattr(trained, option)!r:.200}.\nPass the same columns in the same order."
                )
        if fill is not None:
            if missing != "fill" or trained or not isinstance(fill, Mapping):
                raise ConfigError('fill takes a dict by column, missing="fill" and no encoding.')
            known = columns_of(spec.x)
            for name, value in fill.items():
                if name not in known:
                    raise ConfigError(f"fill: {unknown('feature', name, known)}")
                if not (is_number(value, -math.inf) or isinstance(value, bool)):
                    raise ConfigError(f"the fill of {name!r} must be a number, got {value!r}.")
        if trained and missing == "fill" and not trained.filled_columns:
            raise ConfigError('this encoding has no fill values: fit it with missing="fill".')
        fills = dict(fill or {}) if missing == "fill" else None
        request = cls(spec, trained, missing, fills, warns_unseen, quiet)
        return request._with_kinds(trained.codecs if trained else {})

    def surveyed(self, survey: Survey) -> "TableRequest":
        """The same, knowing which of its features a survey found to be dates or free text."""
        dates = {name: DateCodec() for name, c in survey.columns.items() if c.kind == "date"}
        return self._with_kinds({**dates, **dict.fromkeys(survey.free_text, WordsCodec())})

    def _with_kinds(self, codecs: Mapping[str, ColumnCodec]) -> "TableRequest":
        def features_of(kind: type) -> frozenset[str]:
            return frozenset(n for n in columns_of(self.spec.x) if isinstance(codecs.get(n), kind))

        if self.trained and self.trained.windows:
            return self
        return replace(self, dates=features_of(DateCodec), free_text=features_of(WordsCodec))

    @cached_property
    def filled(self) -> frozenset[str]:
        """The features whose missing values are filled."""
        if self.refuses_missing:
            return frozenset()
        if self.trained and self.missing != "drop":
            return self.trained.filled_columns
        if self.missing == "fill":
            return frozenset(columns_of(self.spec.x))
        return self.dates | self.free_text

    def converter(self, options: ReadOptions, kinds: Mapping[str, str] = {}) -> Converter:
        """Reads columns as the encoding has settled. `kinds` has those of the time and group."""
        trained = self.trained.codecs if self.trained else {}
        return Converter(Survey(options, {**self._kinds(), **kinds}, trained, strict=True))

    def loader(self) -> ColumnLoader:
        targets = columns_of(self.spec.y, self.spec.weight)
        tolerated = frozenset(columns_of(*self.spec))
        if self.missing == "raise":
            tolerated = self.filled - set(targets)
        return ColumnLoader(self.spec, tolerated, self.dates, self.free_text)

    def encoder(
        self,
        converter: Converter,
        loader: ColumnLoader,
        raw: Batch,
        used: Ids,
        order: Array | None = None,
        windows: WindowCodec | None = None,
    ) -> TableEncoder:
        """The loaded table with the given encoding, or with one fitted on the `used` rows."""
        for name, kind in self._kinds().items():
            if (kind in ("text", "words")) != (name in loader.words):
                kind = "number" if kind == "value" else kind
                raise ConfigError(f"types contradicts the encoding, where {name!r} is {kind}.")
        if self.trained:
            schema = _as_used(self.trained, loader, windows)
        else:
            options = converter.survey.options
            unfitted = Schema(
                self.spec.x,
                self.spec.y,
                self._codecs(converter, loader),
                {label: array.dtype.name for label, array in leaves(raw)},
                options.missing_values,
                options.layout(),
                windows,
            )
            schema = fit(unfitted, loader, raw, used, self.fills)
        is_fixed = self.trained is not None
        return TableEncoder(
            loader, raw, schema, self.fills, is_fixed, used, order, self.warns_unseen
        )

    def _codecs(self, converter: Converter, loader: ColumnLoader) -> dict[str, ColumnCodec]:
        """A codec for each column, with what the reader has decided. None is fitted yet."""
        targets = columns_of(self.spec.y)
        codecs: dict[str, ColumnCodec] = {}
        for name, column in converter.survey.columns.items():
            kind, decisions = column.kind, converter.decisions[name]
            filled = bool(loader.missing_counts[name]) and name in self.filled
            if name in self.free_text:
                codecs[name] = WordsCodec()
            elif name in loader.words:
                codecs[name] = CategoryCodec(is_label=name in targets, filled=filled)
            elif kind == "date":
                codecs[name] = DateCodec(filled=filled, **decisions)
            elif kind in ("number", "bool"):
                width = loader.widths.get(name)
                codecs[name] = NumberCodec(kind, width=width, filled=filled, **decisions)
            else:
                codecs[name] = ColumnCodec()
        return codecs

    def _kinds(self) -> dict[str, str]:
        if not self.trained:
            return {}
        text = self.trained.categories
        kinds = {name: "text" if name in text else "value" for name in columns_of(*self.spec)}
        return kinds | dict.fromkeys(self.dates, "date") | dict.fromkeys(self.free_text, "words")


def _as_used(trained: Schema, loader: ColumnLoader, windows: WindowCodec | None) -> Schema:
    """A given schema, with the form that these rows' windows really have."""
    for name in columns_of(*loader.spec):
        width, codec = loader.widths.get(name, 1), trained.codec(name)
        if isinstance(codec, NumberCodec) and codec.width not in (None, width):
            raise DataError(
                f"column {name!r} has {width} numbers in a row, but had {codec.width} in "
                "training.\nGive it lists of that length."
            )
    if not (windows and trained.windows):
        return trained
    form = replace(trained.windows, length=windows.length)
    if windows.horizon is not None:
        form = replace(form, horizon=windows.horizon, per_step=windows.per_step)
    return replace(trained, windows=form)
