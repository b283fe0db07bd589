"""Llama, and the decoder that its descendants share."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from axonal.nn.layers.linear import Embedding
from axonal.nn.layers.normalization import RMSNorm
from axonal.nn.layers.positions import RotaryPositions
from axonal.nn.layers.transformer import TransformerBlock
from axonal.nn.published.config import Config
from axonal.nn.published.family import (
    Architectures,
    Blueprint,
    FamilyRequest,
    Names,
    decoder_heads,
    decoder_output,
    ids_input,
    in_blocks,
    numbered_block,
)

_TASKS: Architectures = {
    "ForCausalLM": "generation",
    "Model": "states",
    "ForSequenceClassification": "classification",
}
_BLOCK = {
    "input_layernorm": "attention_norm",
    "self_attn.q_proj": "attention.query",
    "self_attn.k_proj": "attention.key",
    "self_attn.v_proj": "attention.value",
    "self_attn.q_norm": "attention.query_norm",
    "self_attn.k_norm": "attention.key_norm",
    "self_attn.o_proj": "attention.output",
    "post_attention_layernorm": "mlp_norm",
    "mlp.gate_proj": "mlp_gate",
    "mlp.up_proj": "mlp_in",
    "mlp.down_proj": "mlp_out",
}
_NAMES: Names = {
    "embed_tokens": "embedding",
    **in_blocks("layers", _BLOCK),
    r".*rotary_emb.inv_freq": (),
    "norm": "norm",
}


def build(request: FamilyRequest) -> Blueprint:
    config = request.config
    use_bias = config.get("attention_bias", False)
    if config.get("mlp_bias", False) != use_bias:
        config.refuse("mlp_bias", "It must equal attention_bias.")
    config.require(rope_interleaved=False)
    config.ignore("is_llama_config")
    return decoder(request, "Llama", lambda _: {"use_bias": use_bias})


def decoder(
    request: FamilyRequest, prefix: str, changes: Callable[[int], Mapping[str, Any]]
) -> Blueprint:
    """A model with Llama's settings and names of tensors.

    Args:
        prefix: That of its classes in `transformers`.
        changes: For a block's number, the options in which it differs from Llama's.
    """
    config = request.config
    architectures = {prefix + suffix: task for suffix, task in _TASKS.items()}
    task = request.task(architectures)
    # Rotary positions have no end, and pretraining_tp only ordered the sums.
    config.ignore("max_position_embeddings pretraining_tp")
    width = config.get("hidden_size", 4096)
    heads = config.get("num_attention_heads", 32)
    head_size = config.get("head_dim", width // (heads or 1))
    epsilon = config.get("rms_norm_eps", 1e-6)
    embedding = Embedding(config.get("vocab_size", 32000), width, name="embedding")
    block = TransformerBlock(
        heads,
        config.get("intermediate_size", 11008),
        causal=True,
        activation=request.activation("hidden_act", "silu"),
        epsilon=epsilon,
        norm="rms",
        gated=True,
        use_bias=False,
        head_size=head_size,
        kv_heads=config.get("num_key_value_heads", heads),
        rotary=_rotary(config, head_size),
        attention_dropout=config.get("attention_dropout", 0.0),
    )
    ids = ids_input()
    x = ids >> embedding
    for number in range(config.get("num_hidden_layers", 32)):
        x >>= numbered_block(block, number, **changes(number))
    x >>= RMSNorm(epsilon=epsilon, name="norm")
    tied = config.get("tie_word_embeddings", False)
    output = decoder_output(request, task, ids, x, embedding, tied=tied)
    return Blueprint(output, {**_NAMES, **decoder_heads(task)}, task, architectures, "model.", tied)


def _rotary(config: Config, head_size: int) -> RotaryPositions:
    rope = config.section("rope_scaling" if config.raw("rope_scaling") else "rope_parameters")
    for section in config, rope:
        section.require(partial_rotary_factor=1.0)
    base = rope.get("rope_theta", config.get("rope_theta", 10000.0))
    kinds = {kind: kind for kind in ("default", "linear", "llama3")}
    kind = rope.choice("rope_type", rope.choice("type", "default", kinds), kinds)
    if kind == "default":
        return RotaryPositions(base=base)
    factor = rope.get("factor", 1.0)
    if kind == "linear":
        return RotaryPositions(base=base, stretch=factor)
    # Pairs that turn often within the first context stay, slow ones stretch, and the rest blend.
    longest = config.get("max_position_embeddings", 2048)
    context = rope.get("original_max_position_embeddings", longest)
    turns = context * base ** -(np.arange(0, head_size, 2) / head_size) / (2 * np.pi)
    bounds = rope.get("low_freq_factor", 1.0), rope.get("high_freq_factor", 4.0)
    stretch = 1 / np.interp(turns, bounds, (1 / factor, 1))
    return RotaryPositions(base=base, stretch=tuple(stretch.tolist()))
