"""A published tokenizer, run by the `tokenizers` library."""

import functools
import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from axonal.codecs.column import Array
from axonal.core.errors import CheckpointError, ConfigError, DataError, brief
from axonal.core.extras import require

Text = str | tuple[str, str]
"""One text, or a pair that a model reads as one sequence."""

# The library finds special tokens by name, and some vocabularies hold them as ordinary pieces too.
# So they get names that nobody can type, and what a user does type stays text.
_SECRET = secrets.token_hex(12)
_TEXTS_AT_ONCE = 1024


class _Definition(str):
    """Megabytes of JSON, which would flood whatever prints an encoding."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<tokenizer.json of {len(self):,} characters>"


@dataclass(frozen=True)
class Tokens:
    """A text's tokens.

    Attributes:
        whole: The library's encoding of all of the text.
        kept: Which of its tokens are left, if the text was cut short.
    """

    whole: Any
    kept: Array | None = None

    @property
    def ids(self) -> Array:
        return self._kept(self.whole.ids)

    @property
    def types(self) -> Array:
        """Which side of a pair each token is on, as the model's `types` say it."""
        return self._kept(self.whole.type_ids)

    @property
    def spans(self) -> Array:
        """`(tokens, 2)`: the characters at which each token starts and ends."""
        return self._kept(self.whole.offsets).reshape(-1, 2)

    @property
    def words(self) -> Array:
        """The number of each token's word; -1 for one that the tokenizer added."""
        return self._kept(_numbers(self.whole.word_ids))

    def _kept(self, values: Sequence[Any]) -> Array:
        array = np.array(values, np.int32)
        return array if self.kept is None else array[self.kept]


@dataclass(frozen=True)
class Tokenizer:
    """Turns text into ids and back.

    Attributes:
        definition: The text of a `tokenizer.json`.
        settings: The `tokenizer_config.json`, with the special tokens and the chat template.
    """

    definition: str
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.definition, _Definition):
            object.__setattr__(self, "definition", _Definition(self.definition))

    def encode(
        self, texts: Sequence[Text], longest: int | None = None, *, framed: bool = True
    ) -> Iterator[Tokens]:
        """The tokens of each text, cut to the `longest` length.

        Args:
            framed: Whether to add the special tokens that the model expects around a text.
        """
        backend = _backend(self.definition)
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            block = texts[first : first + _TEXTS_AT_ONCE]
            try:
                encoded = backend.encode_batch(block, add_special_tokens=framed)
            except (TypeError, UnicodeError):
                _refuse_surrogates(block)
                raise
            for whole in encoded:
                fits = longest is None or len(whole) <= longest
                yield Tokens(whole, None if fits else self._kept(whole, longest or 0))

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some ids, without the special tokens."""
        return str(_backend(self.definition).decode(ids, skip_special_tokens=True))

    @functools.cached_property
    def special_ids(self) -> Mapping[str, int]:
        """The id of each special token."""
        added = _backend(self.definition).get_added_tokens_decoder()
        return {t.content.removesuffix(_SECRET): id for id, t in added.items() if t.special}

    @property
    def unknown_id(self) -> int | None:
        """The id of whatever the vocabulary lacks."""
        return self.special_ids.get(self.settings.get("unk_token") or "<unk>")

    @functools.cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """Finds the names of special tokens in a text."""
        names = sorted(self.special_ids, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, names)) or "(?!)")

    def with_live_specials(self, trusted: str) -> str:
        """A text in which `encode` takes the names of special tokens for those tokens."""
        return self.special_pattern.sub(lambda match: match[0] + _SECRET, trusted)

    def standalone(self, longest: int | None) -> str:
        """A `tokenizer.json` for other programs, which cuts and pads a batch by itself."""
        backend = _library().Tokenizer.from_str(self.definition)
        backend.no_truncation()
        if longest:
            backend.enable_truncation(longest, direction=self._cut_side)
        padding = self.settings.get("pad_token")
        named = {"pad_token": padding, "pad_id": self.special_ids.get(padding or "")}
        backend.enable_padding(**named if named["pad_id"] is not None else {})
        return str(backend.to_str())

    @property
    def _cut_side(self) -> str:
        return "left" if self.settings.get("truncation_side") == "left" else "right"

    def _kept(self, whole: Any, longest: int) -> Array:
        """Which tokens stay. The longer side of a pair is cut first, as in `transformers`."""
        sides = np.array(_numbers(whole.sequence_ids))
        kept = sides < 0
        room = longest - int(kept.sum())
        if room < 2:
            raise ConfigError(f"max_length={longest} leaves no room beside the special tokens.")
        shorter, longer = sorted((np.flatnonzero(sides == side) for side in (0, 1)), key=len)
        for_shorter = min(len(shorter), room // 2)
        for places, count in (shorter, for_shorter), (longer, room - for_shorter):
            kept[(places[::-1] if self._cut_side == "left" else places)[:count]] = True
        return np.asarray(kept)


def _numbers(values: Sequence[int | None]) -> list[int]:
    return [-1 if value is None else value for value in values]


def _refuse_surrogates(texts: Sequence[Text]) -> None:
    for text in texts:
        if half := re.search("[\ud800-\udfff]", "".join(text)):
            raise DataError(
                f"the text {text!a:.60} holds {half[0]!a}, which is half a character.\n"
                "It was decoded wrongly, or cut inside an emoji. Mend it, or leave it out."
            ) from None


def _library() -> Any:
    library = require("tokenizers", "text")
    if not library.__version__.startswith("0."):
        raise ConfigError(
            f"Axonal cannot use tokenizers {library.__version__}, which has another interface.\n"
            'Run `pip install "tokenizers<1"`.'
        )
    return library


@functools.lru_cache(4)
def _backend(definition: str) -> Any:
    """The library's tokenizer, with `_SECRET` after the name of each special token."""
    library = _library()
    try:
        parts = json.loads(definition) | {"padding": None, "truncation": None}
        renamed = {}
        for token in parts["added_tokens"]:
            if token["special"]:
                renamed[token["content"]] = token["content"] + _SECRET
                token["content"] += _SECRET
        _rename(parts["model"], renamed)
        return library.Tokenizer.from_str(json.dumps(parts))
    except Exception as error:  # The library raises no narrower class.
        raise CheckpointError(f"this model's tokenizer cannot be read: {brief(error)}") from None


def _rename(model: dict[str, Any], renamed: Mapping[str, str]) -> None:
    """Rename some pieces of a vocabulary in place."""
    vocabulary = model["vocab"]
    if isinstance(vocabulary, dict):
        model["vocab"] = {renamed.get(piece, piece): id for piece, id in vocabulary.items()}
    else:
        model["vocab"] = [[renamed.get(piece, piece), score] for piece, score in vocabulary]
    if model.get("unk_token") in renamed:
        model["unk_token"] = renamed[model["unk_token"]]
    if "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [
            [a, b] for a, b in pairs if not (a in renamed or b in renamed or a + b in renamed)
        ]
