"""RoBERTa, and XLM-R, which differs only in its tokenizer."""

from axonal.codecs.text import Task
from axonal.nn.layers.activations import GELU, Tanh
from axonal.nn.layers.shape import Select
from axonal.nn.node import Node
from axonal.nn.published import encoder
from axonal.nn.published.family import Blueprint, FamilyRequest, Names, in_blocks, with_dropout

_TASKS = {**encoder.tasks("Roberta"), **encoder.tasks("XLMRoberta")}
_BODY: Names = {**encoder.EMBEDDINGS, **in_blocks("encoder.layer", encoder.BLOCK)}
_MASKED_LM: Names = {
    "lm_head.dense": "transform",
    "lm_head.layer_norm": "transform_norm",
    "lm_head.bias": "output_bias.bias",
    "lm_head.decoder.weight": "head.weight",
}
_HEADS: Names = {
    "classifier.dense": "head.hidden",
    "classifier.out_proj": "head.output",
    "classifier": "head",
    "lm_head|pooler": (),
}


def build(request: FamilyRequest) -> Blueprint:
    config = request.config
    task = request.task(_TASKS)
    types, padding_id = config.get("type_vocab_size", 2), config.get("pad_token_id", 1)
    body = encoder.Encoder.like_bert(request, types=types, padding_id=padding_id)
    output, heads = with_head(body, body.states(), task)
    return Blueprint(output, {**_BODY, **heads}, task, _TASKS, "roberta.")


def with_head(body: encoder.Encoder, x: Node, task: Task) -> tuple[Node, Names]:
    """The output for a task, and the names of the heads' tensors."""
    request = body.request
    rate = request.config.get("classifier_dropout", body.dropout)
    if task == "tagging":
        return with_dropout(x, rate, "head_dropout") >> request.head(), _HEADS
    if task == "classification":
        x = with_dropout(x >> Select(0, "time", name="first"), rate, "head_dropout")
        return x >> body.two_layer_head(Tanh(name="activation"), rate), _HEADS
    if task == "masked_ids" and request.has_tensor(r"lm_head\."):
        return body.masked_lm_head(x, GELU(name="transform_activation")), {**_MASKED_LM, **_HEADS}
    return x, _HEADS
