"""Mistral: Llama with a sliding window."""

from axonal.nn.published import llama
from axonal.nn.published.family import Blueprint, FamilyRequest


def build(request: FamilyRequest) -> Blueprint:
    config = request.config
    config.assume(intermediate_size=14336, num_key_value_heads=8, sliding_window=4096)
    config.require(attention_bias=False, mlp_bias=False)
    window = config.get("sliding_window", 0) or None
    return llama.decoder(request, "Mistral", lambda _: {"window": window})
