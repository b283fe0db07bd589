"""Comparing the schema that a model was trained on with that of the data it now meets."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Protocol, Self, TypeVar

from axonal.codecs.category import CategoryCodec
from axonal.codecs.column import Harm, Mismatch
from axonal.codecs.date import DateCodec
from axonal.codecs.encoding import Encoding, schema_of
from axonal.codecs.number import NumberCodec
from axonal.codecs.schema import Schema
from axonal.codecs.words import WordsCodec
from axonal.core.errors import DataError, listing, warn

FOR_DATASETS = "Read it with encoding=training.encoding, or split one dataset in two."
FOR_WEIGHTS = (
    "Read it with encoding=weights.encoding, or put a dataframe's columns in the same order.\n"
    "If the difference is intended, use weights.with_encoding(None)."
)
_FOR_WINDOWS = "Leave out length= and horizon=, and give windows the training's encoding."
_FOR_IMAGES = (
    "Give from_images the encoding= of the model's weights, and no other size or resizing."
)
_FOR_TEXTS = "Read them with the encoding= of this model's weights."
_HOLDS: dict[type, str] = {NumberCodec: "numbers", DateCodec: "dates", WordsCodec: "free text"}


class Recodable(Protocol):
    """A `data.Dataset`."""

    @property
    def encoding(self) -> Encoding | None: ...
    def recoded(self, encoding: Schema) -> Self: ...


D = TypeVar("D", bound=Recodable)


def conformed(
    dataset: D, trained: Schema | None, what: str, fix: str, *, trains: bool = False
) -> D:
    """A dataset whose ids and fill values are the training's. Other differences go to `check`."""
    if trained is None or (given := schema_of(dataset.encoding)) is None:
        return dataset
    dataset = dataset.recoded(_still_meant(trained, given) if trains else trained)
    check(trained, schema_of(dataset.encoding), what, fix, trains=trains)
    return dataset


def check(
    trained: Schema | None, given: Schema | None, what: str, fix: str, *, trains: bool = False
) -> None:
    """Raise if the same number means something else in `given`, and warn if it may.

    Args:
        what: The data that `given` belongs to, such as "the validation data".
        trains: Whether the model trains on it, and so can learn a new meaning.
    """
    if trained is None or given is None or trained is given:
        return
    mismatches = [*_names(trained, given), *_values(trained, given)]
    if trained.windows and given.windows:
        both_have_targets = bool(trained.target and given.target)
        windows = [*given.windows.mismatches(trained.windows, targets=both_have_targets)]
        fix = fix if mismatches or not windows else _FOR_WINDOWS
        mismatches += windows
    if trained.images and given.images:
        # Fine-tuning at another size is usual.
        expected = trained.images.at_size(given.images.size) if trains else trained.images
        images = [*given.images.mismatches(expected)]
        fix = _FOR_IMAGES if images else fix
        mismatches += images
    if trained.text and given.text:
        texts = [*given.text.mismatches(trained.text)]
        fix = _FOR_TEXTS if texts else fix
        mismatches += texts
    if mismatches:
        mismatches.sort(key=lambda mismatch: -mismatch.harm)
        lines = "".join(f"  {mismatch.text}\n" for mismatch in mismatches[:5])
        message = f"{what} was not read as the training data was:\n{lines}{fix}"
        if mismatches[0].harm >= (Harm.MISPLACED if trains else Harm.NEW_MEANING):
            raise DataError(message)
        warn(message)


def refuse_other_ids(first: Schema | None, second: Schema | None) -> None:
    """Raise if an id stands for different categories in the weights of two schemas."""
    for _, column, ours, theirs in _categories(first, second) if first and second else ():
        for harm, text in theirs.mismatches(ours):
            if harm >= Harm.MISPLACED:
                raise DataError(
                    f"these weights cannot be combined, since column {column!r} {text}.\n"
                    "Train both with one encoding. If it is intended, use with_encoding(None)."
                )


def adopted(trained: Schema, given: Schema) -> Schema:
    """`given` with the vocabularies and fill values of the columns that it has in common."""
    pairs = _same_columns(trained, given)
    return given.with_codecs(
        {
            new: given.codecs[new].adopting(trained.codec(old))
            for old, new in pairs
            if new in given.codecs
        }
    )


def extended(trained: Schema, given: Schema, room: Callable[[str], int]) -> Schema:
    """`trained` with the new words of `given` added to each vocabulary that has room for them.

    Args:
        room: The number of ids that the model can take in a column of `given`.
    """
    codecs = {}
    for old, new, before, now in _categories(trained, given):
        longer = before.extended(now)
        if not now.is_new_task(before) and before.size < longer.size <= room(new):
            codecs[old] = longer
    return trained.with_codecs(codecs) if codecs else trained


def _still_meant(trained: Schema, given: Schema) -> Schema:
    """`trained` less its labels, where `given` has one that no id stands for."""
    replaced = {
        old
        for old, _, before, now in _categories(trained, given)
        if now.is_label and before.extended(now).size > before.size
    }
    codecs = {name: codec for name, codec in trained.codecs.items() if name not in replaced}
    return dataclasses.replace(trained, codecs=codecs)


def _categories(
    trained: Schema, given: Schema
) -> Iterator[tuple[str, str, CategoryCodec, CategoryCodec]]:
    """The old and the new name, and then codec, of each column that is text in both."""
    before, now = trained.categories, given.categories
    for old, new in _same_columns(trained, given):
        if old in before and new in now:
            yield old, new, before[old], now[new]


def _arrays(trained: Schema, given: Schema) -> Iterator[tuple[list[str], list[str], bool]]:
    """The old and the new columns of each array that both have, and whether it is a target."""
    sides = (trained.inputs, given.inputs, False), (trained.targets, given.targets, True)
    for old_arrays, new_arrays, is_target in sides:
        if len(old_arrays) == len(new_arrays) == 1:
            new_arrays = dict(zip(old_arrays, new_arrays.values(), strict=True))
        # A wrong number of columns is left to the check of shapes, which can tell what is needed.
        for key, old in old_arrays.items():
            if len(new := new_arrays.get(key, [])) == len(old):
                yield old, new, is_target


def _same_columns(trained: Schema, given: Schema) -> Iterator[tuple[str, str]]:
    """The old and the new name of each column that has kept its place."""
    for old, new, _ in _arrays(trained, given):
        pairs = zip(old, new, strict=True)
        yield from ((a, b) for a, b in pairs if a == b or b not in old)


def _names(trained: Schema, given: Schema) -> Iterator[Mismatch]:
    features = {name for names in trained.inputs.values() for name in names}
    for old, new, is_target in _arrays(trained, given):
        changed = [(a, b) for a, b in zip(old, new, strict=True) if a != b]
        has_moved = any(b in (old if is_target else features) for _, b in changed)
        # A target's name is often that of a variable, and says little.
        if has_moved or (changed and not is_target):
            swaps = listing((f"{b!r:.40} for {a!r:.40}" for a, b in changed), 3)
            yield Mismatch(
                Harm.MISPLACED if has_moved else Harm.NEW_MEANING, f"it has the column {swaps}"
            )


def _values(trained: Schema, given: Schema) -> Iterator[Mismatch]:
    for old, new in dict.fromkeys(_same_columns(trained, given)):
        old_codec, new_codec = trained.codec(old), given.codec(new)
        if type(old_codec) is type(new_codec):
            for harm, text in new_codec.mismatches(old_codec):
                yield Mismatch(harm, f"column {new!r} {text}")
        else:
            now, before = (_HOLDS.get(type(codec), "text") for codec in (new_codec, old_codec))
            # A target's classes may have been numbered by hand, as they were in training.
            harm = (
                Harm.NEW_MEANING if any(new in c for c in given.inputs.values()) else Harm.UNKNOWN
            )
            yield Mismatch(harm, f"column {new!r} holds {now}, but held {before}")
