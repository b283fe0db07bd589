"""What a published language model says of its sequences of ids."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class TextCodec:
    """Where a text ends.

    Attributes:
        end_ids: The ids at which generating stops.
        max_length: The most positions that the model was trained on, if it says so.
    """

    end_ids: Sequence[int] = ()
    max_length: int | None = None

    def save(self) -> dict[str, Any]:
        """The value of `text` in an encoding's JSON."""
        return asdict(self)
