"""A file's bytes as lines of text."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from axonal.core.errors import DataError
from axonal.core.extras import require
from axonal.data.table.read.fragments import Options
from axonal.data.table.read.paths import File

_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@contextmanager
def lines(file: File, options: Options) -> Iterator[IO[str]]:
    """The text of a file, which may be compressed."""
    charset = options.charset or _charset(file, options.trained.get("charset", "cp1252"))
    with _unpacked(file) as stream:
        yield io.TextIOWrapper(stream, charset)


@contextmanager
def _unpacked(file: File) -> Iterator[IO[bytes]]:
    with file.open() as raw, require("xopen", "tables").xopen(raw, "rb", threads=0) as stream:
        yield stream


def _charset(file: File, legacy: str) -> str:
    """Unicode if the file's first part beyond ASCII is that, and otherwise `legacy`."""
    with _unpacked(file) as stream:
        pieces = iter(lambda: stream.read(1 << 17), b"")
        sample = next((piece for piece in pieces if not piece.isascii() or b"\0" in piece), b"")
    found = require("chardet", "tables").detect(
        sample, include_encodings=[*_UNICODE, legacy], no_match_encoding=legacy, compat_names=False
    )
    # "Ã" before a symbol is an accent in UTF-8, within a file that is otherwise not UTF-8.
    if found["encoding"] == "cp1252" and re.search(rb"\xc3[\x80-\xbf]", sample):
        raise DataError(f"{file} mixes character sets.\nSave all of it as UTF-8.")
    return found["encoding"] or "utf-8"
