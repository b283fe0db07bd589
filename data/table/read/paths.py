"""The files that a path, a folder, a zip, a glob or a list of them names."""

import glob
import os
import re
import zipfile
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple
from urllib.parse import unquote

from axonal.core.atomic import local
from axonal.core.errors import DataError, brief, listing

Location = Path | zipfile.Path
_PACKED = r"(\.(gz|bz2|xz|zst))?$"
_CSV_OR_PARQUET = re.compile(rf"(?i)\.(csv|tsv|tab|parquet|pq){_PACKED}")
_OTHER_TABLE = re.compile(rf"(?i)\.(jsonl|ndjson|xlsx|xlsm|xls|ods|feather|arrow|zip){_PACKED}")
_MAYBE_TABLE = re.compile(rf"(?i)\.(txt|dat|data|json){_PACKED}")
_TABLE_FORMS = _CSV_OR_PARQUET, _OTHER_TABLE, _MAYBE_TABLE
_NO_DATA = re.compile(r"(?i)[._]|~\$|(readme|licen[cs]e)([-_. ].*)?\.(txt|md|rst|pdf|html)$")
_NO_DATA_NAMES = {"readme", "license", "licence"}
# A folder with one of these keeps the files of earlier versions beside those of the latest.
_LOGS = {
    "_delta_log": "Delta",
    ".hoodie": "Hudi",
    "metadata/*.metadata.json": "Iceberg",
}


@dataclass(frozen=True)
class File:
    """A file on disk or in a zip. `depth` counts its folders below the one that was named."""

    location: Location
    depth: int = 0

    def __str__(self) -> str:
        return str(self.location)

    def open(self) -> IO[bytes]:
        try:
            return self.location.open("rb")
        except RuntimeError as error:  # A zip with a password, or an unusual compression.
            raise DataError(f"{self} cannot be read ({brief(error)}).\nUnpack it first.") from None

    @property
    def size(self) -> int:
        if isinstance(self.location, Path):
            return self.location.stat().st_size
        return self.location.root.getinfo(self.location.at).file_size

    @property
    def version(self) -> tuple[int, int]:
        """What changes when the file is written again."""
        if isinstance(self.location, Path):
            return self.size, self.location.stat().st_mtime_ns
        return self.size, self.location.root.getinfo(self.location.at).CRC

    def partitions(self, *, outer: bool) -> dict[str, str | None]:
        """The columns that folders such as `year=2024` give; `outer` adds those above `depth`."""
        folders = Path(str(self)).parts[:-1]
        folders = folders if outer else folders[len(folders) - self.depth :]
        pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
        return {key: None if v == "__HIVE_DEFAULT_PARTITION__" else v for key, v in pairs}


class Found(NamedTuple):
    """The tables of a source in natural order, and what else its folders hold."""

    tables: list[File]
    skipped: list[Location]

    def skipped_tables(self) -> Iterator[File]:
        """The files among and below the rest that may be tables too."""
        pending = deque(self.skipped)
        while pending:
            entry = pending.popleft()
            if entry.is_dir():
                pending += [e for e in entry.iterdir() if not _is_no_data(e.name)]
            elif any(form.search(entry.name) for form in _TABLE_FORMS):
                yield File(entry)


def find(source: object) -> Found | None:
    """The files of a source; None if it is not made of paths."""
    if isinstance(source, list | tuple) and source:
        parts = [find(item) if isinstance(item, str | os.PathLike) else None for item in source]
        if len(found := [part for part in parts if part]) < len(parts):
            return None
        tables = [file for part in found for file in part.tables]
        return Found(tables, [entry for part in found for entry in part.skipped])
    if not isinstance(source, str | os.PathLike):
        return None
    path, skipped = local(source), list[Location]()
    if os.path.isdir(path):
        tables = list(_in_folder(path, 0, skipped))
    else:
        matches = [path] if os.path.isfile(path) else glob.glob(str(path), recursive=True)
        tables = [File(Path(match)) for match in matches if os.path.isfile(match)]
    if not os.path.isfile(path):
        _refuse_versioned({Path(str(file)).absolute().parent for file in tables})
    tables = [member for file in tables for member in _unzipped(file, skipped)]
    skipped.sort(key=_natural)
    if not tables:
        others = f", only {listing(f'{entry.name!r:.40}' for entry in skipped)}" * bool(skipped)
        raise DataError(
            f"found no table at {str(source)!r:.200}{others}.\n"
            f"Name the files, unpacked if they are in a zip, or a glob such as 'days/**/*.txt'.\n"
            f"Paths start from {Path.cwd()}."
        )
    tables.sort(key=_natural)
    _refuse_copies(tables)
    return Found(tables, skipped)


def _refuse_versioned(folders: set[Path]) -> None:
    for folder in folders:
        # Its log lies above the partitions, and for Iceberg above one more folder.
        root = next(f for f in (folder, *folder.parents) if "=" not in f.name)
        for log, kind in _LOGS.items():
            if any((root.parent if kind == "Iceberg" else root).glob(log)):
                raise DataError(
                    f"{root} holds a {kind} table, whose files include rows that were overwritten "
                    f"or deleted.\nRead it with {kind}'s own library, and pass that table."
                )


def _refuse_copies(tables: Sequence[File]) -> None:
    seen: dict[str, File] = {}
    for stem, file in zip(stems(tables), tables, strict=True):
        if seen.setdefault(stem, file) is not file:
            raise DataError(
                f"{seen[stem]} and {file} differ only in their format, so each row may be read "
                "twice.\nName the files to read, or a glob such as 'days/*.csv'."
            )


def _is_no_data(name: str) -> bool:
    return bool(_NO_DATA.match(name)) or name.lower() in _NO_DATA_NAMES


def unreadable(file: str, error: Exception) -> DataError:
    return DataError(
        f"{file} cannot be read ({brief(error)}).\n"
        "If it is cut short or corrupt, copy or export it again."
    )


def stems(tables: Sequence[File]) -> list[str]:
    """Each file's path from the folder that they share, less its extension."""
    folder = os.path.commonpath([os.path.dirname(os.path.abspath(str(file))) for file in tables])
    names = (Path(os.path.relpath(str(file), folder)).as_posix() for file in tables)
    return [_OTHER_TABLE.sub("", _CSV_OR_PARQUET.sub("", name)) for name in names]


def _in_folder(folder: Location, depth: int, skipped: list[Location]) -> Iterator[File]:
    """A folder's tables or, if it has none, those of its partitions or its only subfolder."""
    entries: list[Location] = [e for e in folder.iterdir() if e.name[0] not in "._"]
    tables = [e for e in entries if e.is_file() and _CSV_OR_PARQUET.search(e.name)]
    entries = [e for e in entries if e.is_dir() or not _is_no_data(e.name)]
    tables = tables or [e for e in entries if e.is_file() and _OTHER_TABLE.search(e.name)]
    chosen = tables or [e for e in entries if e.is_dir() and "=" in e.name]
    if not chosen and len(entries) == 1 and isinstance(folder, zipfile.Path):
        chosen = entries
    names = {entry.name for entry in chosen}
    skipped += [entry for entry in entries if entry.name not in names]
    for entry in chosen:
        yield from _in_folder(entry, depth + 1, skipped) if entry.is_dir() else [File(entry, depth)]


def _unzipped(file: File, skipped: list[Location]) -> Iterator[File]:
    """A zip's tables, or the file itself. A workbook is a zip too, but not a folder."""
    path = file.location
    if isinstance(path, Path) and path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
        try:
            folder = zipfile.Path(path)
        except (zipfile.BadZipFile, NotImplementedError, UnicodeError) as error:
            raise unreadable(str(path), error) from None
        yield from _in_folder(folder, file.depth, skipped)
    else:
        yield file


def _natural(path: object) -> list[int | str]:
    """A key under which part-2 comes before part-10."""
    return [int(p) if i % 2 else p for i, p in enumerate(re.split(r"([0-9]+)", str(path)))]
