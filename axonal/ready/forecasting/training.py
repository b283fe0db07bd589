"""The three trainings of a forecaster, each on more of the time than the one before.

The first finds the number of epochs, on the stopping stretch. The second is tested on the stretch
after that. The third sees all rows, and the errors of the other two calibrate its intervals.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from axonal import nn, train
from axonal.codecs.encoding import schema_of
from axonal.codecs.window import NEVER_NEGATIVE
from axonal.core.errors import DataError
from axonal.core.hardware.devices import DeviceSpec
from axonal.nn.host_arrays import HostArray
from axonal.nn.layers.scaling import float32_blurs
from axonal.predictor import ensemble
from axonal.predictor.features import input_nodes
from axonal.predictor.outputs import Output
from axonal.predictor.predictor import Predictor
from axonal.ready.forecasting import backtest, calibration, network, seasons, start
from axonal.ready.forecasting.stretches import Sample, Stretch, Timeline
from axonal.ready.members import Budget, best_epochs, runs_of
from axonal.ready.optimizer import averaged_adamw
from axonal.train.run import Run

_MOST_TRAINING, _MOST_STOPPING, _MOST_TESTED, _MOST_SMOOTHED = 65_536, 8192, 16_384, 2048
_LEARNING_RATE, _WEIGHT_DECAY = 2e-3, 0.1


@dataclass(frozen=True)
class Training:
    """See `Forecaster` for the options. `levels` are sorted, and have the median."""

    timeline: Timeline
    season: int
    levels: Sequence[float]
    members: int
    epochs: int | None
    device: DeviceSpec
    progress: bool

    def run(self) -> tuple[Predictor, backtest.Backtest]:
        """The final predictor, and the backtest."""
        timeline = self.timeline
        earliest = timeline.through(Stretch.TRAINING, _MOST_TRAINING)
        stopping = timeline.within(Stretch.STOPPING, _MOST_STOPPING)
        tested = timeline.within(Stretch.BACKTEST, _MOST_TESTED)
        if not all(len(sample.ids) for sample in (earliest, stopping, tested)):
            raise DataError(
                "the series have too few values in a row to train on and then to test on.\n"
                "Pass more rows, or resample them to a longer step."
            )
        options = Budget(None, self.epochs, None).settled(len(earliest.ids))
        first = self._runs(Stretch.TRAINING, stopping, options)
        options |= {"epochs": best_epochs(first), "patience": None}
        # The later trainings follow no validation, so a few windows will do for it.
        few = replace(stopping, ids=stopping.ids[:1])
        second = self._runs(Stretch.STOPPING, few, options)
        final = self._runs(Stretch.BACKTEST, few, options)

        trials = [self._trial(first, stopping), self._trial(second, tested)]
        judged = self._predictor(second, calibration.factors(trials[:1], self.levels))
        forecasts = np.sort(judged.model.predict(judged.weights, tested.dataset), -1)
        return (
            self._predictor(final, calibration.factors(trials, self.levels)),
            backtest.scored(tested, forecasts, self.levels, self.season),
        )

    @cached_property
    def _start(self) -> network.Start:
        return start.smoothed(self.timeline.through(Stretch.STOPPING, _MOST_SMOOTHED), self.season)

    @cached_property
    def _precision(self) -> str:
        sample = self.timeline.through(Stretch.STOPPING, _MOST_SMOOTHED)
        return "float64" if _needs_float64(sample) else "float32"

    def _model(self, last: Stretch) -> nn.Model:
        """The network for a training up to the end of this stretch."""
        sample = self.timeline.through(last, _MOST_SMOOTHED)
        schema = schema_of(sample.dataset.encoding)
        assert schema
        first = start.with_effects(self._start, sample, self._precision)
        forecast = network.quantiles(input_nodes(sample.dataset), schema, first, self.levels)
        return nn.Model(forecast, self._precision)

    def _runs(self, last: Stretch, validation: Sample, options: dict[str, Any]) -> list[Run]:
        trainer = train.Trainer(
            self._model(last),
            train.Quantile(tuple(self.levels)),
            averaged_adamw(_LEARNING_RATE, _WEIGHT_DECAY),
            frozen=network.FROZEN,
            device=self.device,
        )
        seeds = [(self.timeline.seed + member) % 2**31 for member in range(self.members)]
        pair = self.timeline.through(last, _MOST_TRAINING).dataset, validation.dataset
        options = options | {"seeds": seeds, "stop_on": "validation", "progress": self.progress}
        return runs_of(trainer, [pair], **options)

    def _trial(self, runs: Sequence[Run], sample: Sample) -> calibration.Trial:
        model, rows = runs[0].predictor().model, sample.target_rows
        forecasts = np.mean([model.predict(run.weights, sample.dataset) for run in runs], 0)
        actual = np.where(sample.counts[rows], self.timeline.series.values[rows], np.nan)
        return calibration.Trial(forecasts, actual)

    def _predictor(self, runs: Sequence[Run], factors: HostArray) -> Predictor:
        joined = ensemble.join([run.predictor() for run in runs], spread=False)
        forecast = joined.model.graph.outputs[None]
        forecast = forecast >> nn.Mean(1, name="members") if len(runs) > 1 else forecast
        never_negative = joined.model.graph.inputs[NEVER_NEGATIVE]
        forecast = network.calibrated(forecast, never_negative, factors, self.levels)
        output = Output(None, "quantiles", levels=tuple(self.levels))
        return Predictor(nn.Model(forecast, joined.model.precision), joined.weights, [output])


def _needs_float64(sample: Sample) -> bool:
    """Whether float32 would round away the changes of a series, or of another column."""
    series = sample.timeline.series
    changes = seasons.naive_errors(series, 1)[series.groups]
    x = next(iter(sample.dataset.batch(len(sample.ids)))).x
    columns = x["past"].reshape(-1, x["past"].shape[-1]).astype(np.float64)
    is_blurred = float32_blurs(columns.mean(0), columns.std(0))
    return bool(float32_blurs(series.values, changes).any() or is_blurred.any())
