"""Comparing the encoding that a model was trained on with that of the data it now meets."""

from collections.abc import Iterator, Mapping
from typing import Any

from axonal.codecs.encoding import Encoding, arrays, at_size
from axonal.core.errors import DataError, listing, warn

FOR_DATASETS = "Read it with encoding=training.encoding, or split one dataset in two."
FOR_WEIGHTS = (
    "Read it with encoding=weights.encoding, or put a dataframe's columns in the same order.\n"
    "If the difference is intended, use weights.with_encoding(None)."
)


def check(
    trained: Encoding | None,
    given: Encoding | None,
    what: str,
    fix: str,
    *,
    targets: bool = True,
    refuse: bool = True,
) -> None:
    """Raise if the same number means something else in `given`, and warn if it may.

    Args:
        what: The data that `given` belongs to, such as "the validation data".
        targets: Whether its targets are used.
        refuse: False where a new meaning may be intended, which leaves only the warning.
    """
    if trained is None or given is None or trained is given:
        return
    fields = ("features", "target") if targets else ("features",)
    found = [each for field in fields for each in _columns(trained, given, field)]
    forms = [(False, text) for text in _windows(trained, given, targets)]
    if forms and not found:
        fix = "Leave out length= and horizon=, and give windows the training's encoding."
    if images := [(False, text) for text in _images(trained, given, any_size=not refuse)]:
        fix = (
            "Give from_images the encoding= of the model's weights, and no other size or resizing."
        )
    if found := found + forms + images:
        found.sort(key=lambda each: not each[0])
        lines = "".join(f"  {text}\n" for _, text in found[:5])
        message = f"{what} was not read as the training data was:\n{lines}{fix}"
        if refuse and found[0][0]:
            raise DataError(message)
        warn(message)


def _columns(trained: Encoding, given: Encoding, field: str) -> Iterator[tuple[bool, str]]:
    """Each difference in the features or the target, and whether it is surely a fault."""
    ours, theirs = arrays(trained[field]), arrays(given[field])
    if len(ours) == len(theirs) == 1:
        theirs = dict(zip(ours, theirs.values(), strict=True))
    for key, old in ours.items():
        # A wrong number of columns is left to the check of shapes, which can tell what is needed.
        if len(new := theirs.get(key, [])) != len(old):
            continue
        if new != old:
            known = {name for names in ours.values() for name in names}
            pairs = [(a, b) for a, b in zip(old, new, strict=True) if a != b]
            moved = field == "features" and any(b in known for _, b in pairs)
            swaps = listing((f"{b!r:.40} for {a!r:.40}" for a, b in pairs), 3)
            # A target's name is often that of a variable, and says little.
            if field == "features" or set(new) == set(old):
                yield moved or set(new) == set(old), f"it has the column {swaps}"
        for a, b in zip(old, new, strict=True):
            yield from _values(trained, given, a, b)


def _values(trained: Encoding, given: Encoding, a: str, b: str) -> Iterator[tuple[bool, str]]:
    old, new = trained["vocabularies"].get(a), given["vocabularies"].get(b)
    if old is not None and new is not None and new != old[: len(new)]:
        at = next((i for i, pair in enumerate(zip(old, new, strict=False)) if len({*pair}) > 1), -1)
        meant = "nothing" if at < 0 else f"{old[at]!r:.40}"
        at = len(old) if at < 0 else at
        number = at + (a not in trained["labels"])
        yield True, f"in column {b!r}, id {number} is {new[at]!r:.40}, but was {meant}"
    elif (old is None) != (new is None):
        now, before = ("numbers", "text") if new is None else ("text", "numbers")
        yield False, f"column {b!r} holds {now}, but held {before}"
    ours, theirs = trained.column(a), given.column(b)
    if theirs.get("assumed") and ours.get("decimal") == ",":
        yield False, f"column {b!r} was taken to have decimal points, but had decimal commas"
    if theirs.get("filled") and trained["fills"].get(a) not in (None, given["fills"].get(b)):
        fills = given["fills"][b], trained["fills"][a]
        yield False, f"column {b!r} is filled with {fills[0]:.6g}, but was with {fills[1]:.6g}"


def _windows(trained: Encoding, given: Encoding, targets: bool) -> Iterator[str]:
    old: Mapping[str, Any] = trained["windows"] or {}
    new: Mapping[str, Any] = given["windows"] or {}
    if not (old and new):
        return
    for option in ("length", "horizon") if targets else ("length",):
        if new[option] != old[option]:
            yield f"its windows have the {option} {new[option]}, but had {old[option]}"
    for option in ("static", "future", "calendar"):
        if new.get(option) != old.get(option):
            yield f"its windows have {option}={new.get(option)}, but had {old.get(option)}"
    steps = [form.get("frequency") for form in (old, new)]
    if None not in steps and steps[0] != steps[1]:
        yield f"its rows have the frequency {steps[1]!r}, but had {steps[0]!r}"
    if old["time"] and new["time"] is None:
        yield f"its rows are not ordered by time, but were by {old['time']!r}"


def _images(trained: Encoding, given: Encoding, *, any_size: bool) -> Iterator[str]:
    old, new = trained["images"], given["images"]
    if old and new and any_size:
        old = at_size(trained, tuple(new["size"]))["images"]
    for option in ("size", "resize", "resample", "channels") if old and new else ():
        if new[option] != old[option]:
            yield f"its images have {option}={new[option]!r}, but had {old[option]!r}"
