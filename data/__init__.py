"""Datasets: arrays, tables, time series and streams, as NumPy batches on the host."""

from axonal.data.augment import random_crop, random_flip
from axonal.data.batch import Batch
from axonal.data.dataset import Dataset
from axonal.data.encoding import Encoding
from axonal.data.series import windows
from axonal.data.sources import from_arrays, from_generator

__all__ = [
    "Batch",
    "Dataset",
    "Encoding",
    "from_arrays",
    "from_generator",
    "random_crop",
    "random_flip",
    "windows",
]
