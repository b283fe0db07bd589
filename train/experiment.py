"""The one description of a run, by value. Checkpoints and studies hold it, and compare it."""

import dataclasses
import inspect
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from axonal.core.errors import DataError
from axonal.data import Batch, Dataset
from axonal.data.dataset import pipeline
from axonal.identity import facts as saved_facts
from axonal.identity import traces
from axonal.identity.code import Code, describe_code, is_users
from axonal.identity.differences import TRACE, Difference, differences
from axonal.identity.digests import digest
from axonal.identity.facts import Fact, Facts, describe, has_code
from axonal.train import first_weights, provenance
from axonal.train.loop.entry import BatchValidator
from axonal.train.objective.batch_check import by_row
from axonal.train.state import AUGMENTATION, TrainState
from axonal.train.step import augmentation, made_targets
from axonal.train.step.dtype_proof import abstract, named_leaves
from axonal.train.step.optimizer_settings import applies_rate
from axonal.train.step.program import Program


@dataclasses.dataclass(frozen=True)
class Experiment:
    """What a run computes, and from which weights.

    Attributes:
        facts: The graph, policy, objective, metrics and optimizer; and what `with_facts` adds.
        rate: The learning rate, which a run may change as it goes on.
        weights: The sketches of the first weights.
        drawn_by: If those came from the seed, the libraries that drew them. Others may draw other
            numbers from the same seed, and it is still the same experiment.
    """

    facts: Facts
    rate: Facts
    weights: first_weights.Sketches
    drawn_by: str | None

    @classmethod
    def of(
        cls,
        program: Program,
        state: TrainState,
        training: Dataset,
        validation: Dataset | None,
        *,
        is_drawn: bool,
    ) -> "Experiment":
        """Describe a program and its first state, within the policy's scope. Collective.

        The user's code is traced on the shapes of the datasets' first batches.
        """
        settings, rate = program.optimizer_facts()
        facts = program.facts() | settings | augmentation.describe_all(training.augmentations)
        if has_code(facts):
            trace, valid_for = _trace(program, state, training, validation)
            if program.is_custom:
                rate = rate | {TRACE: Fact(traces.trace_digest(trace), valid_for=valid_for)}
            text = traces.trace_digest(trace, applies_rate if program.is_custom else None)
            if unseen := _untraced_code(program, facts, trace):
                text, valid_for = digest(text, unseen), digest(valid_for, unseen[0].python)
            facts[TRACE] = Fact(text, valid_for=valid_for)
        leaves, release = named_leaves(state.weights), program.placement.release
        for name, value in provenance.injected(state.weights).items():  # Of a custom step.
            is_rate = name.endswith(".learning_rate")
            (rate if is_rate else facts)[name] = describe(release(value))
            del leaves[name]
        sketches = {name: first_weights.sketch(release(leaf)) for name, leaf in leaves.items()}
        return cls(facts, rate, sketches, traces.libraries() if is_drawn else None)

    def with_facts(self, facts: Facts) -> "Experiment":
        """The same with further facts, such as those of its data."""
        return dataclasses.replace(self, facts=self.facts | facts)

    def differences(self, saved: "Experiment") -> list[Difference]:
        """How a saved experiment differs from this one, apart from the rate."""
        rows = differences(saved.facts, self.facts)
        if saved.drawn_by and self.drawn_by and (rows or saved.drawn_by != self.drawn_by):
            return rows  # The weights follow from the facts.
        return rows + first_weights.differences(saved.weights, self.weights)

    def to_json(self) -> dict[str, Any]:
        facts, rate = saved_facts.to_json(self.facts), saved_facts.to_json(self.rate)
        return {"facts": facts, "rate": rate, "weights": self.weights, "drawn_by": self.drawn_by}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Experiment":
        facts, rate = (saved_facts.from_json(saved[part]) for part in ("facts", "rate"))
        return cls(facts, rate, saved["weights"], saved["drawn_by"])


def describe_data(training: Dataset, validation: Dataset | None) -> Facts:
    """The batching and the examples, hashed in full. What the user's code yields is not read."""
    batching = pipeline(training).signature() | {"maps": len(training.maps)}
    if pipeline(training).is_loader:
        batching["batches"] = training.steps
    facts = {f"data {name}": describe(value) for name, value in batching.items()}
    facts["data"] = Fact(pipeline(training).source.checksum() or "a loader")
    if validation is not None:
        facts["validation data"] = Fact(pipeline(validation).source.checksum() or "a loader")
        facts["validation data maps"] = describe(len(validation.maps))
    return facts


def _trace(
    program: Program, state: TrainState, training: Dataset, validation: Dataset | None
) -> tuple[ClosedJaxpr, str]:
    """A step and an evaluation by the plain definitions, and what their trace is valid for."""
    augmentations = augmentation.settled(training, program)
    batch = _first_batch(training, BatchValidator(program, augmentations))
    makers: augmentation.Augmentations = ()
    held_out = None
    if validation is not None:
        makers = made_targets.makers(validation, training.augmentations, program)
        held_out = _first_batch(validation, BatchValidator(program, makers))

    def step_and_evaluate(state: TrainState, batch: Batch, held_out: Batch | None) -> object:
        if augmentations:
            key = state.step_key(AUGMENTATION)
            batch = augmentation.augment(key, program.widen(batch), augmentations)
        if held_out and makers:
            held_out = augmentation.with_fixed_key(program, makers, held_out)
        return program.plain_pass(state, batch, held_out)

    shapes = jax.tree.map(lambda x: f"{x.dtype}{x.shape}", (batch, held_out))
    trace = jax.make_jaxpr(step_and_evaluate)(*abstract((state, batch, held_out)))
    return trace, digest(traces.libraries(), shapes)


def _untraced_code(program: Program, facts: Facts, trace: ClosedJaxpr) -> list[Code]:
    """The user's code that runs on the host: behind a callback, or as a metric's `result`."""
    if traces.calls_python(trace):
        return [fact.code for fact in facts.values() if fact.code]
    results = (inspect.unwrap(type(metric).result) for metric in program.logged_metrics.values())
    return [describe_code([f]) for f in results if inspect.isfunction(f) and is_users(f)]


def _first_batch(dataset: Dataset, validator: BatchValidator) -> Batch:
    in_order = dataset if pipeline(dataset).is_loader else dataset.shuffle(None)
    with closing(in_order.batches()) as batches:
        if (batch := next(batches, None)) is None:
            raise DataError("the dataset gave no batches.")
        return validator.check(batch, by_row())
