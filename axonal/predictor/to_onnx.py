"""A predictor as ONNX: from the raw columns, through the model, to labels and probabilities."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal import nn
from axonal.codecs.encoding import CALENDAR, Encoding
from axonal.core.errors import ConfigError
from axonal.data.series import seasons
from axonal.nn.saving import container
from axonal.nn.saving.onnx.builder import Value
from axonal.nn.saving.onnx.file import Export
from axonal.predictor.answers import Answer, Labels

_ML, _TEXT = "ai.onnx.ml", np.dtype(object)


def export(
    path: container.FilePath,
    model: nn.Model,
    weights: nn.Weights,
    encoding: Encoding | None,
    answers: Sequence[Answer],
    sizes: Mapping[str, Any],
) -> None:
    """See `Predictor.export`. ONNX cannot raise, so a row that lacks a value gets no answer."""
    if Path(container.check_path(path)).suffix.lower() != ".onnx":
        raise ConfigError(f"a predictor is exported as ONNX, so name the file .onnx, not {path}.")
    graph = Export(model, weights, sizes)
    with jax.enable_x64(True):
        reader = _Columns(graph, encoding) if encoding else None
        inputs = reader.inputs() if reader else {n: graph.model_input(n) for n in graph.specs}
    outputs, labels = graph.apply(inputs), dict[str, Labels | None]()

    def answer(outputs: Any, lacks: list[Array]) -> list[Array]:
        columns = []
        for each in answers:
            y = outputs if each.output.name is None else outputs[each.output.name]
            bad = functools.reduce(jnp.logical_or, lacks, _by_row(y != y))
            for name, values, own in each.columns(y, jnp):
                if name in labels:
                    raise ConfigError(f"two answers would be named {name!r}. Rename a target.")
                labels[name], spoilt = own, np.nan if values.dtype.kind == "f" else -1
                columns.append(jnp.where(bad.reshape(-1, *[1] * (values.ndim - 1)), spoilt, values))
        return columns

    with graph.model.precision.scope():
        columns = graph.call(answer, outputs, reader.lacks if reader else [])
    for (name, own), values in zip(labels.items(), columns, strict=True):
        graph.output(graph.free_name(name), values if own is None else _decoded(graph, values, own))
    graph.write(path)


class _Columns:
    """Adds an input for each column, and the nodes that make the model's inputs of them.

    Attributes:
        lacks: For each column, which rows lack a value that is not filled.
    """

    def __init__(self, graph: Export, encoding: Encoding) -> None:
        self._graph, self._encoding = graph, encoding
        self._form: Mapping[str, Any] = encoding["windows"] or {}
        self._made: dict[str, Value] = {}
        self.lacks: list[Value] = []

    def inputs(self) -> dict[str, Value]:
        """The model's inputs by name."""
        graph, form, features = self._graph, self._form, self._encoding["features"]
        named = (
            graph.model.boundary.by_name(features) if isinstance(features, str | list) else features
        )
        inputs = {name: self._input(name, names) for name, names in named.items()}
        if parts := form.get("calendar"):
            spec = graph.specs[CALENDAR]
            shape = (spec.shape[0], *self._steps(CALENDAR))
            seconds = graph.input(f"{form['time']}_seconds", shape, np.int64, ["batch"])
            waves = graph.call(
                lambda s: seasons.features(s, parts, jnp).astype(spec.dtype), seconds
            )
            inputs[CALENDAR] = waves
        return inputs

    def _steps(self, name: str) -> tuple[int, ...]:
        """The axis of time that an input's columns have, if any."""
        form, features = self._form, self._encoding["features"]
        if name in form.get("future", ()) or (name == CALENDAR and form.get("calendar")):
            return tuple(np.shape(form["horizon"]))
        names = features.get(name) if isinstance(features, Mapping) else None
        once = name in form.get("static", ()) or (
            names and names in (form.get("group"), [form.get("group")])
        )
        return (form["length"],) if form and not once else ()

    def _input(self, name: str, names: str | list[str]) -> Value:
        spec, steps = self._graph.specs[name], self._steps(name)
        prefix = "future_" * (name in self._form.get("future", ()))
        listed = [names] if isinstance(names, str) else names
        columns = [self._column(prefix, column, (spec.shape[0], *steps)) for column in listed]

        def joined(columns: list[Array]) -> Array:
            wide = [c if c.ndim > 1 + len(steps) else c[..., None] for c in columns]
            whole = jnp.concatenate(wide, -1).astype(spec.dtype)
            return whole[..., 0] if whole.ndim > len(spec.shape) else whole

        value: Value = self._graph.call(joined, columns)
        return value

    def _column(self, prefix: str, column: str, shape: tuple[Any, ...]) -> Value:
        graph, encoding, name = self._graph, self._encoding, prefix + column
        facts, words = encoding.column(column), encoding["vocabularies"].get(column)
        shape = (*shape, facts["width"]) if "width" in facts else shape
        if name in self._made and self._made[name].shape == shape:
            return self._made[name]
        filled, fill = column in encoding["fills"], encoding["fills"].get(column) or 0
        raw = graph.input(
            name + "_static" * (name in self._made),
            shape,
            _TEXT if words is not None else np.float64,
            ["batch"],
        )
        if words is not None:
            first = column not in encoding["labels"]
            ids = dict.fromkeys(["", *encoding["missing_values"]], -1)
            ids |= {word: i for i, word in enumerate(words, first)}
            table = {"keys_strings": list(ids), "values_int64s": list(ids.values())}
            coded = graph.op("LabelEncoder", raw, domain=_ML, default_int64=first - 1, **table)
            raw = Value(coded, shape, np.dtype(np.int64))

        def read(x: Array) -> tuple[Array, Array]:
            absent = x < 0 if words is not None else ~jnp.isfinite(x)
            x = x.astype(np.float32).astype(x.dtype) if facts.get("dtype") == "float32" else x
            return jnp.where(absent, fill, x), _by_row(absent)

        value, lacks = graph.call(read, raw)
        self.lacks += [] if filled else [lacks]
        self._made[name] = value
        return self._made[name]


def _by_row(flags: Array) -> Array:
    return flags.any(tuple(range(1, flags.ndim)))


def _decoded(graph: Export, ids: Value, labels: Labels) -> Value:
    """Labels of text as strings, and any others as whole numbers."""
    numbers = ids._replace(name=graph.cast(ids, np.int64), dtype=np.dtype(np.int64))
    if not isinstance(labels[0], str):
        return numbers
    table = {"keys_int64s": list(range(len(labels))), "values_strings": list(labels)}
    words = graph.op("LabelEncoder", numbers, domain=_ML, default_string="", **table)
    return Value(words, ids.shape, _TEXT)
