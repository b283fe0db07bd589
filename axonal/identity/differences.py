"""Comparing saved facts with those of the present run, and showing how they differ."""

import itertools
import operator
import re
from collections.abc import Sequence
from typing import NamedTuple

from axonal.core.errors import columns
from axonal.core.report import printable
from axonal.identity.digests import digest
from axonal.identity.facts import Fact, Facts

TRACE = "traced code"
"""The fact that holds the digest of a trace through all of the user's code among the others."""

ABSENT = "absent"
_CELL_WIDTH = 48


class Difference(NamedTuple):
    """A row of the table: what differs, and how it is on either side."""

    name: str
    saved: str
    current: str


def differences(saved: Facts, current: Facts) -> list[Difference]:
    """How two sets of facts differ.

    The user's code is judged by its trace. Its bytecode says which part has changed, and decides
    only if the traces were made by other libraries or on other shapes.
    """
    in_text, in_code = [], []
    for name in saved | current:
        old, new = saved.get(name), current.get(name)
        if name == TRACE or not _comparable(old, new):
            continue
        if not (old and new):
            in_text.append(Difference(name, _summary(old), _summary(new)))
        elif sides := _contrast(old, new):
            in_text.append(Difference(name, *sides))
        elif old.code and new.code and old.code.differs_from(new.code):
            in_code.append(Difference(name, f"code {digest(old.code)}", f"code {digest(new.code)}"))
    if not _have_comparable_traces(saved, current):
        return in_text + in_code
    if saved[TRACE] == current[TRACE]:
        return in_text
    return in_text + in_code or [Difference(TRACE, saved[TRACE].text, current[TRACE].text)]


def weakly_compared(saved: Facts, current: Facts) -> list[str]:
    """The facts of whose code only the values can be compared: not its trace, nor its bytecode."""
    if _have_comparable_traces(saved, current):
        return []
    codes = ((name, saved[name].code, current[name].code) for name in saved if name in current)
    return [name for name, old, new in codes if old and new and old.python != new.python]


def table(rows: Sequence[Difference], saved_title: str, our_title: str) -> str:
    """Differences as a table for a message."""
    cells = [(row.name, *_shortened(row.saved, row.current)) for row in rows]
    return printable(columns([("what differs", saved_title, our_title), *cells], 12))


def _comparable(old: Fact | None, new: Fact | None) -> bool:
    return (old.valid_for if old else "") == (new.valid_for if new else "")


def _have_comparable_traces(saved: Facts, current: Facts) -> bool:
    return TRACE in saved and TRACE in current and _comparable(saved[TRACE], current[TRACE])


def _contrast(old: Fact, new: Fact) -> tuple[str, str] | None:
    """The parts of two facts' texts that differ, if any do."""
    if not _same_text(old.text, new.text):
        return _summary(old), _summary(new)
    before, now = {**new.defaults, **(old.options or {})}, new.options or {}
    changed = [key for key in now if not _same_text(before.get(key, ABSENT), now[key])]
    changed += [key for key in old.options or {} if key not in now]
    if not changed and old.inputs == new.inputs:
        return None
    sides = (old, before), (new, now)
    first, second = (_written(fact, {k: o[k] for k in changed if k in o}) for fact, o in sides)
    return first, second


def _same_text(first: str, second: str) -> bool:
    """Equal, but for whole numbers that are written as `1.0` in one and `1` in the other."""
    return first == second or re.sub(r"\.0\b", "", first) == re.sub(r"\.0\b", "", second)


def _summary(fact: Fact | None) -> str:
    return _written(fact, {}) if fact else ABSENT


def _written(fact: Fact, options: dict[str, str]) -> str:
    """A fact with some of its options, as in `Dense(units=4) of x`."""
    listed = ", ".join(f"{name}={text}" for name, text in options.items())
    text = f"{fact.text}({listed})" if listed else fact.text
    return f"{text} of {fact.inputs}" if fact.inputs else text


def _shortened(*sides: str) -> list[str]:
    """Texts with short digests and, if they are long, cut down to where they begin to differ."""
    texts = [re.sub(r"(#[0-9a-f]{8})[0-9a-f]{24}", r"\1", side) for side in sides]
    words = [text.split(" ") for text in texts]
    common = len(list(itertools.takewhile(bool, map(operator.eq, *words))))
    # The last word that they have in common stays if it is short, as it often names the option.
    if common > 1 and max(map(len, texts)) > _CELL_WIDTH:
        start = common - (len(words[0][common - 1]) < _CELL_WIDTH // 2)
        texts = ["..." + " ".join(side[start:]) for side in words]
    return [text if len(text) <= _CELL_WIDTH else f"{text[: _CELL_WIDTH - 3]}..." for text in texts]
