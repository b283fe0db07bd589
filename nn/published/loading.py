"""`pretrained`: from a published configuration and its tensors to a model and its weights."""

import collections
import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from axonal.codecs.encoding import Encoding
from axonal.codecs.published import Published
from axonal.codecs.schema import IMAGE, Schema
from axonal.codecs.text import IDS, Task
from axonal.core.errors import CheckpointError, ConfigError, ShapeError, listing, lookup
from axonal.core.guidance import guided
from axonal.core.options import whole
from axonal.nn.graph.graph import Graph
from axonal.nn.host_arrays import HostArray
from axonal.nn.model import Model
from axonal.nn.precision import Precision
from axonal.nn.published import assembly, hub, pixels, text_settings
from axonal.nn.published.adapter_reading import Adapter
from axonal.nn.published.family import HEAD, Blueprint, FamilyRequest
from axonal.nn.published.targets import with_published_targets
from axonal.nn.saving.foreign import import_weights
from axonal.nn.weights import NEW_HEADS, PUBLISHED, Weights, first_value

_TASKS: dict[str, Task] = {
    "classification": "classification",
    "tagging": "tagging",
    "embedding": "embedding",
    "similarity": "similarity",
}


@guided
def pretrained(
    name_or_folder: str | os.PathLike[str],
    precision: str | Precision = "float32",
    *,
    classes: int | None = None,
    task: str | None = None,
    packed: bool = False,
    revision: str | None = None,
) -> tuple[Model, Weights]:
    """A published model, such as a ResNet, BERT or Llama, as ordinary layers with its weights.

    A text model takes `ids` and an optional `mask`, and its tokenizer is in `weights.encoding`. An
    image model takes `image`, with its channels last, and normalises pixels from 0 to 255 as its
    publisher says. The output is the logits, or a bare encoder's hidden states. What is not
    supported is refused by name, and only safetensors are read.

    Args:
        name_or_folder: A name on the Hugging Face hub, which needs the `pretrained` extra, or a
            folder with `config.json` and the weights. Either may hold a LoRA adapter of PEFT's.
        precision: The policy, to which the weights are cast.
        classes: Puts on a new layer, `head`, with so many outputs, in place of the published one.
        task: For a text model. With `classes`, "tagging" gives them for each token, and
            "classification" for the whole text. Without it, "embedding" gives a vector for each
            text, and "similarity" the cosine of two texts' vectors.
        packed: Lets a language model train on several examples in each row.
        revision: A branch, tag or commit on the hub.
    """
    policy = Precision.of(precision)
    classes = None if classes is None else whole("classes", classes)
    wanted = None if task is None else lookup("task", task, _TASKS)
    if wanted and bool(classes) == (wanted in assembly.POOLED_TASKS):
        fix = "Leave out classes=." if classes else "Give their number, as in classes=5."
        raise ConfigError(f"task={task!r} {'has no' if classes else 'needs'} classes. {fix}")
    source = hub.Repository(name_or_folder, revision)
    adapter = Adapter.of(source)
    published = _described(adapter.base if adapter else source, classes, wanted)
    published = adapter.with_its_head(published) if adapter else published
    # Building comes before the download, so that what is not supported is refused first.
    blueprint, request = assembly.blueprint_of(published)
    tensors = (adapter.base if adapter else source).tensors()
    outer = [name for name in tensors if not re.search(r"\.\d+\.", name)]
    published = dataclasses.replace(published, outer_tensors=outer)
    if request.looked_for:
        blueprint, request = assembly.blueprint_of(published)
    schema = _schema(adapter or source, published, blueprint, request, packed)
    if published.classes and policy.params.itemsize == 2:
        policy = policy.widen(HEAD)
    model = Model(assembly.graph_of(blueprint, published, schema.text), policy)
    weights = _weights(source.name, model, blueprint, tensors, new_head=bool(published.classes))
    PUBLISHED.update(model.graph.names)
    if published.classes:
        head = model.graph.matching(HEAD)
        NEW_HEADS.update(layer for layer, name in model.graph.names.items() if name in head)
    if adapter:
        model, weights = adapter.applied(
            model, weights, blueprint.for_adapters(), with_head=not classes
        )
    if blueprint.task in ("classification", "tagging") and not classes:
        labels = adapter.labels(published) if adapter else source.settings(hub.CONFIG)
        schema = with_published_targets(schema, labels, int(blueprint.output.shape[-1] or 0))
    return model, weights.with_encoding(Encoding(schema))


def _described(source: hub.Repository, classes: int | None, task: Task | None) -> Published:
    if (config := source.json(hub.CONFIG, optional=False)) is None:
        raise CheckpointError(f"cannot load {source.name}: it has no {hub.CONFIG}.")
    takes_images = str(config.get("model_type")) in pixels.PROCESSORS
    processor = source.json(hub.PROCESSOR, optional=False) if takes_images else None
    return Published(source.address, source.revision, config, processor, (), classes, task)


def _schema(
    source: hub.Repository,
    published: Published,
    blueprint: Blueprint,
    request: FamilyRequest,
    packed: bool,
) -> Schema:
    """How the model's inputs are read."""
    schema, body = Schema(published=published), Graph(blueprint.output)
    if IDS in body.inputs:
        task = published.task or blueprint.task
        text = text_settings.read(source, request.config, body, task, packs=packed)
        return dataclasses.replace(schema, text=text)
    if packed or published.task not in (None, "classification"):
        raise ConfigError(f"task= and packed= are for text, and {source.name} takes images.")
    if request.pixels:
        schema = dataclasses.replace(schema, features=IMAGE, images=request.pixels.codec)
    return schema


def _fresh_head(model: Model) -> dict[str, Any]:
    """The first values of the variables of `head`, which is one layer or a block of them."""
    head = model.graph.matching(HEAD)
    return {
        f"{layer}.{key}": first_value(model.graph, layer, key)
        for layer, variables in model.graph.params.items()
        if layer in head
        for key in variables
    }


def _weights(
    name: str, model: Model, blueprint: Blueprint, tensors: Mapping[str, HostArray], new_head: bool
) -> Weights:
    names = {tensor: blueprint.rename(tensor) for tensor in tensors}
    head = [tensor for tensor, new in names.items() if new and new[0].startswith(f"{HEAD}.")]
    table = next((t for t, new in names.items() if "embedding.weight" in new), None)
    if table is None and blueprint.tied and "lm_head.weight" in names:
        # Of two tensors that are tied, a file may hold either.
        names["lm_head.weight"] = ["embedding.weight"]
        head = [tensor for tensor in head if tensor != "lm_head.weight"]
    fresh: dict[str, Any] = {}
    if new_head:
        fresh = _fresh_head(model)
        names |= dict.fromkeys(head, ()) | {tensor_name: [tensor_name] for tensor_name in fresh}
    elif HEAD not in model.graph.params:  # A file may hold a tied table twice.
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
