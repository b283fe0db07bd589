"""Arranging columns as a model's inputs, where the user has not."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from axonal.codecs.encoding import CALENDAR
from axonal.core.errors import ConfigError, DataError, listing, unknown
from axonal.data.batch import Batch, count, leaves
from axonal.data.table.infer.survey import Survey
from axonal.data.table.load.loader import Loader, Names, listed, named, selection
from axonal.data.table.read.fragments import fold
from axonal.data.table.read.sources import Source, first_fragment

_FEWEST_IDS = 30


def other_columns(source: Source, taken: Batch, exclude: object) -> list[str]:
    """The names of a source's columns, less those that other selections take or exclude."""
    names = list(first_fragment(source, None).columns)
    excluded = named(Batch(selection(exclude, "exclude"))) if exclude else []
    for name in excluded:
        if fold(name) not in map(fold, names):
            raise ConfigError(f"exclude: {unknown('column', name, names)}")
    others = (selection(part, "target") for part in taken if part is not None)
    folded = set(map(fold, [*(n for part in others for n in named(Batch(part))), *excluded]))
    if not (rest := [name for name in names if fold(name) not in folded]):
        raise DataError(f"{source.name} has only {listing(map(repr, names))}: no feature is left.")
    return rest


@dataclass(frozen=True)
class Inputs:
    """The columns that a user named for each role, as selections.

    Attributes:
        chosen: False if the features are all the other columns, and so of any type.
        calendar: Whether calendar features join them.
    """

    features: Any
    chosen: bool = True
    static: Any = None
    future: Any = None
    calendar: bool = False

    @classmethod
    def checked(
        cls, features: object, chosen: bool, static: object, future: object, calendar: bool
    ) -> "Inputs":
        """From a user's options."""
        given = {"static": static, "future": future}
        parts = {role: selection(part, role) for role, part in given.items() if part is not None}
        return cls(selection(features, "features"), chosen, calendar=calendar, **parts)

    def columns(self) -> list[str]:
        return named(Batch(self.features, self.static, self.future))

    def arranged(self, survey: Survey, main: str) -> tuple[Any, dict[str, list[str]]]:
        """The columns of each input, and the inputs that are "static" or "future".

        Args:
            survey: Has decided the columns' types.
            main: The name of the features' numbers, if they are one input of several.
        """
        text = {name for name, column in survey.columns.items() if column.kind == "text"}
        features = self.features if self.chosen else _without_dates(self.features, survey)
        if not self.chosen and text & set(features):
            features = _by_type(features, text, main, "" if main == "numbers" else f"{main}_")
        if not (self.static or self.future or self.calendar):
            return features, {}
        parts = {
            "static": _by_type(self.static, text, "static", ""),
            "future": _by_type(self.future, text, "future", "future_"),
        }
        features = dict(features) if isinstance(features, Mapping) else {main: features}
        names = [*features, *parts["static"], *parts["future"], *[CALENDAR] * self.calendar]
        for name in names:
            if names.count(name) > 1:
                raise ConfigError(f"two inputs would be named {name!r}. Name one in a dict.")
        roles = {role: list(part) for role, part in parts.items() if part}
        return features | parts["static"] | parts["future"], roles


def _by_type(columns: Any, text: Collection[str], numbers: str, prefix: str) -> dict[str, Names]:
    """One input for the numbers and one for each column of text. A dict stays as it is."""
    if columns is None or isinstance(columns, Mapping):
        return dict(columns or {})
    own: dict[str, Names] = {prefix + name: name for name in listed(columns) if name in text}
    rest = [name for name in listed(columns) if name not in text]
    return ({numbers + "_" * (numbers in own): rest} if rest else {}) | own


def _without_dates(columns: list[str], survey: Survey) -> list[str]:
    dates = [name for name in columns if survey.columns[name].kind == "date"]
    if dates == columns:
        raise DataError(f"the only features would be the dates in {listing(map(repr, dates))}.")
    if dates:
        survey.doubts[
            f"The dates in {listing(map(repr, dates))} are no features, and were left out.\n"
            f"Pass exclude={dates!r:.200} if that is right, or derive numbers from them first."
        ] = None
    return [name for name in columns if name not in dates]


def like_ids(loader: Loader, raw: Batch) -> list[str]:
    """A warning if features only tell the rows apart: by counting them, or as text of their own."""
    found, rows = [], count(raw)
    for (_, names), (_, array) in zip(leaves(Batch(loader.spec.x)), leaves(raw), strict=False):
        start = np.asarray(array[:1000]).reshape(min(rows, 1000), -1)
        for name, values in zip(loader.spread(names), start.T, strict=True):
            text = name in loader.words
            if len(loader.words[name]) == rows if text else (np.diff(values) == 1).all():
                found.append(name)
    doubt = (
        f"The default features include {listing(map(repr, found))}, with what look like the "
        f"rows' ids.\nPass exclude={found!r:.200}, or name the features."
    )
    return [doubt] if found and rows >= _FEWEST_IDS else []
