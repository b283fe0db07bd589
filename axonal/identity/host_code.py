"""The user's loaders and `map`s by their code and variables, for when their rows are random.

Such code often holds all of a script's settings, so only those that it names count.
"""

import contextlib
import math
import os
import sys
import types
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np

from axonal.core import frames
from axonal.core.extras import from_torch
from axonal.identity import code
from axonal.identity.digests import bytes_digest, digest
from axonal.identity.literals import literal_text

# The attributes of PyTorch's loader that say how it runs, and not what it gives.
_HOW_IT_RUNS = ("worker", "pin_memory", "prefetch", "timeout", "multiprocessing", "in_order")
# A loader may name a million files, and whether its rows are random is not yet known.
_MOST_FILES, _FILE_BYTES = 256, 1 << 20


def describe_host_code(objects: Sequence[object], *, with_files: bool = True) -> dict[str, str]:
    """A digest for each variable that these objects use, its files, and their bytecode."""
    used = _names_in_code(objects)
    groups = defaultdict[str, list[object]](list)
    paths = defaultdict[str, list[str | os.PathLike[str]]](list)
    for name, value in code.reached(objects, lambda value: _used_parts(value, used)):
        name = name or "arguments"
        if isinstance(value, str | os.PathLike):
            paths[name].append(value)
        if (text := literal_text(value)) is not None:
            groups[name].append(text)
        elif codes := code.users_code(value):
            paths["constants"] += _strings(codes)
            groups["constants"].append(code.floats_in(codes))
            groups[f"code ({sys.implementation.cache_tag})"].append(code.instructions(codes))
    for name, candidates in paths.items() if with_files else ():
        if files := _sample_of_files(candidates):
            groups[f"the files of {name}"] = [*files]
    return {name: digest(values) for name, values in groups.items()}


def _sample_of_files(candidates: Sequence[str | os.PathLike[str]]) -> list[tuple[int, str]]:
    """The size and a digest of the start of some of the files, where these name any."""
    step = max(1, math.ceil(len(candidates) / _MOST_FILES))
    files = []
    for path in filter(os.path.isfile, candidates[::step]):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            files.append((os.path.getsize(path), bytes_digest([file.read(_FILE_BYTES)])))
    return files


def _strings(codes: Iterable[types.CodeType]) -> list[str]:
    return [constant for each in codes for constant in each.co_consts if isinstance(constant, str)]


def _names_in_code(objects: Sequence[object]) -> set[str]:
    """Every variable, attribute and string that the user's code in these objects mentions."""
    names = set[str]()
    for _, value in code.reached(objects, _parts):
        codes = code.users_code(value)
        names.update(_strings(codes), *(each.co_names + each.co_freevars for each in codes))
    return names


def _used_parts(value: Any, used: Container[str]) -> list[code.Part]:
    parts = _parts(value)
    if _is_from_torch(value):
        return parts
    if any(name in used for name, _ in parts if name):
        return [(name, part) for name, part in parts if not name or name in used]
    # The code names none of them, as in a lookup table, so it may use any.
    return [("", part) for _, part in parts]


def _parts(value: Any) -> list[code.Part]:
    """As `code.parts_of`, and also the insides of tensors, dataframes and PyTorch's loaders."""
    if frames.is_pandas(value):
        columns = [column for _, column in value.items()] if frames.is_frame(value) else [value]
        return [("", column.to_numpy()) for column in columns if column.dtype.kind in "biuf"]
    if not _is_from_torch(value):
        return code.parts_of(value)
    if str(getattr(value, "layout", "")) == "torch.strided":
        return [("", np.asarray(from_torch(value)))]
    public = [part for part in list(getattr(value, "__dict__", {}).items()) if part[0][0] != "_"]
    return [(name, part) for name, part in public if not any(w in name for w in _HOW_IT_RUNS)]


def _is_from_torch(value: object) -> bool:
    return type(value).__module__.startswith("torch")
