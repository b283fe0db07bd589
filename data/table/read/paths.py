"""The files that a path, a folder, a zip, a glob or a list of them names."""

import glob
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from urllib.parse import unquote

from axonal.core.atomic import local
from axonal.core.errors import DataError, brief, listing, warn

Location = Path | zipfile.Path
_PACKED = r"(\.(gz|bz2|xz|zst))?$"
_CSV_OR_PARQUET = re.compile(rf"(?i)\.(csv|tsv|tab|parquet|pq){_PACKED}")
_OTHER_TABLE = re.compile(rf"(?i)\.(jsonl|ndjson|xlsx|xlsm|xls|ods|feather|arrow|zip){_PACKED}")
_NO_DATA = re.compile(r"(?i)[._]|~\$|(readme|licen[cs]e)\b")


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


def files(source: object) -> list[File] | None:
    """The files of a source, in natural order; None if it is not made of paths."""
    if isinstance(source, list | tuple) and source:
        parts = [files(item) if isinstance(item, str | os.PathLike) else None for item in source]
        return [file for part in parts for file in part or ()] if all(parts) else None
    if not isinstance(source, str | os.PathLike):
        return None
    path, skipped = local(source), list[Location]()
    if os.path.isdir(path):
        found = list(_in_folder(path, 0, skipped))
    else:
        matches = [path] if os.path.isfile(path) else glob.glob(str(path), recursive=True)
        found = [File(Path(match)) for match in matches if os.path.isfile(match)]
    found = [member for file in found for member in _unzipped(file, skipped)]
    others = listing(f"{entry.name!r:.40}" for entry in sorted(skipped, key=_natural))
    if not found:
        raise DataError(
            f"found no table at {str(source)!r:.200}{f', only {others}' if skipped else ''}.\n"
            f"Name the files, unpacked if they are in a zip, or a glob such as 'days/**/*.txt'.\n"
            f"Paths start from {Path.cwd()}."
        )
    if skipped:
        warn(
            f"{source} also holds {others}, which {'were' if skipped[1:] else 'was'} not read.\n"
            "To choose, name the files, or a glob such as 'days/*.csv' or 'days/**/*'."
        )
    return sorted(found, key=_natural)


def unreadable(file: str, error: Exception) -> DataError:
    return DataError(
        f"{file} cannot be read ({brief(error)}).\n"
        "If it is cut short or corrupt, copy or export it again."
    )


def stems(found: Sequence[File]) -> list[str]:
    """Each file's path from the folder that they share, less its extension."""
    folder = os.path.commonpath([os.path.dirname(os.path.abspath(str(file))) for file in found])
    names = (Path(os.path.relpath(str(file), folder)).as_posix() for file in found)
    return [_OTHER_TABLE.sub("", _CSV_OR_PARQUET.sub("", name)) for name in names]


def _in_folder(folder: Location, depth: int, skipped: list[Location]) -> Iterator[File]:
    """A folder's tables or, if it has none, those of its partitions or its only subfolder."""
    entries: list[Location] = [e for e in folder.iterdir() if e.name[0] not in "._"]
    tables = [e for e in entries if e.is_file() and _CSV_OR_PARQUET.search(e.name)]
    entries = [e for e in entries if not _NO_DATA.match(e.name)]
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
