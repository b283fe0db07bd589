"""A file's bytes as lines of text."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO

from axonal.core.errors import DataError
from axonal.core.extras import require
from axonal.data.table.read.fragments import ReadOptions
from axonal.data.table.read.paths import File

_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_EXAMINED_BYTES = 16 << 20
LONGEST_ROW = 64 << 20  # Characters.


@contextmanager
def lines(file: File, options: ReadOptions) -> Iterator[Iterator[str]]:
    """The text of a file, which may be compressed."""
    charset = options.charset or _charset(file, options.trained.get("charset", "cp1252"))
    with _unpacked(file) as stream, io.TextIOWrapper(stream, charset) as text:
        yield chain.from_iterable(_runs_of_lines(text, file))


def _runs_of_lines(text: IO[str], file: File) -> Iterator[IO[str]]:
    """Whole lines, a few at a time. No line is held that is past the limit."""
    while start := text.read(1 << 16):
        if len(rest := text.readline(LONGEST_ROW)) == LONGEST_ROW:
            raise DataError(
                f"{file} has a line of over {LONGEST_ROW:,} characters, which is the limit.\n"
                "Check that it is a table, with one row on each line."
            )
        yield io.StringIO(start + rest, newline="\n")


@contextmanager
def _unpacked(file: File) -> Iterator[IO[bytes]]:
    with file.open() as raw, require("xopen", "tables").xopen(raw, "rb", threads=0) as stream:
        yield stream


def _charset(file: File, legacy: str) -> str:
    """A form of Unicode, or else `legacy`. Short files cannot tell two legacy sets apart."""
    with _unpacked(file) as stream:
        charset = require("chardet", "tables").detect(
            stream.read(_EXAMINED_BYTES + 1),  # One more tells chardet that the file goes on.
            max_bytes=_EXAMINED_BYTES,
            include_encodings=[*_UNICODE, legacy],
            no_match_encoding=legacy,
            compat_names=False,
        )["encoding"]
    return "utf-8" if charset in ("ascii", None) else str(charset)
