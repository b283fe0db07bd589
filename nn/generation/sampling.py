"""From scores to the next id. It is NumPy, so that no setting compiles anything."""

import dataclasses
import math

import numpy as np

from axonal.core.errors import ConfigError
from axonal.core.options import is_number, number, whole
from axonal.nn.host_arrays import HostArray

_ROUNDING = 0.01  # Of a sum of probabilities in half precision.
_MOST_BEAMS = 256


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The options of `generate` of the same names. The penalties come first, and `top_p` last."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float = 1.0
    no_repeat_ngram: int = 0
    beams: int = 1
    length_penalty: float = 1.0

    def __post_init__(self) -> None:
        k, p = self.top_k, self.top_p
        if self.temperature is None:
            object.__setattr__(self, "temperature", 0 if k is None and p is None else 1)
        number("temperature", self.temperature, 0, includes_low=True)
        if k is not None:
            whole("top_k", k)
        if p is not None and not (is_number(p, 0, 1) and p > 0):
            raise ConfigError(f"top_p must be above 0 and at most 1, but is {p!r}.")
        number("repetition_penalty", self.repetition_penalty, 0)
        whole("no_repeat_ngram", self.no_repeat_ngram, 0)
        number("length_penalty", self.length_penalty, -math.inf)
        if whole("beams", self.beams) > _MOST_BEAMS:
            raise ConfigError(f"beams may be at most {_MOST_BEAMS}, but is {self.beams}.")
        if self.beams > 1 and self.temperature:
            raise ConfigError(
                "a beam search draws nothing. Leave out temperature, top_k and top_p."
            )

    def penalized(self, logits: HostArray, history: HostArray) -> HostArray:
        """One row of logits, with the penalties for repeating the ids so far."""
        if self.repetition_penalty == 1 and not self.no_repeat_ngram:
            return logits
        logits, factor = logits.copy(), self.repetition_penalty
        seen = history[history < len(logits)]  # A start id may be one that is never written.
        logits[seen] *= np.where(logits[seen] < 0, factor, 1 / factor)
        if 0 < self.no_repeat_ngram <= len(history):
            runs = np.lib.stride_tricks.sliding_window_view(history, self.no_repeat_ngram)
            banned = runs[(runs[:, :-1] == runs[-1, 1:]).all(1), -1]
            allowed = np.where(np.isin(np.arange(len(logits)), banned), -np.inf, logits)
            logits = allowed if np.isfinite(allowed.max()) else logits
        return logits

    def choose(self, logits: HostArray, rng: np.random.Generator) -> int:
        """An id for one row of logits."""
        if not self.temperature:
            return int(logits.argmax())
        with np.errstate(over="ignore"):
            mass = np.exp((logits.astype(np.float64) - logits.max()) / self.temperature)
        if self.top_k and self.top_k < len(mass):
            mass[logits < np.partition(logits, -self.top_k)[-self.top_k]] = 0
        if self.top_p and self.top_p < 1:
            ordered = np.sort(mass[mass > 0])[::-1]
            cumulative = ordered.cumsum()
            mass[mass < ordered[np.searchsorted(cumulative, self.top_p * cumulative[-1])]] = 0
        cumulative = mass.cumsum()
        return int(np.searchsorted(cumulative, rng.random() * cumulative[-1], "right"))


def as_logits(scores: HostArray) -> HostArray:
    """One row of logits, from those or from probabilities."""
    if scores.min() < 0 or abs(scores.sum() - 1) >= _ROUNDING:
        return scores
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(scores))


def log_softmax(logits: HostArray) -> HostArray:
    shifted = logits - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
