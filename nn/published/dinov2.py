"""DINOv2: a vision transformer with layer scale, whose positions are resized to the image."""

import math

from axonal.nn.layers.combining import Concatenate
from axonal.nn.layers.convolution import Conv
from axonal.nn.layers.normalization import LayerNorm
from axonal.nn.layers.patch_tokens import PatchTokens
from axonal.nn.layers.reductions import Mean
from axonal.nn.layers.shape import Select, Slice
from axonal.nn.layers.transformer import TransformerBlock
from axonal.nn.published import vit
from axonal.nn.published.family import (
    Blueprint,
    FamilyRequest,
    Names,
    image_tasks,
    in_blocks,
    numbered_block,
    with_dropout,
)
from axonal.nn.published.pixels import image_input

_TASKS = image_tasks("Dinov2")
_BLOCK: Names = {
    "norm1": "attention_norm",
    "attention.attention": "attention",
    "attention.output.dense": "attention.output",
    "layer_scale1.lambda1": "attention_scale.scale",
    "norm2": "mlp_norm",
    "layer_scale2.lambda1": "mlp_scale.scale",
}
_MLP: Names = {"mlp.fc1": "mlp_in", "mlp.fc2": "mlp_out"}
_GATED_MLP: Names = {"mlp.weights_in": ("mlp_gate", "mlp_in"), "mlp.weights_out": "mlp_out"}
_GATED_MODULES: Names = {
    "mlp.gate_proj": "mlp_gate",
    "mlp.up_proj": "mlp_in",
    "mlp.down_proj": "mlp_out",
}
_NAMES: Names = {
    "embeddings.patch_embeddings.projection": "patches",
    "embeddings.cls_token": "tokens.token",
    "embeddings.position_embeddings": "tokens.positions",
    "layernorm": "norm",
    "classifier": "head",
    **in_blocks("encoder.layer", _BLOCK),
    "embeddings.mask_token": (),  # Only pretraining hides patches.
}


def build(request: FamilyRequest) -> Blueprint:
    config = request.config
    task = request.task(_TASKS)
    # Only the backbone, a class that is refused, reads these.
    config.ignore("apply_layernorm reshape_hidden_states out_features out_indices stage_names")
    config.ignore("use_mask_token")
    width = config.get("hidden_size", 768)
    trained, patch = vit.pair(config, "image_size", 224), vit.pair(config, "patch_size", 14)
    grid = tuple(pixels // side for pixels, side in zip(trained, patch, strict=True))
    x = image_input(request.pixels, ("height", "width", config.get("num_channels", 3)))
    x = x >> Conv(width, patch, patch, name="patches") >> PatchTokens(grid, name="tokens")
    x = with_dropout(x, config.get("hidden_dropout_prob", 0.0), "dropout")
    block = _block(request, width)
    for number in range(config.get("num_hidden_layers", 12)):
        x >>= numbered_block(block, number)
    x >>= LayerNorm(epsilon=block.epsilon, name="norm")
    if task == "classification":
        mean = x >> Slice(1, axis=1, name="patch_states") >> Mean(1, name="mean")
        x = Concatenate(name="pooled")(x >> Select(0, 1, name="first"), mean) >> request.head()
    mlp = in_blocks("encoder.layer", _GATED_MLP if block.gated else _MLP)
    modules = in_blocks(
        "encoder.layer", {**vit.ATTENTION_MODULES, **(_GATED_MODULES if block.gated else {})}
    )
    return Blueprint(x, {**_NAMES, **mlp}, task, _TASKS, "dinov2.", modules=modules)


def _block(request: FamilyRequest, width: int) -> TransformerBlock:
    config = request.config
    config.require(qkv_bias=True)
    hidden = int(width * config.get("mlp_ratio", 4.0))
    activation = request.activation("hidden_act", "gelu")
    gated = config.get("use_swiglu_ffn", False)
    return TransformerBlock(
        config.get("num_attention_heads", 12),
        8 * math.ceil(2 * hidden // 3 / 8) if gated else hidden,
        activation="silu" if gated else activation,
        epsilon=config.get("layer_norm_eps", 1e-6),
        gated=gated,
        attention_dropout=config.get("attention_probs_dropout_prob", 0.0),
        stochastic_depth=config.get("drop_path_rate", 0.0),
        layer_scale=config.get("layerscale_value", 1.0),
    )
