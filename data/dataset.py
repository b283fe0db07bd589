"""The dataset: a source of examples, and the batching by which it is read."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from axonal.codecs.encoding import Encoding, schema_of
from axonal.codecs.schema import Schema
from axonal.core import guidance
from axonal.core.errors import ConfigError, DataError, lookup
from axonal.core.options import is_number, whole
from axonal.data.augment.augmentation import Batched, OverBatch, Spatial
from axonal.data.batch import Array, Batch, count, from_item, portion, take
from axonal.data.source import (
    BUFFER_BYTES,
    Batches,
    Batching,
    Folding,
    Pipeline,
    Share,
    Source,
    Splitting,
)


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """An immutable, re-iterable series of `Batch(x, y, weight)`.

    Make one with `from_arrays`, `from_table`, `from_images`, `from_texts`, `from_chats`, `windows`,
    `from_sequences` or `from_generator`. Its order depends only on the shuffle seed and the epoch.
    """

    _source: Source
    _batching: Batching = field(default_factory=Batching)
    _maps: tuple[Callable[[Batch], Any], ...] = ()
    augmentations: tuple[Callable[..., Any], ...] = ()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            guidance.missing("Dataset", name)

    @property
    def examples(self) -> int | None:
        """The number of examples; None for generators and outside loaders."""
        return self._source.examples

    @property
    def batched(self) -> bool:
        """Whether the dataset yields batches yet."""
        return self._batching.size > 0 or self.examples is None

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
        return self._source.steps(self._batching)

    @cached_property
    def encoding(self) -> Encoding | None:
        """How columns, images or texts became numbers; None where the columns had no names.

        After a crop that changes the size of images, it has the size that training sees.
        """
        if (schema := self._source.schema) is None:
            return None
        images = schema.images
        for fn in self.augmentations:
            if images and isinstance(fn, Spatial):
                images = fn.resized(images)
        return Encoding(replace(schema, images=images, mapped=bool(self._maps)))

    @property
    def report(self) -> dict[str, int]:
        """Counts of the rows, values and groups that were dropped, filled or unseen on reading."""
        return dict(self._source.report)

    def keys(self) -> Any:
        """An Arrow table that says which example each of `predict`'s rows belongs to.

        It has the `row` in the source, from 0, and an image's `path`. For windows it has the group,
        the time of the window's last row as `origin`, and the time of its target, or a list for
        several.
        """
        keys = self._source.keys()
        return keys[: len(self) * self._batching.size] if self._batching.drop else keys

    def shuffle(self, seed: int | None = 0, *, buffer_bytes: int = BUFFER_BYTES) -> "Dataset":
        """Give the examples in a new order each epoch or, with `None`, in their natural order.

        Data on disk is read in blocks, which are mixed `buffer_bytes` at a time.
        """
        self._need_examples("shuffle")
        seed = None if seed is None else whole("seed", seed, 0)
        buffer_bytes = whole("buffer_bytes", buffer_bytes)
        order = replace(self._batching, seed=seed, buffer_bytes=buffer_bytes)
        return replace(self, _batching=replace(order, keeps_order=seed is None))

    @guidance.guided
    def batch(self, size: int, remainder: str = "keep") -> "Dataset":
        """Group examples into batches. A short last one is kept, unless `remainder="drop"`."""
        self._need_examples("batch")
        drop = lookup("remainder", remainder, {"keep": False, "drop": True})
        batching = replace(self._batching, size=whole("the batch size", size), drop=drop)
        return replace(self, _batching=batching)._not_empty()

    def split(
        self,
        fraction: float | None = None,
        *,
        at: Any = None,
        stratify: Any = False,
        gap: int | None = None,
    ) -> tuple["Dataset", "Dataset"]:
        """Divide the examples into `(first, rest)`.

        Args:
            fraction: The share of the first part: the leading examples or, after `shuffle`, a
                random choice that is the same in every epoch. Windows are always cut by time.
            at: The row or, for windows, the time at which the rest begins.
            stratify: True to divide each class of the target by `fraction`, or an array with one
                class per example. It is the default for a folder of images that is not shuffled.
            gap: For windows, the steps of time to leave out before the rest. By default, the first
                part keeps only the targets that were known at the rest's first origin.
        """
        if (fraction is None) == (at is None):
            raise ConfigError("split takes a fraction or at=, as in split(0.8) or split(at=1000).")
        if fraction is not None and not (is_number(fraction) and 0 < fraction < 1):
            raise ConfigError(
                f"the fraction of a split must lie between 0 and 1, got {fraction!r}.\n"
                "For a row or a time, use split(at=...)."
            )
        stratify = None if stratify is False else stratify
        if stratify is not None and fraction is None:
            raise ConfigError("a stratified split takes a fraction, not at=.")
        gap = None if gap is None else whole("gap", gap, 0)
        cut = Splitting(fraction, at, stratify, self._batching.seed, gap)
        first, rest = self._source.split(cut)
        return replace(self, _source=first)._not_empty(), replace(self, _source=rest)._not_empty()

    @guidance.guided
    def folds(
        self,
        k: int = 5,
        *,
        stratify: Any = False,
        group: Any = None,
        seed: int | None = 0,
        gap: int | None = None,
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
            gap: For windows, as in `split`.
        """
        seed = None if seed is None else whole("seed", seed, 0)
        stratify = None if stratify is False else stratify
        gap = None if gap is None else whole("gap", gap, 0)
        folding = Folding(whole("k, the folds,", k, 2), stratify, group, seed, gap)
        plain = replace(self, _batching=Batching())
        return [
            (replace(plain, _source=training), replace(plain, _source=validation))
            for training, validation in self._source.folds(folding)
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
        return self._source.batches(self._batching, epoch, start, share)

    @property
    def maps(self) -> tuple[Callable[[Batch], Any], ...]:
        """The functions that were given to `map`."""
        return self._maps

    def recoded(self, encoding: Mapping[str, Any] | Schema) -> "Dataset":
        """The same rows with the ids and the fill values of another encoding.

        `fit`, `evaluate` and `predict` do this with the encoding of the weights. A dataset that has
        a `map` stays as it is, since the function may depend on its ids.
        """
        trained = schema_of(encoding)
        if trained is None or self._maps:
            return self
        source = self._source.recoded(trained)
        return self if source is self._source else replace(self, _source=source)

    def unseen(self, column: str) -> list[str]:
        """The values of a text feature that the encoding lacks, unless the user expects them."""
        return self._source.unseen(column)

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
        facts = {**pipeline(self).signature(), **self.report}
        return f"Dataset({', '.join(f'{k}={v!r}' for k, v in facts.items() if v is not None)})"

    def _mapped(self, epoch: int, start: int, share: Share) -> Batches:
        # A function may mix or filter rows, so every host gives it the whole batch.
        with closing(self._source.batches(self._batching, epoch, start, None)) as batches:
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
        if self.examples is None:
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


def pipeline(dataset: Dataset) -> Pipeline:
    """The parts of a dataset that Axonal's own packages read."""
    return Pipeline(dataset._source, dataset._batching, dataset._maps)


def set_aside(dataset: Dataset, parts: int) -> tuple[Dataset, Dataset]:
    """A dataset less one of so many parts, and that part. Both keep its encoding."""
    rest, part = dataset._source.set_aside(parts)
    return replace(dataset, _source=rest), replace(dataset, _source=part)


def subset(dataset: Dataset, positions: Array) -> Dataset:
    """Some of a dataset's examples, with its encoding."""
    return replace(dataset, _source=dataset._source.subset(positions))
