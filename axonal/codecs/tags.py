"""Tags of words: from labelled words to a label for each token, and from scores to entities."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from axonal.codecs.column import Array
from axonal.codecs.tokenizer import Tokens

_OUTSIDE = "O"
# The prefixes of the BIO, BIOES and BILOU schemes.
_BEGINS, _ENDS = ("B-", "S-", "U-"), ("E-", "L-", "S-", "U-")
_PREFIXES = (*_BEGINS, *_ENDS, "I-")


class Entity(NamedTuple):
    """A run of words with one label. `text` lies from `start` up to `end`, in characters."""

    label: str
    score: float
    text: str
    start: int
    end: int


class _Word(NamedTuple):
    """A word's characters, and its first token, which alone is tagged."""

    token: int
    start: int
    end: int


def token_labels(
    words: Sequence[str], tags: Sequence[str], tokens: Tokens, ids: Mapping[str, int]
) -> tuple[Array, Array]:
    """For the tokens of some words joined by spaces: each one's label, and whether it counts."""
    labels, counts = np.zeros(len(tokens.ids), np.int32), np.zeros(len(tokens.ids), bool)
    parts, owners = _parts(words, tokens)
    for number, (part, owner) in enumerate(zip(parts, owners, strict=True)):
        # Punctuation divides a word such as "U.S.", of which only one part begins the entity.
        begins = tags[owner].startswith(_BEGINS) and owner not in owners[number - 1 : number]
        ends_here = tags[owner].startswith(_ENDS) and owner not in owners[number + 1 : number + 2]
        labels[part.token] = ids[_of_part(tags[owner], begins, ends_here, ids)]
        counts[part.token] = True
    return labels, counts


def word_tags(
    words: Sequence[str], tokens: Tokens, probabilities: Array, tags: Sequence[str]
) -> list[str | None]:
    """For the tokens of some words joined by spaces: each word's tag, if it has a token."""
    found: list[str | None] = [None] * len(words)
    for part, owner in zip(*_parts(words, tokens), strict=True):
        found[owner] = found[owner] or tags[int(probabilities[part.token].argmax())]
    return found


def _parts(words: Sequence[str], tokens: Tokens) -> tuple[list[_Word], list[int]]:
    """What is tagged in some words joined by spaces, and the number of the word that each is in."""
    parts, ends = list(_words(" ".join(words), tokens)), accumulate(len(w) + 1 for w in words)
    return parts, np.searchsorted(list(ends), [part.start for part in parts], "right").tolist()


def _of_part(tag: str, begins: bool, ends: bool, known: Mapping[str, int]) -> str:
    """The tag in the same scheme that says just this of its entity's start and end."""
    fitting = (p for p in _PREFIXES if (p in _BEGINS, p in _ENDS) == (begins, ends))
    others = (prefix + tag[2:] for prefix in fitting if tag.startswith(_PREFIXES))
    return next((other for other in others if other in known), tag)


def entities(text: str, tokens: Tokens, probabilities: Array, tags: Sequence[str]) -> list[Entity]:
    """The entities in a text, from `(tokens, tags)` probabilities. A score is its words' mean."""
    runs: list[tuple[str, list[_Word]]] = []
    is_open = False
    for word in _words(text, tokens):
        tag = tags[int(probabilities[word.token].argmax())]
        label = tag[2:] if tag.startswith(_PREFIXES) else tag
        is_alike = bool(runs) and label == runs[-1][0]
        # A model that only knows entities of one word has no other tag for the parts of 1953-04-13.
        is_part = is_alike and word.start == runs[-1][1][-1].end and f"I-{label}" not in tags
        if not (is_part or (is_alike and is_open and not tag.startswith(_BEGINS))):
            runs.append((label, []))
        runs[-1][1].append(word)
        is_open = not tag.startswith(_ENDS)
    found = []
    for label, words in (run for run in runs if run[0] != _OUTSIDE):
        score = probabilities[[word.token for word in words]].max(1).mean()
        start, end = words[0].start, words[-1].end
        found.append(Entity(label, float(score), text[start:end], start, end))
    return found


def _words(text: str, tokens: Tokens) -> Iterator[_Word]:
    """The tokenizer's words, divided at punctuation, which some leave attached."""
    word, number = None, -1
    pieces = zip(tokens.words.tolist(), tokens.spans.tolist(), strict=True)
    for token, (its_number, (start, end)) in enumerate(pieces):
        start = end - len(text[start:end].lstrip())
        if its_number < 0 or start == end:
            continue
        if word and (start < word.end or (its_number == number and _is_joined(text, start))):
            word = word._replace(end=end)
            continue
        if word:
            yield word
        word, number = _Word(token, start, end), its_number
    if word:
        yield word


def _is_joined(text: str, place: int) -> bool:
    """Whether neither character beside a place is a space or punctuation."""
    beside = text[place - 1 : place + 1]
    return not any(c.isspace() or unicodedata.category(c).startswith("P") for c in beside)
