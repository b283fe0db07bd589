"""Where pickles of version 1 look for the encoding's classes."""

from axonal.encoding import Encoding, FrozenDict, FrozenList

__all__ = ["Encoding"]
_FrozenDict, _FrozenList = FrozenDict, FrozenList
