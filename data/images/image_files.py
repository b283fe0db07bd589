"""The image files that a folder, a list or a table's column names."""

import glob
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from axonal.codecs.image import has_image_format
from axonal.codecs.schema import Schema
from axonal.core import frames
from axonal.core.atomic import local
from axonal.core.errors import DataError, brief, listing, warn

_IMAGE = re.compile(r"(?i)\.(jpe?g|jpe|jfif|png|webp|bmp|gif|tiff?|p[bgpn]m|avif|hei[cf])$")
_HIDDEN = re.compile(r"(?i)\.|__MACOSX$")
_NO_DATA = re.compile(r"(?i)thumbs\.db|desktop\.ini|(readme|licen[cs]e)(\.txt|\.md)?")
_PARTS = {"train", "training", "val", "valid", "validation", "test", "testing"}


class ImageFiles(NamedTuple):
    """Images in order, the class of each if they are in class folders, and how many were not."""

    paths: list[str]
    labels: list[str] | None = None
    skipped: int = 0


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def is_table(source: Any) -> bool:
    """Whether a source is a table, as opposed to images, folders of them or a glob."""
    if is_path(source):
        return local(source).is_file() and not _is_image(str(local(source)))
    if isinstance(source, list | tuple):
        return any(isinstance(item, Mapping) for item in source[:1])
    return frames.is_frame(source) or isinstance(source, Mapping)


def find(source: Any, *, classes: bool, quiet: bool = False) -> ImageFiles:
    """The images of one or several files, folders or globs. Only one folder can have `classes`."""
    if not is_path(source) and not (hasattr(source, "__iter__") and not hasattr(source, "read")):
        source = [source]
    paths: list[str] = []
    others: list[str] = []
    for entry in [source] if is_path(source) else source:
        if not is_path(entry):
            raise DataError(
                f"expected the path of an image or a folder, got {entry!r:.60}.\n"
                "Pass paths or a table of them. Pixels in memory go in as arrays."
            )
        path = local(entry)
        if path.is_file():
            paths.append(str(path))
            continue
        matches = [str(path)] if path.is_dir() else sorted(glob.glob(str(path), recursive=True))
        if not matches:
            raise DataError(f"there is no file or folder {path}.\nCheck the path.")
        files = (file for m in matches for file in (_walk(m) if os.path.isdir(m) else [m]))
        for file in dict.fromkeys(files):
            (paths if _is_image(file) else others).append(file)
    labels = None
    if classes and is_path(source) and local(source).is_dir():
        paths, labels = _by_class(local(source), paths, others)
    if not paths:
        raise DataError(
            f"found no images in {source!r:.200}.\n"
            "They must be JPEG, PNG, WebP, BMP, GIF, TIFF, PPM or AVIF."
        )
    if others and not quiet:
        warn(
            f"Left out {len(others):,} files that are not images, or in no class's folder: "
            f"{listing(others, 3)}.\nPass quiet=True if that is intended."
        )
    return ImageFiles(paths, labels, len(others))


def _is_image(path: str) -> bool:
    """By its name or, where that does not say so, by its first bytes."""
    return bool(_IMAGE.search(path)) or has_image_format(path)


def _walk(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """The files below a folder, in an order that is the same on every system."""
    if (real := os.path.realpath(folder)) in above:  # A link that leads back.
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: _composed(entry.name))
    except OSError as error:
        raise DataError(f"cannot list {folder} ({brief(error)}).\nCheck its permissions.") from None
    for entry in entries:
        if _HIDDEN.match(entry.name):
            continue
        if entry.is_dir():
            yield from _walk(entry.path, (*above, real))
        elif not _NO_DATA.fullmatch(entry.name):
            yield entry.path


def _by_class(
    folder: Path, paths: list[str], others: list[str]
) -> tuple[list[str], list[str] | None]:
    """The images in subfolders with their classes, if there are any. The rest join `others`."""
    start = len(os.path.join(folder, ""))
    places = {path: path[start:].partition(os.sep) for path in paths}
    labels = {path: _composed(name) for path, (name, _, rest) in places.items() if rest}
    if not labels:
        return paths, None
    others += [path for path in paths if path not in labels]
    names = set(labels.values())
    nested = {labels[path] for path in labels if os.sep in places[path][2]}
    parts = [name for name in nested if _PARTS.intersection(re.split("[^a-z]", name.lower()))]
    if len(parts) > 1 or {name.lower() for name in names} <= _PARTS:
        raise DataError(
            f"the classes would be {listing(sorted(names))}, which look like the parts of a split."
            "\nPass one of those folders. If they are classes, pass a table of paths and labels."
        )
    if len(names) == 1 and nested:
        inner = folder / nested.pop()
        raise DataError(
            f"{folder} has one class, {inner.name!r}, which holds folders of its own.\n"
            f"If those are the classes, pass {inner}. For images without labels, pass a glob."
        )
    return list(labels), list(labels.values())


def _composed(name: str) -> str:
    """macOS may store an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def path_column(column: str | None, schema: Schema) -> str:
    """The name of a table's column of paths."""
    return column or (schema.images and schema.images.column) or "path"


def opened(source: Any, schema: Schema, column: str, options: Mapping[str, Any]) -> Any:
    """A table whose `column` is read as text."""
    from axonal.data.table.load import request
    from axonal.data.table.read import fragments, sources

    reading = fragments.ReadOptions.checked(options, ["column", "root", "target"])
    reading = replace(reading, types={**reading.types, column: "text"})
    return sources.opened(source, request.as_trained(reading, replace(schema, images=None)))


def in_table(
    source: Any, schema: Schema, column: str | None, root: Any, options: Mapping[str, Any]
) -> ImageFiles:
    """The files in a table's column. Relative paths start at `root`, or at the table's folder."""
    from axonal.data.table.load import build

    column = path_column(column, schema)
    if root is None:
        root = local(source).parent if is_path(source) else ""
    names = build.table(opened(source, schema, column, options), [column])[0]
    paths, root = [], local(root)
    for row, name in enumerate(names.to_pylist()):
        if not name:
            raise DataError(f"column {column!r} has no path at row {row}.\nRemove that row.")
        path = root / local(name)
        if not path.is_file() and not (path := root / name.replace("\\", "/")).is_file():
            raise DataError(
                f"there is no file {path}, which column {column!r} names at row {row}.\n"
                "Correct it, or pass the folder at which the paths start as root=."
            )
        paths.append(str(path))
    if not paths:
        raise DataError("the table has no rows. Check the filter or slice that made it.")
    return ImageFiles(paths)
