"""`search`: every setting on every fold with every seed."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from axonal.core import guidance
from axonal.core.errors import CheckpointError, ConfigError, brief, listing, lookup, unknown
from axonal.core.options import whole
from axonal.data import Dataset
from axonal.identity.differences import differences
from axonal.nn.weights import Weights, check_seed
from axonal.train.checkpoints import lock, store
from axonal.train.display.bar import StudyBar
from axonal.train.handlers.monitor import Mode, Monitor
from axonal.train.studies.fold import Fold
from axonal.train.studies.saved import StudyFiles
from axonal.train.studies.schedule import Schedule
from axonal.train.studies.study import Member, Params, Setting, Study
from axonal.train.studies.trial import StudyOptions, Trial
from axonal.train.trainer import Trainer, check_start, for_data, program_of

Pair = tuple[Dataset, Dataset]

_interrupted: Study | None = None


@guidance.guided
def search(
    make: Callable[..., Trainer],
    settings: Mapping[str, Iterable[Any]] | Iterable[Params],
    folds: Sequence[Pair] | Pair,
    *,
    epochs: int,
    batch_size: int = 32,
    seeds: int | Sequence[int] = 1,
    monitor: str | None = None,
    mode: Mode = None,
    patience: int | None = None,
    stop_on: Literal["training", "validation"] = "training",
    halving: int | None = None,
    weights: Weights | Callable[..., Weights] | None = None,
    resume: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Study:
    """Train every setting on every fold with every seed, and rank the settings.

    Without `patience`, a member's run is within rounding that of `make(**params).fit(
    training.shuffle(seed).batch(batch_size), epochs, validation=..., seed=seed)`.

    Args:
        make: Gives a `Trainer` for a setting, which it gets as keywords. It may be called
            several times for one.
        settings: A dict of lists, for all of their combinations, or a list of dicts. With `{}`,
            one model is cross-validated.
        folds: Pairs `(training, validation)`, as from `dataset.folds`, or the one of a `split`.
        epochs: How long a member trains at most.
        batch_size: The rows of a batch.
        seeds: How many, from 0, or a list of them.
        monitor: The log that ranks the settings; by default `val_loss`.
        mode: Whether its best is the `"min"` or the `"max"`. By default, the name decides.
        patience: Stop a member after this many epochs without a new best, and keep its best
            weights, as `EarlyStopping` does.
        stop_on: Which part of a fold has the rows that `patience` follows. By default a seventh of
            the training part is set aside. With "validation", the scores and `predictions` are
            too good, as the same rows chose the epoch.
        halving: Train in rounds, after each of which one setting in this many goes on, for this
            many times as long.
        weights: What every member starts from, or a function that gives that for a setting.
        resume: A directory in which each finished member is kept, and from which it is taken.
        progress: Whether to show the bar.

    Examples:
        >>> def make(rate):
        ...     model = nn.Model(nn.Input("x", (None, 1)) >> nn.Dense(1))
        ...     return train.Trainer(model, "mse", optax.sgd(rate))
        >>> x = np.linspace(-1, 1, 64)[:, None]
        >>> folds = data.from_arrays(x, 3 * x).folds(4)
        >>> train.search(make, {"rate": [1e-4, 0.3]}, folds, epochs=10, progress=False).best
        {'rate': 0.3}
    """
    global _interrupted
    _interrupted = None
    patience = None if patience is None else whole("patience", patience)
    watched = Monitor("val_loss" if monitor is None else monitor, mode)
    options = StudyOptions(
        whole("batch_size", batch_size), whole("epochs", epochs), watched, patience
    )
    pairs, listed = _pairs(folds), _settings(settings)
    factor = None if halving is None else whole("halving", halving, 2)
    sets_aside = lookup("stop_on", stop_on, {"training": patience is not None, "validation": False})
    parts = [Fold.of(*pair, sets_aside=sets_aside) for pair in pairs]
    by_setting = [
        _trials(make, weights, options, *setting, parts, _seeds(seeds))
        for setting in enumerate(listed)
    ]
    if monitor is None:
        _refuse_other_losses([trials[0].trainer for trials in by_setting])
    rungs, dropped = _rungs(options.epochs, len(listed), factor), dict[int, int]()

    def study() -> Study:
        results = [
            Setting(params, list(map(_member, trials)), dropped.get(number))
            for number, (params, trials) in enumerate(zip(listed, by_setting, strict=True))
        ]
        return Study(results, [pair[1] for pair in pairs], options.monitor)

    try:
        _train(by_setting, rungs, factor or 1, dropped, resume, progress)
    except BaseException:
        _interrupted = study()
        raise
    return study()


def interrupted_study() -> Study:
    """The study so far of the latest `search`, if Ctrl-C or an error kept it from returning."""
    if _interrupted is None:
        raise ConfigError("the latest search left no study behind: it returned, or never began.")
    return _interrupted


def _train(
    by_setting: Sequence[Sequence[Trial]],
    rungs: Sequence[int],
    factor: int,
    dropped: dict[int, int],
    resume: str | os.PathLike[str] | None,
    progress: bool,
) -> None:
    """Train rung by rung. `dropped` gets the last epoch of each setting that halving ends."""
    trials = [trial for members in by_setting for trial in members]
    placement = program_of(trials[0].trainer).placement
    with contextlib.ExitStack() as closing:
        files, resumed = None, 0
        if resume is not None:
            if placement.hosts.count > 1:
                raise ConfigError("a study across hosts cannot resume. Give each host its own.")
            closing.enter_context(lock.locked(directory := _make_directory(resume)))
            files = StudyFiles(directory, trials, rungs)
            resumed = files.read_all()
            closing.callback(files.write_finished)
        bar = StudyBar(progress and placement.hosts.is_main, placement.name, len(trials), resumed)
        closing.callback(bar.close)
        survivors, until = list(by_setting), 0

        def advanced(trial: Trial) -> None:
            if files and (trial.member or (trial.state and trial.epoch == until)):
                files.write(trial)
            show(trial)

        def show(trial: Trial) -> None:
            failed = bool(trial.member and trial.member.error)
            bar.advance(trial, 1 if trial.member else trial.epoch / trial.options.epochs, failed)

        for trial in trials:
            show(trial)
        schedule = Schedule(advanced)
        for until in rungs:
            schedule.train([trial for members in survivors for trial in members], until)
            if until == rungs[-1]:
                break
            survivors.sort(key=lambda members: _halving_score(members, until))
            kept = math.ceil(len(survivors) / factor)
            for trial in itertools.chain(*survivors[kept:]):
                dropped[trial.setting] = until
                if not trial.member:
                    trial.finish()
                    advanced(trial)
            del survivors[kept:]


def _halving_score(trials: Sequence[Trial], until: int) -> float:
    """Lower for a setting that was better after so many epochs."""
    if any(trial.epoch < until and trial.member and trial.member.error for trial in trials):
        return math.inf
    mean = trials[0].options.monitor.sign() * float(np.mean([t.score(until) for t in trials]))
    return math.inf if math.isnan(mean) else mean


def _rungs(epochs: int, settings: int, factor: int | None) -> list[int]:
    """The epochs after which settings are compared. At most `factor` of them reach the last."""
    rungs = [epochs]
    while factor and settings > factor and rungs[0] >= factor:
        settings = math.ceil(settings / factor)
        rungs.insert(0, rungs[0] // factor)
    return rungs


def _trials(
    make: Callable[..., Trainer],
    weights: Weights | Callable[..., Weights] | None,
    options: StudyOptions,
    setting: int,
    params: Params,
    folds: Sequence[Fold],
    seeds: Sequence[int],
) -> list[Trial]:
    if not callable(make):
        raise ConfigError(
            f"make is a function that gives a Trainer, not a {type(make).__name__}.\n"
            "For one trainer, pass lambda: trainer, with the settings {}."
        )
    remake = functools.partial(make, **params)
    try:
        trainer = remake()
    except Exception as error:
        error.add_note(f"That was in make, for the setting {dict(params)!r:.300}.")
        raise
    if not isinstance(trainer, Trainer):
        raise ConfigError(f"make must return a train.Trainer, but gave {trainer!r:.80}.")
    program = program_of(trainer)
    trainer.validate(program.abstract_state)
    names = [*program.log_names, *(f"val_{name}" for name in program.measure_names)]
    if options.monitor.name not in names:
        raise ConfigError(f"monitor: {unknown('log', options.monitor.name, names)}")
    first = weights(**params) if callable(weights) else weights
    check_start(trainer, first)
    if first is not None:
        trainer.model.check(first)
    trials = []
    for number, fold in enumerate(folds):
        fold = fold if first is None else fold.for_weights(program, first)
        fold_trainer = for_data(trainer, fold.training.batch(options.batch_size))
        program_of(fold_trainer).key(trains=True)  # Traces the optimizer, before the next `make`.
        trials += [
            Trial(options, setting, params, number, seed, fold_trainer, remake, fold, first)
            for seed in seeds
        ]
    return trials


def _refuse_other_losses(trainers: Sequence[Trainer]) -> None:
    first, *others = (program_of(trainer).objective.loss_facts() for trainer in trainers)
    if other := sorted({row.name for facts in others for row in differences(first, facts)}):
        raise ConfigError(
            f"the settings differ in their {listing(other)}, so val_loss does not measure them "
            "alike.\nRank them by a metric, as in monitor='val_mae', or confirm monitor='val_loss'."
        )


def _member(trial: Trial) -> Member:
    return trial.member or Member(dict(trial.params), trial.fold, trial.seed)


def _settings(settings: object) -> list[Params]:
    if isinstance(settings, Mapping):
        for name, values in settings.items():
            if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
                raise ConfigError(
                    f"a grid has a list of values for each name, but {name!r} has {values!r:.60}.\n"
                    f"Write {{{name!r}: [{values!r:.60}]}}."
                )
        lists = [v.tolist() if isinstance(v, np.ndarray) else list(v) for v in settings.values()]
        settings = [dict(zip(settings, row, strict=True)) for row in itertools.product(*lists)]
    listed: list[Any] = list(settings) if isinstance(settings, Iterable) else [settings]
    if not listed:
        raise ConfigError("there are no settings. To cross-validate one model, pass {}.")
    if not all(isinstance(p, Mapping) and all(isinstance(k, str) for k in p) for p in listed):
        raise ConfigError(
            "settings is a grid, as in {'rate': [0.001, 0.01]}, or a list such as [{'rate': 0.01}]."
        )
    return listed


def _pairs(folds: object) -> list[Pair]:
    def is_pair(value: Any) -> bool:
        listed = isinstance(value, tuple | list) and len(value) == 2
        return listed and all(isinstance(part, Dataset) for part in value)

    several = isinstance(folds, Iterable) and not (isinstance(folds, Dataset) or is_pair(folds))
    pairs: list[Any] = list(folds) if several else [folds]  # type: ignore[call-overload]
    if not pairs or not all(map(is_pair, pairs)):
        raise ConfigError(
            "folds is a list of (training, validation) datasets.\n"
            "Pass dataset.folds(5), or dataset.shuffle(0).split(0.8) for one."
        )
    if any(part.examples is None for pair in pairs for part in pair):
        raise ConfigError(
            "search shuffles and batches the data itself, which it cannot do to a generator or "
            "loader.\nCall fit in a loop, which compiles only once too."
        )
    return [(training, validation) for training, validation in pairs]


def _seeds(seeds: int | Sequence[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        return list(range(whole("seeds", seeds)))
    listed = list(map(check_seed, seeds))
    if not listed or len(set(listed)) < len(listed):
        raise ConfigError(f"seeds is a count or a list of different numbers, not {seeds!r:.80}.")
    return listed


def _make_directory(resume: str | os.PathLike[str]) -> Path:
    directory = store.as_directory("resume", resume)
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CheckpointError(f"cannot keep the study in {directory}: {brief(error)}") from None
    return directory
