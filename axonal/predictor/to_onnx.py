"""A predictor as ONNX: from the raw columns, through the model, to labels and probabilities."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal import nn
from axonal.codecs.category import NO_VALUE
from axonal.codecs.column import TracedEncoder
from axonal.codecs.date import CALENDAR, calendar_features
from axonal.codecs.image import look_scaled
from axonal.codecs.schema import Schema
from axonal.codecs.text import TextCodec
from axonal.codecs.window import NEVER_NEGATIVE, OBSERVED
from axonal.core.errors import ConfigError
from axonal.nn.execution import fit_scalers
from axonal.nn.model import boundary_of
from axonal.nn.saving import container
from axonal.nn.saving.onnx.builder import Value
from axonal.nn.saving.onnx.file import Export
from axonal.predictor.answers import Answer, Labels
from axonal.predictor.outputs import DECISIONS

_ML, _RUNTIME = "ai.onnx.ml", "com.microsoft"
_TEXT = np.dtype(object)


def export(
    path: container.FilePath,
    model: nn.Model,
    weights: nn.Weights,
    schema: Schema | None,
    answers: Sequence[Answer],
    sizes: Mapping[str, Any],
) -> None:
    """See `Predictor.export`. ONNX cannot raise, so a row that lacks a value gets no answer."""
    if Path(container.check_path(path)).suffix.lower() != ".onnx":
        raise ConfigError(f"a predictor is exported as ONNX, so name the file .onnx, not {path}.")
    images = schema.images if schema else None
    if images:  # The model has learnt one size, even if it can take any.
        axes = next(iter(model.graph.inputs.values())).shape[1:3]
        fixed = zip(axes, images.size, strict=False)
        sizes = {axis: size for axis, size in fixed if isinstance(axis, str)} | dict(sizes)
    graph = Export(model, weights, sizes)
    with jax.enable_x64(True):
        reader = _Columns(graph, schema) if schema and not images else None
        inputs = reader.inputs() if reader else {n: graph.model_input(n) for n in graph.specs}
        lacks = reader.lacks if reader else []
        lacks += [graph.call(look_scaled, next(iter(inputs.values())))] if images else []
    outputs, labels = graph.apply(inputs), dict[str, Labels | None]()

    def to_columns(outputs: Any, lacks: list[Array]) -> list[Array]:
        columns = []
        for answer in answers:
            y = outputs if answer.output.name is None else outputs[answer.output.name]
            # A class that is ruled out has a logit of -inf.
            is_finite = jnp.isfinite(y) | ((y < 0) & (answer.output.kind in DECISIONS))
            bad = functools.reduce(jnp.logical_or, lacks, _by_row(~is_finite))
            for name, values, classes in answer.columns(y, jnp):
                if name in labels:
                    raise ConfigError(f"two answers would be named {name!r}. Rename a target.")
                labels[name] = classes
                null = np.nan if values.dtype.kind == "f" else -1
                columns.append(jnp.where(bad.reshape(-1, *[1] * (values.ndim - 1)), null, values))
        return columns

    with graph.model.precision.scope():
        columns = graph.call(to_columns, outputs, lacks)
    for (name, classes), values in zip(labels.items(), columns, strict=True):
        graph.output(
            graph.free_name(name), values if classes is None else _decoded(graph, values, classes)
        )
    graph.write(path)


def write_tokenizer(path: container.FilePath, text: TextCodec) -> None:
    """Write beside an exported model the tokenizer that makes its inputs, if it has one."""
    if text.tokenizer:
        with container.writing(Path(path).with_suffix(".tokenizer.json")) as temporary:
            temporary.write_text(text.tokenizer.standalone(text.max_length), "utf-8")


class _Columns:
    """Adds an input for each column, and the nodes that make the model's inputs of them.

    Attributes:
        lacks: For each column, the rows to which it leaves no answer.
    """

    def __init__(self, graph: Export, schema: Schema) -> None:
        self._graph, self._schema = graph, schema
        self._group_columns = set(fit_scalers.group_columns(graph.model.graph, schema).values())
        self._made: dict[str, Value] = {}
        self._numbers: dict[str, Value] = {}
        self.lacks: list[Value] = []

    def inputs(self) -> dict[str, Value]:
        """The model's inputs by name."""
        graph, windows, columns = self._graph, self._schema.windows, self._schema.inputs
        named = {name: names for name, names in columns.items() if name is not None}
        if None in columns:
            named = boundary_of(graph.model).by_name(columns[None])
        inputs = {name: self._input(name, names) for name, names in named.items()}
        if windows and (parts := windows.calendar):
            spec = graph.specs[CALENDAR]
            shape = (spec.shape[0], *windows.time_axis(CALENDAR, columns))
            seconds = graph.input(f"{windows.time}_seconds", shape, np.int64, ["batch"])
            inputs[CALENDAR] = graph.call(
                lambda s: calendar_features(s, parts, jnp).astype(spec.dtype), seconds
            )
        if windows and windows.padded:
            target = self._numbers[self._schema.target_of(None)[0]]
            inputs[OBSERVED] = graph.call(jnp.isfinite, target)
            inputs[NEVER_NEGATIVE] = graph.model_input(NEVER_NEGATIVE)
            self.lacks.append(graph.call(lambda observed: ~observed.any(1), inputs[OBSERVED]))
        return inputs

    def _input(self, name: str, columns: list[str]) -> Value:
        spec, windows = self._graph.specs[name], self._schema.windows
        steps = windows.time_axis(name, self._schema.inputs) if windows else ()
        prefix = "future_" if windows and name in windows.future else ""
        values = [self._column(prefix, column, (spec.shape[0], *steps)) for column in columns]

        def joined(values: list[Array]) -> Array:
            wide = [v if v.ndim > 1 + len(steps) else v[..., None] for v in values]
            whole = jnp.concatenate(wide, -1).astype(spec.dtype)
            return whole[..., 0] if whole.ndim > len(spec.shape) else whole

        value: Value = self._graph.call(joined, values)
        return value

    def _column(self, prefix: str, column: str, shape: tuple[Any, ...]) -> Value:
        name, codec = prefix + column, self._schema.codec(column)
        shape = (*shape, *codec.cell_shape)
        if name in self._made and self._made[name].shape == shape:
            return self._made[name]
        windows = self._schema.windows
        carries = bool(windows and column in windows.carried and not prefix)
        carries &= len(shape) > 1 + len(codec.cell_shape)
        label = f"{name}_static" if name in self._made else name
        onnx_input = _ColumnInput(self._graph, label, shape, carries, self._numbers)
        self._made[name], lacks = codec.export(onnx_input, self._schema.missing_values)
        self.lacks.append(lacks)
        if column in self._group_columns:
            self.lacks.append(self._graph.call(lambda ids: _by_row(ids == 0), self._made[name]))
        return self._made[name]


class _ColumnInput(NamedTuple):
    """One column's input, as its codec adds it. See `OnnxInput`.

    Attributes:
        raw_numbers: Gets each input of numbers by its name, before its gaps are filled.
    """

    graph: Export
    name: str
    shape: tuple[Any, ...]
    carries: bool
    raw_numbers: dict[str, Value]

    def numbers(self, encode: TracedEncoder) -> Any:
        raw = self.graph.input(self.name, self.shape, np.float64, ["batch"])
        self.raw_numbers[self.name] = raw
        return self._encoded(encode, self.graph.call(_carried, raw) if self.carries else raw)

    def strings(
        self, encode: TracedEncoder, ids: Mapping[str, int], pattern: str, default: int, other: int
    ) -> Any:
        words = self.graph.input(self.name, self.shape, _TEXT, ["batch"])
        table = {"keys_strings": list(ids), "values_int64s": list(ids.values())}
        op, absent = self.graph.op, np.int64(np.iinfo(np.int32).min)
        coded = op("LabelEncoder", words, domain=_ML, default_int64=int(absent), **table)
        matches = op("RegexFullMatch", words, pattern=pattern)
        unknown = op("Where", matches, np.array(default, np.int64), np.array(other, np.int64))
        coded = op("Where", op("Equal", coded, np.array(absent)), unknown, coded)
        return self._encoded(encode, Value(coded, self.shape, np.dtype(np.int64)))

    def word_hashes(
        self, encode: TracedEncoder, pattern: str, length: int, missing_values: Sequence[str]
    ) -> Any:
        """Standard ONNX cannot hash text, so this takes two of ONNX Runtime's own operators."""
        op, texts = self.graph.op, self.graph.input(self.name, self.shape, _TEXT, ["batch"])
        # A hash is cleared for a missing value, and negated for what may be one.
        signs = dict.fromkeys(NO_VALUE, -1) | dict.fromkeys(missing_values, 0)
        table = {"keys_strings": list(signs), "values_int64s": list(signs.values())}
        sign = op("LabelEncoder", texts, domain=_ML, default_int64=1, **table)
        lower = op("StringNormalizer", texts, case_change_action="LOWER", locale="C.UTF-8")
        splitting = {"mark": 0, "mincharnum": 1, "pad_value": "", "tokenexp": pattern}
        words = op("Tokenizer", lower, domain=_RUNTIME, **splitting)
        hashes = self.graph.cast(op("MurmurHash3", words, domain=_RUNTIME, positive=1), np.int64)
        padded = op("Pad", hashes, np.array([0, 0, 0, length], np.int64))
        first = op("Slice", padded, *(np.array([n], np.int64) for n in (0, length, 1)))
        kept = op("Mul", first, op("Unsqueeze", sign, np.array([1], np.int64)))
        return self._encoded(encode, Value(kept, (*self.shape, length), np.dtype(np.int64)))

    def _encoded(self, encode: TracedEncoder, raw: Value) -> Any:
        def with_rows(x: Array) -> tuple[Array, Array]:
            values, is_missing = encode(x)
            return values, _by_row(is_missing)

        return self.graph.call(with_rows, raw)


def _carried(x: Array) -> Array:
    """Windows `(batch, length, ...)` in which a missing number is the last, or else the first."""
    is_known, length = jnp.isfinite(x), x.shape[1]
    for order in (slice(None), slice(None, None, -1)):
        x, is_known = x[:, order], is_known[:, order]
        for power in range((length - 1).bit_length()):  # Each pass reaches twice as far back.
            back = np.maximum(np.arange(length) - 2**power, 0)
            x, is_known = jnp.where(is_known, x, x[:, back]), is_known | is_known[:, back]
        x, is_known = x[:, order], is_known[:, order]
    return x


def _by_row(flags: Array) -> Array:
    return flags.any(tuple(range(1, flags.ndim)))


def _decoded(graph: Export, ids: Value, labels: Labels) -> Value:
    """Labels of text as strings, and any others as whole numbers."""
    numbers = ids._replace(name=graph.cast(ids, np.int64), dtype=np.dtype(np.int64))
    if list(labels) == list(range(len(labels))):
        return numbers
    if not isinstance(labels[0], str):
        by_id = {"keys_int64s": list(range(len(labels))), "values_int64s": list(labels)}
        none = -1 if -1 not in labels else np.iinfo(np.int64).min
        return numbers._replace(
            name=graph.op("LabelEncoder", numbers, domain=_ML, default_int64=none, **by_id)
        )
    table = {"keys_int64s": list(range(len(labels))), "values_strings": list(labels)}
    words = graph.op("LabelEncoder", numbers, domain=_ML, default_string="", **table)
    return Value(words, ids.shape, _TEXT)
