"""Whether a dataset suits a program. Each check is a small function in `CHECKS`.

A check raises where the result would be wrong. The values of each batch are checked by the feed,
as it reads them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from axonal.codecs.encoding import schema_of
from axonal.codecs.schema import Schema
from axonal.core.errors import ConfigError, DataError, listing, warn
from axonal.data import Dataset
from axonal.data.dataset import pipeline
from axonal.data.splits import sorted_classes
from axonal.nn.execution import fit_scalers
from axonal.nn.model import boundary_of
from axonal.train.devices import host_batches
from axonal.train.objective.heads import Head
from axonal.train.preflight import group_scales
from axonal.train.preflight.class_weights import ByNumber
from axonal.train.step.program import Program


@dataclass(frozen=True)
class Subject:
    """A dataset and the program that is to train on it, or else to evaluate on it."""

    program: Program
    dataset: Dataset
    trains: bool

    @cached_property
    def schema(self) -> Schema:
        """What the arrays are known to mean, which after `map` is nothing."""
        schema = schema_of(self.dataset.encoding)
        return schema if schema and not schema.mapped else Schema()

    def text_targets(self) -> Iterator[tuple[Head, str, Sequence[str]]]:
        """Each output that is trained on a column of text, with that column and its words."""
        heads = self.program.objective.heads if self.program.objective else []
        for head in heads:
            if len(heads) == 1 or head.name in self.schema.targets:
                for column in self.schema.target_of(head.name):
                    if codec := self.schema.categories.get(column):
                        yield head, column, codec.words


def _is_batched(subject: Subject) -> None:
    subject.dataset.batches().close()


def _no_regression_on_text(subject: Subject) -> None:
    for head, column, words in subject.text_targets():
        if head.loss and head.loss.task == "values" and _are_arbitrary(words):
            raise DataError(
                f"the target {column!r} is text ({_shown(words)}), so {head.loss.label!r} "
                "would learn its ids in alphabetical order.\nIf it holds quantities, write "
                "them as plain numbers. If it holds classes, use 'cross_entropy'."
            )


def _every_unit_has_a_class(subject: Subject) -> None:
    examples = "images" if subject.schema.images else "texts" if subject.schema.text else None
    for head, _, words in subject.text_targets() if subject.trains and examples else ():
        if head.has_classes and 1 < (labels := len(words)) < head.classes:
            warn(
                f"the {examples} have {labels} classes, but the model scores {head.classes}.\n"
                f"Give its last layer {labels} units, as with nn.pretrained(..., classes={labels})."
            )


def _class_numbers_spell_no_label(subject: Subject) -> None:
    for head, _, words in subject.text_targets() if subject.trains else ():
        if isinstance(head.class_weight, Mapping) and not isinstance(head.class_weight, ByNumber):
            for key in head.class_weight:
                is_number = not isinstance(key, str) and key < len(words)
                if is_number and str(key) in words and words[key] != str(key):
                    raise ConfigError(
                        f"class_weight's key {key} could mean the label {str(key)!r}, or the class "
                        f"of that number, {words[key]!r}.\nWrite labels as text, as in "
                        f"{{{str(key)!r}: ...}}."
                    )


def _no_text_as_quantity(subject: Subject) -> None:
    if not (subject.trains and subject.program.objective and subject.schema.categories):
        return
    model, inputs = subject.program.objective.model, subject.schema.inputs
    by_name = boundary_of(model).by_name(inputs[None]) if None in inputs else inputs
    for name, node in model.graph.inputs.items():
        for column in by_name.get(name, ()) if node.dtype is None else ():
            if (codec := subject.schema.categories.get(column)) and _are_arbitrary(codec.words):
                raise DataError(
                    f"column {column!r} is text ({_shown(codec.words)}), and the input {name!r} "
                    "would take its ids for quantities.\nWrite quantities as plain numbers. For "
                    "categories, declare the input with the dtype 'int32', and add an Embedding."
                )


def _groups_have_statistics(subject: Subject) -> None:
    if objective := subject.program.objective:
        fit_scalers.check_groups(objective.model.graph, subject.schema, subject.dataset.unseen)


def _targets_keep_their_scale(subject: Subject) -> None:
    if subject.trains and (objective := subject.program.objective):
        group_scales.check(objective, subject.schema, subject.dataset)


def _classes_are_mixed(subject: Subject) -> None:
    data, objective = pipeline(subject.dataset), subject.program.objective
    is_chosen = subject.dataset.shuffled or data.batching.keeps_order
    if not (subject.trains and objective) or is_chosen or subject.dataset.steps == 1 or data.maps:
        return
    targets = data.source.targets()
    for head in objective.heads if targets is not None else ():
        if head.has_classes and sorted_classes(objective.part(targets, head, "y")) is not None:
            raise DataError(
                "the examples are sorted by class, so each batch would undo what the earlier ones "
                "taught.\nAdd .shuffle(0), or .shuffle(None) to train in this order."
            )


def _hosts_have_the_same_data(subject: Subject) -> None:
    hosts, data = subject.program.placement.hosts, pipeline(subject.dataset)
    if hosts.share:
        host_batches.require_same(hosts, {"batches": subject.dataset.steps, **data.signature()})
        if data.resident():
            host_batches.require_same_rows(hosts, data.source.checksum())


def _some_row_counts(subject: Subject) -> None:
    resident = pipeline(subject.dataset).resident()
    if resident is None or (weight := resident.arrays.weight) is None:
        return
    # An output that a dict of weights leaves out has weight 1.
    if isinstance(weight, Mapping) and len(weight) < len(jax.tree.leaves(resident.arrays.y)):
        return
    if not any(map(np.any, jax.tree.leaves(weight))):
        raise DataError("every weight is 0, so no row counts. Give some rows a weight above 0.")


CHECKS: Sequence[Callable[[Subject], None]] = (
    _is_batched,
    _no_regression_on_text,
    _every_unit_has_a_class,
    _class_numbers_spell_no_label,
    _no_text_as_quantity,
    _groups_have_statistics,
    _targets_keep_their_scale,
    _classes_are_mixed,
    _hosts_have_the_same_data,
    _some_row_counts,
)


def _are_arbitrary(words: Sequence[str]) -> bool:
    """Whether ids say nothing of the values. Those of a yes and a no do."""
    return len(words) > 2 or any(letter.isdigit() for word in words for letter in word)


def _shown(words: Sequence[str]) -> str:
    return listing((f"{word!r:.30}" for word in words), 4)
