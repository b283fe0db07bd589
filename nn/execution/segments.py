"""For `remat`: runs of a pass's groups, whose inner values the backward pass computes again."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from axonal.nn.execution.lowering import Group
from axonal.nn.node import Node

_ANY_SIZE = 64  # Stands for an axis that varies.


class Segment(NamedTuple):
    """Consecutive groups, and those of their results that are needed afterwards."""

    groups: Sequence[Group]
    kept: list[Node]


def segments(groups: Sequence[Group], outputs: Iterable[Node]) -> list[Segment]:
    """About `sqrt(n)` segments of `n` groups, each cut off where the fewest values cross.

    The backward pass then holds the values between segments, and those inside only one.
    """
    reads = [_with_masks(n for call in group.calls for n in call.inputs) for group in groups]
    last_use = {n: i for i, nodes in enumerate([*reads, _with_masks(outputs)]) for n in nodes}
    change = [0] * (len(groups) + 2)
    for i, group in enumerate(groups):
        for node in group.outputs:
            size = math.prod(n if isinstance(n, int) else _ANY_SIZE for n in node.shape)
            change[i + 1] += size
            change[last_use.get(node, i) + 1] -= size
    crossing, length = list(itertools.accumulate(change)), max(2, math.isqrt(len(groups)))
    result, start = [], 0
    while start < len(groups):
        ideal = start + length
        near = range(ideal - length // 2, min(ideal + length // 2, len(groups)) + 1)
        end = min(near, key=lambda i: (crossing[i], abs(i - ideal)), default=len(groups))
        made = (node for group in groups[start:end] for node in group.outputs)
        result.append(Segment(groups[start:end], [n for n in made if last_use.get(n, 0) >= end]))
        start = end
    return result


def _with_masks(nodes: Iterable[Node]) -> list[Node]:
    return [each for node in nodes for each in (node, *node.masks.values())]
