"""How many ids a model can take in a column, which limits the new categories that it learns."""

from contextlib import closing

from axonal.codecs.schema import Schema
from axonal.data import Dataset
from axonal.nn.model import boundary_of
from axonal.train.objective.objective import Objective


def room_for_ids(objective: Objective, dataset: Dataset, schema: Schema, column: str) -> int:
    """The size of the smallest table or head that a column's ids reach; 0 if none is known."""
    sizes = [
        head.classes
        for head in objective.heads
        if head.has_classes and column in schema.target_of(head.name)
    ]
    boundary = boundary_of(objective.model)
    with closing(dataset.batches()) as batches:
        inputs = boundary.by_name(next(batches).x)
    columns = boundary.by_name(schema.inputs[None]) if None in schema.inputs else schema.inputs
    for bound in boundary.bounds(tuple((name, x.shape[1:]) for name, x in inputs.items())):
        if column in (names := columns.get(bound.input, [])):
            elements = bound.elements.reshape(-1, len(names))  # (positions, columns)
            sizes += [bound.high] if elements[:, names.index(column)].any() else []
    return min(sizes, default=0)
