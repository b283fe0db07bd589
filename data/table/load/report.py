"""What reading left out, changed or doubted: counted, and told in one warning."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from axonal.core.errors import listing, warn
from axonal.data.table.infer.survey import Survey
from axonal.data.table.load.encoder import TableEncoder
from axonal.data.table.read.fragments import fold_name

_TRAILING = re.compile(r"\.+$|(?<=\d)\.0$")


class ReadReport:
    """Collects the counts of `dataset.report`, and the lines of the warning."""

    def __init__(self, survey: Survey, quiet: bool = False) -> None:
        self.counts: dict[str, int] = {}
        self.lines: list[str] = []
        self._survey, self._quiet = survey, quiet

    def add(
        self, key: str, n: int, what: str, names: Iterable[object], verb: str = "Left out"
    ) -> None:
        if n:
            self.counts[key] = self.counts.get(key, 0) + n
        if n and not self._quiet:
            self.lines.append(f"{verb} {n:,} {what} {listing(f'{v!r:.30}' for v in names)}.")

    def advise(self, advice: str) -> None:
        """Add a line about what was just counted."""
        self.lines += [] if self._quiet else [advice]

    def add_filled(
        self, missing: Mapping[str, int], filled: frozenset[str], masked: str | None = None
    ) -> None:
        """Add the missing values, counted by column, of the columns that are filled.

        Args:
            masked: The column whose missing values the model is told of, and does not read.
        """
        counts = {name: n for name, n in missing.items() if name in filled and n}
        if masked in counts:
            what = "missing values as unobserved, in"
            self.add("filled_values", counts.pop(masked), what, [masked], "Took")
        self.add("filled_values", sum(counts.values()), "missing values in", counts, "Filled")

    def add_values(
        self, encoder: TableEncoder, filled: frozenset[str], masked: str | None = None
    ) -> None:
        """Add the values that were filled, look alike or are not in the encoding."""
        self.add_filled(encoder.loader.missing_counts, filled, masked)
        for name, words in encoder.loader.categories.items():
            loose = {word: _TRAILING.sub("", fold_name(word)) for word in words}
            forms = Counter(loose.values())
            alike = sorted(
                (word for word in words if forms[loose[word]] > 1), key=loose.__getitem__
            )
            if alike and not encoder.is_fixed:
                shown = listing(f"{word!r:.30}" for word in alike)
                self.lines.append(f"Column {name!r} has separate ids for similar values: {shown}.")
        self.lines += encoder.warnings(encoder.used)

    def finish(self) -> tuple[tuple[str, int], ...]:
        """Issue the warning, if there is anything to say, and return the counts."""
        if not self._quiet and self.counts.keys() - {"gaps"}:
            self.lines.append("With quiet=True, this gives no warning.")
        if lines := [*list(self._survey.warnings)[:3], *self.lines]:
            warn("\n".join(lines))
        return tuple(self.counts.items())
