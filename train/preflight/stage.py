"""The way of every dataset to a program: read as its weights expect, checked, and fed."""

import functools

from axonal.codecs import compare
from axonal.codecs.encoding import Encoding, schema_of
from axonal.codecs.schema import Schema
from axonal.core.errors import DataError, ShapeError
from axonal.data import Dataset
from axonal.data.sources.arrays_and_loaders import as_dataset
from axonal.train.loop.feed import Feed
from axonal.train.loop.resident_data import ResidentData
from axonal.train.objective.objective import Objective
from axonal.train.preflight.checks import CHECKS, Subject
from axonal.train.preflight.leaks import refuse_leaks
from axonal.train.preflight.room import room_for_ids
from axonal.train.step import made_targets
from axonal.train.step.augmentation import Augmentations
from axonal.train.step.program import Program


def for_weights(
    program: Program, dataset: object, encoding: Encoding | None, *, trains: bool
) -> Dataset:
    """A dataset whose numbers mean what they meant to weights of this encoding."""
    examples, objective = as_dataset(dataset), program.objective
    trained, given = schema_of(encoding), schema_of(examples.encoding)
    if trains and objective and trained and given:
        # Weights that were joined by hand may have another last layer than their encoding says.
        if _lacks_classes(objective, trained):
            trained = trained.narrowed(trained.features, None)
        if not given.mapped:
            room = functools.partial(room_for_ids, objective, examples, given)
            trained = compare.extended(trained, given, room)
    return compare.conformed(examples, trained, "this data", compare.FOR_WEIGHTS, trains=trains)


def checked_feed(
    program: Program,
    dataset: Dataset,
    placed: ResidentData | None = None,
    *,
    trains: bool,
    for_checkpoints: bool = False,
    augmentations: Augmentations = (),
) -> Feed:
    """The feed of a dataset that has passed every check. The arguments are those of `Feed`.

    For evaluation, `augmentations` are the training's, in case the dataset has none of its own.
    """
    subject = Subject(program, dataset, trains)
    for check in CHECKS:
        check(subject)
    makers = () if trains else made_targets.makers(dataset, augmentations, program)
    return Feed(
        dataset,
        program,
        trains=trains,
        placed=placed,
        for_checkpoints=for_checkpoints,
        makers=makers,
        check_sample=None if makers else functools.partial(refuse_leaks, program, dataset, trains),
    )


def validation_feed(
    program: Program,
    dataset: object,
    training: Dataset,
    placed: ResidentData,
    *,
    for_checkpoints: bool = False,
) -> Feed:
    """The same for validation data, with errors that say which data is at fault."""
    try:
        trained = schema_of(training.encoding)
        examples = compare.conformed(
            as_dataset(dataset), trained, "the validation table", compare.FOR_DATASETS
        )
        feed = checked_feed(
            program,
            examples,
            placed,
            trains=False,
            for_checkpoints=for_checkpoints,
            augmentations=training.augmentations,
        )
        feed.check_first()
    except (DataError, ShapeError) as error:
        raise type(error)(f"in the validation data: {error}") from None
    return feed


def _lacks_classes(objective: Objective, schema: Schema) -> bool:
    """Whether an output has fewer units than its target has labels."""
    return any(
        codec.size > head.classes
        for head in objective.heads
        if head.has_classes
        for name, codec in schema.categories.items()
        if name in schema.target_of(head.name)
    )
