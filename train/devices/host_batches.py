"""Batches across hosts: each reads a run of every batch's rows, and the runs form global arrays."""

import dataclasses
import time
from collections.abc import Iterator
from contextlib import closing

import jax
import jax.numpy as jnp
import numpy as np

from axonal.core.errors import DataError, columns
from axonal.data import Batch
from axonal.data.batch import count, each, leaves
from axonal.data.source import Batches
from axonal.train.devices.hosts import Hosts
from axonal.train.devices.placement import Placement

# A stream's chunk is large enough to hide the cost of a call, and small enough to stay in cache.
CHUNK_BYTES, CHUNK_STEPS, CHUNK_SECONDS = 8 << 20, 256, 0.2

_SAME_DATA = "Give every host the same dataset; each then takes its own rows of every batch."


def capacity(batch_bytes: int) -> int:
    """How many batches of this size make a chunk."""
    return min(CHUNK_STEPS, max(1, CHUNK_BYTES // max(1, batch_bytes)))


@dataclasses.dataclass(frozen=True)
class JoinShares:
    """Gathers a batch from `(batches, hosts * slot, ...)` arrays. Host `i` filled `rows[i]`."""

    slot: int
    rows: tuple[int, ...]

    def __call__(self, arrays: Batch, index: jax.Array) -> Batch:
        def join(stack: jax.Array) -> jax.Array:
            if min(self.rows) == self.slot:
                return stack[index]
            runs = [(host * self.slot, rows) for host, rows in enumerate(self.rows) if rows]
            return jnp.concatenate([stack[index][first : first + rows] for first, rows in runs])

        return each(join, arrays)


def grouped(batches: Batches) -> Iterator[list[Batch]]:
    """This host's shares, in runs of one shape and about a chunk's length."""
    group: list[Batch] = []
    form, limit, deadline = None, 0, 0.0
    with closing(batches):
        for batch in batches:
            shapes = [(label, array.shape, array.dtype) for label, array in leaves(batch)]
            if group and shapes != form:
                yield group
                group = []
            if not group:
                form, deadline = shapes, time.monotonic() + CHUNK_SECONDS
                limit = capacity(sum(array.nbytes for _, array in leaves(batch)))
            group.append(batch)
            if len(group) == limit or time.monotonic() > deadline:
                yield group
                group = []
    if group:
        yield group


def joined(
    groups: Iterator[list[Batch]], placement: Placement, step: int
) -> Iterator[tuple[Batch, JoinShares, int]]:
    """Stacks of global batches, each with its gather and the number of batches in it.

    Hosts read at their own pace, so each stack holds as many batches as all of them have ready.
    """
    ready: list[Batch] = []
    while True:
        ready = ready or next(groups, [])
        rows = count(ready[0]) if ready else 0
        form = each(lambda x: (x.shape[1:], x.dtype.name), ready[0]) if rows else None
        lengths, sizes, forms = zip(*placement.hosts.gather([len(ready), rows, form]), strict=True)
        if not any(lengths):
            return
        if not all(lengths):
            raise DataError(
                f"the hosts disagree on the number of batches: host {lengths.index(0)} has "
                f"{step}, and host {lengths.index(max(lengths))} has more.\n{_SAME_DATA}"
            )
        forms_read = [(host, form) for host, form in enumerate(forms) if form]
        if any(form != forms_read[0][1] for _, form in forms_read):
            table = columns([("host", "a row's x, y and weight"), *forms_read])
            raise DataError(
                f"the hosts disagree on the form of batch {step}\n\n{table}\n\n{_SAME_DATA}"
            )
        devices_per_host = len(placement.devices) // len(sizes)
        join = JoinShares(-(-max(sizes) // devices_per_host) * devices_per_host, sizes)
        stack = _empty(Batch(*forms_read[0][1]), join.slot)
        steps = min(*lengths, count(stack))
        for number, batch in enumerate(ready[:steps] if rows else ()):
            for (_, buffer), (_, array) in zip(leaves(stack), leaves(batch), strict=True):
                buffer[number, :rows] = array
        yield placement.place_stack(stack), join, steps
        ready, step = ready[steps:], step + steps


def require_same(hosts: Hosts, facts: dict[str, object]) -> None:
    """Raise unless every host's dataset has these facts."""
    by_host = hosts.gather(facts)
    for host, other in enumerate(by_host):
        if keys := [key for key in by_host[0] | other if by_host[0].get(key) != other.get(key)]:
            rows = [(key, by_host[0].get(key), other.get(key)) for key in keys]
            table = columns([("", "host 0", f"host {host}"), *rows])
            raise DataError(f"the hosts have different datasets\n\n{table}\n\n{_SAME_DATA}")


def require_same_rows(hosts: Hosts, checksum: str | None) -> None:
    """Raise unless all hosts have read the same rows."""
    if len(set(hosts.gather(checksum))) > 1:
        raise DataError(
            "the hosts have read different rows. Each keeps only its own part of every batch, so "
            "some rows would train twice and others never.\nGive every host the same data, and a "
            "loader the same seed and no DistributedSampler. For independent random batches, use "
            "data.from_generator(function, iid=True)."
        )


def _empty(form: Batch, rows: int) -> Batch:
    one = each(lambda leaf: np.zeros((rows, *leaf[0]), jnp.dtype(leaf[1])), form)
    steps = capacity(sum(leaf.nbytes for leaf in jax.tree.leaves(one)))
    return each(lambda leaf: np.zeros((steps, *leaf.shape), leaf.dtype), one)
