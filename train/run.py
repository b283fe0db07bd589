"""What `fit` returns."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from axonal.errors import unknown
from axonal.train.state import TrainState


class History(Mapping[str, list[Any]]):
    """The logs of each completed epoch: `history["val_loss"]` is a list of floats."""

    def __init__(self, columns: Mapping[str, Sequence[Any]]) -> None:
        self._columns = {name: list(values) for name, values in columns.items()}

    def __getitem__(self, name: str) -> list[Any]:
        if name not in self._columns:
            raise KeyError(unknown("log", name, self._columns))
        return list(self._columns[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return f"History({self._columns})"


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """The result of training. Pass `.state` to `fit` to continue it."""

    state: TrainState
    history: History

    @property
    def weights(self) -> Any:
        """The trained weights."""
        return self.state.weights

    def __repr__(self) -> str:
        return f"<Run of {int(self.state.epoch)} epochs and {int(self.state.step)} steps>"
