"""Feeds: a dataset's batches, checked and on the device, in chunks of many steps."""

import dataclasses
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any

import jax
import numpy as np

from axonal.core.errors import DataError, PrecisionError
from axonal.data import Batch, Dataset
from axonal.data.augment.augmentation import OverBatch
from axonal.data.batch import checksum, count, portion, row_bytes, take
from axonal.data.dataset import pipeline
from axonal.data.prefetch import prefetch
from axonal.data.source import Batches, Resident
from axonal.nn import host_arrays
from axonal.nn.execution import unrounded
from axonal.nn.host_arrays import HostArray
from axonal.train.devices import host_batches
from axonal.train.loop import capacity
from axonal.train.loop.entry import BatchValidator
from axonal.train.loop.resident_data import ResidentData
from axonal.train.loop.stack import BatchStack
from axonal.train.loop.stream_log import StreamLog
from axonal.train.objective.batch_check import Where, by_row
from axonal.train.step import augmentation, made_targets
from axonal.train.step.program import Program

# From this many rows on, the next epoch's order is drawn in the background.
_LONG_SHUFFLE = 1 << 15

Gather = Callable[[Batch, Any], Batch]
ChunkData = tuple[Batch, jax.Array, jax.Array | None]


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Consecutive batches of one shape. Batch `i` is `gather(arrays, ids[i])`.

    Attributes:
        ids: `(batches, batch size)` for data in memory, and `(batches,)` for a stream.
        rows: The real rows of each batch, `(batches,)`, if some may be padded.
        start: The first batch to run.
        stop: One past the last.
        own_bytes: The memory that only this chunk holds.
    """

    arrays: Batch
    gather: Gather
    ids: jax.Array
    rows: jax.Array | None
    start: int
    stop: int
    augmentations: augmentation.Augmentations
    own_bytes: int

    @property
    def data(self) -> ChunkData:
        """What a compiled loop takes as an argument."""
        return self.arrays, self.ids, self.rows

    def holding(self, arrays: Any, ids: Any, rows: Any) -> "Chunk":
        """A chunk of this form with other data."""
        return dataclasses.replace(self, arrays=arrays, ids=ids, rows=rows)


class Feed:
    """A dataset on its way to a program. Data in memory is checked whole, and placed once.

    If it would take too much of the device, it is streamed, in the same batches.
    Across hosts every dataset is a stream, of which each host reads and checks its share.

    Attributes:
        arrays: What is on the device, unless the dataset is streamed.
        log: Hashes of what the user's code has yielded, if a resumed run may need to check them.
    """

    def __init__(
        self,
        dataset: Dataset,
        program: Program,
        *,
        trains: bool,
        placed: ResidentData | None = None,
        for_checkpoints: bool = False,
        makers: augmentation.Augmentations = (),
        check_sample: Callable[[Batch], None] | None = None,
    ) -> None:
        """Check and place the data, if it is in memory.

        Args:
            placed: What other feeds keep on the device, such as the other part of a split.
            makers: For evaluation, the augmentations that make the target.
            check_sample: A further check of the first batch, once its values have passed.
        """
        self._check_sample = check_sample
        self._make_targets = made_targets.applying(makers, program) if makers else None
        self.dataset, self._program, self._trains = dataset, program, trains
        self._augmentations = augmentation.settled(dataset, program) if trains else ()
        # An augmentation of a batch would take padding for examples.
        mixes_rows = any(isinstance(fn, OverBatch) for fn in self._augmentations)
        self._pads = program.pads("training" if trains else "inference") and not mixes_rows
        self._pipeline = pipeline(dataset)
        is_logged = (
            self._pipeline.host_code if for_checkpoints else trains and self._pipeline.is_loader
        )
        self.log = StreamLog(dataset, for_checkpoints=for_checkpoints) if is_logged else None
        self._epochs_compared = 0
        self.arrays: Batch | None = None
        self._next_order: dict[int, Future[HostArray]] = {}
        self._validator = BatchValidator(program, augmentation.before_mixing(self._augmentations))
        self._first_checksum = ""
        self._unrounded: frozenset[str] = frozenset()
        self._placed_data = placed or ResidentData(program.placement)
        self.resident = None if makers else self._pipeline.resident()
        self._share = program.placement.hosts.share
        if self.resident and self._share:
            ids = self.resident.ids[portion(len(self.resident.ids), self._share)]
            for batch, where in self._blocks(dataclasses.replace(self.resident, ids=ids)):
                self._check(batch, where)
            self.resident = None
        self._place()

    def read_for(self, weights: Any) -> None:
        """From now on, keep all the digits of the inputs that these weights centre."""
        if not (objective := self._program.objective):
            return
        find = unrounded.needed_names if self._augmentations else unrounded.input_names
        names = find(objective.model.graph, weights)
        if names and self._augmentations:
            raise PrecisionError(
                f"augmentations compute in float32, which rounds away the spread of {min(names)!r}."
                "\nSubtract an offset from that input, or use precision='float64'."
            )
        if names != self._unrounded:
            self._unrounded = names
            self._place()

    def check_first(self) -> None:
        """Check a stream's first batch, so that a mistake in it does not wait for an epoch."""
        if not self.resident:
            with closing(self._checked(0, 0, None)) as batches:
                next(batches)

    def host_batches(self) -> Iterator[Batch]:
        """Each of this host's examples once, in NumPy, for fitting statistics."""
        if not self.resident:
            batches = (batch for batch in self._checked(0, 0, None, narrow=False) if count(batch))
        else:
            batches = (batch for batch, _ in self._blocks(self.resident))
        return map(self._validator.as_seen, batches)

    def epoch(self, epoch: int, start: int) -> AbstractContextManager[Iterator[Chunk]]:
        """The chunks of an epoch, from batch `start` on."""
        if self.resident and self.arrays:
            return self._in_memory(self.resident, epoch, start)
        if self._share:
            return self._across_hosts(epoch, start)
        return prefetch(self._stacked(epoch, start), 1)

    @contextmanager
    def _in_memory(self, resident: Resident, epoch: int, start: int) -> Iterator[Iterator[Chunk]]:
        ready, self._next_order = self._next_order.get(epoch), {}
        order = ready.result() if ready else resident.order(epoch)
        # For a small model, shuffling takes nearly as long as training, so it overlaps with it.
        with ThreadPoolExecutor(1, "axonal-shuffle") as pool:
            if self._trains and len(order) >= _LONG_SHUFFLE:
                self._next_order[epoch + 1] = pool.submit(resident.order, epoch + 1)
            yield self._id_chunks(order, start)

    @contextmanager
    def _across_hosts(self, epoch: int, start: int) -> Iterator[Iterator[Chunk]]:
        # Only reading runs in the background: collectives must come from one thread, in one order.
        with prefetch(host_batches.grouped(self._checked(epoch, start, self.log)), 1) as groups:
            stacks = host_batches.joined(groups, self._program.placement, start)

            def chunks() -> Iterator[Chunk]:
                for arrays, join, steps in stacks:
                    # Compare two epochs: the hosts may share a loader's seed in the first alone.
                    is_due = self._epochs_compared < 2 and self._pipeline.is_loader
                    if is_due and self._first_checksum and not self._pipeline.source.is_iid:
                        hosts = self._program.placement.hosts
                        host_batches.require_same_rows(hosts, self._first_checksum)
                        self._epochs_compared += 1
                        self._first_checksum = ""
                    yield self._chunk(arrays, join, None, steps)

            yield chunks()

    def _blocks(self, resident: Resident) -> Iterator[tuple[Batch, Where]]:
        # Start with exactly one batch, so that a shape error shows the user's own shapes.
        start, size = 0, self.dataset.batch_size or 1
        while start < len(resident.ids):
            ids = resident.ids[start : start + size]
            batch = resident.gather(resident.arrays, ids)

            def where(field: str, key: str | None, ids: Any = ids) -> host_arrays.Locate:
                return lambda index: resident.locate(int(ids[index[0]]), field, key, index[1:])

            yield batch, where
            start, size = start + size, max(size, (1 << 20) // row_bytes(batch))

    def _check(self, batch: Batch, where: Where) -> Batch:
        checked = self._validator.check(batch, where)
        augmentation.check_labels(checked, self._augmentations, where)
        if self._check_sample:
            self._check_sample(checked)
            self._check_sample = None
        return checked._replace(x=unrounded.restore(checked.x, batch.x, self._unrounded))

    def _place(self) -> None:
        """Check every example in memory, and place the arrays in the dtypes in which they enter."""
        if self.resident:
            for batch, where in self._blocks(self.resident):
                checked = self._check(batch, where)
            self.arrays = self._placed_data.place(self.resident.arrays, checked)

    def _id_chunks(self, order: HostArray, start: int) -> Iterator[Chunk]:
        for ids, rows in self.batched(order):
            room = capacity.chunk_steps(ids.shape[1])
            for first in range(start - start % room, len(ids), room) if start < len(ids) else ():
                chunk = self.chunk(ids[first:], rows if rows is None else rows[first:], room)
                placed = self._program.placement.as_argument((chunk.ids, chunk.rows))
                begin = max(0, start - first)
                yield dataclasses.replace(chunk, ids=placed[0], rows=placed[1], start=begin)
            start = max(0, start - len(ids))

    def chunk(self, ids: HostArray, rows: HostArray | None, room: int) -> Chunk:
        """The first of these batches of data in memory, as a chunk whose ids are on the host."""
        assert self.resident
        assert self.arrays
        padded: tuple[Any, Any] = jax.tree.map(
            lambda x: capacity.padded(x[:room], room), (ids, rows)
        )
        stop, gather = min(room, len(ids)), self.resident.gather
        return Chunk(self.arrays, gather, *padded, 0, stop, self._augmentations, padded[0].nbytes)

    def batched(self, order: HostArray) -> list[tuple[HostArray, HostArray | None]]:
        """Cut an epoch's order into `ids` and `rows`, as a `Chunk` has them.

        That is one pair, or two if a short last batch cannot be padded.
        """
        size = self.dataset.batch_size or 1
        if self._pads and self._pipeline.signature()["remainder"] == "keep":
            size = capacity.batch_rows(size, len(order))
            full, rest = divmod(len(order), size)
            # Padding repeats real rows, since a row of zeros can make a gradient NaN.
            last = np.resize(order[full * size :], size if rest else 0)
            ids = np.concatenate([order[: full * size], last]).reshape(-1, size)
            rows = np.minimum(size, len(order) - size * np.arange(len(ids), dtype=np.int32))
            return [(ids, rows)]
        whole = len(order) - len(order) % size
        parts = order[:whole].reshape(-1, size), order[None, whole:]
        return [(ids, None) for ids in parts if ids.size]

    def _checked(
        self, epoch: int, start: int, log: StreamLog | None, *, narrow: bool = True
    ) -> Batches:
        row, step = 0, None
        with closing(self._host_share(epoch, start, log)) as batches:
            for step, batch in enumerate(batches, start):
                try:
                    # A short batch can leave a host without a row.
                    checked = self._check(batch, by_row(row)) if count(batch) else batch
                    yield checked if narrow else batch
                except DataError as error:
                    how = (
                        f"in the share of host {self._share[0]}" if self._share else "as they come"
                    )
                    note = f"That is in batch {step}; rows count on from batch {start}, {how}."
                    raise DataError(f"{error}\n{note}") from None
                row += count(batch)
        if step is None and start == 0:
            raise DataError("the dataset gave no batches. A factory must return a fresh iterator.")

    def _host_share(self, epoch: int, start: int, log: StreamLog | None) -> Batches:
        """This host's share of each batch. Of a loader's first, it notes the targets' checksum."""
        if not (self._pipeline.host_code or self._make_targets):
            yield from self.dataset.batches(epoch, start, self._share)
            return
        batches = (log or self.dataset).batches(epoch, start)
        with closing(self._make_targets(batches) if self._make_targets else batches) as batches:
            for step, batch in enumerate(batches):
                if self._share and not step:  # Inputs may differ by the loader's own augmentation.
                    self._first_checksum = checksum(Batch(batch.x if batch.y is None else batch.y))
                yield take(batch, portion(count(batch), self._share)) if self._share else batch

    def _stacked(self, epoch: int, start: int) -> Iterator[Chunk]:
        size = self.dataset.batch_size if self._pads else None
        stack = None
        with closing(self._checked(epoch, start, self.log)) as batches:
            for batch in batches:
                if stack and not stack.takes(batch):
                    yield self._placed(stack)
                    stack = None
                stack = stack or BatchStack(batch, size)
                stack.add(batch)
                if stack.is_due():
                    yield self._placed(stack)
                    stack = None
        if stack:
            yield self._placed(stack)

    def _placed(self, stack: BatchStack) -> Chunk:
        # 64-bit mode is per thread, and this runs in the background.
        with self._program.precision.scope():
            arrays = self._program.placement.place_stack(stack.arrays)
        return self._chunk(arrays, take, stack.rows if stack.padded else None, stack.steps)

    def _chunk(self, arrays: Batch, gather: Gather, rows: HostArray | None, steps: int) -> Chunk:
        ids: Any = np.arange(count(arrays), dtype=np.int32)
        placed: tuple[Any, Any] = self._program.placement.place((ids, rows))
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(arrays))
        return Chunk(arrays, gather, *placed, 0, steps, self._augmentations, size)
