"""A file's bytes as lines of text."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from axonal.data.table.fragments import Options
from axonal.data.table.paths import File
from axonal.errors import DataError
from axonal.extras import require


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
    """Unicode if the file can be that, and otherwise the `legacy` character set."""
    with _unpacked(file) as stream:
        pieces = iter(lambda: stream.read(1 << 20), b"")
        if not (sample := next((p for p in pieces if not p.isascii() or b"\0" in p), b"")):
            return "utf-8"
        while (len(sample) % 4 or sample[-1] > 127) and (more := stream.read(1)):
            sample += more  # End between two characters.
    choices = ["utf_8", legacy, "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
    # The library's own ranking expects prose, and misreads short tables of codes and symbols.
    matches = require("charset_normalizer", "tables").from_bytes(
        sample, cp_isolation=choices, threshold=100, preemptive_behaviour=False
    )
    texts = {match.encoding: str(match) for match in matches}
    charset = min(
        (name for name, text in texts.items() if text[:512].count("\0") <= len(text[:512]) / 4),
        key=lambda name: (not re.search("[\r\n]", texts[name]), "16" in name, name != "utf_8"),
        default=None,
    )
    # "Ã" before a symbol is an accent in UTF-8, within a file that is otherwise not UTF-8.
    if charset is None or (charset == "cp1252" and re.search(rb"\xc3[\x80-\xbf]", sample)):
        raise DataError(
            f"{file} is not a table, or mixes character sets, or is in an unusual one.\n"
            "Save it as UTF-8, or name its character set, as in charset='shift_jis'."
        )
    return str(charset)
