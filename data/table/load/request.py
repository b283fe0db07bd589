"""What a user asks of a table, checked, and completed from an encoding."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from axonal.codecs.encoding import Encoding
from axonal.core.errors import ConfigError, DataError, lookup, unknown
from axonal.core.options import is_number
from axonal.data.batch import Array, Batch
from axonal.data.splits import Ids
from axonal.data.table.infer.convert import Converter
from axonal.data.table.infer.survey import Survey
from axonal.data.table.load.encoder import Encoder, fit
from axonal.data.table.load.loader import Loader, named, selection
from axonal.data.table.read.fragments import Options


def with_encoding(options: Options, encoding: Encoding | None) -> Options:
    """The options, with what an encoding knows of its files."""
    if encoding is None:
        return options
    if encoding["images"]:
        raise ConfigError("this encoding is one of images. Pass it to data.from_images.")
    return as_read(options, encoding)


def as_read(options: Options, encoding: Encoding) -> Options:
    """The same for any encoding, such as that of a table of images."""
    words = dict.fromkeys([*encoding["missing_values"], *options.missing_values])
    return replace(options, missing_values=list(words), trained=encoding["files"])


@dataclass(frozen=True)
class Request:
    """The columns that a user asked for, and what to do with missing and unseen values."""

    spec: Batch
    encoding: Encoding | None
    missing: str
    fills: dict[str, float] | None
    tell_unseen: bool
    quiet: bool

    @classmethod
    def checked(
        cls,
        spec: Batch,
        encoding: Encoding | None,
        missing: str,
        fill: Any,
        unseen: str,
        quiet: bool,
    ) -> "Request":
        lookup("choice for missing", missing, dict.fromkeys(("raise", "drop", "fill")))
        tell_unseen = lookup("choice for unseen", unseen, {"warn": True, "keep": False})
        features = encoding["features"] if encoding and spec.x is None else spec.x
        spec = Batch(
            selection(features, "features"),
            None if spec.y is None else selection(spec.y, "target"),
            None if spec.weight is None else selection(spec.weight, "weight"),
        )
        for option, asked in (("features", spec.x), ("target", spec.y)):
            if encoding and asked is not None and asked != encoding[option]:
                raise ConfigError(
                    f"{option}={asked!r:.200} differs from the encoding's "
                    f"{encoding[option]!r:.200}.\nPass the same columns in the same order."
                )
        if fill is not None:
            if missing != "fill" or encoding or not isinstance(fill, Mapping):
                raise ConfigError('fill takes a dict by column, missing="fill" and no encoding.')
            known = dict.fromkeys(named(Batch(spec.x)))
            for name, value in fill.items():
                if name not in known:
                    raise ConfigError(f"fill: {unknown('feature', name, known)}")
                if not (is_number(value, -math.inf) or isinstance(value, bool)):
                    raise ConfigError(f"the fill of {name!r} must be a number, got {value!r}.")
        if encoding and missing == "fill" and not encoding["fills"]:
            raise ConfigError('this encoding has no fill values: fit it with missing="fill".')
        fills = dict(fill or {}) if missing == "fill" else None
        return cls(spec, encoding, missing, fills, tell_unseen, quiet)

    @cached_property
    def filled(self) -> frozenset[str]:
        """The features whose missing values are filled."""
        if self.encoding and self.missing != "drop":
            return frozenset(self.encoding["fills"])
        return frozenset(named(Batch(self.spec.x)) if self.missing == "fill" else ())

    def converter(self, options: Options, kinds: Mapping[str, str] = {}) -> Converter:
        """Reads columns as the encoding has settled. `kinds` has those of the time and group."""
        trained = self.encoding["columns"] if self.encoding else {}
        return Converter(Survey(options, {**self._kinds(), **kinds}, trained, strict=True))

    def loader(self) -> Loader:
        targets = named(self.spec._replace(x=None))
        if self.missing == "raise":
            return Loader(self.spec, self.filled - set(targets))
        return Loader(self.spec, frozenset(named(self.spec)))

    def encoder(
        self,
        converter: Converter,
        loader: Loader,
        raw: Batch,
        used: Ids,
        order: Array | None = None,
        windows: Mapping[str, Any] | None = None,
    ) -> Encoder:
        """The loaded table with the given encoding, or with one fitted on the `used` rows."""
        for name, kind in self._kinds().items():
            if (kind == "text") != (name in loader.words):
                kind = "text" if kind == "text" else "number"
                raise ConfigError(f"types contradicts the encoding, where {name!r} is {kind}.")
        options = converter.survey.options
        reading = {
            "columns": {
                name: {key: value for key, value in decisions.items() if value is not None}
                | ({"width": loader.widths[name]} if name in loader.widths else {})
                | ({"filled": True} if loader.gaps[name] and name in self.filled else {})
                for name, decisions in converter.decisions.items()
            },
            "missing_values": list(options.missing_values),
            "files": options.layout(),
            "windows": windows,
        }
        if self.encoding:
            encoding = _as_used(self.encoding, loader, windows)
        else:
            encoding = fit(loader, raw, used, self.fills, reading)
        given = bool(self.encoding)
        return Encoder(loader, raw, encoding, self.fills, given, used, order, self.tell_unseen)

    def _kinds(self) -> dict[str, str]:
        if not self.encoding:
            return {}
        text = self.encoding["vocabularies"]
        return {name: "text" if name in text else "value" for name in named(self.spec)}


def _as_used(encoding: Encoding, loader: Loader, windows: Mapping[str, Any] | None) -> Encoding:
    """A given encoding, with the form that these rows' windows really have."""
    for name in named(loader.spec):
        width, found = encoding.column(name).get("width"), loader.widths.get(name, 1)
        if width not in (None, found):
            raise DataError(
                f"column {name!r} has {found} numbers in a row, but had {width} in training.\n"
                "Give it lists of that length."
            )
    if not (windows and (trained := encoding["windows"])):
        return encoding
    keys = ("length",) if windows["horizon"] is None else ("length", "horizon", "per_step")
    form = {**trained, **{key: windows[key] for key in keys}}
    return encoding if form == trained else Encoding({**encoding, "windows": form})
