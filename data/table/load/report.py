"""What reading left out, changed or doubted: counted, and told in one warning."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from axonal.core.errors import listing, warn
from axonal.data.table.infer.survey import Survey
from axonal.data.table.load.encoder import Encoder
from axonal.data.table.read.fragments import fold

_TRAILING = re.compile(r"\.+$|(?<=\d)\.0$")


class Report:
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

    def add_values(self, encoder: Encoder, filled: frozenset[str]) -> None:
        """Add the values that were filled, look alike or are not in the encoding."""
        gaps = {name: n for name, n in encoder.loader.gaps.items() if name in filled and n}
        self.add("filled_values", sum(gaps.values()), "missing values in", gaps, "Filled")
        for name, words in encoder.loader.words.items():
            loose = {word: _TRAILING.sub("", fold(word)) for word in words}
            forms = Counter(loose.values())
            alike = sorted(
                (word for word in words if forms[loose[word]] > 1), key=loose.__getitem__
            )
            if alike and not encoder.given:
                shown = listing(f"{word!r:.30}" for word in alike)
                self.lines.append(f"Column {name!r} has separate ids for similar values: {shown}.")
        self.lines += encoder.doubts(encoder.used)

    def add_unseen(self, unseen: Mapping[str, Counter[str]]) -> None:
        """Add every value outside the vocabulary, as a deployed model should tell of each."""
        for name, counts in unseen.items():
            shown = ", ".join(f"{word!r:.30}" for word in list(counts)[:8])
            self.lines.append(
                f"In column {name!r}, {counts.total():,} row(s) have a value that the model was "
                f'not trained on, such as {shown}.\nIf that is expected, pass unseen="keep".'
            )

    def told(self) -> tuple[tuple[str, int], ...]:
        if not self._quiet and self.counts.keys() - {"gaps"}:
            self.lines.append("With quiet=True, this gives no warning.")
        if lines := [*list(self._survey.doubts)[:3], *self.lines]:
            warn("\n".join(lines))
        return tuple(self.counts.items())
