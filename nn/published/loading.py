"""`pretrained`: from a published configuration and its tensors to a model and its weights."""

import collections
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from axonal.codecs import encoding
from axonal.core.errors import CheckpointError, ConfigError, ShapeError, listing
from axonal.core.guidance import guided
from axonal.core.options import whole
from axonal.nn import initializers
from axonal.nn.host_arrays import HostArray
from axonal.nn.model import Model
from axonal.nn.precision import Precision
from axonal.nn.published import bert, gpt2, hub, llama, pixels, resnet, vit
from axonal.nn.published.config import Config
from axonal.nn.published.family import Blueprint, Request
from axonal.nn.saving import shards
from axonal.nn.saving.foreign import import_weights
from axonal.nn.weights import PUBLISHED, Weights

_FAMILIES: dict[str, Callable[[Request], Blueprint]] = {
    "bert": bert.build,
    "gpt2": gpt2.build,
    "llama": llama.build,
    "resnet": resnet.from_transformers,
    "vit": vit.build,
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
    """A published ResNet, ViT, BERT, GPT-2 or Llama as ordinary layers, with its weights.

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
    source = hub.Source(name_or_folder, revision)
    if (config := _settings(source, hub.CONFIG)) is None:
        raise CheckpointError(f"cannot load {source.name}: it has no {hub.CONFIG}.")
    build, images = _family(source, config)
    # Building comes before the download, so that what is not supported is refused first.
    blueprint = build(Request(config, (), classes, images))
    config.finish()
    tensors = source.tensors()
    if classes:
        blueprint = build(Request(config, tensors, classes, images))
    if classes and policy.params.itemsize == 2:
        policy = policy.widen(_HEAD)
    model = Model(blueprint.output, policy)
    weights = _weights(source.name, model, blueprint, tensors, new_head=bool(classes))
    PUBLISHED.update(model.graph.names)
    if images is None:
        return model, weights
    labels = None if classes or _HEAD not in model.graph.params else _labels(config)
    return model, weights.with_encoding(
        encoding.of_images(
            images.size, images.resize, images.resample, labels, rounding=images.rounding
        )
    )


def _settings(source: hub.Source, name: str) -> Config | None:
    path = source.file(name)
    return Config(shards.read_json(path), f"the {name} of {source.name}") if path else None


def _family(
    source: hub.Source, config: Config
) -> tuple[Callable[[Request], Blueprint], pixels.Pixels | None]:
    if config.raw("architecture"):
        return resnet.from_timm, pixels.from_timm(config.within("pretrained_cfg"))
    build, kind = config.choice("model_type", "", _FAMILIES), config.get("model_type", "")
    if kind not in ("resnet", "vit") or (processor := _settings(source, hub.PROCESSOR)) is None:
        return build, None
    images = pixels.from_processor(processor, kind)
    processor.finish()
    return build, images


def _labels(config: Config) -> list[str] | None:
    named = config.get("id2label", dict[str, object]())
    labels: Any = [named.get(str(number)) for number in range(len(named))] or config.raw(
        "label_names"
    )
    return labels if labels and all(isinstance(label, str) for label in labels) else None


def _weights(
    name: str, model: Model, blueprint: Blueprint, tensors: Mapping[str, HostArray], new_head: bool
) -> Weights:
    names = {tensor: blueprint.rename(tensor) for tensor in tensors}
    head = [tensor for tensor, new in names.items() if new and new[0].startswith(f"{_HEAD}.")]
    fresh: dict[str, Any] = {}
    if new_head:
        for key, variable in model.graph.params[_HEAD].items():
            own = f"{_HEAD}.{key}"
            fresh[own] = initializers.draw(variable.init, variable.shape, 0, own)
        names |= dict.fromkeys(head, ()) | {own: [own] for own in fresh}
    elif _HEAD not in model.graph.params:  # A file may hold a tied table twice.
        table = next((t for t, new in names.items() if "embedding.weight" in new), None)
        copies = (t for t in head if table and np.array_equal(tensors[t], tensors[table]))
        names |= dict.fromkeys(copies, ())
    everything = collections.ChainMap(fresh, tensors)  # type: ignore[arg-type]
    try:
        weights, report = import_weights(everything, model, rename=names.get)
    except (ConfigError, ShapeError) as error:
        cause = str(error).rpartition("\n")[0].strip()  # Its last line advises on other options.
        raise CheckpointError(
            f"the weights of {name} do not fit its config.json: {cause}"
        ) from None
    if strange := [tensor for tensor in report.unused if names[tensor]]:
        raise CheckpointError(
            f"the weights of {name} do not fit its config.json: no layer takes "
            f"{listing(map(repr, strange), 4)}."
        )
    return weights
