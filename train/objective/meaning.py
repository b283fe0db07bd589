"""Checks that the ids which stand for a table's text are not taken for quantities."""

from collections.abc import Sequence

from axonal.codecs.encoding import Encoding, arrays
from axonal.core.errors import DataError, listing, warn
from axonal.train.objective.objective import Objective


def check_text(objective: Objective, encoding: Encoding, *, trains: bool) -> None:
    """Raise for a regression on text, and warn of text that enters as a float."""
    vocabularies, targets = encoding["vocabularies"], arrays(encoding["target"])
    for head in objective.heads:
        columns = next(iter(targets.values())) if len(targets) == 1 else targets.get(head.name, [])
        own = len(targets) != 1 or len(objective.heads) == 1 or head.name in targets
        for column in columns if own and head.loss and head.loss.task == "values" else ():
            if head.loss and _arbitrary(words := vocabularies.get(column, ())):
                raise DataError(
                    f"the target {column!r} is text ({_shown(words)}), so {head.loss.label!r} "
                    "would learn its ids in alphabetical order.\nIf it holds quantities, write "
                    "them as plain numbers. If it holds classes, use 'cross_entropy'."
                )
        labels = len(vocabularies[columns[0]]) if columns and columns[0] in vocabularies else 0
        if trains and own and encoding["images"] and head.loss and 1 < labels < head.classes:
            warn(
                f"the images have {labels} classes, but the model scores {head.classes}.\n"
                f"Give its last layer {labels} units, as with nn.pretrained(..., classes={labels})."
            )
    features, graph = arrays(encoding["features"]), objective.model.graph
    named = features if None not in features else objective.model.boundary.by_name(features[None])
    for name, columns in named.items() if trains else ():
        for column in columns if name in graph.inputs and graph.inputs[name].dtype is None else ():
            if _arbitrary(words := vocabularies.get(column, ())):
                warn(
                    f"Column {column!r} is text ({_shown(words)}), and the input {name!r} takes "
                    "its ids for quantities.\nWrite quantities as plain numbers. For categories, "
                    "declare the input with the dtype 'int32', and add an Embedding."
                )


def _arbitrary(words: Sequence[str]) -> bool:
    """Whether ids say nothing of the values. Those of a yes and a no do."""
    return len(words) > 2 or any(letter.isdigit() for word in words for letter in word)


def _shown(words: Sequence[str]) -> str:
    return listing((f"{word!r:.30}" for word in words), 4)
