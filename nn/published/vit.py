"""The vision transformer."""

from axonal.nn.layers.arithmetic import Add
from axonal.nn.layers.combining import Concatenate, Parameter
from axonal.nn.layers.convolution import Conv
from axonal.nn.layers.normalization import LayerNorm
from axonal.nn.layers.shape import Reshape, Select
from axonal.nn.layers.transformer import TransformerBlock
from axonal.nn.published.config import Config
from axonal.nn.published.family import (
    Blueprint,
    FamilyRequest,
    Names,
    image_tasks,
    in_blocks,
    with_dropout,
)
from axonal.nn.published.pixels import image_input

_TASKS = image_tasks("ViT")
_NORMS = {"layernorm_before": "attention_norm", "layernorm_after": "mlp_norm"}
_BLOCK = {
    **_NORMS,
    "attention.attention": "attention",
    "attention.output.dense": "attention.output",
    "intermediate.dense": "mlp_in",
    "output.dense": "mlp_out",
}
ATTENTION_MODULES = {
    f"attention.{layer[0]}_proj": f"attention.{layer}"
    for layer in ("query", "key", "value", "output")
}
_MODULES = {**_NORMS, **ATTENTION_MODULES, "mlp.fc1": "mlp_in", "mlp.fc2": "mlp_out"}
_NAMES: Names = {
    "embeddings.patch_embeddings.projection": "patches",
    "embeddings.cls_token": "token.value",
    "embeddings.position_embeddings": "positions.value",
    **in_blocks("encoder.layer", _BLOCK),
    "layernorm": "norm",
    "classifier": "head",
    "pooler": (),  # Neither the hidden states nor the classifier use it.
}


def build(request: FamilyRequest) -> Blueprint:
    config = request.config
    task = request.task(_TASKS)
    config.require(qkv_bias=True)
    config.ignore("encoder_stride pooler_act pooler_output_size")
    width = config.get("hidden_size", 768)
    epsilon = config.get("layer_norm_eps", 1e-12)
    size, patch = pair(config, "image_size", 224), pair(config, "patch_size", 16)
    if request.pixels and request.pixels.codec.size != size:
        config.refuse("image_size", f"Its processor makes images of {request.pixels.codec.size}.")
    x = image_input(request.pixels, (*size, config.get("num_channels", 3)))
    x = x >> Conv(width, patch, patch, name="patches") >> Reshape((-1, width), name="sequence")
    x = Concatenate(1, name="with_token")(Parameter((1, 1, width), name="token"), x)
    positions = Parameter((1, int(x.shape[1] or 0), width), name="positions")
    rate = config.get("hidden_dropout_prob", 0.0)
    x = with_dropout(Add(name="with_positions")(x, positions), rate, "dropout")
    for number in range(config.get("num_hidden_layers", 12)):
        x >>= TransformerBlock(
            config.get("num_attention_heads", 12),
            config.get("intermediate_size", 3072),
            dropout=rate,
            attention_dropout=config.get("attention_probs_dropout_prob", 0.0),
            activation=request.activation("hidden_act", "gelu"),
            epsilon=epsilon,
            name=f"h{number}",
        )
    x >>= LayerNorm(epsilon=epsilon, name="norm")
    if task == "classification":
        x = x >> Select(0, 1, name="first") >> request.head()
    return Blueprint(x, _NAMES, task, _TASKS, "vit.", modules=in_blocks("layers", _MODULES))


def pair(config: Config, key: str, default: int) -> tuple[int, ...]:
    """A height and a width, of which a configuration may give one for both."""
    if isinstance(config.raw(key), list):
        return config.get(key, (default, default))
    return (config.get(key, default),) * 2
