"""`pretrained`: from a published configuration and its tensors to a model and its weights."""

import collections
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from axonal.codecs.encoding import Encoding
from axonal.codecs.schema import IMAGE, Schema
from axonal.codecs.text import TextCodec
from axonal.core.errors import CheckpointError, ConfigError, ShapeError, listing
from axonal.core.guidance import guided
from axonal.core.options import whole
from axonal.nn import initializers
from axonal.nn.host_arrays import HostArray
from axonal.nn.model import Model
from axonal.nn.precision import Precision
from axonal.nn.published import (
    bert,
    dinov2,
    distilbert,
    gpt2,
    hub,
    llama,
    mistral,
    mpnet,
    pixels,
    qwen,
    resnet,
    roberta,
    vit,
)
from axonal.nn.published.config import Config
from axonal.nn.published.family import Blueprint, FamilyRequest
from axonal.nn.published.targets import with_published_targets
from axonal.nn.saving import shards
from axonal.nn.saving.foreign import import_weights
from axonal.nn.weights import NEW_HEADS, PUBLISHED, Weights

_FAMILIES: dict[str, Callable[[FamilyRequest], Blueprint]] = {
    "bert": bert.build,
    "dinov2": dinov2.build,
    "distilbert": distilbert.build,
    "gpt2": gpt2.build,
    "llama": llama.build,
    "mistral": mistral.build,
    "mpnet": mpnet.build,
    "qwen2": qwen.build_qwen2,
    "qwen3": qwen.build_qwen3,
    "resnet": resnet.from_transformers,
    "roberta": roberta.build,
    "vit": vit.build,
    "xlm-roberta": roberta.build,
}
_HEAD = "head"


@guided
def pretrained(
    name_or_folder: str | os.PathLike[str],
    precision: str | Precision = "float32",
    *,
    classes: int | None = None,
    revision: str | None = None,
) -> tuple[Model, Weights]:
    """A published model, such as a ResNet, BERT or Llama, as ordinary layers with its weights.

    A text model takes `ids` and an optional `mask`. An image model takes `image`, with its channels
    last, and normalises pixels from 0 to 255 as its publisher says. The output is the logits, or a
    bare encoder's hidden states. What is not supported is refused by name, and only safetensors
    are read.

    Args:
        name_or_folder: A name on the Hugging Face hub, which needs the `pretrained` extra, or a
            folder with `config.json` and the weights.
        precision: The policy, to which the weights are cast.
        classes: Puts on a new layer, `head`, with so many outputs, in place of the published one.
        revision: A branch, tag or commit on the hub.
    """
    policy = Precision.of(precision)
    classes = None if classes is None else whole("classes", classes)
    source = hub.Repository(name_or_folder, revision)
    if (config := _settings(source, hub.CONFIG)) is None:
        raise CheckpointError(f"cannot load {source.name}: it has no {hub.CONFIG}.")
    source.refuse_adapter()
    config.require(is_encoder_decoder=False)
    if config.raw("quantization_config"):
        config.refuse("quantization_config", "Load the unquantized model, and use nn.quantize.")
    build, images = _family(source, config)
    # Building comes before the download, so that what is not supported is refused first.
    blueprint = build(FamilyRequest(config, (), classes, images))
    config.refuse_unread()
    tensors = source.tensors()
    if classes or "ForMaskedLM" in str(config.raw("architectures")):  # A file may lack that head.
        blueprint = build(FamilyRequest(config, tensors, classes, images))
    if classes and policy.params.itemsize == 2:
        policy = policy.widen(_HEAD)
    model = Model(blueprint.output, policy)
    weights = _weights(source.name, model, blueprint, tensors, new_head=bool(classes))
    PUBLISHED.update(model.graph.names)
    if classes:
        head = model.graph.matching(_HEAD)
        NEW_HEADS.update(layer for layer, name in model.graph.names.items() if name in head)
    if blueprint.generates:
        return model, weights.with_encoding(Encoding(Schema(text=_text(source, config))))
    if images is None:
        return model, weights
    schema = Schema(IMAGE, images=images.codec)
    if _HEAD in model.graph.params and not classes:
        schema = with_published_targets(schema, config, int(blueprint.output.shape[-1] or 0))
    return model, weights.with_encoding(Encoding(schema))


def _text(source: hub.Repository, config: Config) -> TextCodec:
    """The ids that end a text, as `transformers` finds them, and the trained length."""
    generation = _settings(source, hub.GENERATION, optional=True)
    ends = (generation or config).raw("eos_token_id")
    ends = config.raw("eos_token_id") if ends is None else ends
    listed = ends if isinstance(ends, list) else [] if ends is None else [ends]
    if not all(type(id) is int for id in listed):
        (generation or config).refuse("eos_token_id", "It must be an id, or a list of them.")
    longest = config.get("max_position_embeddings", 0)
    # Linear scaling stretches the context that the configuration names.
    rope = config.raw("rope_scaling") or config.raw("rope_parameters") or {}
    is_stretched = "linear" in (rope.get("rope_type"), rope.get("type"))
    return TextCodec(listed, int(longest * (rope.get("factor", 1) if is_stretched else 1)) or None)


def _settings(source: hub.Repository, name: str, *, optional: bool = False) -> Config | None:
    path = source.file(name, optional=optional)
    return Config(shards.read_json(path), f"the {name} of {source.name}") if path else None


def _family(
    source: hub.Repository, config: Config
) -> tuple[Callable[[FamilyRequest], Blueprint], pixels.Pixels | None]:
    if config.raw("architecture"):
        return resnet.from_timm, pixels.from_timm(config.section("pretrained_cfg"))
    build = config.choice("model_type", "", _FAMILIES)
    kind = config.get("model_type", "")
    if kind not in pixels.PROCESSORS or (processor := _settings(source, hub.PROCESSOR)) is None:
        return build, None
    images = pixels.from_processor(processor, kind, config.get("num_channels", 3))
    processor.refuse_unread()
    return build, images


def _fresh_head(model: Model) -> dict[str, Any]:
    """The first values of the variables of `head`, which is one layer or a block of them."""
    head = model.graph.matching(_HEAD)
    return {
        f"{layer}.{key}": initializers.draw(variable.init, variable.shape, 0, f"{layer}.{key}")
        for layer, variables in model.graph.params.items()
        if layer in head
        for key, variable in variables.items()
    }


def _weights(
    name: str, model: Model, blueprint: Blueprint, tensors: Mapping[str, HostArray], new_head: bool
) -> Weights:
    names = {tensor: blueprint.rename(tensor) for tensor in tensors}
    head = [tensor for tensor, new in names.items() if new and new[0].startswith(f"{_HEAD}.")]
    table = next((t for t, new in names.items() if "embedding.weight" in new), None)
    if table is None and blueprint.tied and "lm_head.weight" in names:
        # Of two tensors that are tied, a file may hold either.
        names["lm_head.weight"] = ["embedding.weight"]
        head.remove("lm_head.weight")
    fresh: dict[str, Any] = {}
    if new_head:
        fresh = _fresh_head(model)
        names |= dict.fromkeys(head, ()) | {tensor_name: [tensor_name] for tensor_name in fresh}
    elif _HEAD not in model.graph.params:  # A file may hold a tied table twice.
        copies = (t for t in head if table and np.array_equal(tensors[t], tensors[table]))
        names |= dict.fromkeys(copies, ())
    sources = collections.ChainMap(fresh, tensors)  # type: ignore[arg-type]
    try:
        weights, report = import_weights(sources, model, rename=names.get)
    except (ConfigError, ShapeError) as error:
        cause = str(error).rpartition("\n")[0].strip()  # Its last line advises on other options.
        raise CheckpointError(
            f"the weights of {name} do not fit its config.json: {cause}"
        ) from None
    if unexpected := [tensor for tensor in report.unused if names[tensor]]:
        raise CheckpointError(
            f"the weights of {name} do not fit its config.json: no layer takes "
            f"{listing(map(repr, unexpected), 4)}."
        )
    return weights
