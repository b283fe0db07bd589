"""What `search` returns."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from axonal.core import figures
from axonal.core.errors import ConfigError, DivergenceError
from axonal.core.extras import require
from axonal.core.report import Report, Table
from axonal.data import Dataset
from axonal.nn.layer import show_option
from axonal.predictor import ensemble, tables
from axonal.predictor.predictor import Predictor
from axonal.train.display import plots
from axonal.train.handlers.monitor import Monitor
from axonal.train.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Params = Mapping[str, Any]
_ERRORS_SHOWN = 3


@dataclasses.dataclass(frozen=True)
class Member:
    """One setting, trained on one fold with one seed. Until it is over it has no run or error.

    Attributes:
        scores: The `val_` logs on the fold's validation part, if the run's own are of the rows that
            stopped it.
    """

    params: dict[str, Any]
    fold: int
    seed: int
    run: Run | None = None
    error: DivergenceError | None = None
    scores: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def logs(self) -> dict[str, float]:
        """The numbers logged at the epoch whose weights the run ended with."""
        history = self.run.history if self.run else {}
        epoch = (self.run and self.run.history.kept_epoch) or 0
        last = {name: values[epoch - 1] for name, values in history.items()} | dict(self.scores)
        return {name: value for name, value in last.items() if isinstance(value, float)}


@dataclasses.dataclass(frozen=True)
class Setting:
    """A setting's members, and the epoch at which halving dropped it, if it did."""

    params: Params
    members: Sequence[Member]
    dropped_at: int | None = None

    def values(self, name: str) -> list[float]:
        """A log of each member that has it."""
        return [logs[name] for logs in map(Member.logs, self.members) if name in logs]

    def summary(self, name: str) -> tuple[float, float]:
        """The mean and the standard deviation of a log."""
        values = self.values(name)
        with np.errstate(invalid="ignore"):
            spread = float(np.std(values, ddof=1)) if len(values) > 1 else math.nan
        return float(np.mean(values)) if values else math.nan, spread

    @property
    def finished(self) -> int:
        return sum(member.run is not None for member in self.members)

    @property
    def diverged(self) -> int:
        return sum(member.error is not None for member in self.members)

    @property
    def epochs(self) -> float:
        """The mean number of epochs behind the members' weights."""
        runs = [member.run for member in self.members if member.run]
        counts = [run.history.kept_epoch or len(run.history.epochs) for run in runs]
        return float(np.mean(counts)) if counts else math.nan


class Study(Report):
    """The result of `search`. It prints a row for each setting, best first.

    A setting is ranked by the mean of the monitored log over its folds and seeds. One that has a
    diverged or unfinished member, or that halving dropped, comes after all the others.

    Attributes:
        members: Every member, by setting, fold and seed. Each has `.params`, `.fold`, `.seed`, and
            its `.run` or, if it diverged, its `.error`.
    """

    def __init__(
        self, settings: Sequence[Setting], validation: Sequence[Dataset], monitor: Monitor
    ) -> None:
        self.members = [member for setting in settings for member in setting.members]
        self._validation, self._monitor = validation, monitor
        self._ranked = sorted(settings, key=self._rank)

    def _rank(self, setting: Setting) -> tuple[bool, float, float]:
        mean = self._monitor.sign() * setting.summary(self._monitor.name)[0]
        lacking = setting.finished < len(setting.members) or math.isnan(mean)
        return lacking, -(setting.dropped_at or math.inf), math.inf if math.isnan(mean) else mean

    @property
    def best(self) -> dict[str, Any]:
        """The best setting, as the keywords of `make`."""
        return dict(self._setting(None).params)

    def predictor(self, params: Params | None = None, *, spread: bool = False) -> Predictor:
        """A setting's members as one predictor, whose answers are the means of theirs.

        Args:
            params: The setting; by default the best.
            spread: Whether to add each answer's standard deviation over the members, in a column
                whose name ends in `_spread`.
        """
        runs = [member.run for member in self._setting(params).members if member.run]
        return ensemble.join([run.predictor() for run in runs], spread)

    def predictions(self, params: Params | None = None, *, spread: bool = False) -> Any:
        """Out-of-fold answers: each example's, from the members that did not train on it.

        They come as an Arrow table, after the examples' keys and their `fold`. For windows this is
        a backtest. The arguments are those of `predictor`, with the spread over seeds.
        """
        members, parts = self._setting(params).members, []
        for fold, validation in enumerate(self._validation):
            runs = [member.run for member in members if member.fold == fold and member.run]
            table = ensemble.join([run.predictor() for run in runs], spread).predict(validation)
            keys = validation.keys().column_names
            key_columns = {name: table[name] for name in table.column_names[: len(keys)]}
            answers = table.select(range(len(keys), table.num_columns))
            key_columns["fold" + "_" * ("fold" in table.column_names)] = [np.full(len(table), fold)]
            parts.append(tables.beside(key_columns, answers))
        whole = require("pyarrow", "tables").concat_tables(parts)
        return whole.sort_by("row") if keys == ["row"] else whole

    def to_dataframe(self, *, members: bool = False) -> Any:
        """A pandas frame with a row for each setting, best first, or else for each member.

        A setting has the mean of each log, and its standard deviation as `<log>_std`.
        """
        pandas, names = require("pandas", "pandas"), self._log_names()
        rows = []
        for member in self.members if members else ():
            epochs = Setting(member.params, [member]).epochs
            error = member.error and str(member.error)
            facts = {"fold": member.fold, "seed": member.seed, **member.logs(), "epochs": epochs}
            rows.append(_row(member.params, facts | {"error": error}))
        for setting in () if members else self._ranked:
            facts = {
                name + end: value
                for name in names
                for end, value in zip(("", "_std"), setting.summary(name), strict=True)
            }
            facts |= {name: getattr(setting, name) for name in ("epochs", "finished", "diverged")}
            rows.append(_row(setting.params, facts | {"dropped_at": setting.dropped_at}))
        return pandas.DataFrame(rows)

    def plot(self, *, path: str | os.PathLike[str] | None = None) -> "Figure":
        """A Matplotlib figure of the best settings: their members' scores, and their curves.

        Args:
            path: An image file to write.
        """
        name = self._monitor.name
        shown = [
            (
                _label(setting.params),
                setting.values(name),
                [member.run.history[name] for member in setting.members if member.run],
            )
            for setting in self._ranked
            if setting.finished
        ]
        if not shown:
            raise ConfigError("no member has finished, so there is nothing to plot.")
        figure = figures.new_figure(shown=path is None)
        plots.draw_study(figure, name, shown)
        return figures.save(figure, path)

    def table(self) -> Table:
        """What is printed."""
        name, ranked = self._monitor.name, self._ranked
        keys = list(dict.fromkeys(key for setting in ranked for key in setting.params))
        others = [n for n in self._log_names() if n.startswith("val_") and n != name]
        rows = [
            [
                *(_show(setting.params[key]) if key in setting.params else "" for key in keys),
                *map(_number, (*setting.summary(name), *(setting.summary(n)[0] for n in others))),
                _number(round(setting.epochs, 1)),
                _members_cell(setting),
            ]
            for setting in ranked
        ]
        folds, seeds = len(self._validation), len({member.seed for member in self.members})
        counts = zip((len(ranked), folds, seeds), ("setting", "fold", "seed"), strict=True)
        title = "Study of " + " x ".join(f"{n} {word}{'s' * (n != 1)}" for n, word in counts)
        failed = [member for member in self.members if member.error]
        notes = [
            f"{_label(m.params)}, fold {m.fold}, seed {m.seed}: {str(m.error).splitlines()[0]}"
            for m in failed[:_ERRORS_SHOWN]
        ]
        notes += [f"{len(failed) - len(notes)} more diverged."] * (len(failed) > len(notes))
        header = [*keys, name, "std", *others, "epochs", "members"]
        return Table(f"{title}, by {name}", header, rows, notes)

    def _log_names(self) -> list[str]:
        return list(dict.fromkeys(name for member in self.members for name in member.logs()))

    def _setting(self, params: Params | None) -> Setting:
        """A setting all of whose members have finished."""
        matches = [s for s in self._ranked if params is None or _same(s.params, params)]
        if not matches:
            raise ConfigError(f"the study has no setting {params!r:.200}. Pass a member's .params.")
        setting = matches[0]
        if errors := [member.error for member in setting.members if member.error]:
            which = "every setting has" if params is None else "this setting has"
            raise ConfigError(f"{which} a member that diverged or is unfinished. One: {errors[0]}")
        if setting.finished < len(setting.members):
            which = "no setting has" if params is None else "this setting does not have"
            raise ConfigError(f"{which} all of its members yet. Go on with search(..., resume=).")
        if params is None and self._rank(setting)[0]:
            raise ConfigError(f"{self._monitor.name} is NaN in every setting. Monitor another log.")
        return setting


def _same(first: Params, second: Params) -> bool:
    return first.keys() == second.keys() and all(
        value is second[key] or np.all(value == second[key]) for key, value in first.items()
    )


def _row(params: Params, facts: Mapping[str, object]) -> dict[str, object]:
    return {key + "_given" * (key in facts): value for key, value in params.items()} | {**facts}


def _show(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    text = str(value) if isinstance(value, str | list | np.generic) else show_option(value)
    return text[:60]


def _label(params: Params) -> str:
    return ", ".join(f"{key}={_show(value)}" for key, value in params.items()) or "the model"


def _number(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.4g}"


def _members_cell(setting: Setting) -> str:
    total, state = len(setting.members), str(setting.finished)
    state += f" of {total}" * (setting.finished < total)
    state += f", {setting.diverged} diverged" * bool(setting.diverged)
    return state + ", dropped" * bool(setting.dropped_at)
