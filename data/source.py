"""What each kind of data implements, and the options by which it is read and divided."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from axonal.codecs.schema import Schema
from axonal.core.errors import ConfigError
from axonal.core.options import whole
from axonal.data.batch import Array, Batch

Share = tuple[int, int] | None
Batches = Generator[Batch, None, None]
BUFFER_BYTES = 32 << 20


@dataclass(frozen=True)
class Batching:
    """How examples are ordered and batched.

    Attributes:
        size: The rows of a batch, or 0 if not batched.
        keeps_order: Whether the user has asked for the source's order, with `shuffle(None)`.
    """

    size: int = 0
    drop: bool = False
    seed: int | None = None
    buffer_bytes: int = BUFFER_BYTES
    keeps_order: bool = False

    def random(self, epoch: int, stream: int = 0) -> np.random.Generator:
        """A generator that depends on the seed, the epoch and `stream` alone."""
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(epoch, stream)))

    def steps(self, examples: int) -> int:
        """The number of batches that `examples` make."""
        return examples // self.size if self.drop else -(-examples // self.size)


@dataclass(frozen=True)
class Splitting:
    """The arguments of a split, with the dataset's shuffle seed."""

    fraction: float | None
    at: Any
    stratify: Any
    seed: int | None
    gap: int | None = None

    def size(self, examples: int) -> int:
        """The number of examples that go to the first part."""
        if self.fraction is None:
            return whole("split(at=...), a row here,", self.at, 0)
        return round(self.fraction * examples)


@dataclass(frozen=True)
class Folding:
    """The arguments of `Dataset.folds`."""

    count: int
    stratify: Any
    group: Any
    seed: int | None
    gap: int | None


@dataclass(frozen=True, eq=False)
class Resident:
    """A dataset in the form that lets a device hold it and gather its own batches.

    Attributes:
        arrays: The base arrays, in the structure of a batch. For windows, the series.
        gather: `(arrays, ids) -> Batch`, for NumPy and traced arrays alike; equal by value.
        ids: The int32 id of every example, in natural order.
        order: `epoch -> ids`, in the order of that epoch's batches.
        locate: `(id, field, name, index) -> str`: where an element of an example came from.
    """

    arrays: Batch
    gather: Callable[[Batch, Any], Batch]
    ids: Array
    order: Callable[[int], Array]
    locate: Callable[[int, str, str | None, tuple[int, ...]], str]


class Source(ABC):
    """Where examples come from."""

    @property
    def examples(self) -> int | None:
        """The number of examples, or None for a source that makes its own batches."""
        return None

    @property
    def schema(self) -> Schema | None:
        """How a table's columns or image files became numbers."""
        return None

    def recoded(self, trained: Schema) -> "Source":
        """The same examples with another schema's vocabularies and fills, where possible."""
        return self

    @property
    def report(self) -> Mapping[str, int]:
        """Counts of what was dropped or filled."""
        return {}

    def unseen(self, column: str) -> list[str]:
        """The values of a text feature that the encoding lacks, unless the user expects them."""
        return []

    def targets(self) -> Any:
        """The examples' targets in their natural order, if each example has its own in memory."""
        return None

    def checksum(self) -> str | None:
        """A digest of all the examples, if they are known before they are read."""
        return None

    @property
    def host_code(self) -> tuple[object, ...]:
        """The user's code that makes the batches, if any does."""
        return ()

    @property
    def is_iid(self) -> bool:
        """Whether the user has said that its batches are independent random draws."""
        return False

    def keys(self) -> Any:
        """An Arrow table that tells each example's place in the source."""
        raise ConfigError("a generator or loader does not say where its examples come from.")

    def steps(self, batching: Batching) -> int | None:
        """The number of batches in an epoch, if known."""
        return batching.steps(self.examples) if batching.size and self.examples else None

    def batch_rows(self, batching: Batching, step: int) -> int | None:
        """The number of rows in a batch, if known without reading it."""
        if not (batching.size and self.examples):
            return None
        return max(0, min(batching.size, self.examples - step * batching.size))

    def resident(self, batching: Batching) -> Resident | None:
        """The form for a device, if the examples are in memory."""
        return None

    def signature(self, batching: Batching) -> dict[str, Any]:
        """The source's own options that decide its batches."""
        return {}

    @abstractmethod
    def batches(self, batching: Batching, epoch: int, start: int, share: Share) -> Batches:
        """The batches of an epoch, from batch `start` on."""

    @abstractmethod
    def split(self, cut: Splitting) -> tuple["Source", "Source"]:
        """The first part and the rest."""

    def subset(self, positions: Array) -> "Source":
        """The examples at these positions, with the same encoding."""
        raise ConfigError("cannot divide a generator or loader.")

    def set_aside(self, parts: int) -> tuple["Source", "Source"]:
        """The examples less one of so many parts, and that part, with nothing fitted again."""
        raise ConfigError("cannot divide a generator or loader.")

    def folds(self, folding: Folding) -> Sequence[tuple["Source", "Source"]]:
        """The training and the validation part of each fold."""
        raise ConfigError("cannot fold a generator or loader. Make a pair of them for each fold.")


class Pipeline(NamedTuple):
    """What training needs to know of a dataset, besides its batches."""

    source: Source
    batching: Batching
    maps: tuple[Callable[[Batch], Any], ...]

    @property
    def is_loader(self) -> bool:
        """Whether this is a generator or an outside loader, which chooses its own order."""
        return self.source.examples is None

    @property
    def host_code(self) -> tuple[object, ...]:
        """The user's code that runs when batches are read, and so may give any rows."""
        return (*self.source.host_code, *self.maps)

    def batch_rows(self, step: int) -> int | None:
        """The number of rows in batch `step` of any epoch, if known without reading it."""
        return None if self.maps else self.source.batch_rows(self.batching, step)

    def resident(self) -> Resident | None:
        """The form in which a device can hold the dataset; None for a stream."""
        return None if self.maps else self.source.resident(self.batching)

    def signature(self) -> dict[str, Any]:
        """What a resumed run must find unchanged, as JSON."""
        return {
            "examples": self.source.examples,
            "batch_size": self.batching.size or None,
            "remainder": "drop" if self.batching.drop else "keep",
            "shuffle_seed": self.batching.seed,
            **self.source.signature(self.batching),
        }
