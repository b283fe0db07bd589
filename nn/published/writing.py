"""`save_pretrained`: a model as a folder that `transformers` or PEFT opens."""

import dataclasses
import difflib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from axonal.codecs.encoding import schema_of
from axonal.codecs.published import Published
from axonal.codecs.schema import SCORE, Schema, columns_by_array
from axonal.codecs.text import TextCodec
from axonal.core.errors import ConfigError, listing
from axonal.core.guidance import guided
from axonal.nn.graph.description import describe_graph
from axonal.nn.graph.graph import Graph
from axonal.nn.host_arrays import HostArray
from axonal.nn.model import Model, check_pair
from axonal.nn.published import (
    adapter_reading,
    adapter_writing,
    assembly,
    hub,
    sentences,
    tokenizer_files,
)
from axonal.nn.published.family import HEAD, Blueprint, FamilyRequest, padding_for_new_head
from axonal.nn.published.tensor_names import by_published_name, variables_of
from axonal.nn.saving import container, shards
from axonal.nn.transforms import lora
from axonal.nn.transforms.quantization import as_float, dequantized
from axonal.nn.weights import Weights

_CLASSIFIERS = ("classification", "tagging")
_WHOLE_MODEL = hub.CONFIG, shards.SINGLE, shards.INDEX
_OWN_FILE = "nn.save writes any model, as a file that Axonal opens."


@guided
def save_pretrained(folder: container.FilePath, model: Model, weights: Weights) -> None:
    """Write a model from `pretrained` in the format of the Hugging Face hub.

    The folder gets the weights, the configuration with the labels, and the tokenizer or the
    settings for images. A model with adapters is written as those alone, in PEFT's format, with any
    head. For a whole model, pass it through `merge_lora` first. `pretrained` opens both kinds.

    Args:
        folder: It is made if need be. Files of the same names in it are replaced.
        model: It must still have the layers of its family.
        weights: Its weights, whose `encoding` says where the model came from.
    """
    target = container.check_path(folder)
    check_pair("save_pretrained", model, weights)
    schema = schema_of(weights.encoding)
    if not (schema and (published := schema.published)):
        raise ConfigError(
            f"these weights do not come from nn.pretrained, so they have no family.\n{_OWN_FILE}"
        )
    blueprint, request = assembly.blueprint_of(published)
    factors, graph = lora.factors(model.graph), lora.without_adapters(model.graph)
    _check_fits(as_float(graph), assembly.graph_of(blueprint, published, schema.text), published)
    config = _config(schema, published, blueprint, request)
    documents = _input_files(schema, published, blueprint, request)
    if sentences.MODULES not in documents:
        _refuse_stale(target, (sentences.MODULES,), "a model of embeddings")
    if factors:
        _refuse_stale(target, _WHOLE_MODEL, "a whole model")
        model, weights = dequantized(model, weights, graph.matching(HEAD))
        graph = lora.without_adapters(model.graph)
        settings, tensors = adapter_writing.contents(graph, weights, factors, blueprint, published)
        documents |= {adapter_reading.TUNED_CONFIG: config, hub.ADAPTER: settings}
        _write(target, adapter_reading.TENSORS, tensors, documents)
        return
    _refuse_stale(target, (hub.ADAPTER, shards.INDEX), "an adapter or shards")
    model, weights = dequantized(model, weights, set(graph.names.values()))
    names = by_published_name(blueprint, variables_of(model.graph))
    tensors = {name: tensor.array(weights) for name, tensor in names.items()}
    norms = [name.removesuffix("running_var") for name in tensors if name.endswith("running_var")]
    tensors |= {f"{norm}num_batches_tracked": np.zeros((), np.int64) for norm in norms}
    widest = max((x.dtype for x in tensors.values() if x.ndim > 1), key=lambda d: d.itemsize)
    config |= {"dtype": widest.name, "torch_dtype": widest.name}
    _write(target, shards.SINGLE, tensors, documents | {hub.CONFIG: config})


def _check_fits(graph: Graph, expected: Graph, published: Published) -> None:
    """Refuse a graph that the family's code would not compute."""
    ours, theirs = describe_graph(graph), describe_graph(expected)
    added = [part for part in ours if part not in theirs]
    removed = [part for part in theirs if part not in ours]
    changed = [part for part in ours if ours[part] != theirs.get(part)]
    if changed or removed:
        part, verb = (added[0], "added") if added else (changed[0], "changed")
        part, verb = (removed[0], "removed") if removed and not added else (part, verb)
        kind, _, name = part.partition(" ")
        raise ConfigError(
            f"this model no longer fits the family of {published.name}: "
            f"{f'{kind} {name!r}' if name else 'its output'} was {verb}.\n"
            f"For another head, use nn.pretrained(..., classes=n). {_OWN_FILE}"
        )


def _config(
    schema: Schema, published: Published, blueprint: Blueprint, request: FamilyRequest
) -> dict[str, Any]:
    """The published configuration, with the class, the labels and the problem of the new head."""
    config: dict[str, Any] = assembly.plain_json(published.config)
    config.pop("_name_or_path", None)
    outputs = int(blueprint.output.shape[-1] or 0)
    labels = _labels(schema, outputs) if blueprint.task in _CLASSIFIERS else None
    if not blueprint.architectures:  # It is timm's.
        config.pop("label_descriptions", None)
        return config | ({"num_classes": outputs, "label_names": labels} if labels else {})
    fitting = [name for name, task in blueprint.architectures.items() if task == blueprint.task]
    before = "".join(config.get("architectures") or ())
    config["architectures"] = difflib.get_close_matches(before, fitting, n=1, cutoff=0)
    if published.classes:
        for key in ("problem_type", "num_labels", "_num_labels"):
            config.pop(key, None)
    if labels:
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: id for id, label in enumerate(labels)}
    if blueprint.task == "classification" and published.problem_type:
        config["problem_type"] = published.problem_type
    if (padding := _new_padding_id(request)) is not None:
        config["pad_token_id"] = padding
    return config


def _new_padding_id(request: FamilyRequest) -> int | None:
    """The id that a new head passes over, where the publisher names none."""
    return padding_for_new_head(request) if request.config.raw("pad_token_id") is None else None


def _labels(schema: Schema, outputs: int) -> list[str]:
    """A name for each output: its class, its column, or else its number."""
    columns = [name for names in columns_by_array(schema.target).values() for name in names]
    classes = schema.categories.get(columns[0]) if len(columns) == 1 else None
    if classes:  # One output is the logit of the second class.
        names = list(classes.words[1:] if outputs == 1 else classes.words)
    else:
        names = columns if len(columns) == outputs and schema.target != SCORE else []
    return [names[id] if id < len(names) else f"LABEL_{id}" for id in range(outputs)]


def _input_files(
    schema: Schema, published: Published, blueprint: Blueprint, request: FamilyRequest
) -> dict[str, Any]:
    """The files that say how texts or images are read."""
    if text := schema.text:
        files = _tokenizer_files(text, request)
        files |= {hub.GENERATION: text.generation} if text.generation else {}
        width = int(blueprint.output.shape[-1] or 0)
        return files | (sentences.files(text, width) if text.pooling else {})
    trained, codec = schema.images, request.pixels and request.pixels.codec
    if trained and codec and dataclasses.replace(trained, column=None) != codec:
        raise ConfigError(
            "the folder would resize images as the publisher did, but this model was trained on "
            f"another resizing, to {trained.size[0]} by {trained.size[1]} pixels.\nTrain with "
            f"encoding=weights.encoding and no size. {_OWN_FILE}"
        )
    return {hub.PROCESSOR: published.processor} if published.processor else {}


def _tokenizer_files(text: TextCodec, request: FamilyRequest) -> dict[str, Any]:
    if text.tokenizer is None:
        return {}
    settings = dict(text.tokenizer.settings)
    settings.pop("max_len", None)
    if text.max_length:
        settings["model_max_length"] = text.max_length
    if (padding := _new_padding_id(request)) is not None:
        names = {id: name for name, id in text.tokenizer.special_ids.items()}
        settings["pad_token"] = names.get(padding)
    return {
        tokenizer_files.DEFINITION: text.tokenizer.definition,
        tokenizer_files.SETTINGS: settings,
    }


def _refuse_stale(folder: Path, files: tuple[str, ...], what: str) -> None:
    if present := [name for name in files if (folder / name).exists()]:
        raise ConfigError(
            f"{folder} holds {what} ({listing(present)}), which would be read along with this "
            "save.\nChoose another folder."
        )


def _write(
    folder: Path, name: str, tensors: dict[str, HostArray], documents: Mapping[str, Any]
) -> None:
    with container.writing(folder / name) as temporary:
        safetensors.numpy.save_file(tensors, temporary, {"format": "pt"})
    for file, value in documents.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2)
        with container.writing(folder / file) as temporary:
            temporary.write_text(text, "utf-8")
