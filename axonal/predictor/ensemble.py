"""Several trainings of one model as one predictor, which saves and exports like any other."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from axonal import nn
from axonal.codecs.encoding import Encoding, arrays
from axonal.core.errors import ConfigError, listing, warn
from axonal.nn.host_arrays import HostArray
from axonal.nn.layers.ensemble import Recode, StackMembers
from axonal.nn.precision import with_layers
from axonal.nn.weights import on_device
from axonal.predictor.predictor import Predictor

_FITTED = ("vocabularies", "sizes", "fills")
_SHARED = ("features", "target", "windows", "images")
_SAME = "Make the pairs with dataset.folds."


def join(members: Sequence[Predictor], spread: bool) -> Predictor:
    """A predictor whose answers are the means of those of its members."""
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
    encoding = _common([member.weights.encoding for member in members])
    weights, parts = nn.Weights({}, {}), list[Any]()
    for number, member in enumerate(members):
        name, inputs = f"member_{number}", dict[str, nn.Node](first.model.graph.inputs)
        weights |= member.weights.under(name)
        for key, table in _tables(member, encoding).items():
            layer = f"{name}_ids_{list(inputs).index(key)}"
            inputs[key] >>= Recode(table.shape[1], len(table), name=layer)
            weights |= nn.Weights({}, {layer: {"table": table.ravel()}})  # type: ignore[dict-item]
        part = member.model.as_layer(name, share=False)(inputs)  # type: ignore[arg-type]
        parts.append(part if isinstance(part, Mapping) else {None: part})
    stacked: Any = {name: StackMembers()(*(part[name] for part in parts)) for name in parts[0]}
    precision = with_layers(
        first.model.precision,
        lambda own: (f"member_{n}/{pattern}" for n in range(len(members)) for pattern in own),
    )
    model = nn.Model(stacked.get(None, stacked), precision)
    outputs = [dataclasses.replace(o, members=len(members), spread=spread) for o in first.outputs]
    return Predictor(model, on_device(weights, precision).with_encoding(encoding), outputs)


def _common(encodings: Sequence[Encoding | None]) -> Encoding | None:
    """An encoding with every member's words, and the mean of their fill values."""
    first = encodings[0]
    if all(encoding == first for encoding in encodings):
        return first
    known = [encoding for encoding in encodings if encoding]
    if not first or len(known) < len(encodings):
        raise ConfigError(f"only some of the folds come from a table.\n{_SAME}")
    labels = first["labels"]
    for other in known:
        same = all(other.get(key) == first.get(key) for key in _SHARED)
        if not same or any(set(other[key]) != set(first[key]) for key in _FITTED):
            raise ConfigError(f"the folds were read with different columns or options.\n{_SAME}")
        if any(other["vocabularies"][name] != first["vocabularies"][name] for name in labels):
            raise ConfigError(f"the folds have different classes.\n{_SAME}")
    words = {
        name: own if name in labels else sorted({w for e in known for w in e["vocabularies"][name]})
        for name, own in first["vocabularies"].items()
    }
    group = (first["windows"] or {}).get("group")
    if new := {
        w for e in known for w in {*words.get(group, ())} - {*e["vocabularies"].get(group, ())}
    }:
        warn(
            f"Some members were trained without the {group!r} {listing(map(repr, sorted(new)))}, "
            "so their part of its answers may be far off.\nFor those, train on all the windows."
        )
    fills = {
        name: None if fill is None else float(np.mean([e["fills"][name] for e in known]))
        for name, fill in first["fills"].items()
    }
    sizes = {name: len(own) + (name not in labels) for name, own in words.items()}
    return Encoding({**first, "vocabularies": words, "sizes": sizes, "fills": fills})


def _tables(member: Predictor, common: Encoding | None) -> dict[str, HostArray]:
    """For each input whose ids differ, a row per column: the member's id for each common one."""
    own = member.weights.encoding
    if not (own and common):
        return {}
    tables, inputs = {}, member.model.graph.inputs
    for name, columns in arrays(common["features"]).items():
        theirs, ours = ([e["vocabularies"].get(c) for c in columns] for e in (own, common))
        key = name if name in inputs else next(iter(inputs))
        if theirs == ours:
            continue
        tables[key] = table = np.zeros((len(columns), max(map(common.size, columns))), np.int32)
        for row, column, known, words in zip(table, columns, theirs, ours, strict=True):
            first = int(column not in common["labels"])
            ids = {word: i for i, word in enumerate(known, first)}
            row[first : first + len(words)] = [ids.get(word, 0) for word in words]
    return tables
