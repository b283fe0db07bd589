"""What the outputs of a published head stand for, as transformers' pipelines read them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from axonal.codecs.number import NumberCodec
from axonal.codecs.schema import SCORE, Schema, distinct
from axonal.nn.published.config import Config

_SINGLE, _MULTIPLE = "single_label_classification", "multi_label_classification"
_COLUMN_TYPES = {_SINGLE: None, _MULTIPLE: "bool", "regression": "number"}


def with_published_targets(schema: Schema, config: Config, outputs: int) -> Schema:
    """The schema with one target of classes, or with a yes or no, or a number, for each output."""
    labels, unnamed = _labels(config, outputs), [f"LABEL_{number}" for number in range(outputs)]
    column_type = config.choice("problem_type", _SINGLE, _COLUMN_TYPES)
    if column_type is None and outputs > 1:
        return schema.with_classes(labels or unnamed) if labels or schema.text else schema
    if schema.text and (labels or unnamed) == ["LABEL_0"]:  # As a reranker has.
        target = dataclasses.replace(schema, target=SCORE)
        return target.with_codecs({SCORE: NumberCodec(column_type or "bool")})
    columns = distinct(labels or unnamed)
    codecs = dict.fromkeys(columns, NumberCodec(column_type or "bool"))
    return dataclasses.replace(schema, target=columns).with_codecs(codecs)


def _labels(config: Config, outputs: int) -> list[str] | None:
    """The name of each output, if all have one. They are published by number, or as a list."""
    named: Any = config.raw("id2label") or config.raw("label_names") or []
    if isinstance(named, Mapping):
        named = [named.get(str(number)) for number in range(outputs)]
    complete = isinstance(named, list) and len(named) == outputs
    return named if complete and all(isinstance(label, str) for label in named) else None
