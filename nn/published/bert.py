"""BERT."""

from axonal.nn.layers.activations import Tanh
from axonal.nn.layers.linear import Dense
from axonal.nn.layers.shape import Select
from axonal.nn.published import encoder
from axonal.nn.published.family import Blueprint, FamilyRequest, Names, in_blocks, with_dropout

_TASKS = encoder.tasks("Bert")
_BODY: Names = {
    **encoder.EMBEDDINGS,
    **in_blocks("encoder.layer", encoder.BLOCK),
    "classifier": "head",
}
_MASKED_LM: Names = {
    "cls.predictions.transform.dense": "transform",
    "cls.predictions.transform.LayerNorm": "transform_norm",
    "cls.predictions.bias": "output_bias.bias",
    "cls.predictions.decoder.weight": "head.weight",
}
_OTHER_TASKS: Names = {"cls|pooler": ()}  # A file often keeps the heads that pretrained it.


def build(request: FamilyRequest) -> Blueprint:
    config = request.config
    task = request.task(_TASKS)
    config.ignore(
        "directionality pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers pooler_type "
        "pooler_size_per_head"
    )
    types = config.get("type_vocab_size", 2)
    body = encoder.Encoder.like_bert(request, types=types, padding_id=None)
    x = body.states()
    head_rate = config.get("classifier_dropout", body.dropout)
    names = dict(_BODY)
    if task == "classification":
        x >>= Select(0, "time", name="first")
    if task == "classification" and request.classes and not request.has_tensor(r"pooler\.dense"):
        x >>= body.two_layer_head(Tanh(name="activation"), head_rate)
        names |= {"pooler.dense": "head.hidden", "classifier": "head.output"}
    elif task in ("classification", "tagging"):
        if task == "classification":
            x >>= Dense(body.width, name="pooler") >> Tanh(name="pooler_activation")
            names["pooler.dense"] = "pooler"
        x = with_dropout(x, head_rate, "head_dropout") >> request.head()
    elif task == "masked_ids" and request.has_tensor(r"cls\.predictions"):
        x = body.masked_lm_head(x, request.activation("hidden_act", "gelu", "transform_activation"))
        names |= _MASKED_LM
    return Blueprint(x, {**names, **_OTHER_TASKS}, task, _TASKS, "bert.")
