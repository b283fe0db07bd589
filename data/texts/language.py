"""Examples for a model that writes: at each token, the target is the next one."""

import bisect
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from axonal.codecs.column import Array
from axonal.codecs.text import DECODER, IDS, MASK, SEGMENTS, TextCodec, TokenRows
from axonal.core.errors import ConfigError, listing, warn
from axonal.data.texts.examples import Examples

WINDOW = 512
"""The tokens in a window of a long text, and the least in a packed row, unless the user says."""


class Passage(NamedTuple):
    """Some ids from a row of the source, and which of them the model is to learn to write."""

    row: int
    ids: Array
    is_learned: Array


def windows(
    text: TextCodec, texts: Sequence[str], rows: Sequence[int], length: int | None
) -> Examples:
    """Whole texts, each with an end id. A long one is divided, so that no token is lost."""
    if text.start_id is not None:
        raise ConfigError("an encoder-decoder learns from pairs. Name what it writes with target=.")
    length = length or min(WINDOW, text.max_length or WINDOW)
    passages = []
    for row, whole, tokens in zip(rows, texts, text.required_tokenizer.encode(texts), strict=True):
        ids = _ended(tokens.ids, text)
        for start in range(0, len(ids) - 1 if whole.strip() else 0, length):
            part = ids[start : start + length + 1]
            passages.append(Passage(row, part, np.ones(len(part), bool)))
    return next_tokens(passages, length)


def completions(
    text: TextCodec, pairs: Sequence[tuple[str, str]], rows: Sequence[int], longest: int | None
) -> Examples:
    """Prompts, each with what the model is to write after it."""
    tokenizer = text.required_tokenizer
    answers, written, unknown = [answer for _, answer in pairs], [], Counter[str]()
    for whole, tokens in zip(answers, tokenizer.encode(answers, framed=False), strict=True):
        written.append(_ended(tokens.ids, text))
        unknown.update(whole[a:b] for a, b in tokens.spans[tokens.ids == tokenizer.unknown_id])
    if unknown:
        warn(
            f"The answers have {unknown.total():,} pieces that this model's vocabulary lacks, such "
            f"as {listing(repr(piece[:20]) for piece, _ in unknown.most_common(8))}.\n"
            "It can never write them. Replace them, or choose another model."
        )
    prompts = [prompt for prompt, _ in pairs]
    if text.start_id is None:
        passages = []
        for row, tokens, answer in zip(rows, tokenizer.encode(prompts), written, strict=True):
            ids = np.concatenate([tokens.ids, answer])
            passages.append(Passage(row, ids, np.arange(len(ids)) >= len(ids) - len(answer)))
        return next_tokens(passages, longest)
    sources, cut = [], []
    for row, tokens, answer in zip(rows, tokenizer.encode(prompts, longest), written, strict=True):
        sources.append(tokens.ids)
        cut += [row] if tokens.kept is not None or len(answer[:longest]) < len(answer) else []
    targets = [ids[:longest] for ids in written]
    shifted = [np.append(np.int32(text.start_id), ids[:-1]) for ids in targets]
    axes = [TokenRows({IDS: sources}, MASK), TokenRows({DECODER + IDS: shifted}, DECODER + MASK)]
    return Examples(axes, rows, (targets, [np.ones(len(t), bool) for t in targets]), cut, longest)


def next_tokens(passages: Iterable[Passage], longest: int | None) -> Examples:
    """Passages as inputs and targets. One with nothing to learn within `longest` is left out."""
    rows, inputs, targets, counts, cut = [], [], [], [], []
    for row, ids, is_learned in passages:
        if longest and len(ids) > longest + 1:
            ids, is_learned = ids[: longest + 1], is_learned[: longest + 1]
            cut.append(row)
        if is_learned[1:].any():
            rows.append(row)
            inputs.append(ids[:-1])
            targets.append(ids[1:])
            counts.append(is_learned[1:])
    return Examples([TokenRows({IDS: inputs}, MASK)], rows, (targets, counts), cut, longest)


def for_model(text: TextCodec, examples: Examples, length: int | None) -> Examples:
    """The examples as they are or, if the model takes `segments`, several in each row."""
    if not (text.packs and examples.rows):
        return examples
    assert examples.token_targets
    inputs = examples.axes[0].inputs[IDS]
    lengths = [len(ids) for ids in inputs]
    groups = _best_fit(lengths, length or max(min(WINDOW, examples.longest or WINDOW), *lengths))

    def joined(arrays: Sequence[Array]) -> list[Array]:
        return [np.concatenate([arrays[number] for number in group]) for group in groups]

    segments = [np.arange(len(g), dtype=np.int32).repeat([lengths[n] for n in g]) for g in groups]
    targets, counts = map(joined, examples.token_targets)
    axis = TokenRows({IDS: joined(inputs), SEGMENTS: segments}, MASK)
    rows = [examples.rows[group[0]] for group in groups]
    return Examples([axis], rows, (targets, counts), examples.cut, examples.longest, examples.rows)


def _best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """The examples of each row. From the longest down, each goes where it leaves least room."""
    groups: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # The room and the number of each row, in order.
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        place = bisect.bisect_left(rooms, (lengths[number], 0))
        room, row = rooms.pop(place) if place < len(rooms) else (capacity, len(groups))
        groups += [[]] if row == len(groups) else []
        groups[row].append(number)
        bisect.insort(rooms, (room - lengths[number], row))
    return sorted(map(sorted, groups))


def _ended(ids: Array, text: TextCodec) -> Array:
    return np.append(ids, np.array(text.end_ids[:1], np.int32))
