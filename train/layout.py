"""Where the state and the data of a run live."""

from typing import Any, TypeVar

import jax
import numpy as np

from axonal import devices

T = TypeVar("T")


class Layout:
    """The devices of a run.

    Attributes:
        name: The devices in a few words.
        is_main: Whether this is the process that prints and writes logs.
    """

    def __init__(self, spec: devices.DeviceSpec, shard: bool = False) -> None:
        self.devices = devices.resolve(spec)
        self.name = devices.describe(self.devices)
        self.platform: str = self.devices[0].platform
        self.is_main = True

    def copy_state(self, state: T) -> T:
        """A state on the devices, in buffers of its own that a call may consume."""
        copied: T = jax.device_put(state, self.devices[0], may_alias=False)
        return copied

    def place_state(self, state: T) -> T:
        """A state or weights on the devices, only to be read."""
        return self.place(state)

    def place(self, tree: T) -> T:
        """Arrays that every device holds whole."""
        placed: T = jax.device_put(tree, self.devices[0])
        return placed

    def split(self, batch: T) -> T:
        """Within a traced step: spread a batch's rows over the devices."""
        return batch

    def to_host(self, state: Any) -> Any:
        """A copy of a state in host memory, which `copy_state` takes back."""
        return jax.tree.map(_host_copy, state)

    def agree(self, value: int) -> int:
        """A number that every process must have alike, such as the steps of the next call."""
        return value


def _host_copy(leaf: Any) -> Any:
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):  # type: ignore[attr-defined]
        return leaf.copy()
    # On a CPU, a view of the buffer would keep it from being donated.
    return np.array(leaf)
