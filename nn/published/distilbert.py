"""DistilBERT."""

from axonal.nn.layers.activations import ReLU
from axonal.nn.layers.linear import Embedding
from axonal.nn.layers.positions import LearnedPositions
from axonal.nn.layers.shape import Select
from axonal.nn.layers.transformer import TransformerBlock
from axonal.nn.published import encoder
from axonal.nn.published.family import Blueprint, FamilyRequest, Names, in_blocks, with_dropout

_TASKS = encoder.tasks("DistilBert")
_BLOCK = {
    "attention.q_lin": "attention.query",
    "attention.k_lin": "attention.key",
    "attention.v_lin": "attention.value",
    "attention.out_lin": "attention.output",
    "sa_layer_norm": "attention_norm",
    "ffn.lin1": "mlp_in",
    "ffn.lin2": "mlp_out",
    "output_layer_norm": "mlp_norm",
}
_BODY: Names = {**encoder.EMBEDDINGS, **in_blocks("transformer.layer", _BLOCK)}
_MASKED_LM: Names = {
    "vocab_transform": "transform",
    "vocab_layer_norm": "transform_norm",
    "vocab_projector.bias": "output_bias.bias",
    "vocab_projector.weight": "head.weight",
}
_OTHER_TASKS: Names = {r"vocab_\w+|(pre_)?classifier": ()}


def build(request: FamilyRequest) -> Blueprint:
    task = request.task(_TASKS)
    body = _encoder(request)
    x, names = body.states(), dict(_BODY)
    class_rate = request.config.get("seq_classif_dropout", 0.2)
    if task == "tagging":
        x = with_dropout(x, body.dropout, "head_dropout") >> request.head()
        names["classifier"] = "head"
    elif task == "classification":
        x >>= Select(0, "time", name="first")
        x >>= body.two_layer_head(ReLU(name="activation"), class_rate)
        names |= {"pre_classifier": "head.hidden", "classifier": "head.output"}
    elif task == "masked_ids" and request.has_tensor("vocab_transform"):
        x = body.masked_lm_head(x, request.activation("activation", "gelu", "transform_activation"))
        names |= _MASKED_LM
    return Blueprint(x, {**names, **_OTHER_TASKS}, task, _TASKS, "distilbert.")


def _encoder(request: FamilyRequest) -> encoder.Encoder:
    config = request.config
    config.require(tie_word_embeddings=True)
    # Sinusoidal positions are stored as a table too.
    config.ignore("qa_dropout sinusoidal_pos_embds tie_weights_")
    rate = config.get("dropout", 0.1)
    block = TransformerBlock(
        config.get("n_heads", 12),
        config.get("hidden_dim", 3072),
        norm_first=False,
        activation=request.activation("activation", "gelu"),
        epsilon=1e-12,
        attention_dropout=config.get("attention_dropout", 0.1),
        mlp_dropout=rate,
    )
    return encoder.Encoder(
        request,
        Embedding(config.get("vocab_size", 30522), config.get("dim", 768), name="embedding"),
        LearnedPositions(config.get("max_position_embeddings", 512), name="positions"),
        block,
        config.get("n_layers", 6),
        rate,
    )
