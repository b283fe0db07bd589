"""The encoding: how a table's columns or image files become numbers, as a JSON value."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from axonal.core.errors import ConfigError, DataError, lookup

VERSION = 4
BLANK: Mapping[str, Any] = {
    "version": VERSION,
    "features": None,
    "target": None,
    "vocabularies": {},
    "sizes": {},
    "fills": {},
    "labels": [],
    "columns": {},
    "dtypes": {},
    "missing_values": [],
    "files": {},
    "windows": None,
    "images": None,
}
"""Each key with the value that says nothing, which it gets in an older encoding that lacks it."""
_KEYS = {
    1: {"version", "features", "target", "vocabularies", "sizes", "fills", "labels"},
    2: set(BLANK) - {"images"},
    3: set(BLANK),
    4: set(BLANK),
}
IMAGE, LABEL, CALENDAR = "image", "label", "calendar"
"""The names of the input or the target that Axonal makes, where no column gives one."""


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError("an encoding is immutable; edit a copy from json.loads(json.dumps(encoding))")


class FrozenList(list[Any]):
    """A list, so that it equals its own JSON round trip, that cannot change."""

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self),)


class FrozenDict(dict[str, Any]):
    """A dict, so that `json` writes it, that cannot change."""

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


def _freeze(value: Any) -> Any:
    if isinstance(value, Mapping):
        return FrozenDict({key: _freeze(item) for key, item in value.items()})
    return FrozenList(map(_freeze, value)) if isinstance(value, list | tuple) else value


class Encoding(FrozenDict):
    """How columns or image files become numbers: an immutable dict that `json` can write.

    A text feature has id 0 for any value outside its vocabulary, and ids from 1 for the rest.
    Labels have ids from 0. `Encoding(value)` restores one from its JSON, of any version. The
    manual's page on file formats lists the keys.
    """

    def __init__(self, value: Mapping[str, Any]) -> None:
        version = value.get("version") if isinstance(value, Mapping) else None
        if isinstance(version, int) and version > VERSION:
            raise ConfigError(
                f"this encoding has version {version}, and this Axonal reads up to {VERSION}.\n"
                "Upgrade Axonal."
            )
        if not isinstance(version, int) or set(value) != _KEYS.get(version):
            raise ConfigError(
                f"expected a dataset's encoding, got {value!r:.120}.\n"
                "Pass dataset.encoding, run.encoding or weights.encoding."
            )
        super().__init__(_freeze({**BLANK, **value, "version": VERSION}))

    def column(self, name: str) -> Mapping[str, Any]:
        """How a column was read: its `type`, and its `decimal`, `date_format` or `zone` if any."""
        entry: Mapping[str, Any] = self["columns"].get(name, {})
        return entry

    def size(self, column: str) -> int:
        """The number of ids of a text column: the rows of its `Embedding`, or its classes."""
        return int(lookup("text column", column, self["sizes"]))

    def decode(self, ids: Any, column: str | None = None) -> NDArray[Any]:
        """The text for ids of `column`, by default the label. An unseen value gives None."""
        if column is None and len(self["labels"]) != 1:
            raise ConfigError("the target is not one text column, so decode needs column=.")
        column = self["labels"][0] if column is None else column
        words = lookup("text column", column, self["vocabularies"])
        words = np.array(words if column in self["labels"] else [None, *words], dtype=object)
        ids = np.asarray(ids)
        if ids.dtype.kind not in "iu":
            raise DataError(f"decode takes integer ids, got {ids.dtype}. Use scores.argmax(-1).")
        if (bad := ids[(ids < 0) | (ids >= len(words))]).size:
            raise DataError(f"{column!r} has ids 0 to {len(words) - 1}, got {bad[0]}.")
        return np.asarray(words[ids], dtype=object)


def as_encoding(value: Mapping[str, Any] | None) -> Encoding | None:
    """An encoding as it is, or from its JSON."""
    return value if value is None or isinstance(value, Encoding) else Encoding(value)


def of_names(features: object, target: object) -> Encoding:
    """The encoding of columns that already held numbers."""
    return Encoding({**BLANK, "features": features, "target": target})


def of_images(
    size: Sequence[int],
    resize: int | Sequence[int],
    resample: str,
    labels: Sequence[str] | None,
    *,
    rounding: str = "even",
) -> Encoding:
    """The encoding of colour images that are resized, and whose middle is then cut out.

    Args:
        size: The height and the width of that middle.
        resize: The length of the shorter side, or the height and the width.
        resample: The name of one of Pillow's filters.
        labels: The classes' names. One that is repeated gets its id, as in `crane (517)`.
        rounding: Where a cut starts that would split a pixel: at the "even" one, as in timm and
            torchvision, or rounded "down", as in transformers.
    """
    images = {"size": size, "resize": resize, "resample": resample, "rounding": rounding}
    usual = {"channels": 3, "column": None}
    plain = of_names(IMAGE, None) | {"images": images | usual}
    if labels is None:
        return Encoding(plain)
    first = {label: i for i, label in reversed(list(enumerate(labels)))}
    words = [label if first[label] == i else f"{label} ({i})" for i, label in enumerate(labels)]
    classes = {"vocabularies": {LABEL: words}, "sizes": {LABEL: len(words)}, "labels": [LABEL]}
    return Encoding(plain | classes | {"target": LABEL, "columns": {LABEL: {"type": "text"}}})


def at_size(encoding: Encoding, size: Sequence[int], *, crop: bool = False) -> Encoding:
    """An encoding of images for another size, resized in proportion or, if it can, only cut."""
    old, resize = encoding["images"]["size"], encoding["images"]["resize"]
    if not (crop and size[0] <= old[0] and size[1] <= old[1]):
        if isinstance(resize, int):
            resize = round(resize * max(size) / max(old))
        else:
            resize = [round(r * new / o) for r, new, o in zip(resize, size, old, strict=True)]
    return Encoding(encoding | {"images": encoding["images"] | {"size": size, "resize": resize}})


def arrays(selection: Any) -> dict[str | None, list[str]]:
    """The columns of each array of the features or the target, by name; None if it has no name."""
    parts = selection if isinstance(selection, Mapping) else {None: selection}
    return {key: [part] if isinstance(part, str) else part for key, part in parts.items() if part}
