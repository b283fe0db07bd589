"""The learning-rate finder."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import optax

from axonal.core import figures
from axonal.core.errors import ConfigError, DivergenceError
from axonal.core.options import number, whole
from axonal.nn import Weights
from axonal.train.events.event import Event
from axonal.train.events.handler import on
from axonal.train.trainer import Trainer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SMOOTHING, _BLOWN_UP = 0.8, 4.0


@dataclasses.dataclass(frozen=True, repr=False)
class RateSweep:
    """The loss while the learning rate grew from one update to the next.

    Attributes:
        rates: The rate of each update.
        losses: The loss of the batch just before that update.
    """

    rates: list[float]
    losses: list[float]

    @property
    def smoothed(self) -> list[float]:
        """The losses as a moving average."""
        shares = _SMOOTHING ** np.arange(len(self.losses))
        sums = np.convolve(self.losses, shares)[: len(shares)]
        return [float(value) for value in sums / shares.cumsum()]

    @property
    def suggestion(self) -> float:
        """A tenth of the rate at which the smoothed loss was lowest."""
        # The first few averages are of too few batches to mean much.
        skip = min(5, len(self.rates) - 1)
        return self.rates[skip + int(np.argmin(self.smoothed[skip:]))] / 10

    def plot(self, *, path: str | os.PathLike[str] | None = None) -> "Figure":
        """A Matplotlib figure of the loss against the rate, also written to `path` if given."""
        figure, smoothed = figures.new_figure(shown=path is None), self.smoothed
        figure.set_size_inches(6.4, 3.8)
        axes = figure.add_subplot(xscale="log")
        axes.plot(self.rates, self.losses, color=figures.BLUE, alpha=0.25, lw=1, label="each batch")
        axes.plot(self.rates, smoothed, color=figures.BLUE, lw=2, label="smoothed")
        label = f"suggestion {self.suggestion:.2g}"
        axes.axvline(self.suggestion, color=figures.ORANGE, linestyle="--", label=label)
        # The blow-up at the end would flatten the rest.
        fall = self.losses[: int(np.argmin(smoothed)) + 1]
        low, high = min(self.losses), float(np.quantile(fall, 0.95))
        if high > low:
            axes.set_ylim(low - 0.06 * (high - low), high + 0.3 * (high - low))
        figures.style(axes, "loss", "learning rate")
        axes.legend(frameon=False, loc="lower left")
        return figures.save(figure, path)

    def __repr__(self) -> str:
        return f"<RateSweep of {len(self.rates)} updates, suggesting {self.suggestion:.2g}>"


def find_learning_rate(
    trainer: Trainer,
    dataset: object,
    optimizer: Callable[[float], optax.GradientTransformation] | None = None,
    *,
    low: float = 1e-6,
    high: float = 10.0,
    steps: int = 100,
    seed: int = 0,
    weights: Weights | None = None,
) -> RateSweep:
    """Train briefly with a rate that grows geometrically, until the loss blows up.

    Args:
        trainer: Gives the model, the loss and the rest. It is not changed.
        dataset: As for `fit`. It is repeated as needed.
        optimizer: A function of the rate, such as `optax.adamw`. It is needed unless the
            trainer's optimizer is a name, as a built optimizer hides its rate.
        low: The first rate.
        high: The last rate.
        steps: The number of updates from `low` to `high`.
        seed: As for `fit`.
        weights: Start from these.
    """
    number("low", low, 0)
    number("high", high, low)
    rates = np.geomspace(low, high, whole("steps", steps, 2)).tolist()
    if not isinstance(trainer, Trainer):
        raise ConfigError(f"find_learning_rate takes a Trainer, not {type(trainer).__name__}.")
    if optimizer is None and isinstance(trainer.optimizer, str):
        optimizer = getattr(optax, trainer.optimizer)
    if not callable(optimizer):
        raise ConfigError(
            "find_learning_rate needs the optimizer as a function of the rate.\n"
            "Pass optax.adam, say, or `lambda rate: optax.sgd(rate, momentum=0.9)`."
        )
    # At a rate of 1, the scale on the updates is the rate, and changing it compiles nothing.
    sweeper = dataclasses.replace(trainer, optimizer=optimizer(1.0), metrics=(), logs=())
    losses: list[float] = []

    def set_rate(event: Event) -> None:
        state = event.state
        rate = np.array(rates[len(losses)], state.lr_scale.dtype)
        event.replace_state(state.replace(lr_scale=rate))

    def record(event: Event) -> None:
        losses.append(event.logs["loss"])
        event.reset_means()  # So that the next loss is that of one update.
        smoothed = RateSweep(rates, losses).smoothed
        scale = max(map(abs, smoothed[:5])) or math.inf
        if len(losses) == steps or smoothed[-1] > smoothed[0] + (_BLOWN_UP - 1) * scale:
            event.stop_run()
        else:
            set_rate(event)

    handlers = [on("run_start", set_rate), on("step", record, every_steps=trainer.accumulate)]
    epochs = steps * trainer.accumulate
    try:
        sweeper.fit(dataset, epochs, handlers=handlers, seed=seed, weights=weights, progress=False)
    except DivergenceError:
        if len(losses) < 2:
            raise
    return RateSweep(rates[: len(losses)], losses)
