"""BERT."""

from axonal.nn.layers.activations import Tanh
from axonal.nn.layers.arithmetic import Add
from axonal.nn.layers.linear import Bias, Dense, Embedding, TiedProjection
from axonal.nn.layers.normalization import LayerNorm
from axonal.nn.layers.positions import LearnedPositions
from axonal.nn.layers.shape import Select
from axonal.nn.layers.transformer import TransformerBlock
from axonal.nn.node import Input, Node
from axonal.nn.published.family import (
    Blueprint,
    FamilyRequest,
    Names,
    ids_input,
    with_dropout,
    without_padding,
)

_TASKS = {
    "BertModel": "states",
    "BertForMaskedLM": "ids",
    "BertForSequenceClassification": "class",
    "BertForTokenClassification": "tags",
}
_BLOCK = {
    "attention.self": "attention",
    "attention.output.dense": "attention.output",
    "attention.output.LayerNorm": "attention_norm",
    "intermediate.dense": "mlp_in",
    "output.dense": "mlp_out",
    "output.LayerNorm": "mlp_norm",
}
_BODY: Names = {
    "embeddings.word_embeddings": "embedding",
    "embeddings.token_type_embeddings": "type_embedding",
    "embeddings.position_embeddings": "positions",
    "embeddings.LayerNorm": "embedding_norm",
    "embeddings.position_ids": (),
    **{rf"encoder.layer.(\d+).{old}": rf"h\1.{new}" for old, new in _BLOCK.items()},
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
    config.require(position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    config.require(tie_word_embeddings=True)
    config.ignore(
        "directionality pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers pooler_type "
        "pooler_size_per_head sbert_ce_default_activation_function sentence_transformers"
    )
    width = config.get("hidden_size", 768)
    epsilon = config.get("layer_norm_eps", 1e-12)
    rate = config.get("hidden_dropout_prob", 0.1)
    embedding = Embedding(config.get("vocab_size", 30522), width, name="embedding")
    type_embedding = Embedding(config.get("type_vocab_size", 2), width, name="type_embedding")
    types = Input("types", (None, "time"), "int32", default=0)
    ids = ids_input()
    x = Add(name="embedding_sum")(ids >> embedding, types >> type_embedding)
    x = without_padding(request, x, ids, 0)
    x >>= LearnedPositions(config.get("max_position_embeddings", 512), name="positions")
    x = with_dropout(x >> LayerNorm(epsilon=epsilon, name="embedding_norm"), rate, "dropout")
    for number in range(config.get("num_hidden_layers", 12)):
        x >>= TransformerBlock(
            config.get("num_attention_heads", 12),
            config.get("intermediate_size", 3072),
            norm_first=False,
            dropout=rate,
            attention_dropout=config.get("attention_probs_dropout_prob", 0.1),
            activation=request.activation("hidden_act", "gelu"),
            epsilon=epsilon,
            name=f"h{number}",
        )
    head_rate = config.get("classifier_dropout", rate)
    names = dict(_BODY)
    if task != "tags" and (request.classes or task == "class"):
        x >>= Select(0, "time", name="first")
        if task == "class" or request.has_tensor(r"pooler\.dense"):
            x >>= Dense(width, name="pooler") >> Tanh(name="pooler_activation")
            names["pooler.dense"] = "pooler"
    if request.classes or task in ("class", "tags"):
        x = with_dropout(x, head_rate, "head_dropout") >> request.head()
    elif task == "ids":
        x = _masked_lm_head(request, x, embedding, epsilon)
        names |= _MASKED_LM
    return Blueprint(x, {**names, **_OTHER_TASKS}, "bert.")


def _masked_lm_head(request: FamilyRequest, x: Node, embedding: Embedding, epsilon: float) -> Node:
    x >>= Dense(embedding.features, name="transform")
    x >>= request.activation("hidden_act", "gelu", "transform_activation")
    x >>= LayerNorm(epsilon=epsilon, name="transform_norm")
    return x >> TiedProjection(embedding) >> Bias(name="output_bias")
