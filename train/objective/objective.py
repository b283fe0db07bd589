"""The objective: from weights and a batch to the terms of the loss and the metrics' statistics."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from axonal.core.errors import ConfigError, DataError, listing, unknown
from axonal.core.options import is_number
from axonal.data import Batch
from axonal.identity.facts import Facts, describe
from axonal.nn import Model, Weights
from axonal.nn.execution import compiler
from axonal.nn.execution.inference import infer
from axonal.nn.execution.lowering import Lowering, mixes_rows
from axonal.nn.execution.result import Result, spoil
from axonal.nn.graph.description import describe_graph
from axonal.nn.graph.graph import Graph
from axonal.nn.graph.shape_inference import explain
from axonal.nn.kernels.kernel import Mode
from axonal.nn.model import boundary_of
from axonal.nn.weights import Tree
from axonal.train import losses, metrics
from axonal.train.losses import LossLike
from axonal.train.objective import blocks
from axonal.train.objective.heads import Head, HeadValues, LossTerm
from axonal.train.objective.joint import Joint, JointLoss
from axonal.train.objective.penalties import Penalty
from axonal.train.objective.scored_batch import Supervision
from axonal.train.scores import array_module, mean, safe_div, weighted
from axonal.train.totals import Logs, Statistics

EXTRA, PENALTY = "extra_loss", "penalty"

Losses = LossLike | JointLoss | Mapping[str, LossLike | JointLoss] | None


class ScoredPass(NamedTuple):
    """The model's pass over a batch, with its losses.

    Attributes:
        head_values: For each head; `None` if it was scored in blocks.
        block_statistics: The metrics' statistics of the heads that were scored in blocks.
        failed: Whether a condition that a layer required has failed; `None` if there is none.
    """

    terms: dict[str, LossTerm]
    head_values: list[HeadValues | None]
    block_statistics: Statistics
    state: Tree
    failed: Array | None = None


class Objective:
    """A model with its losses, metrics and penalties. `Trainer` documents the arguments.

    Attributes:
        graph: The model's graph, with the nodes that losses read added to it.
        factors: The weight in the loss of each term, by its key in the logs.
        penalties: Each penalty, with the layer and the name of a parameter that it applies to.
    """

    def __init__(
        self,
        model: Model,
        loss: Losses,
        metrics: object,
        loss_weights: Mapping[str, float] | None,
        class_weight: object,
        penalties: Sequence[Penalty],
    ) -> None:
        self.model = model
        self.joints, by_output = _joints(model, loss)
        self.heads = _heads(model, by_output, metrics, class_weight)
        if class_weight and self.joints and not any(head.loss for head in self.heads):
            raise ConfigError(
                "class_weight does not apply to a JointLoss.\n"
                "Give the dataset weights: from_arrays(x, y, weight)."
            )
        nodes = [*model.graph.outputs.values(), *(n for head in self.heads for n in head.nodes())]
        nodes += [call.inputs[0] for call in map(blocks.last_call, self.heads) if call]
        self.graph = Graph({str(i): node for i, node in enumerate(nodes)}, model.graph.names)
        penalties = penalties if isinstance(penalties, Sequence) else [penalties]
        if not all(isinstance(penalty, Penalty) for penalty in penalties):
            raise ConfigError("penalties is a list of train.Penalty(l1=..., l2=...).")
        self.penalties = [(p, *pair) for p in penalties for pair in p.select(model.graph)]
        self.factors = {_key(h.name, "loss"): 1.0 for h in self.heads if h.loss}
        self.factors |= {_key(joint.name, "loss"): 1.0 for joint in self.joints}
        if any(call.facts.adds_loss for call in model.graph.calls):
            if EXTRA in self.factors:
                raise ConfigError(
                    "the name 'extra' stands for the layers' loss. Rename the output."
                )
            self.factors[EXTRA] = 1.0
        if not isinstance(loss_weights, Mapping | None):
            raise ConfigError("loss_weights is a dict by output name, as in {'price': 0.5}.")
        for name, factor in (loss_weights or {}).items():
            if f"{name}_loss" not in self.factors:
                known = [key.removesuffix("_loss") for key in self.factors if key != "loss"]
                raise ConfigError(f"in loss_weights: {unknown('output', name, known)}")
            if not is_number(factor):
                raise ConfigError(f"the loss weight of {name!r} must be 0 or more, not {factor!r}.")
            self.factors[f"{name}_loss"] = float(factor)
        if not any(self.factors.values()):
            raise ConfigError("there is nothing to minimise. Give a loss, such as loss='mse'.")
        if self.penalties:
            self.factors[PENALTY] = 1.0
        self.metrics = {key: metric for head in self.heads for key, metric in head.metrics.items()}
        parts = [key for key in self.factors if key != "loss" and len(self.factors) > 1]
        self.log_names = ["loss", *parts, *self.metrics]
        keys = [key for head in self.heads for key in head.metrics] + [*{"loss", *self.factors}]
        if len(set(keys)) < len(keys):
            raise ConfigError(f"two logs share a name among {listing(keys)}. Pass name= to one.")

    def facts(self) -> Facts:
        """All that decides what this objective computes."""
        parts: dict[str, object] = {"precision": self.model.precision}
        for head in self.heads:
            parts[f"class_weight{_of(head.name)}"] = head.class_factors
            parts |= {f"metric {key}{_of(head.name)}": m for key, m in head.metrics.items()}
        facts = {name: describe(value) for name, value in parts.items()}
        return describe_graph(self.model.graph) | self.loss_facts() | facts

    def loss_facts(self) -> Facts:
        """What the loss measures in evaluation."""
        scored: list[Head | Joint] = [*self.heads, *self.joints]
        parts: dict[str, object] = {f"loss{_of(s.name)}": s.loss for s in scored if s.loss}
        parts["loss_weights"] = self.factors
        parts["penalties"] = [(layer, name, p.l1, p.l2) for p, layer, name in self.penalties]
        return {name: describe(value) for name, value in parts.items()}

    def mixes_rows(self, mode: Mode) -> bool:
        """Whether a layer, a loss or a metric lets one row affect another."""
        scores = (score for head in self.heads for score in head.scores)
        mixing = any(joint.mixes_rows for joint in self.joints)
        return mixing or mixes_rows(self.graph, mode) or any(score.mixes_rows for score in scores)

    def part(self, value: Any, head: Head | Joint, field: str) -> Any:
        """A head's or joint loss's target or weight, from a batch's array or dict."""
        if isinstance(value, Mapping):
            known = [name for name in self.model.graph.outputs if name is not None]
            known += [joint.name for joint in self.joints if joint.name]
            if head.name is None and len(value) == 1:
                return next(iter(value.values()))
            for name in value:
                if name not in known:
                    raise DataError(f"in the batch's {field}: {unknown('output', name, known)}")
            value = value.get(head.name)
        elif field == "y" and value is not None and len(self.heads) > 1:
            names = listing(repr(head.name) for head in self.heads)
            raise DataError(f"there are several outputs ({names}), so y is a dict by name.")
        if field == "y" and value is None:
            raise DataError(
                f"the data has no target for {head.title}.\n"
                "Use from_arrays(x, y), or give target= where the table is read."
            )
        return value

    def infer(
        self, weights: Weights, batch: Batch, real: Array | None, lowering: Lowering | None
    ) -> ScoredPass:
        """Run the model in inference, lowered or by its plain definitions, and then the losses."""
        lowering = lowering or compiler.plain(self.graph)
        inputs = boundary_of(self.model).on_device(batch.x)
        result = infer(self.graph, self.model.precision, lowering, weights, inputs)
        return self.score(result, lowering, weights, batch, real, training=False)

    def score(
        self,
        result: Result,
        lowering: Lowering,
        weights: Weights,
        batch: Batch,
        real: Array | None,
        *,
        training: bool,
    ) -> ScoredPass:
        """The losses on a pass over `graph`. `real` marks the rows that are not padding."""
        full = self.model.precision.full
        size = len(result.values[next(iter(self.graph.outputs.values()))])
        result.raise_faults()
        terms: dict[str, LossTerm] = {}
        head_values: list[HeadValues | None] = []
        block_statistics: Statistics = {}
        model = self.graph, self.model.precision, weights
        for head in self.heads:
            supervision = self._supervision(batch, head, real)
            key = _key(head.name, "loss")
            with self.model.precision.products():
                if scored := blocks.score(head, model, lowering, result, supervision, training):
                    terms[key], statistics = scored
                    block_statistics |= statistics
                    head_values.append(None)
                    continue
                head_values.append(outputs := head.read(result))
                if head.loss:
                    kernels = lowering.losses.get(head.node, ())
                    terms[key] = head.term(outputs, supervision, training, kernels)
        for joint in self.joints:
            y = self.part(batch.y, joint, "y") if joint.loss.target else None
            weight = self.part(batch.weight, joint, "weight")
            with self.model.precision.products():
                terms[_key(joint.name, "loss")] = joint.term(result, y, weight, real)
        if EXTRA in self.factors:
            values = sum(result.losses.values(), jnp.zeros(size, full))
            total, rows = weighted(values, None if real is None else real.astype(full))["mean"]
            terms[EXTRA] = LossTerm(total, rows, rows)
        if (failed := result.failed) is not None:
            terms = {k: t._replace(total=spoil(t.total, failed)) for k, t in terms.items()}
        if self.penalties:
            # The penalty is counted once per real row, so that its mean over tiles is the penalty.
            rows = jnp.asarray(size, full) if real is None else real.sum(dtype=full)
            params = weights.params
            parts = (p(params[layer][name].astype(full)) for p, layer, name in self.penalties)
            terms[PENALTY] = LossTerm(rows * sum(parts), rows, rows)
        return ScoredPass(terms, head_values, block_statistics, result.state, failed)

    def statistics(
        self, scored: ScoredPass, batch: Batch, real: Array | None, *, keep_as: str | None = None
    ) -> Statistics:
        """What a batch adds to the epoch's totals; with `keep_as`, also samples for areas."""
        statistics = {k: {"mean": jnp.stack([t.total, t.weight])} for k, t in scored.terms.items()}
        for head, values in zip(self.heads, scored.head_values, strict=True):
            if values:
                with self.model.precision.products():
                    statistics |= head.statistics(
                        values, self._supervision(batch, head, real), keep_as
                    )
        return statistics | scored.block_statistics

    def logs(self, totals: Statistics) -> Logs:
        """The loss and the metrics, from summed statistics."""
        values = {key: mean(totals[key]) for key in self.factors}
        values["loss"] = self._total(totals)
        for key, metric in self.metrics.items():
            try:
                values[key] = metric.result(totals[key])
            except Exception as error:
                raise explain(error, f"the result of metric {key!r} failed") from error
        return {name: values[name] for name in self.log_names}

    def _total(self, totals: Statistics) -> Any:
        """The weighted sum of the terms. One with no targets adds nothing; if all, it is NaN."""
        if len(self.factors) == 1:
            return next(factor * mean(totals[key]) for key, factor in self.factors.items())
        total = sum(factor * safe_div(*totals[key]["mean"]) for key, factor in self.factors.items())
        counted = sum(totals[key]["mean"][1] for key in self.factors if key != PENALTY)
        return array_module(total).where(counted > 0, total, float("nan"))

    def _supervision(self, batch: Batch, head: Head, real: Array | None) -> Supervision:
        y = self.part(batch.y, head, "y")
        return Supervision(y, self.part(batch.weight, head, "weight"), real)


def _key(output: str | None, name: str) -> str:
    return name if output is None else f"{output}_{name}"


def _of(output: str | None) -> str:
    return "" if output is None else f" of {output!r}"


def _joints(model: Model, loss: Losses) -> tuple[list[Joint], Any]:
    """The joint losses, and what remains of the option `loss` for single outputs."""
    outputs, full = model.graph.outputs, model.precision.full
    if isinstance(loss, JointLoss):
        return [Joint(None, loss, outputs, full)], None
    if not isinstance(loss, Mapping):
        return [], loss
    joint = {name: entry for name, entry in loss.items() if isinstance(entry, JointLoss)}
    single = {name: entry for name, entry in loss.items() if name not in joint}
    return [Joint(name, entry, outputs, full) for name, entry in joint.items()], single


def _heads(
    model: Model,
    loss: LossLike | Mapping[str, LossLike] | None,
    metrics_option: object,
    class_weight: object,
) -> list[Head]:
    outputs = model.graph.outputs
    named = [name for name in outputs if name is not None]

    def by_output(value: Any, is_dict: bool) -> dict[str | None, Any]:
        if not is_dict:
            return dict.fromkeys(outputs, value)
        for name in value:
            if name not in named:
                raise ConfigError(unknown("output", name, named))
        return dict(value)

    loss_of = by_output(loss, isinstance(loss, Mapping))
    metrics_of = by_output(metrics_option, isinstance(metrics_option, Mapping) and bool(named))
    # A label may share an output's name, but only an output has more than a number.
    pairs = class_weight.items() if isinstance(class_weight, Mapping) else ()
    per_output = any(key in named and not is_number(value) for key, value in pairs)
    class_weight_of = by_output(class_weight, per_output)
    heads = []
    for name, node in outputs.items():
        head_loss = None if loss_of.get(name) is None else losses.resolve(loss_of[name])
        prefix = name if len(outputs) > 1 else None
        labelled = metrics.by_label(metrics_of.get(name, ()))
        scores = {_key(prefix, label): metric for label, metric in labelled.items()}
        if head_loss or scores or (per_output and name in class_weight_of):
            weights = class_weight_of.get(name)
            heads.append(Head(name, node, head_loss, scores, weights, model.precision.full))
    return heads
