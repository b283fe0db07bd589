"""Numbers as people write them: with either decimal mark, and with thousands set apart."""

import re

import pyarrow as pa
import pyarrow.compute as pc

# Missing only among numbers and dates. Among words, NA is a ticker or a country.
MISSING = pa.array(["na", "n/a", "nan", "-nan", "null", "none", "nat", "<na>", "#n/a", "?", "-"])
_ONE, _DIGITS = pa.scalar(1, pa.int32()), pa.scalar(18, pa.int32())
_GAPS = " '\u2019"


def _pattern(mark: str, thousands: str) -> str:
    gap, point = f"[{thousands}{_GAPS}]", re.escape(mark)
    grouped = rf"[1-9]\d{{0,2}}(?:{gap}\d{{3}})+|[1-9]\d?(?:{gap}\d\d)+{gap}\d{{3}}"
    return rf"[-+]?(?:(?:\d+|{grouped})(?:{point}\d*)?|{point}\d+)(?:[eE][-+]?\d+)?"


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_ANY = "|".join(_PATTERNS.values())
_UNIT = rf"^[-(]?\p{{Sc}}? ?(?:{_ANY})(?: ?[%)\p{{Sc}}-]| [a-z°][\pL/]{{0,3}})?$"


def tidy(strings: pa.Array) -> pa.Array:
    """Strings with plain digits, spaces and minus signs."""
    if pc.all(pc.string_is_ascii(strings)).as_py():
        return strings
    return pc.replace_substring(pc.utf8_normalize(strings, "NFKC"), "\u2212", "-")


def matches(strings: pa.Array, mark: str) -> pa.Array:
    """Which strings are numbers, if `mark` is the decimal mark."""
    return pc.match_substring_regex(strings, f"^(?:{_PATTERNS[mark]}|[-+]?(?i:inf|infinity))$")


def decorated(strings: pa.Array) -> pa.Array:
    """Which strings are numbers, perhaps with a currency, a unit or an accountant's sign."""
    return pc.match_substring_regex(strings, _UNIT)


def has_unit(strings: pa.Array) -> pa.Array:
    """Which strings are numbers with a currency or a percent sign."""
    return pc.and_(decorated(strings), pc.match_substring_regex(strings, r"[%\p{Sc}]"))


def codes(strings: pa.Array) -> pa.Array:
    """Which strings are digits that no integer gives back: with a leading zero, or too many."""
    lengths = pc.binary_length(strings)
    padded = pc.and_(pc.starts_with(strings, "0"), pc.greater(lengths, _ONE))
    return pc.and_(pc.ascii_is_decimal(strings), pc.or_(padded, pc.greater(lengths, _DIGITS)))


def exact(strings: pa.Array, kind: pa.DataType) -> bool:
    """Whether strings are plain numbers, and none a code, that lose nothing in this type.

    `3.10` may be an id or a version, and so does not count.
    """
    whole = kind == pa.int64()
    fraction = r"^-?(0|[1-9]\d{0,14})(\.(0|\d*[1-9]))?(e[-+]\d\d)?$"
    plain = r"^-?(0|[1-9]\d{0,17})$" if whole else fraction
    return bool(pc.all(pc.match_substring_regex(strings, plain), min_count=0).as_py())


def without_missing(strings: pa.Array) -> pa.Array:
    """Strings with null for the words that mean a missing number."""
    return pc.if_else(pc.is_in(pc.ascii_lower(strings), MISSING), None, strings)


def plain(strings: pa.Array, mark: str) -> pa.Array:
    """Numbers rewritten as Arrow reads them."""
    strings = pc.replace_substring_regex(strings, f"[+{_GAPS}{',' if mark == '.' else '.'}]", "")
    return pc.replace_substring(strings, ",", ".")


def cast(strings: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """Strings as an Arrow type, or None if one of them is not of it."""
    try:
        strings[:16].cast(kind)  # Arrow is slow to fail on a long array.
        return strings.cast(kind)
    except pa.ArrowInvalid:
        return None
