"""Datasets: arrays, tables, time series and streams, as NumPy batches on the host."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from axonal import guidance as _guidance
from axonal.data.arrayfiles import read_array
from axonal.data.augment import random_crop, random_flip
from axonal.data.batch import Batch
from axonal.data.dataset import Dataset
from axonal.data.sequences import from_sequences
from axonal.data.series import windows
from axonal.data.sources import from_arrays, from_generator
from axonal.data.tables import from_table, read_table
from axonal.encoding import Encoding

__all__ = [
    "Batch",
    "Dataset",
    "Encoding",
    "from_arrays",
    "from_generator",
    "from_sequences",
    "from_table",
    "random_crop",
    "random_flip",
    "read_array",
    "read_table",
    "windows",
]

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        _guidance.missing(__name__, name)
