"""GPT-2."""

from axonal.nn.layers.linear import Embedding
from axonal.nn.layers.normalization import LayerNorm
from axonal.nn.layers.positions import LearnedPositions
from axonal.nn.layers.transformer import TransformerBlock
from axonal.nn.published.family import (
    Architectures,
    Blueprint,
    FamilyRequest,
    Names,
    decoder_heads,
    decoder_output,
    ids_input,
    in_blocks,
    with_dropout,
)

_TASKS: Architectures = {
    "GPT2LMHeadModel": "generation",
    "GPT2Model": "states",
    "GPT2ForSequenceClassification": "classification",
}
_FUSED = "query", "key", "value"
_DENSE = {"attn.c_proj": "attention.output", "mlp.c_fc": "mlp_in", "mlp.c_proj": "mlp_out"}

# Its matrices are (in, out) already, and a tensor called `kernel` is not transposed.
_BLOCK: Names = {
    "ln_1": "attention_norm",
    "ln_2": "mlp_norm",
    "attn.c_attn.weight": tuple(f"attention.{part}.kernel" for part in _FUSED),
    "attn.c_attn": tuple(f"attention.{part}" for part in _FUSED),
    **{f"{old}.weight": f"{new}.kernel" for old, new in _DENSE.items()},
    **_DENSE,
    "attn.(masked_)?bias": (),  # The causal mask.
}
_NAMES: Names = {
    "wte": "embedding",
    "wpe": "positions",
    **in_blocks("h", _BLOCK),
    "ln_f": "norm",
}


def build(request: FamilyRequest) -> Blueprint:
    config = request.config
    task = request.task(_TASKS)
    config.require(
        scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False
    )
    # Scores are always summed in float32, and the summary is a head of a class that is refused.
    # transformers does not read the settings of special tokens.
    config.ignore(
        "n_ctx reorder_and_upcast_attn summary_type summary_use_proj summary_activation "
        "summary_proj_to_labels summary_first_dropout n_special predict_special_tokens"
    )
    width = config.get("n_embd", 768)
    epsilon = config.get("layer_norm_epsilon", 1e-5)
    embedding = Embedding(config.get("vocab_size", 50257), width, name="embedding")
    ids = ids_input()
    x = ids >> embedding
    x >>= LearnedPositions(config.get("n_positions", 1024), name="positions")
    x = with_dropout(x, config.get("embd_pdrop", 0.1), "dropout")
    for number in range(config.get("n_layer", 12)):
        x >>= TransformerBlock(
            config.get("n_head", 12),
            config.get("n_inner", 4 * width),
            causal=True,
            dropout=config.get("resid_pdrop", 0.1),
            attention_dropout=config.get("attn_pdrop", 0.1),
            activation=request.activation("activation_function", "gelu_new"),
            epsilon=epsilon,
            name=f"h{number}",
        )
    x >>= LayerNorm(epsilon=epsilon, name="norm")
    tied = config.get("tie_word_embeddings", True)
    output = decoder_output(request, task, ids, x, embedding, tied=tied)
    return Blueprint(output, {**_NAMES, **decoder_heads(task)}, task, _TASKS, "transformer.", tied)
