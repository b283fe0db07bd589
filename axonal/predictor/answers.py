"""From a model's outputs to named columns. One definition serves NumPy and a traced export."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from axonal.codecs.number import NumberCodec
from axonal.codecs.schema import SCORE, Schema
from axonal.core.errors import ConfigError, listing
from axonal.nn.node import Shape
from axonal.predictor.outputs import DECISIONS, Output

Labels = Sequence[str] | Sequence[int] | Sequence[bool]
_BY_TASK: Mapping[object, str] = {"embedding": "embedding", "similarity": SCORE}


class AnswerColumn(NamedTuple):
    """An answer for each row. With `labels`, the values are positions among those."""

    name: str
    values: Any
    labels: Labels | None = None


class _AnswerTarget(NamedTuple):
    """A target's name, its place on the output's axis of targets if any, and its classes."""

    name: str
    place: int | slice | None
    labels: Labels = ()


@dataclass(frozen=True)
class Answer:
    """How one output becomes columns.

    Attributes:
        stepped: Whether the output is `(batch, horizons, ...)`.
        last_step: Whether it is `(batch, length, ...)`, where only the last row is a forecast.
    """

    output: Output
    targets: tuple[_AnswerTarget, ...]
    stepped: bool
    last_step: bool

    def columns(self, y: Any, xp: ModuleType = np) -> Iterator[AnswerColumn]:
        """The columns for `y: (batch, [members], ..., [targets], [classes or quantiles])`."""
        kind = self.output.kind
        # An ensemble's members pass as rows, until `_pooled` joins their answers.
        y = y.reshape(y.shape[0] * y.shape[1], *y.shape[2:]) if self.output.members else y
        y = y[:, -1] if self.last_step else y
        y = y if self.output.has_own_axis else y[..., None]
        if self.targets[0].place is not None and y.shape[-2] == 1:
            y = y[..., 0, :]
        for target in self.targets:
            values = y if target.place is None else y[..., target.place, :]
            while values.ndim > 2 + self.stepped and values.shape[-2] == 1:
                values = values[..., 0, :]
            if kind in DECISIONS:
                yield from self._classes(target, values, xp)
            elif kind == "quantiles":
                yield from self._quantiles(target.name, values, xp)
            else:
                yield from self._numbers(target.name, self._plain(values[..., 0], xp), xp)

    def _plain(self, y: Any, xp: ModuleType) -> Any:
        """Values from their logarithms, or probabilities from their logits."""
        if self.output.form == "logits":
            return xp.exp(xp.minimum(y, 0)) / (1 + xp.exp(-xp.abs(y)))
        return xp.exp(y) if self.output.form == "log" else y

    def _by_member(self, y: Any) -> Any:
        members = self.output.members
        return y.reshape(y.shape[0] // members, members, *y.shape[1:])

    def _pooled(self, y: Any) -> Any:
        return self._by_member(y).mean(1) if self.output.members else y

    def _numbers(self, name: str, y: Any, xp: ModuleType) -> Iterator[AnswerColumn]:
        yield AnswerColumn(name, mean := self._pooled(y))
        if self.output.spread:
            deviations = self._by_member(y) - mean[:, None]
            variance = (deviations * deviations).sum(1) / (deviations.shape[1] - 1)
            yield AnswerColumn(f"{name}_spread", xp.sqrt(variance))

    def _classes(self, target: _AnswerTarget, y: Any, xp: ModuleType) -> Iterator[AnswerColumn]:
        form, labels = self.output.form, target.labels
        if self.output.kind != "classes":
            y = xp.exp(y) if form == "log" else y
            negative = {"logits": xp.zeros_like(y), "margins": -y}.get(form, 1 - y)
            y = xp.concatenate([negative, y], -1)
            form = "plain" if form == "log" else form
        y = y[..., : len(labels)]  # Units beyond the vocabulary stand for nothing.
        scores = y
        if form in ("logits", "log"):
            y = xp.exp(y - y.max(-1, keepdims=True))
        y = y if form == "margins" else y / y.sum(-1, keepdims=True)
        scores = self._pooled(y) if self.output.members else scores
        yield AnswerColumn(target.name, scores.argmax(-1), labels)
        for i, label in enumerate(labels):
            word = str(label).lower() if isinstance(label, bool) else label
            name = f"{target.name}_{word}{'_score' * (form == 'margins')}"
            yield from self._numbers(name, y[..., i], xp)

    def _quantiles(self, name: str, y: Any, xp: ModuleType) -> Iterator[AnswerColumn]:
        # Sorting keeps quantiles from crossing, and never makes their loss worse.
        y = xp.sort(y, axis=-1)
        levels = sorted(np.atleast_1d(self.output.levels).tolist())
        if 0.5 in levels:
            yield from self._numbers(name, y[..., levels.index(0.5)], xp)
        for i, level in enumerate(levels):
            yield from self._numbers(quantile_name(name, level), y[..., i], xp)


def quantile_name(target: str, level: float) -> str:
    return f"{target}_q{100 * level:g}"


def planned(
    outputs: Sequence[Output], shapes: Mapping[str | None, Shape], schema: Schema
) -> tuple[Answer, ...]:
    """An answer for each output, named after the schema's targets."""
    if [output.name for output in outputs] != list(shapes):
        raise ConfigError(
            f"the model has the outputs {listing(shapes)}, but the meanings are those of "
            f"{listing(output.name for output in outputs)}.\nTake both from one predictor."
        )
    columns = {} if schema.text and schema.text.task == "embedding" else schema.targets
    trained = [output.name for output in outputs if output.kind != "raw"]
    if len(columns) == len(trained) == 1:
        columns = dict(zip(trained, columns.values(), strict=True))
    answers = [_answer(o, shapes[o.name], columns.get(o.name, []), schema) for o in outputs]
    uses = Counter(target.name for answer in answers for target in answer.targets)
    return tuple(
        replace(a, targets=tuple(t._replace(name=f"{a.output.name}_{t.name}") for t in a.targets))
        if any(uses[target.name] > 1 for target in a.targets)
        else a
        for a in answers
    )


def _answer(output: Output, shape: Shape, columns: list[str], schema: Schema) -> Answer:
    windows, text = schema.windows, schema.categories
    default = output.name or _BY_TASK.get(schema.text and schema.text.task, "prediction")
    kind, axes = output.kind, list(shape[1:])
    if output.members and (size := axes.pop(0) if axes else None) != output.members:
        raise ConfigError(
            f"{default!r} is meant for an ensemble of {output.members}, but the model's axis of "
            f"members has the size {size}.\nTake the model and the outputs from one predictor."
        )
    class_count = axes.pop() if output.has_own_axis else 2
    last_step = bool(windows and windows.per_step) and len(axes) > 0 and kind != "raw"
    horizons = len(windows.horizon) if windows and isinstance(windows.horizon, Sequence) else None
    stepped = kind != "raw" and axes[:1] == [horizons]
    axes = axes[stepped or last_step :]
    axes = axes[:-1] if axes[1:] and axes[-1] == 1 else axes
    widths = [next(iter(schema.codec(name).cell_shape), None) for name in columns]
    total = sum(width or 1 for width in widths)

    def labels(name: str) -> Labels:
        if not isinstance(class_count, int):
            raise ConfigError(
                f"the classes of {default!r} lie on the axis {class_count!r}, whose size varies, "
                "so they have no columns.\nUse model.predict."
            )
        if name in text:
            words = text[name].words[:class_count]
            return list(map(int, words)) if text[name].numbered else words
        codec = schema.codec(name)
        are_truths = kind == "signs" or (isinstance(codec, NumberCodec) and codec.type == "bool")
        return [False, True][:class_count] if are_truths else range(class_count)

    if kind == "classes" and len(columns) > 1 and axes[-1:] != [total]:  # A column for each class.
        targets = [_AnswerTarget(default, None, columns)]
    elif len(columns) > 1 and axes[-1:] == [total] and kind != "raw":
        starts = np.cumsum([0, *(width or 1 for width in widths)]).tolist()
        targets = [
            _AnswerTarget(name, slice(start, start + width) if width else start, labels(name))
            for name, start, width in zip(columns, starts, widths, strict=False)
        ]
    else:
        name = columns[0] if len(columns) == 1 and kind != "raw" else default
        targets = [_AnswerTarget(name, None, labels(name))]
    # Unless the loss says so, only a target of quantities is taken to be what the output holds.
    dtypes = [dtype for label, dtype in schema.dtypes.items() if label[0] == "y"]
    has_target_shape = axes == [total] or (total == 1 and not axes)
    holds_target = all("float" in dtype for dtype in dtypes) and has_target_shape
    regresses_ids = kind in ("values", "quantiles") and set(columns) & set(text)
    if columns and ((kind == "unknown" and not holds_target) or regresses_ids):
        targets = [target._replace(name=f"{target.name}_output") for target in targets]
    return Answer(output, tuple(targets), stepped, last_step)
