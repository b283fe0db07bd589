"""Continuing each series' times, by a rule that reproduces that series' own history."""

from collections.abc import Callable, Iterator

import numpy as np

from axonal.data.batch import Array
from axonal.data.series.frequency import Frequency

Rule = Callable[[Array, Array], Array]
"""From some places in a series and numbers of steps, to what the clock shows so much later."""

_REPLAYED_STEPS = 100
_FEWEST_STEPS = 4  # Fewer say too little of how often a series skips a step.
_DAY, _MONTH = np.timedelta64(1, "D"), np.timedelta64(1, "M")


def continued(
    step: Frequency, times: Array, clocks: Array, groups: Array, places: Array, steps: Array
) -> tuple[Array, Array]:
    """The clocks so many steps after some places, and whether their group's history bears it out.

    Args:
        times: `(rows,)`, sorted within each group, and in UTC if they have a zone.
        clocks: `(rows,)`, the same moments in local time.
        groups: `(rows,)`, each row's group, in ascending order.
        places: The rows to go on from. They broadcast with `steps` to the shape of both results.
    """
    count = groups.max() + 1
    last = np.cumsum(np.bincount(groups))[groups] - 1
    to_go = last - np.arange(len(groups))
    replayed = np.flatnonzero((to_go > 0) & (to_go <= _REPLAYED_STEPS))

    def by_group(flags: Array) -> Array:
        return np.bincount(groups[replayed], flags, count)

    def holds(flags: Array) -> Array:
        return np.broadcast_to((by_group(~flags) == 0)[groups[places]], shape)

    shape = np.broadcast_shapes(places.shape, steps.shape)
    taken = step.steps(times, clocks)[replayed]
    pairs, single = by_group(np.ones(len(taken))), by_group(taken == 1)
    is_usual = ((pairs < _FEWEST_STEPS) | (2 * single >= pairs))[groups[replayed]]
    is_whole = (taken >= 1) & (taken % 1 == 0) & is_usual
    if step.unit != "month":
        return step.after(clocks[places], steps), holds(is_whole)

    whole_steps = np.where(is_whole, taken, 1).astype(np.int64)
    dates = clocks.astype("M8[D]")
    # If no rule holds, the day of the month stays.
    ahead = _on_day(dates, _day_of_month(dates), int(step.count))(places, steps)
    is_trusted = np.zeros(shape, bool)
    for rule in _monthly_rules(dates, groups, int(step.count)):
        replay = (rule(replayed, whole_steps) == dates[replayed + 1]) & is_whole
        starts_on_it = rule(places, steps * 0) == dates[places]
        fits = holds(replay) & starts_on_it & ~is_trusted
        ahead, is_trusted = np.where(fits, rule(places, steps), ahead), is_trusted | fits
    # Rows that are always 30 days apart pass for monthly ones.
    days = dates[last] - dates[np.maximum(last - 1, 0)]
    fits = holds(np.diff(dates)[replayed] == days[replayed]) & (pairs[groups[places]] > 1)
    fits &= ~is_trusted & (np.abs(days[places] / _DAY / step.count - 30) <= 2)
    ahead = np.where(fits, dates[places] + steps * days[places], ahead)
    return clocks[places] + (ahead - dates[places]) * (steps != 0), is_trusted | fits


def _monthly_rules(dates: Array, groups: Array, months: int) -> Iterator[Rule]:
    """The rules that monthly dates may follow, the simplest first."""
    latest_day = np.zeros(groups.max() + 1, np.int64)
    np.maximum.at(latest_day, groups, _day_of_month(dates))
    first, last = (_on_day(dates, np.full(len(dates), day), months) for day in (1, 31))
    yield last
    yield _on_day(dates, latest_day[groups], months)
    yield lambda places, steps: np.busday_offset(last(places, steps), 0, "backward")
    yield lambda places, steps: np.busday_offset(first(places, steps), 0, "forward")


def _on_day(dates: Array, days: Array, months: int) -> Rule:
    """The rule that keeps each row to its day of the month, or to the last of a shorter month."""

    def rule(places: Array, steps: Array) -> Array:
        month = dates[places].astype("M8[M]") + steps * months * _MONTH
        return np.asarray(np.minimum(month + _MONTH - _DAY, month + (days[places] - 1) * _DAY))

    return rule


def _day_of_month(dates: Array) -> Array:
    return np.asarray((dates - dates.astype("M8[M]")).astype(np.int64) + 1)
