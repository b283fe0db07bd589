"""`CustomTrainer`: a step of the user's own in the fused loop."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

from axonal.core import guidance, pickling
from axonal.core.hardware.devices import DeviceSpec
from axonal.data import Batch
from axonal.data.sources.arrays_and_loaders import as_dataset
from axonal.nn import Precision
from axonal.train.devices.placement import Placement
from axonal.train.events.event import Event
from axonal.train.events.handler import Handler
from axonal.train.fit import fit
from axonal.train.loop.device_loop import Runner
from axonal.train.loop.evaluation import evaluate
from axonal.train.loop.feed import Feed
from axonal.train.metrics import MetricLike
from axonal.train.preflight import stage
from axonal.train.run import Run
from axonal.train.state import TrainState, encoding_of, for_program, start
from axonal.train.step.custom_program import Custom
from axonal.train.totals import Logs


@guidance.guided
@dataclasses.dataclass(frozen=True, eq=False)
class CustomTrainer:
    """Trains with a pure step of your own, over a pytree of your own.

    Attributes:
        step: `(state, batch, key) -> (state, logs)`. `logs` is a dict of the batch's means, or of
            values per example. If it has a parameter `lr_scale`, `ReduceOnPlateau` can set that.
            If it has `loss_scale`, it multiplies the loss by that and divides the gradients. Under
            float16 the scale then adapts, and a step that overflows is skipped.
        measure: `(state, batch) -> logs`, for `validation=` and `evaluate`.
        metrics: As for `Trainer`. They compare `logs["prediction"]`, of both functions, with
            `logs["target"]` or else the batch's `y`.
        precision: The policy that the state must follow, and that sets the data's dtype.
        device: Where to train. By default, the best device there is.
        deterministic: As for `Trainer`.
    """

    step: Callable[..., tuple[Any, Mapping[str, Any]]]
    measure: Callable[[Any, Batch], Mapping[str, Any]] | None = None
    _: dataclasses.KW_ONLY
    metrics: Sequence[MetricLike] | Mapping[str, MetricLike] = ()
    precision: str | Precision = "float32"
    device: DeviceSpec = None
    deterministic: bool = False

    def __post_init__(self) -> None:
        self._runner  # noqa: B018  Mistakes in the arguments raise on this line.

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.by_fields(self)

    @cached_property
    def _runner(self) -> Runner[Custom]:
        precision, placement = (
            Precision.of(self.precision),
            Placement(self.device, deterministic=self.deterministic),
        )
        return Runner(Custom(self.step, self.measure, self.metrics, precision, placement))

    @guidance.guided
    def fit(
        self,
        dataset: object,
        epochs: int = 1,
        *,
        state: Any,
        validation: object = None,
        handlers: Sequence[Handler | Callable[[Event], object]] = (),
        seed: int = 0,
        resume: str | os.PathLike[str] | None = None,
        progress: bool = True,
        mode: Literal["compiled", "eager"] = "compiled",
    ) -> Run:
        """Train as `Trainer.fit` does. Your state comes back as `run.weights`.

        `state` is your first state, or the `run.state` of a run to continue.
        """
        program, goes_on = self._runner.program, isinstance(state, TrainState)
        encoding = encoding_of(state.weights if goes_on else state)

        def first_state(feed: Feed) -> TrainState:
            if goes_on:
                first = for_program(state)
            else:
                first = start(program.as_arrays(state), None, seed, program.precision.full)
            program.validate(first)
            first = program.with_loss_scale(first)
            program.learn_log_names(first, feed.dataset)
            if validation is not None:
                program.learn_measure_names(first.weights, as_dataset(validation))
            return first

        return fit(
            self._runner,
            first_state,
            stage.for_weights(program, dataset, encoding, trains=True),
            epochs,
            validation=validation,
            handlers=handlers,
            resume=resume,
            progress=progress,
            mode=mode,
            encoding=encoding if goes_on else None,
            advice=lambda *_: (
                "Use smaller batches, jax.checkpoint or a half precision in the step."
            ),
        )

    def evaluate(self, state: Any, dataset: object) -> Logs:
        """The means of `measure` over a dataset, for a state of your own."""
        program = self._runner.program
        examples = stage.for_weights(program, dataset, encoding_of(state), trains=False)
        with program.precision.scope(), program.placement.hosts.together():
            state = program.as_arrays(state)
            feed = stage.checked_feed(program, examples, trains=False)
            program.learn_measure_names(state, feed.dataset)
            self._runner.refresh()
            return evaluate(self._runner, program.placement.place_state(state), feed)
