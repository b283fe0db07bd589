"""How a published text model reads text, and what it does with it."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from axonal.codecs.column import Array, Harm, Mismatch
from axonal.codecs.tokenizer import Text, Tokenizer, Tokens
from axonal.core.errors import ConfigError, warn

Task = Literal[
    "states", "masked_ids", "classification", "tagging", "embedding", "similarity", "generation"
]

IDS, MASK, TYPES, SEGMENTS = "ids", "mask", "types", "segments"
"""The names of a text model's inputs."""
SECOND, DECODER = "second_", "decoder_"
"""What comes before those names in a model that has a second sequence."""


class TokenRows(NamedTuple):
    """The inputs that share one axis of tokens, with an array for each example."""

    inputs: Mapping[str, Sequence[Array]]
    mask: str


class EncodedTexts(NamedTuple):
    """Texts as a model's inputs.

    Attributes:
        axes: One, or two where each side of a pair goes through the model by itself.
        cut: The rows that were cut short.
    """

    axes: list[TokenRows]
    cut: list[int]


@dataclass(frozen=True)
class TextCodec:
    """The way from strings to a model's inputs.

    Attributes:
        end_ids: The ids at which generating stops.
        max_length: The tokens after which a text is cut, if there is a limit.
        positions: The most that the model itself can take, which may be more.
        start_id: The first id of an encoder-decoder's output. Any other model has none.
        generation: The published defaults of generating.
        has_types: Whether the model is told which side of a pair a token is on.
        packs: Whether the model takes `segments`, and so several examples in a row.
        pooling: How hidden states become an embedding, by the names of Sentence Transformers.
        normalizes: Whether an embedding is scaled to length 1.
        prefix: What is put before every text.
        column: A table's column of texts, or the two of a pair.
    """

    end_ids: Sequence[int] = ()
    max_length: int | None = None
    tokenizer: Tokenizer | None = None
    task: Task = "generation"
    start_id: int | None = None
    generation: Mapping[str, Any] = field(default_factory=dict)
    positions: int | None = None
    has_types: bool = False
    packs: bool = False
    pooling: Sequence[str] = ()
    normalizes: bool = False
    prefix: str = ""
    column: str | Sequence[str] | None = None

    @property
    def required_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ConfigError(
                "this model came without a tokenizer.json, a vocab.txt, or a vocab.json with "
                "merges.txt, so it takes only ids.\nAdd the first to its folder: transformers "
                "writes one with AutoTokenizer's save_pretrained."
            )
        return self.tokenizer

    def tokens(self, texts: Sequence[Text]) -> Iterator[Tokens]:
        """The tokens of each text or pair, cut to `max_length`."""
        if self.prefix:
            texts = [self.prefix + text if isinstance(text, str) else text for text in texts]
        return self.required_tokenizer.encode(texts, self.max_length)

    def encode(self, texts: Sequence[Text]) -> EncodedTexts:
        """The inputs for some texts, or for some pairs."""
        if self.task != "similarity":
            return self._encode(texts, "")
        first = self._encode([pair[0] for pair in texts], "")
        second = self._encode([pair[1] for pair in texts], SECOND)
        return EncodedTexts(first.axes + second.axes, sorted({*first.cut, *second.cut}))

    def _encode(self, texts: Sequence[Text], prefix: str) -> EncodedTexts:
        takes_types = self.has_types and not all(isinstance(text, str) for text in texts)
        ids, types, cut = [], [], []
        for row, tokens in enumerate(self.tokens(texts)):
            ids.append(tokens.ids)
            types += [tokens.types] if takes_types else []
            cut += [] if tokens.kept is None else [row]
        inputs = {prefix + IDS: ids} | ({TYPES: types} if takes_types else {})
        return EncodedTexts([TokenRows(inputs, prefix + MASK)], cut)

    def mismatches(self, trained: Self) -> Iterator[Mismatch]:
        """How this differs from the training's codec."""
        ours, theirs = self.tokenizer, trained.tokenizer
        if ours and theirs and ours.definition != theirs.definition:
            yield Mismatch(Harm.MISPLACED, "its texts went through another tokenizer")

    def save(self) -> dict[str, Any]:
        """The value of `text` in an encoding's JSON."""
        saved = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        if tokenizer := self.tokenizer:
            saved["tokenizer"] = {
                "definition": tokenizer.definition,
                "settings": tokenizer.settings,
            }
        return saved

    @classmethod
    def load(cls, saved: Mapping[str, Any]) -> Self:
        """The inverse of `save`."""
        tokenizer = saved.get("tokenizer")
        return cls(**{**saved, "tokenizer": tokenizer and Tokenizer(**tokenizer)})


def warn_of_cuts(rows: Sequence[int], total: int, longest: int | None) -> None:
    """Tell of the texts that were cut short, if there are any."""
    if rows:
        warn(
            f"Cut {len(rows):,} of {total:,} texts to {longest:,} tokens, the first at row "
            f"{rows[0]:,}. The model does not see the rest.\n"
            "Divide long texts, or pass quiet=True if that is intended."
        )
