"""Where the state and the data of a run live: on one device, on several, or across hosts."""

import math
import zlib
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding

from axonal import devices
from axonal.data import Batch
from axonal.errors import ConfigError
from axonal.mesh import Mesh, constrain, is_key, put, spans_hosts
from axonal.nn.precision import is_traced
from axonal.train.devices.hosts import Hosts, SeveralHosts

T = TypeVar("T")

SHARD_ELEMENTS = 1024
"""A smaller array stays whole on every device: its messages would cost more than its memory."""


class Placement:
    """The devices of a run.

    Across hosts, every process must call the methods marked "collective", in the same order.

    Attributes:
        name: The devices in a few words.
        hosts: The processes that own them.
    """

    def __init__(self, spec: devices.DeviceSpec, shard: bool = False) -> None:
        if not isinstance(shard, bool):
            raise ConfigError(f"shard is True or False, not {shard!r}.")
        self.devices = tuple(sorted(devices.resolve(spec), key=lambda d: d.process_index))
        self.name = devices.describe(self.devices)
        self.platform: str = self.devices[0].platform
        self._shard, self._mesh, self.hosts = shard, None, Hosts()
        if len(self.devices) > 1:
            self._mesh = Mesh(self.devices)
        if any(device.process_index != jax.process_index() for device in self.devices):
            self.hosts = SeveralHosts(self._mesh or Mesh(self.devices), self.devices)

    def _sharding(self, leaf: jax.Array) -> NamedSharding:
        """Where a leaf of the state lives. Shape alone decides, so moments follow parameters."""
        assert self._mesh
        shape = np.shape(leaf)
        axes = [axis for axis, size in enumerate(shape) if size % self._mesh.size == 0]
        if self._shard and axes and math.prod(shape) >= SHARD_ELEMENTS:
            return self._mesh.along(max(axes, key=shape.__getitem__))
        return self._mesh.whole

    def copy_state(self, state: T) -> T:
        """A state on the devices, in buffers of its own that a call may consume."""
        copied: T
        if self._mesh:
            copied = jax.tree.map(_device_copy, self.place_state(state))
        else:
            if any(map(_is_spread, jax.tree.leaves(state))):
                # Move it first: from several devices to one, JAX ignores `may_alias=False`.
                state = self.place(state)
            copied = jax.device_put(state, self.devices[0], may_alias=False)
        return copied

    def place_state(self, state: T) -> T:
        """A state or weights on the devices, only to be read. Collective, unless already there."""
        if not self._mesh:
            return self.place(state)
        self._require_same(state, "weights", "Give every host the same seed, weights= or state=.")
        placed: T = jax.tree.map(lambda leaf: put(leaf, self._sharding(leaf)), state)
        return placed

    def place(self, tree: T) -> T:
        """Arrays that every device holds whole."""
        placed: T
        if mesh := self._mesh:
            placed = jax.tree.map(lambda leaf: put(leaf, mesh.whole), tree)
        else:
            placed = jax.device_put(tree, self.devices[0])
        return placed

    def place_stack(self, stack: T) -> T:
        """This host's `(batches, rows, ...)` arrays, with each device given only its rows."""
        mesh = self._mesh
        if not mesh or not (
            self.hosts.share or jax.tree.leaves(stack)[0].shape[1] % mesh.size == 0
        ):
            return self.place(stack)
        placed: T = jax.make_array_from_process_local_data(mesh.along(1), stack)
        return placed

    def place_step(self, state: T, batch: Batch) -> tuple[T, Batch]:
        """The arguments of a single step, wherever they were."""
        if not self._mesh or is_traced((state, batch)):
            return state, batch
        self._require_same(batch, "batches", "Give step the same whole batch on every host.")
        return self.place_state(state), jax.tree.map(self._mesh.take, batch)

    def split(self, batch: T) -> T:
        """Within a traced step: spread a batch's rows over the devices."""
        return self._mesh.split(batch) if self._mesh else batch

    def keep(self, state: T) -> T:
        """Within a traced step: leave a state where `place_state` puts it."""
        if not self._mesh:
            return state
        kept: T = jax.tree.map(lambda leaf: constrain(leaf, self._sharding(leaf)), state)
        return kept

    def whole(self, tree: T) -> T:
        """Within a traced step: give every device all of these arrays, for any host to read."""
        mesh = self._mesh
        return jax.tree.map(lambda leaf: constrain(leaf, mesh.whole), tree) if mesh else tree

    def to_host(self, state: T) -> T:
        """A copy of a state in host memory, which `copy_state` takes back. Collective."""
        copied: T = jax.tree.map(_host_copy, state)
        return copied

    def release(self, tree: T) -> T:
        """Arrays that this process can use without the others. Collective."""

        def local(leaf: jax.Array) -> object:
            if not spans_hosts(leaf):
                return leaf
            # A sharded array goes to the host, since it may not fit on one device.
            return leaf.addressable_data(0) if leaf.is_fully_replicated else _host_copy(leaf)

        return jax.tree.map(local, tree) if self.hosts.share else tree

    def _require_same(self, tree: object, what: str, fix: str) -> None:
        # Each host fills its own devices, and nothing later would notice copies that differ.
        leaves = (
            [x for x in jax.tree.leaves(tree) if not spans_hosts(x)] if self.hosts.share else []
        )
        arrays = (jax.random.key_data(leaf) if is_key(leaf) else leaf for leaf in leaves)
        sums = [zlib.crc32(np.asarray(array).tobytes()) for array in arrays]
        if sums and len(set(self.hosts.gather(zlib.crc32(repr(sums).encode())))) > 1:
            raise ConfigError(f"the hosts have different {what}.\n{fix}")


def _is_spread(leaf: object) -> bool:
    return isinstance(getattr(leaf, "sharding", None), NamedSharding)


def _device_copy(leaf: jax.Array) -> jax.Array:
    # Copying shard by shard needs no other host.
    shards = [jax.device_put(s.data, s.device, may_alias=False) for s in leaf.addressable_shards]
    return jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, shards)


def _same(leaf: jax.Array) -> jax.Array:
    return leaf


def _host_copy(leaf: Any) -> Any:
    if is_key(leaf):
        return leaf.copy()
    if spans_hosts(leaf) and not leaf.is_fully_replicated:
        whole = NamedSharding(leaf.sharding.mesh, jax.sharding.PartitionSpec())
        leaf = jax.jit(_same, out_shardings=whole)(leaf)
    # On a CPU, a view of the buffer would keep it from being donated.
    return np.array(leaf)
