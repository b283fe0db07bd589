"""From scores to the next id. It is NumPy, so that no setting compiles anything."""

import dataclasses

import numpy as np

from axonal.core.errors import ConfigError
from axonal.core.options import is_number, number, whole
from axonal.nn.host_arrays import HostArray

_ROUNDING = 0.01  # Of a sum of probabilities in half precision.


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The options of `generate` of the same names, applied in this order."""

    temperature: float
    top_k: int | None
    top_p: float | None

    def __post_init__(self) -> None:
        temperature, k, p = self.temperature, self.top_k, self.top_p
        number("temperature", temperature, 0, includes_low=True)
        if k is not None:
            whole("top_k", k)
        if p is not None and not (is_number(p, 0, 1) and p > 0):
            raise ConfigError(f"top_p must be above 0 and at most 1, but is {p!r}.")

    def choose(self, logits: HostArray, rng: np.random.Generator) -> int:
        """An id for one row of logits, or of probabilities."""
        if not self.temperature:
            return int(logits.argmax())
        with np.errstate(over="ignore", divide="ignore"):
            if logits.min() >= 0 and abs(logits.sum() - 1) < _ROUNDING:
                logits = np.log(logits)
            mass = np.exp((logits.astype(np.float64) - logits.max()) / self.temperature)
        if self.top_k and self.top_k < len(mass):
            mass[logits < np.partition(logits, -self.top_k)[-self.top_k]] = 0
        if self.top_p and self.top_p < 1:
            ordered = np.sort(mass[mass > 0])[::-1]
            cumulative = ordered.cumsum()
            mass[mass < ordered[np.searchsorted(cumulative, self.top_p * cumulative[-1])]] = 0
        cumulative = mass.cumsum()
        return int(np.searchsorted(cumulative, rng.random() * cumulative[-1], "right"))
