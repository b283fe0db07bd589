"""A check on the numeric options of handlers and the like."""

import math
from numbers import Real

from axonal.core.errors import ConfigError


def number(
    name: str, value: object, low: float, high: float = math.inf, *, on: bool = False
) -> None:
    """Check that an option lies strictly between two bounds, or `on` the lower one if allowed."""
    real = isinstance(value, Real) and not isinstance(value, bool)
    if not (real and (low < float(value) < high or (on and value == low))):  # type: ignore[arg-type]
        upper = f" and below {high}" if high < math.inf else ""
        lower = f"of at least {low}" if on else f"above {low}"
        raise ConfigError(f"{name} must be a number {lower}{upper}, got {value!r}.")
