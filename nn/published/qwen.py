"""Qwen2 and Qwen3: Llama with a bias, or with a norm, on its queries and keys."""

from axonal.nn.layers.normalization import RMSNorm
from axonal.nn.published import llama
from axonal.nn.published.config import Config
from axonal.nn.published.family import Blueprint, FamilyRequest

_SLIDING, _FULL = "sliding_attention", "full_attention"
_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
}


def build_qwen2(request: FamilyRequest) -> Blueprint:
    request.config.require(use_mrope=False)
    return _decoder(request, "Qwen2", qkv_bias=True)


def build_qwen3(request: FamilyRequest) -> Blueprint:
    request.config.assume(head_dim=128)
    norm = RMSNorm(epsilon=request.config.get("rms_norm_eps", 1e-6))
    return _decoder(request, "Qwen3", qk_norm=norm)


def _decoder(request: FamilyRequest, prefix: str, **options: object) -> Blueprint:
    request.config.assume(**_DEFAULTS)
    request.config.require(attention_bias=False)
    windows = _windows(request.config)
    return llama.decoder(request, prefix, lambda number: {"window": windows[number], **options})


def _windows(config: Config) -> list[int | None]:
    """The sliding window of each block, or None where it sees all earlier positions."""
    window = config.get("sliding_window", 0) if config.get("use_sliding_window", False) else 0
    depth, first = config.get("num_hidden_layers", 32), config.get("max_window_layers", 28)
    usual = tuple(_SLIDING if number >= first else _FULL for number in range(depth))
    kinds = config.get("layer_types", usual)
    if len(kinds) != depth or not set(kinds) <= {_SLIDING, _FULL}:
        config.refuse("layer_types", f"Each layer needs {_SLIDING!r} or {_FULL!r}.")
    return [window if window and kind == _SLIDING else None for kind in kinds]
