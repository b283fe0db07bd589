"""Datasets: arrays, tables, images, texts, time series and streams, as NumPy batches."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from axonal.codecs.encoding import Encoding
from axonal.core import guidance as _guidance
from axonal.data.augment.augmentation import random_crop, random_flip
from axonal.data.augment.images import color_jitter, random_erasing, random_resized_crop
from axonal.data.augment.mixing import cutmix, mixup
from axonal.data.batch import Batch
from axonal.data.dataset import Dataset
from axonal.data.images.image_dataset import from_images
from axonal.data.series.windows import windows
from axonal.data.sources.array_files import read_array
from axonal.data.sources.arrays_and_loaders import from_arrays, from_generator
from axonal.data.sources.sequences import from_sequences
from axonal.data.tables import from_table, read_table
from axonal.data.texts.chats import from_chats
from axonal.data.texts.text_dataset import from_texts

__all__ = [
    "Batch",
    "Dataset",
    "Encoding",
    "color_jitter",
    "cutmix",
    "from_arrays",
    "from_chats",
    "from_generator",
    "from_images",
    "from_sequences",
    "from_table",
    "from_texts",
    "mixup",
    "random_crop",
    "random_erasing",
    "random_flip",
    "random_resized_crop",
    "read_array",
    "read_table",
    "windows",
]

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        _guidance.missing(__name__, name)
