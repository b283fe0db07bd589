"""Arranging columns as a model's inputs, where the user has not."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from axonal.codecs.date import CALENDAR
from axonal.core.errors import ConfigError
from axonal.data.table.infer.survey import Survey
from axonal.data.table.load import default_features
from axonal.data.table.load.loader import Names, as_list, selection
from axonal.data.table.read.sources import TableSource


@dataclass(frozen=True)
class InputColumns:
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
    ) -> "InputColumns":
        """From a user's options."""
        options = {"static": static, "future": future}
        parts = {role: selection(part, role) for role, part in options.items() if part is not None}
        return cls(selection(features, "features"), chosen, calendar=calendar, **parts)

    def arranged(
        self, source: TableSource, survey: Survey, main: str
    ) -> tuple[Any, dict[str, list[str]]]:
        """The columns of each input, and the inputs that are "static" or "future".

        Args:
            survey: Has decided the columns' types.
            main: The name of the features' numbers, if they are one input of several.
        """
        text = {name for name, column in survey.columns.items() if column.kind == "text"}
        features = self.features
        if not self.chosen:
            features = default_features.usable(features, source, survey, is_series=main == "past")
            dates = [name for name in features if survey.columns[name].kind == "date"]
            if dates or text & set(features):
                others = [name for name in features if name not in dates]
                features = _by_type(others, text, main, "" if main == "numbers" else f"{main}_")
                features |= {"dates" + "_" * ("dates" in features): dates} if dates else {}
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
    text_inputs: dict[str, Names] = {
        prefix + name: name for name in as_list(columns) if name in text
    }
    rest = [name for name in as_list(columns) if name not in text]
    return ({numbers + "_" * (numbers in text_inputs): rest} if rest else {}) | text_inputs
