"""The encoding that a run ends with: its data's, and what its first weights knew besides."""

from collections.abc import Sequence
from dataclasses import replace

from axonal.codecs.encoding import Encoding, schema_of
from axonal.codecs.schema import Schema
from axonal.predictor.outputs import Output

_PROBLEM_TYPES = {
    "classes": "single_label_classification",
    "binary": "multi_label_classification",
    "values": "regression",
}


def of_model_alone(encoding: Encoding | None) -> Encoding | None:
    """What holds whatever data a new run trains on: a model's tokenizer, and its source."""
    schema = schema_of(encoding) or Schema()
    kept = Schema(text=schema.text, published=schema.published)
    return Encoding(kept) if kept.text or kept.published else None


def after_training(
    data: Encoding | None, earlier: Encoding | None, outputs: Sequence[Output]
) -> Encoding | None:
    """The data's encoding, or else the earlier one. A pretrained model keeps its source."""
    schema, before = schema_of(data or earlier), schema_of(earlier)
    if not (schema and before and before.published):
        return data or earlier
    problem_type = _PROBLEM_TYPES.get(outputs[0].kind) if outputs else None
    return Encoding(replace(schema, published=replace(before.published, problem_type=problem_type)))
