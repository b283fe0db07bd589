"""Bringing an encoding's JSON of any released version to the newest."""

from collections.abc import Mapping
from typing import Any

from axonal.core.errors import ConfigError

VERSION = 4
_FIRST_KEYS = {"version", "features", "target", "vocabularies", "sizes", "fills", "labels"}
# The keys that each version added, with the value that says nothing.
_ADDED: Mapping[int, Mapping[str, Any]] = {
    2: {"columns": {}, "dtypes": {}, "missing_values": [], "files": {}, "windows": None},
    3: {"images": None},
    4: {"mapped": False, "text": None, "published": None},
}


def upgraded(value: Any) -> dict[str, Any]:
    """The JSON with every key of the newest version.

    Raises:
        ValueError: If it is no encoding.
    """
    version = value.get("version") if isinstance(value, Mapping) else None
    if not isinstance(version, int) or version < 1:
        raise ValueError
    if version > VERSION:
        raise ConfigError(
            f"this encoding has version {version}, and this Axonal reads up to {VERSION}.\n"
            "Upgrade Axonal."
        )
    if set(value) != _FIRST_KEYS.union(*(keys for v, keys in _ADDED.items() if v <= version)):
        raise ValueError
    defaults = {key: default for keys in _ADDED.values() for key, default in keys.items()}
    return defaults | dict(value)
