"""A column of free text, as the hashes of its words. No word is kept in the encoding."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from axonal.codecs.column import Array, ColumnCodec, Harm, Mismatch, OnnxInput, RawArray, Saved
from axonal.core.extras import require

_WORD_CHARACTERS = r"\pL\pM\pN"  # For RE2: letters, their accents, and digits.


@dataclass(frozen=True)
class WordsCodec(ColumnCodec):
    """Each word, in lower case, becomes its MurmurHash3 modulo `size`. Id 0 is padding.

    Attributes:
        size: The number of ids.
        length: How many of a text's first words are read.
    """

    size: int = 1 << 14
    length: int = 64

    @property
    def fills_gaps(self) -> bool:
        return True

    @property
    def encoded_width(self) -> int:
        return self.length

    @classmethod
    def encoder(cls, codecs: Mapping[str, Self], raw: RawArray) -> Callable[[Array], Array]:
        # The last row of each table is for a missing value.
        tables = [codecs[name].ids([*raw.words[name], ""]) for name in raw.names]
        return lambda block: np.concatenate([t[c] for t, c in zip(tables, block.T, strict=True)], 1)

    def ids(self, texts: Collection[str]) -> Array:
        """The ids `(texts, length)` of some texts."""
        compute, murmur = require("pyarrow.compute", "tables"), require("mmh3", "tables").hash
        id_of = functools.cache(lambda word: murmur(word, signed=False) % self.size)
        lower = compute.utf8_lower(list(texts))
        parts = compute.split_pattern_regex(
            lower, f"[^{_WORD_CHARACTERS}]+", max_splits=self.length + 1
        )
        ids = np.zeros((len(texts), self.length), np.int32)
        for row, part in zip(ids, parts, strict=True):
            words = [word for word in part.as_py() if word][: self.length]
            row[: len(words)] = list(map(id_of, words))
        return ids

    def export(self, onnx: OnnxInput, missing_values: Sequence[str]) -> Any:
        def encode(hashes: Any) -> tuple[Any, Any]:
            return hashes % self.size, hashes < 0

        return onnx.word_hashes(encode, f"[{_WORD_CHARACTERS}]+", self.length, missing_values)

    def mismatches(self, trained: Self) -> Iterator[Mismatch]:
        if self != trained:
            yield Mismatch(Harm.MISPLACED, "has its words hashed in another way")

    def save(self) -> Saved:
        return {"columns": {"type": "words", **asdict(self)}, "sizes": self.size}

    @classmethod
    def load(cls, saved: Saved) -> Self:
        """The inverse of `save`."""
        return cls(saved["columns"]["size"], saved["columns"]["length"])
