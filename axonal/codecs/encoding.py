"""The encoding: a schema as the JSON value that users hold and files store."""

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from axonal.codecs.category import CategoryCodec
from axonal.codecs.column import ColumnCodec
from axonal.codecs.date import DateCodec
from axonal.codecs.image import ImageCodec
from axonal.codecs.number import NumberCodec
from axonal.codecs.published import Published
from axonal.codecs.schema import Schema
from axonal.codecs.text import TextCodec
from axonal.codecs.upgrade import VERSION, upgraded
from axonal.codecs.window import WindowCodec
from axonal.codecs.words import WordsCodec
from axonal.core.errors import ConfigError, DataError, lookup

_BY_COLUMN = ("columns", "vocabularies", "sizes", "fills")
_CODECS: Mapping[str, type[NumberCodec | CategoryCodec | DateCodec | WordsCodec]] = {
    "number": NumberCodec,
    "bool": NumberCodec,
    "text": CategoryCodec,
    "date": DateCodec,
    "words": WordsCodec,
}


def _to_json(schema: Schema) -> dict[str, Any]:
    saved = {name: codec.save() for name, codec in schema.codecs.items()}
    by_column = {key: {n: s[key] for n, s in saved.items() if key in s} for key in _BY_COLUMN}
    return {
        "version": VERSION,
        "features": schema.features,
        "target": schema.target,
        **by_column,
        "labels": sorted(name for name, codec in schema.categories.items() if codec.is_label),
        "dtypes": schema.dtypes,
        "missing_values": schema.missing_values,
        "files": schema.file_options,
        "windows": schema.windows and schema.windows.save(),
        "images": schema.images and schema.images.save(),
        "mapped": schema.mapped,
        "text": schema.text and schema.text.save(),
        "published": schema.published and vars(schema.published),
    }


def _from_json(value: Mapping[str, Any]) -> Schema:
    codecs: dict[str, ColumnCodec] = {}
    for name in {**value["columns"], **value["vocabularies"], **value["fills"]}:
        saved = {key: value[key][name] for key in _BY_COLUMN if name in value[key]}
        # Version 1 has no types.
        saved.setdefault("columns", {"type": "text" if "vocabularies" in saved else "number"})
        kind = saved["columns"]["type"]
        is_encoded = kind != "text" or "vocabularies" in saved
        codecs[name] = _CODECS[kind].load(saved) if is_encoded else ColumnCodec()
    return Schema(
        value["features"],
        value["target"],
        codecs,
        value["dtypes"],
        value["missing_values"],
        value["files"],
        value["windows"] and WindowCodec(**value["windows"]),
        value["images"] and ImageCodec.checked(**value["images"]),
        value["mapped"],
        value["text"] and TextCodec.load(value["text"]),
        value["published"] and Published(**value["published"]),
    )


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
    if isinstance(value, str | _FrozenList | _FrozenDict):
        return value
    if isinstance(value, Mapping):
        return _FrozenDict({key: _freeze(item) for key, item in value.items()})
    return _FrozenList(map(_freeze, value)) if isinstance(value, list | tuple) else value


class Encoding(_FrozenDict):
    """How columns, image files or texts become numbers: an immutable dict that `json` can write.

    A text feature has id 0 for any value outside its vocabulary, and ids from 1 for the rest.
    Labels have ids from 0. `Encoding(value)` restores one from its JSON, of any version. The
    manual's page on file formats lists the keys.

    Examples:
        >>> encoding = data.from_table({"city": ["Oslo", "Bern"]}, "city").encoding
        >>> encoding.size("city"), encoding.decode([2, 0], "city").tolist()
        (3, ['Oslo', None])
    """

    def __init__(self, value: Mapping[str, Any] | Schema) -> None:
        try:
            given = _to_json(value) if isinstance(value, Schema) else upgraded(value)
            self._schema = _from_json(_freeze(given))
            super().__init__(_freeze(_to_json(self._schema)))
        except (AttributeError, LookupError, TypeError, ValueError):
            raise ConfigError(
                f"expected a dataset's encoding, got {value!r:.120}.\n"
                "Pass dataset.encoding, run.encoding or weights.encoding."
            ) from None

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
        codec = lookup("text column", column, self._schema.categories)
        words = np.array([None] * codec.first_id + list(codec.words), dtype=object)
        ids = np.asarray(ids)
        if ids.dtype.kind not in "iu":
            raise DataError(f"decode takes integer ids, got {ids.dtype}. Use scores.argmax(-1).")
        if (bad := ids[(ids < 0) | (ids >= len(words))]).size:
            raise DataError(f"{column!r} has ids 0 to {len(words) - 1}, got {bad[0]}.")
        return np.asarray(words[ids], dtype=object)


def as_encoding(value: Mapping[str, Any] | Schema | None) -> Encoding | None:
    """An encoding as it is, or from its JSON or its schema."""
    return value if value is None or isinstance(value, Encoding) else Encoding(value)


def schema_of(value: Mapping[str, Any] | Schema | None) -> Schema | None:
    """The typed form of an encoding or of its JSON."""
    if value is None or isinstance(value, Schema):
        return value
    return (value if isinstance(value, Encoding) else Encoding(value))._schema
