"""Following one log for improvement, which several handlers do."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Literal

from axonal.core.errors import ConfigError, lookup, unknown
from axonal.core.options import number
from axonal.train.events.event import Event
from axonal.train.handlers.validate import Validate
from axonal.train.progress import Memory

Mode = Literal["min", "max"] | None

_LOWER = "loss|error|mse|mae|rmse|msle|mape|smape|huber|entropy|perplexity|nll|kl|cosh"
_HIGHER = "accuracy|acc|auc|auroc|auprc|f1|fbeta|r2|precision|recall|iou|dice|correlation|reward"


@dataclasses.dataclass(frozen=True)
class Monitor:
    """A log, and the way in which it gets better. The best so far is in the handler's memory."""

    name: str
    mode: Mode = None
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        number("min_delta", self.min_delta, 0, includes_low=True)
        if not isinstance(self.name, str):
            raise ConfigError(
                f"monitor is the name of a log, such as 'val_loss', not {self.name!r}."
            )
        if self.mode is not None:
            lookup("mode", self.mode, {"min": 1, "max": -1})

    def start(self, event: Event, every_steps: int | None = None) -> None:
        """Before the first step: raise unless the log will be there whenever it is read."""
        setup = event.setup
        measured = self.name in setup.validation_names
        if self.name not in setup.log_names:
            if measured:
                raise ConfigError(
                    f"monitor={self.name!r} needs validation data.\n"
                    f"Pass validation= to fit, or use monitor={self.name.removeprefix('val_')!r}."
                )
            raise ConfigError(f"monitor: {unknown('log', self.name, setup.log_names)}")
        periods = [h.every_steps for h in setup.handlers if isinstance(h, Validate)]
        if every_steps and measured and all(every_steps % period for period in periods):
            raise ConfigError(
                f"{self.name!r} is not measured every {every_steps} steps.\n"
                f"Add train.Validate(every_steps={every_steps}) to the handlers."
            )
        # If a resumed run monitors another log, forget the best value of the old one.
        if event.memory.get("monitor") != (first := self.first_memory())["monitor"]:
            event.memory.update(first)

    def first_memory(self) -> Memory:
        """What is remembered before any value has been seen."""
        return {"monitor": [self.name, self.sign()], "best": None, "waited": 0}

    def improved(self, logs: Mapping[str, object], memory: Memory) -> bool:
        """Whether the value in these logs is the best yet. `memory["waited"]` counts the others."""
        value = logs.get(self.name)
        if not isinstance(value, float):
            problem = "absent at this step" if value is None else "not a single number"
            raise ConfigError(f"cannot monitor {self.name!r}, which is {problem}.")
        sign, best = memory["monitor"][1], memory["best"]
        better = math.isfinite(value) and (best is None or sign * (best - value) > self.min_delta)
        memory.update(best=value if better else best, waited=0 if better else memory["waited"] + 1)
        return better

    def sign(self) -> int:
        """1 if lower is better, and -1 if higher is."""
        if self.mode:
            return 1 if self.mode == "min" else -1
        # The last word decides, as in `val_price_mae` or `accuracy_loss`.
        for word in reversed(re.split(r"[^a-z0-9]+", self.name.lower())):
            if re.fullmatch(f"{_LOWER}|{_HIGHER}", word):
                return 1 if re.fullmatch(_LOWER, word) else -1
        raise ConfigError(
            f"is a lower or a higher {self.name!r} better? Pass mode='min' or mode='max'."
        )
