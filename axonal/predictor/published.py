"""A published model with the meaning of its output, as `transformers`' pipelines read it."""

from axonal import nn
from axonal.codecs.encoding import schema_of
from axonal.codecs.number import NumberCodec
from axonal.codecs.schema import SCORE, Schema
from axonal.core.errors import ConfigError
from axonal.nn.published import sentences
from axonal.nn.saving.container import FilePath
from axonal.predictor.outputs import Output


def load(
    name_or_folder: FilePath, precision: str | nn.Precision, task: str | None, revision: str | None
) -> tuple[nn.Model, nn.Weights, list[Output]]:
    """See `Predictor.pretrained`."""
    if task is None and sentences.makes_embeddings(name_or_folder, revision):
        task = "embedding"
    model, weights = nn.pretrained(name_or_folder, precision, task=task, revision=revision)
    schema = schema_of(weights.encoding) or Schema()
    (node,) = model.graph.outputs.values()
    if schema.text and schema.text.task in ("states", "masked_ids"):
        raise ConfigError(
            f"{name_or_folder} has no head that answers for a text.\nTrain one with "
            "nn.pretrained(..., classes=n), or pass task='embedding' for the mean of its states."
        )
    if not (schema.text or (schema.images and len(node.shape) == 2)):
        raise ConfigError(
            f"{name_or_folder} is not an image classifier that says how to resize its images.\n"
            "Open it with nn.pretrained, and use model.predict or train a head."
        )
    return model, weights, [_meaning(schema)]


def _meaning(schema: Schema) -> Output:
    if schema.text and schema.text.task not in ("classification", "tagging"):
        return Output(None, "raw")
    columns = schema.target_of(None)
    if not columns or schema.categories:
        return Output(None, "classes", "logits")
    if schema.codec(columns[0]) != NumberCodec("bool"):
        return Output(None, "values")
    return Output(None, "values" if schema.target == SCORE else "binary", "logits")
