"""The dataset: a source of examples, and the batching by which it is read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from axonal.codecs.encoding import Encoding
from axonal.core import guidance
from axonal.core.errors import ConfigError, DataError, lookup
from axonal.core.options import whole
from axonal.data.augment.augmentation import Batched, OverBatch, Spatial
from axonal.data.batch import Array, Batch, count, from_item, portion, take

Share = tuple[int, int] | None
Batches = Generator[Batch, None, None]
BUFFER_BYTES = 32 << 20


@dataclass(frozen=True)
class Batching:
    """How examples are ordered and batched. A `size` of 0 means not batched."""

    size: int = 0
    drop: bool = False
    seed: int | None = None
    buffer_bytes: int = BUFFER_BYTES

    def random(self, epoch: int, stream: int = 0) -> np.random.Generator:
        """A generator that depends on the seed, the epoch and `stream` alone."""
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(epoch, stream)))

    def steps(self, examples: int) -> int:
        """The number of batches that `examples` make."""
        return examples // self.size if self.drop else -(-examples // self.size)


@dataclass(frozen=True)
class Cut:
    """The arguments of a split, with the dataset's shuffle seed."""

    fraction: float | None
    at: Any
    stratify: Any
    seed: int | None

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
    gap: int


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
    def encoding(self) -> Encoding | None:
        """How a table's columns became numbers."""
        return None

    @property
    def report(self) -> Mapping[str, int]:
        """Counts of what was dropped or filled."""
        return {}

    def unseen(self, column: str) -> list[str]:
        """The values of a text feature that the encoding lacks, unless the user expects them."""
        return []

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
    def split(self, cut: Cut) -> tuple["Source", "Source"]:
        """The first part and the rest."""

    def folds(self, folding: Folding) -> Sequence[tuple["Source", "Source"]]:
        """The training and the validation part of each fold."""
        raise ConfigError("cannot fold a generator or loader. Make a pair of them for each fold.")


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """An immutable, re-iterable series of `Batch(x, y, weight)`.

    Make one with `from_arrays`, `from_table`, `from_images`, `windows`, `from_sequences` or
    `from_generator`. Its order depends only on the shuffle seed and the epoch.
    """

    source: Source
    _batching: Batching = Batching()
    _maps: tuple[Callable[[Batch], Any], ...] = ()
    augmentations: tuple[Callable[..., Any], ...] = ()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            guidance.missing("Dataset", name)

    @property
    def examples(self) -> int | None:
        """The number of examples; None for generators and outside loaders."""
        return self.source.examples

    @property
    def batched(self) -> bool:
        """Whether the dataset yields batches yet."""
        return self._batching.size > 0 or self.makes_batches

    @property
    def shuffled(self) -> bool:
        """Whether the examples come in a random order."""
        return self._batching.seed is not None

    @property
    def batch_size(self) -> int | None:
        """The rows of a full batch, if known."""
        return self._batching.size or None

    @property
    def steps(self) -> int | None:
        """The batches in an epoch, if known."""
        return self.source.steps(self._batching)

    @property
    def encoding(self) -> Encoding | None:
        """How columns or image files became numbers; None where the columns had no names.

        After a crop that changes the size of images, it has the size that training sees.
        """
        encoding = self.source.encoding
        for fn in self.augmentations:
            if encoding and encoding["images"] and isinstance(fn, Spatial):
                encoding = fn.encoded(encoding)
        return encoding

    @property
    def report(self) -> dict[str, int]:
        """Counts of the rows, values and groups that were dropped, filled or unseen on reading."""
        return dict(self.source.report)

    def keys(self) -> Any:
        """An Arrow table that says which example each of `predict`'s rows belongs to.

        It has the `row` in the source, from 0, and an image's `path`. For windows it has the group,
        the time of the window's last row as `origin`, and the time of its target, or a list for
        several.
        """
        keys = self.source.keys()
        return keys[: len(self) * self._batching.size] if self._batching.drop else keys

    def shuffle(self, seed: int | None = 0, *, buffer_bytes: int = BUFFER_BYTES) -> "Dataset":
        """Give the examples in a new order each epoch or, with `None`, in their natural order.

        Data on disk is read in blocks, which are mixed `buffer_bytes` at a time.
        """
        self._need_examples("shuffle")
        seed = None if seed is None else whole("seed", seed, 0)
        buffer_bytes = whole("buffer_bytes", buffer_bytes)
        return replace(
            self, _batching=replace(self._batching, seed=seed, buffer_bytes=buffer_bytes)
        )

    @guidance.guided
    def batch(self, size: int, remainder: str = "keep") -> "Dataset":
        """Group examples into batches. A short last one is kept, unless `remainder="drop"`."""
        self._need_examples("batch")
        drop = lookup("remainder", remainder, {"keep": False, "drop": True})
        batching = replace(self._batching, size=whole("the batch size", size), drop=drop)
        return replace(self, _batching=batching)._not_empty()

    def split(
        self, fraction: float | None = None, *, at: Any = None, stratify: Any = False
    ) -> tuple["Dataset", "Dataset"]:
        """Divide the examples into `(first, rest)`.

        Args:
            fraction: The share of the first part: the leading examples or, after `shuffle`, a
                random choice that is the same in every epoch. Windows are always cut by time.
            at: The row or, for windows, the time at which the rest begins.
            stratify: True to divide each class of the target by `fraction`, or an array with one
                class per example.
        """
        if (fraction is None) == (at is None):
            raise ConfigError("split takes a fraction or at=, as in split(0.8) or split(at=1000).")
        if fraction is not None and not (isinstance(fraction, Real) and 0 < float(fraction) < 1):
            raise ConfigError(
                f"the fraction of a split must lie between 0 and 1, got {fraction!r}.\n"
                "For a row or a time, use split(at=...)."
            )
        stratify = None if stratify is False else stratify
        if stratify is not None and fraction is None:
            raise ConfigError("a stratified split takes a fraction, not at=.")
        first, rest = self.source.split(Cut(fraction, at, stratify, self._batching.seed))
        return replace(self, source=first)._not_empty(), replace(self, source=rest)._not_empty()

    @guidance.guided
    def folds(
        self,
        k: int = 5,
        *,
        stratify: Any = False,
        group: Any = None,
        seed: int | None = 0,
        gap: int = 0,
    ) -> list[tuple["Dataset", "Dataset"]]:
        """`k` pairs `(training, validation)` for cross-validation, neither shuffled nor batched.

        A table's vocabularies and fill values are fitted on each fold's training rows. Windows are
        cut into `k + 1` stretches of time: each but the first is validated after training on all
        that came before it.

        Args:
            k: The number of folds.
            stratify: True to give each fold its share of every class of the target; or a table's
                column, or an array with one class per example.
            group: A table's column, or an array with one value per example. A group stays whole.
            seed: Decides which examples go together. With `None`, consecutive ones do.
            gap: For windows, the steps of time to leave out between training and validation.
        """
        seed = None if seed is None else whole("seed", seed, 0)
        stratify = None if stratify is False else stratify
        folding = Folding(whole("k, the folds,", k, 2), stratify, group, seed, whole("gap", gap, 0))
        plain = replace(self, _batching=Batching())
        return [
            (replace(plain, source=training), replace(plain, source=validation))
            for training, validation in self.source.folds(folding)
        ]

    def map(self, fn: Callable[[Batch], Any]) -> "Dataset":
        """Apply `fn: Batch -> Batch` to every batch, in NumPy on the host."""
        if not callable(fn):
            raise ConfigError(f"map takes a function from Batch to Batch, got {fn!r:.60}.")
        return replace(self, _maps=(*self._maps, fn))

    def augment(self, fn: Callable[..., Any], *, batched: bool = False) -> "Dataset":
        """Apply `fn: (key, x, y) -> (x, y)` to each example, on the device and in training only.

        With `batched=True` it is `(key, batch) -> batch`, and sees no padding. `mixup` and `cutmix`
        are of that kind without being told.
        """
        if not callable(fn):
            raise ConfigError(f"augment takes a function (key, x, y) -> (x, y), got {fn!r:.60}.")
        if batched and isinstance(fn, Spatial):
            raise ConfigError("this augmentation is for one example. Leave out batched=True.")
        fn = Batched(fn) if batched and not isinstance(fn, OverBatch) else fn
        return replace(self, augmentations=(*self.augmentations, fn))

    def batches(self, epoch: int = 0, start: int = 0, share: Share = None) -> Batches:
        """The batches of an epoch, after the first `start`.

        With `share=(i, n)`, each is cut into `n` runs of rows, of which only run `i` is given.
        """
        if not self.batched:
            raise DataError(
                f"this dataset of {self.examples} examples is not batched.\n"
                "Add .batch(size), as in dataset.batch(32)."
            )
        epoch, start = whole("epoch", epoch, 0), whole("start", start, 0)
        if self._maps:
            return self._mapped(epoch, start, share)
        return self.source.batches(self._batching, epoch, start, share)

    def batch_rows(self, step: int) -> int | None:
        """The number of rows in batch `step` of any epoch, if known without reading it."""
        return None if self._maps else self.source.batch_rows(self._batching, step)

    def resident(self) -> Resident | None:
        """The form in which a device can hold the dataset; None for a stream."""
        return None if self._maps else self.source.resident(self._batching)

    def signature(self) -> dict[str, Any]:
        """What a resumed run must find unchanged, as JSON."""
        return {
            "examples": self.examples,
            "batch_size": self.batch_size,
            "remainder": "drop" if self._batching.drop else "keep",
            "shuffle_seed": self._batching.seed,
            **self.source.signature(self._batching),
        }

    def checksum(self) -> str | None:
        """A digest of all the examples, before any `map`; None for generators and loaders."""
        return self.source.checksum()

    @property
    def maps(self) -> tuple[Callable[[Batch], Any], ...]:
        """The functions that were given to `map`."""
        return self._maps

    @property
    def makes_batches(self) -> bool:
        """Whether this is a generator or an outside loader, which chooses its own order."""
        return self.examples is None

    @property
    def host_code(self) -> tuple[object, ...]:
        """The user's code that runs when batches are read, and so may give any rows."""
        return (*self.source.host_code, *self._maps)

    def plain_encoding(self) -> Encoding | None:
        """The encoding, unless `map` may have changed what the arrays mean."""
        return None if self._maps else self.encoding

    def unseen(self, column: str) -> list[str]:
        """The values of a text feature that the encoding lacks, unless the user expects them."""
        return self.source.unseen(column)

    def __iter__(self) -> Iterator[Batch]:
        return self.batches()

    def __len__(self) -> int:
        """The number of batches or, before `batch`, of examples."""
        length = self.steps if self.batched else self.examples
        if length is None:
            raise TypeError("the length of this dataset is not known before it is read")
        return length

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        facts = {**self.signature(), **self.report}
        return f"Dataset({', '.join(f'{k}={v!r}' for k, v in facts.items() if v is not None)})"

    def _mapped(self, epoch: int, start: int, share: Share) -> Batches:
        # A function may mix or filter rows, so every host gives it the whole batch.
        with closing(self.source.batches(self._batching, epoch, start, None)) as batches:
            for step, batch in enumerate(batches, start):
                for fn in self._maps:
                    result = fn(batch)
                    where = f"the result of map for batch {step}: "
                    if not isinstance(result, tuple | list):
                        raise DataError(
                            f"{where}expected a Batch, got {type(result).__name__}.\n"
                            "Return batch._replace(x=...), or a tuple (x, y)."
                        )
                    batch = from_item(result, where)
                if rows := count(batch):
                    yield take(batch, portion(rows, share)) if share else batch

    def _need_examples(self, method: str) -> None:
        if self.makes_batches:
            raise ConfigError(
                f"cannot {method} a generator or loader, which makes its own batches.\n"
                f"Have it {method} its examples itself, or use data.from_arrays."
            )

    def _not_empty(self) -> "Dataset":
        if self.steps == 0:
            raise DataError(
                f'{self.examples} examples in batches of {self.batch_size} with remainder="drop" '
                'leave no batches.\nUse a smaller batch, or remainder="keep".'
            )
        return self
