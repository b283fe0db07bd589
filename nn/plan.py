"""The plan: choices that change how fast a graph runs, and not what it computes."""

import dataclasses
from collections.abc import Iterable

from axonal.core.options import whole


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a graph is run. `Plan()` is the reference: every layer runs its plain definition.

    Attributes:
        fast: Names or glob patterns of the layers that may use a fast kernel. A kernel that
            covers several layers is used only if all of them are named.
        tile: Cut each batch into tiles, which are microbatches of this many rows that each go
            through the whole graph. In training their gradients are summed. No layer, loss or
            metric may mix rows.
        unroll: The number of steps that one turn of a recurrent layer's loop does.
        remat: Whether to keep the values of only a few layers, and compute the others again in
            the backward pass. It saves memory, for about a third more work.
    """

    fast: str | Iterable[str] = ()
    tile: int | None = None
    unroll: int = 1
    remat: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "fast", (self.fast,) if isinstance(self.fast, str) else (*self.fast,)
        )
        if self.tile is not None:
            object.__setattr__(self, "tile", whole("a plan's tile", self.tile))
        object.__setattr__(self, "unroll", whole("a plan's unroll", self.unroll))
