"""A column of text whose values are categories, or a target's classes."""

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, Self

import numpy as np

from axonal.codecs.column import Array, ColumnCodec, Harm, Mismatch, OnnxInput, RawArray, Saved

# Not 3.10 or 20E2, which are codes: no program writes a float so.
_NUMBER = re.compile(
    r"[-+]?\d{1,40}([.,]0{0,2}|\.0+|\.\d*[1-9]|,(\d?|\d{3,})[1-9])?([eE][-+]\d\d?)?"
)
_TIME = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d)(:\d\d)?(\.0+)?")
_MISSING, _UNCLEAR = -1, -2
_WIDEST = 64  # Of a column that is padded to a fixed width.
NO_VALUE = ("nan", "None", "<NA>", "NaT")
"""How a missing value reads once it has been turned into text."""
# For RE2: a whole number, or words in lower case, upper case, title case or as a sentence.
_LOWER, _UPPER, _TITLE = r"[\p{Ll}\p{Lo}]", r"[\p{Lu}\p{Lo}]", r"\p{Lu}\p{Ll}*"
_PLAIN = (
    "|".join(
        rf"{first}(?:[-_ 0-9]*{letter})*[0-9]*"
        for first, letter in ((_LOWER, _LOWER), (_UPPER, _UPPER), (r"\p{Lu}", _LOWER))
    )
    + rf"|{_TITLE}(?:[-_ 0-9]+{_TITLE})*[0-9]*|0|[1-9][0-9]*"
)


@dataclass(frozen=True)
class CategoryCodec(ColumnCodec):
    """Each word of a vocabulary becomes an id.

    Attributes:
        words: The vocabulary, in the order of the ids.
        is_label: A label's ids start at 0. A feature's start at 1, and 0 is any other value.
        takes_gaps: Whether a missing value gets id 0 too.
        filled: Whether any row lacked a value.
        numbered: Whether the words are whole numbers, which a predictor answers with.
    """

    words: Sequence[str] = ()
    is_label: bool = False
    takes_gaps: bool = False
    filled: bool = False
    numbered: bool = False

    @property
    def fills_gaps(self) -> bool:
        return self.takes_gaps

    @property
    def first_id(self) -> int:
        """The id of the first word."""
        return 0 if self.is_label else 1

    @property
    def size(self) -> int:
        """The number of ids."""
        return self.first_id + len(self.words)

    @cached_property
    def ids(self) -> Mapping[str, int]:
        """The id of each word."""
        return {word: id for id, word in enumerate(self.words, self.first_id)}

    def find(self, words: Collection[str]) -> Array:
        """The ids of some words, also where another program has respelt them; -1 for the rest."""
        words = list(words)
        ids = np.array([self.ids.get(word, -1) for word in words], np.int32)
        for position in np.flatnonzero(ids < 0):
            # A spreadsheet drops leading zeros, but never adds them.
            if not re.match(r"0\d", words[position]):
                ids[position] = self._respelt_ids.get(_canonical(words[position]), -1)
            if ids[position] < 0:
                ids[position] = self._lower_case_ids.get(words[position].lower(), -1)
        return ids

    def table_from(self, other: "CategoryCodec") -> Array:
        """For each id of another codec, the id that its word has here; 0 if it has none."""
        return np.array([0] * other.first_id + [self.ids.get(w, 0) for w in other.words], np.int32)

    @cached_property
    def _respelt_ids(self) -> Mapping[str, int]:
        ids = {_canonical(word): id for word, id in self.ids.items()}
        # If the vocabulary tells 1.1 from 1.10, its values are codes and their spelling counts.
        return ids if len(ids) == len(self.ids) else {}

    @cached_property
    def _lower_case_ids(self) -> Mapping[str, int]:
        ids = {word.lower(): id for word, id in self.ids.items()}
        # Likewise, case counts if the vocabulary tells aB from Ab.
        return ids if len(ids) == len(self.ids) else {}

    @classmethod
    def fit(
        cls, codecs: Mapping[str, Self], raw: RawArray, fills: Mapping[str, float] | None
    ) -> Mapping[str, Self]:
        # The last flag is that of a missing value, whose code is -1.
        seen = [np.zeros(len(raw.words[name]) + 1, bool) for name in raw.names]
        for block in raw.blocks:
            for flags, codes in zip(seen, block.T, strict=True):
                flags[codes] = True
        return {
            name: replace(
                codecs[name],
                words=sorted(w for w, flag in zip(raw.words[name], flags, strict=False) if flag),
                takes_gaps=codecs[name].takes_gaps or fills is not None,
            )
            for name, flags in zip(raw.names, seen, strict=True)
        }

    @classmethod
    def encoder(cls, codecs: Mapping[str, Self], raw: RawArray) -> Callable[[Array], Array]:
        # The last entry of each table is for a missing value.
        tables = [np.append(codecs[n].find(raw.words[n]), np.int32(0)).clip(0) for n in raw.names]
        return lambda block: np.stack([t[c] for t, c in zip(tables, block.T, strict=True)], 1)

    def encode_value(self, value: Any) -> float:
        return self.ids[value]

    def export(self, onnx: OnnxInput, missing_values: Sequence[str]) -> Any:
        import jax.numpy as jnp

        # ONNX can only look text up. So it gets each word in every plain spelling, and text in any
        # other spelling, which `find` might know, gets no answer.
        forms = (str.lower, str.upper, str.title, str.capitalize)
        spellings = sorted({form(_canonical(word)) for word in self.words for form in forms})
        known = dict(zip(spellings, self.find(spellings).tolist(), strict=True))
        known = {word: id for word, id in known.items() if id >= 0 and word == word.strip()}
        # The readers trim what a fixed width or a space after the comma has added.
        width = max(map(len, self.words), default=0)
        for word, id in self.ids.items():
            known |= dict.fromkeys([f" {word}", f"{word} ", word.ljust(min(width, _WIDEST))], id)
        # A runtime is given a missing value as its text.
        absent = {word: _UNCLEAR if word in known else _MISSING for word in NO_VALUE}
        ids = known | absent | dict(self.ids) | dict.fromkeys(["", *missing_values], _MISSING)

        def encode(x: Any) -> tuple[Any, Any]:
            return jnp.maximum(x, 0), (x == _UNCLEAR) if self.takes_gaps else (x < 0)

        return onnx.strings(encode, ids, _PLAIN, self.first_id - 1, _UNCLEAR)

    def adopting(self, trained: ColumnCodec) -> ColumnCodec:
        if not isinstance(trained, CategoryCodec):
            return self
        return replace(self, words=trained.words, is_label=trained.is_label)

    def extended(self, other: Self) -> Self:
        """The same with the other's new words after its own, so that no id changes its meaning."""
        is_new = self.find(other.words) < 0
        return replace(self, words=[*self.words, *itertools.compress(other.words, is_new)])

    def is_new_task(self, trained: Self) -> bool:
        """Whether these are labels of which none was trained, and so can take the ids over."""
        return self.is_label and bool((trained.find(self.words) < 0).all())

    def merged(self, others: Sequence[Self]) -> Self:
        words = set(self.words).union(*(other.words for other in others))
        return self if self.is_label else replace(self, words=sorted(words))

    def mismatches(self, trained: Self) -> Iterator[Mismatch]:
        if self.is_label == trained.is_label and self.words == trained.words[: len(self.words)]:
            return
        for word, id in self.ids.items():
            if trained.ids.get(word) != id:
                known = trained.first_id <= id < trained.size
                meant = f"{trained.words[id - trained.first_id]!r:.40}" if known else "nothing"
                displaces = known or word in trained.ids
                is_misplaced = displaces and not self.is_new_task(trained)
                harm = Harm.MISPLACED if is_misplaced else Harm.NEW_MEANING
                yield Mismatch(harm, f"has other ids: id {id} is {word!r:.40}, but was {meant}")
                return

    def save(self) -> Saved:
        flags = {"filled": self.filled, "numbered": self.numbered}
        reading = {"type": "text"} | {key: True for key, flag in flags.items() if flag}
        saved = {"columns": reading, "vocabularies": self.words, "sizes": self.size}
        return saved | ({"fills": None} if self.takes_gaps else {})

    @classmethod
    def load(cls, saved: Saved) -> Self:
        """The inverse of `save`. Only a label has as many ids as words."""
        words = saved["vocabularies"]
        filled, numbered = (saved["columns"].get(key, False) for key in ("filled", "numbered"))
        return cls(words, saved["sizes"] == len(words), "fills" in saved, filled, numbered)


def _canonical(word: str) -> str:
    """One spelling for a value that programs write differently, such as 20 and 20.0."""
    if _NUMBER.fullmatch(word):
        digits = f"{Decimal(word.replace(',', '.')):f}"
        return digits.rstrip("0").removesuffix(".") if "." in digits else digits
    if time := _TIME.fullmatch(word):
        return f"{time[1]} {time[2]}{time[3] or ':00'}".removesuffix(" 00:00:00")
    return word.lower() if word.lower() in ("true", "false") else word
