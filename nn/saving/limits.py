"""What a model file may hold. Saving and loading check alike, so what saves also loads."""

from collections.abc import Iterable
from typing import Any

from axonal.core.errors import CheckpointError
from axonal.nn.host_arrays import HostArray
from axonal.nn.node import Shape

LIMITS = {
    "bytes of header": 32 * 2**20,
    "layers": 50_000,
    "connections": 200_000,
    "levels of nesting": 32,
    "axes in a node": 16,
    "letters in a name": 1024,
    "pinned patterns": 1024,
    "named axes": 32,
    "entries in a layer's options": 65_536,
}

SIZE = 2**24
"""The most for an axis, or a built-in layer's whole-number option; see `largest_size`."""


def largest_size(tensors: Iterable[HostArray]) -> int:
    """`SIZE`, or the longest axis of the file's non-empty tensors if that is larger."""
    return max([SIZE, *(size for tensor in tensors if tensor.size for size in tensor.shape)])


def check_size(size: int, largest: int) -> None:
    """Some layers work out tables in NumPy when they are added, so sizes cannot be left free."""
    if abs(size) > largest:
        raise CheckpointError(
            f"it has a size or whole-number option of {_shown(size)}; the limit is {largest:,}."
        )


def check_name(name: str) -> None:
    """Check the name of a layer, an input or an axis."""
    check(len(name), "letters in a name")
    check(name.count("/"), "levels of nesting")


def check_shape(shape: Shape, largest: int) -> None:
    """Check the shape of an input or of a layer's output."""
    check(len(shape), "axes in a node")
    for size in shape:
        if isinstance(size, str):
            check_name(size)
        elif size is not None:
            check_size(size, largest)


def check(count: int, what: str) -> None:
    """Raise if there are more of `what` than its limit."""
    if count > LIMITS[what]:
        raise CheckpointError(f"it has {_shown(count)} {what}; the limit is {LIMITS[what]:,}.")


def check_nesting(document: Any) -> None:
    """Check the depth of JSON, level by level and so without recursion."""
    level, depth = [document], 0
    while level := [item for item in level if isinstance(item, dict | list)]:
        check(depth := depth + 1, "levels of nesting")
        level = [v for item in level for v in (item.values() if isinstance(item, dict) else item)]


def _shown(number: int) -> str:
    return f"{number:,}" if abs(number) < 10**18 else "over 10^18"
