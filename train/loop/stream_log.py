"""Hashing the batches of a generator, a loader or a `map` as they are consumed."""

import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from axonal.core.errors import listing
from axonal.data import Batch, Dataset
from axonal.data.batch import leaves
from axonal.data.dataset import pipeline
from axonal.data.prefetch import prefetch
from axonal.data.row_hashes import RowHashes, Verdict, compare_rows
from axonal.data.source import Batches
from axonal.identity.digests import as_bytes, digest
from axonal.identity.host_code import describe_host_code
from axonal.train.devices.host_batches import CHUNK_STEPS
from axonal.train.provenance import BatchOrder

# Reading runs a few chunks ahead of training.
_KEPT_ORDERS = 8 * CHUNK_STEPS


@dataclasses.dataclass(frozen=True)
class _FirstPass:
    """The rows of the first pass that was read from its start, as far as it has come."""

    epoch: int
    rows: RowHashes = dataclasses.field(default_factory=RowHashes)
    is_complete: bool = False


class _OpenPass(NamedTuple):
    """An epoch's batches, of which those before `start` have been read."""

    epoch: int
    start: int
    batches: Batches


class StreamLog:
    """Reads a dataset that runs the user's code, and notes what a resumed run needs to check it.

    With `for_checkpoints`, it hashes the rows of the first pass. For a loader, it also hashes the
    order of the batches in the current epoch.
    """

    def __init__(self, dataset: Dataset, *, for_checkpoints: bool) -> None:
        self._dataset = dataset
        self._pipeline = pipeline(dataset)
        self._is_iid = self._pipeline.source.is_iid
        self._hashes_rows = for_checkpoints and not self._is_iid
        self._code = self._describe_code() if for_checkpoints else {}
        self._first: _FirstPass | None = None
        self._orders: deque[tuple[int, int, BatchOrder]] = deque(maxlen=_KEPT_ORDERS)
        self._open: _OpenPass | None = None

    def batches(self, epoch: int, start: int) -> Batches:
        """The whole batches of an epoch, from batch `start` on."""
        opened, self._open = self._open, None
        if opened and (opened.epoch, opened.start) == (epoch, start):
            yield from opened.batches
            return
        # A source that makes its own batches skips by reading, so those count too.
        first = 0 if self._pipeline.is_loader else start
        with closing(self._logged(epoch, first)) as batches:
            yield from itertools.islice(batches, start - first, None)

    def order_at(self, epoch: int, batch: int) -> BatchOrder | None:
        """The order of an epoch's batches before this one, if the source chooses it."""
        orders = self._orders.copy()  # Another thread adds to them.
        return next((order for *position, order in orders if position == [epoch, batch]), None)

    def skip(self, epoch: int, start: int) -> BatchOrder | None:
        """Read up to batch `start` and give the order so far. `batches` goes on with this pass.

        A source may give each pass another order, so the one that is checked must be trained on.
        """
        self.close()
        if self._first and self._first.epoch == epoch:
            self._first = None
        self._orders.clear()
        self._open = _OpenPass(epoch, start, _in_one_thread(self._logged(epoch, 0)))
        deque(itertools.islice(self._open.batches, start), maxlen=0)
        return self.order_at(epoch, start)

    def close(self) -> None:
        """End the pass that `skip` began, unless it has been taken up."""
        opened, self._open = self._open, None
        if opened:
            opened.batches.close()

    def to_json(self) -> dict[str, Any]:
        """What a checkpoint holds of the rows and the code."""
        saved: dict[str, Any] = {"code": self._stable_code}
        if first := self._first:
            saved |= {"epoch": first.epoch, "complete": first.is_complete, **first.rows.to_json()}
        return saved

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Go on from what a checkpoint holds."""
        self.close()
        self._first = _first_pass(saved)

    def difference(self, saved: Mapping[str, Any]) -> str | None:
        """How this data differs from a checkpoint's: by its rows or, if they vary, by its code."""
        self.close()
        changed = [n for n, now in self._code.items() if saved["code"].get(digest(n), now) != now]
        in_code = f"a change in {listing(changed)}" if changed else None
        first = _first_pass(saved)
        if self._is_iid:
            # With rows in the checkpoint, `iid=True` is new, and may have needed a new function.
            return None if first else in_code
        if first is None:
            return None  # Nothing has been read yet.
        return {
            Verdict.SAME: None,
            Verdict.OTHER_ROWS: "other rows",
            Verdict.OTHER_BATCH_SIZES: "other batch sizes",
            Verdict.OTHER_ORDER: in_code,
            Verdict.UNKNOWN: in_code,
        }[compare_rows(first.rows, lambda: self._read_like(first))]

    @functools.cached_property
    def _stable_code(self) -> dict[str, str]:
        """The code's digests, less those of variables that reading changes, such as a cache.

        Their names are digests too, since a checkpoint holds no text of the user's code.
        """
        now = self._describe_code()
        return {digest(name): value for name, value in self._code.items() if now.get(name) == value}

    def _describe_code(self) -> dict[str, str]:
        # The files of a live feed may grow.
        return describe_host_code(self._pipeline.host_code, with_files=not self._is_iid)

    def _read_like(self, first: _FirstPass) -> RowHashes:
        with closing(self._dataset.batches(first.epoch)) as batches:
            stop = None if first.is_complete else first.rows.batches
            return RowHashes.of(itertools.islice(batches, stop))

    def _logged(self, epoch: int, start: int) -> Batches:
        order, step = BatchOrder(), start
        notes_order = self._pipeline.is_loader and not self._is_iid
        with closing(self._dataset.batches(epoch, start)) as batches:
            for batch in batches:
                if first := self._first_pass_at(epoch, step):
                    self._first = _FirstPass(epoch, first.rows.with_batch(batch))
                step += 1
                if notes_order:
                    order = order.then(_hash(Batch(batch.x)), _hash(Batch(None, batch.y)))
                    self._orders.append((epoch, step, order))
                yield batch
        if first := self._first_pass_at(epoch, step):
            self._first = dataclasses.replace(first, is_complete=True)

    def _first_pass_at(self, epoch: int, step: int) -> _FirstPass | None:
        """The first pass, if this batch is the next one of it."""
        if not self._hashes_rows:
            return None
        first = self._first or _FirstPass(epoch)
        is_next = (first.epoch, first.rows.batches) == (epoch, step) and not first.is_complete
        return first if is_next else None


def _first_pass(saved: Mapping[str, Any]) -> _FirstPass | None:
    if "epoch" not in saved:
        return None
    return _FirstPass(saved["epoch"], RowHashes.from_json(saved), saved["complete"])


def _hash(batch: Batch) -> int:
    return sum(xxh3_64_intdigest(as_bytes(array)) for _, array in leaves(batch))


def _in_one_thread(batches: Batches) -> Batches:
    """The same batches for any thread. A source may hold what only one can use, such as SQLite."""
    with prefetch(batches, 1) as ready:
        yield from ready
