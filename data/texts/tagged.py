"""Examples for tagging, from lists of words and lists of their tags."""

from collections.abc import Sequence
from typing import Any

from axonal.codecs import tags
from axonal.codecs.category import CategoryCodec
from axonal.codecs.text import IDS, MASK, TextCodec, TokenRows
from axonal.core.errors import DataError
from axonal.data.texts.cells import Cells
from axonal.data.texts.examples import Examples


def examples(
    text: TextCodec,
    table: Cells,
    columns: tuple[str, str],
    rows: Sequence[int],
    known: CategoryCodec | None,
) -> tuple[Examples, CategoryCodec]:
    """The examples, and the codec of their tags.

    Args:
        columns: That of the words, and that of the tags.
        known: The model's own tags, which name those that are given by number.
    """
    sentences = {row: _sentence(table, columns, row, known) for row in rows}
    sentences = {row: pair for row, pair in sentences.items() if "".join(pair[0]).strip()}
    names = sorted({tag for _, its_tags in sentences.values() for tag in its_tags})
    fits_known = known and all(name in known.ids for name in names)
    codec = CategoryCodec(known.words if known and fits_known else names, is_label=True)
    ids, labels, counts, cut = [], [], [], []
    tokenized = text.tokens([" ".join(words) for words, _ in sentences.values()])
    for (row, (words, its_tags)), tokens in zip(sentences.items(), tokenized, strict=True):
        its_labels, its_counts = tags.token_labels(words, its_tags, tokens, codec.ids)
        ids.append(tokens.ids)
        labels.append(its_labels)
        counts.append(its_counts)
        cut += [] if tokens.kept is None else [row]
    axes = [TokenRows({IDS: ids}, MASK)]
    return Examples(axes, list(sentences), (labels, counts), cut, text.max_length), codec


def _sentence(
    table: Cells, columns: tuple[str, str], row: int, known: CategoryCodec | None
) -> tuple[list[str], list[str]]:
    """A row's words and their tags, checked."""
    words, its_tags = (table.columns[column][row] for column in columns)
    at_words, at_tags = (table.where(row, column) for column in columns)
    if not _is_list_of(words, str):
        raise DataError(f"{at_words} must be a list of words for tagging, got {words!r:.60}.")
    if its_tags and _is_list_of(its_tags, int):
        if not (known and min(its_tags) >= 0 and max(its_tags) < known.size):
            raise DataError(
                f"{at_tags} has tags by number, {its_tags!r:.60}, and the model has no names for "
                "them.\nWrite them as text, such as 'O' and 'B-PER'."
            )
        its_tags = [known.words[id] for id in its_tags]
    if not _is_list_of(its_tags, str) or len(its_tags) != len(words):
        raise DataError(
            f"{at_tags} must list {len(words)} tags, one for each word, got {its_tags!r:.80}."
        )
    return words, its_tags


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)
