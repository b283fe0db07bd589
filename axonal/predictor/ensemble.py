"""Several trainings of one model as one predictor, which saves and exports like any other."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from axonal import nn
from axonal.codecs.encoding import as_encoding, schema_of
from axonal.codecs.schema import Schema
from axonal.core.errors import ConfigError, listing, warn
from axonal.nn.execution import fit_scalers
from axonal.nn.host_arrays import HostArray
from axonal.nn.layers.ensemble import Recode, StackMembers
from axonal.nn.precision import with_layers
from axonal.nn.weights import on_device
from axonal.predictor.predictor import Predictor

_USE_FOLDS = "Make the pairs with dataset.folds."


def join(members: Sequence[Predictor], spread: bool) -> Predictor:
    """A predictor whose answers are the means of those of its members."""
    members = _with_every_group(members)
    first = members[0]
    if len(members) == 1:
        if spread:
            raise ConfigError("one member has no spread. Train with several folds or seeds.")
        return first
    if any(node.dtype is not None for node in first.model.graph.outputs.values()):
        raise ConfigError(
            "this model has an output of whole numbers, whose mean would mean nothing.\n"
            "Leave that output out of the model, or take one member's run.predictor()."
        )
    schema = _merged_schema([schema_of(member.weights.encoding) for member in members])
    weights, parts = nn.Weights({}, {}), list[Any]()
    for number, member in enumerate(members):
        name, inputs = f"member_{number}", dict[str, nn.Node](first.model.graph.inputs)
        weights |= fit_scalers.with_fills(first.model.graph, member.weights, schema).under(name)
        for key, table in _id_tables(member, schema).items():
            layer = f"{name}_ids_{list(inputs).index(key)}"
            inputs[key] >>= Recode(table.shape[1], len(table), name=layer)
            weights |= nn.Weights({}, {layer: {"table": table.ravel()}})  # type: ignore[dict-item]
        part = member.model.as_layer(name, share=False)(inputs)  # type: ignore[arg-type]
        parts.append(part if isinstance(part, Mapping) else {None: part})
    stacked: Any = {name: StackMembers()(*(part[name] for part in parts)) for name in parts[0]}
    precision = with_layers(
        first.model.precision,
        lambda patterns: (f"member_{n}/{p}" for n in range(len(members)) for p in patterns),
    )
    model = nn.Model(stacked.get(None, stacked), precision)
    outputs = [dataclasses.replace(o, members=len(members), spread=spread) for o in first.outputs]
    return Predictor(
        model, on_device(weights, precision).with_encoding(as_encoding(schema)), outputs
    )


def _with_every_group(members: Sequence[Predictor]) -> Sequence[Predictor]:
    """The members less those that never saw a group, and so would spoil the mean of its answers."""
    seen = [_groups(member) for member in members]
    if not (lacking := sorted(set.union(*seen) - set.intersection(*seen))):
        return members
    kept = [member for member, groups in zip(members, seen, strict=True) if groups >= {*lacking}]
    problem = f"were trained without the groups {listing(repr(group) for _, group in lacking)}"
    if not kept:
        raise ConfigError(
            f"all members {problem}, or some of them.\nTrain the setting on all the rows."
        )
    warn(f"{len(members) - len(kept)} of {len(members)} members {problem}, and were left out.")
    return kept


def _groups(member: Predictor) -> set[tuple[str, str]]:
    """Each series or group of statistics that a member knows, with its column."""
    if (schema := schema_of(member.weights.encoding)) is None:
        return set()
    columns = {*fit_scalers.group_columns(member.model.graph, schema).values()}
    columns |= {schema.windows.group} if schema.windows and schema.windows.group else set()
    categories = schema.categories.items()
    return {(name, word) for name, codec in categories if name in columns for word in codec.words}


def _merged_schema(schemas: Sequence[Schema | None]) -> Schema | None:
    """A schema with every member's words, and the mean of their fill values."""
    if all(schema == schemas[0] for schema in schemas):
        return schemas[0]
    if not all(schemas):
        raise ConfigError(f"only some of the folds come from a table.\n{_USE_FOLDS}")
    first, *others = filter(None, schemas)
    for other in others:
        if _unfitted(other) != _unfitted(first):
            raise ConfigError(
                f"the folds were read with different columns or options.\n{_USE_FOLDS}"
            )
        if any(
            c.is_label and c.words != other.categories[n].words for n, c in first.categories.items()
        ):
            raise ConfigError(f"the folds have different classes.\n{_USE_FOLDS}")
    common = first.with_codecs(
        {
            name: c.merged([other.codec(name) for other in others])
            for name, c in first.codecs.items()
        }
    )
    return common


def _unfitted(schema: Schema) -> object:
    """What must be the same for every fold."""
    columns = schema.features, schema.target, set(schema.categories), schema.filled_columns
    return columns, schema.windows, schema.images, schema.mapped


def _id_tables(member: Predictor, common: Schema | None) -> dict[str, HostArray]:
    """For each input whose ids differ, `(columns, merged ids)`: the member's id for each."""
    schema = schema_of(member.weights.encoding)
    if not (schema and common):
        return {}
    tables, inputs = {}, member.model.graph.inputs
    for name, columns in common.inputs.items():
        pairs = [
            (schema.categories[c], common.categories[c]) for c in columns if c in common.categories
        ]
        if any(codec.words != merged.words for codec, merged in pairs):
            width = max(merged.size for _, merged in pairs)
            rows = [
                np.pad(codec.table_from(merged), (0, width - merged.size))
                for codec, merged in pairs
            ]
            tables[name if name in inputs else next(iter(inputs))] = np.stack(rows)
    return tables
