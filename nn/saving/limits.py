"""What a model file may hold. Saving and loading check alike, so what saves also loads."""

from typing import Any

from axonal.errors import CheckpointError

LIMITS = {
    "bytes of header": 32 * 2**20,
    "layers": 50_000,
    "connections": 200_000,
    "levels of nesting": 32,
    "axes in an input": 16,
    "named axes": 32,
    "entries in an option": 65_536,
    "as a size or whole-number option": 2**32,
}


def check(count: int, what: str) -> None:
    """Raise if there are more of `what` than its limit."""
    if count > LIMITS[what]:
        shown = f"{count:,}" if count < 10**18 else "over 10^18"
        raise CheckpointError(f"it has {shown} {what}; the limit is {LIMITS[what]:,}.")


def check_nesting(document: Any) -> None:
    """Check the depth of JSON, level by level and so without recursion."""
    level, depth = [document], 0
    while level := [item for item in level if isinstance(item, dict | list)]:
        check(depth := depth + 1, "levels of nesting")
        level = [v for item in level for v in (item.values() if isinstance(item, dict) else item)]
