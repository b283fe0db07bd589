"""The encoding: how a table's columns become numbers, as a JSON value."""

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from axonal.data.batch import Array
from axonal.errors import ConfigError, DataError, lookup

VERSION = 1
_KEYS = {"version", "features", "target", "vocabularies", "sizes", "fills", "labels"}


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError("an encoding is immutable; edit a copy from json.loads(json.dumps(encoding))")


class _FrozenList(list[Any]):
    """A list, so that it equals its own JSON round trip, that cannot change."""

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self),)


class _FrozenDict(dict[str, Any]):
    """A dict, so that `json` writes it, that cannot change."""

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


def _freeze(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _FrozenDict({key: _freeze(item) for key, item in value.items()})
    return _FrozenList(map(_freeze, value)) if isinstance(value, list | tuple) else value


class Encoding(_FrozenDict):
    """How a table's columns become numbers: an immutable dict that `json` can write.

    Its keys are `features` and `target` (the columns), `vocabularies` and `sizes` (per text
    column), `labels` (the text columns of the target) and `fills` (per filled column). A text
    feature has id 0 for any value outside its vocabulary, and ids from 1 for the rest. Labels
    have ids from 0. `Encoding(value)` restores one from its JSON.
    """

    def __init__(self, value: Mapping[str, Any]) -> None:
        if not isinstance(value, Mapping) or set(value) != _KEYS or value["version"] != VERSION:
            raise ConfigError(
                f"expected a dataset's encoding of version {VERSION}, got {value!r:.120}.\n"
                "Pass dataset.encoding, or the same value as nn.read_metadata returns it."
            )
        super().__init__(_freeze(value))

    def size(self, column: str) -> int:
        """The number of ids of a text column: the rows of its `Embedding`, or its classes."""
        return int(lookup("text column", column, self["sizes"]))

    def decode(self, ids: Any, column: str | None = None) -> Array:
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
