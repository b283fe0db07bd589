"""From a published configuration and the user's options to a graph."""

import json
from collections.abc import Callable
from typing import Any

from axonal.codecs.published import Published
from axonal.codecs.text import SEGMENTS, TextCodec
from axonal.core.errors import ConfigError
from axonal.nn.graph import building, surgery
from axonal.nn.graph.graph import Graph
from axonal.nn.layers.attention import Attention
from axonal.nn.layers.positions import LearnedPositions
from axonal.nn.node import Call, Input, Node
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
    sentences,
    t5,
    vit,
)
from axonal.nn.published.config import Config
from axonal.nn.published.family import Blueprint, FamilyRequest

_Build = Callable[[FamilyRequest], Blueprint]
_FAMILIES: dict[str, _Build] = {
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
    "t5": t5.build,
    "vit": vit.build,
    "xlm-roberta": roberta.build,
}
POOLED_TASKS = ("embedding", "similarity")


def plain_json(value: Any) -> Any:
    """A copy that can be changed of JSON that an encoding holds."""
    return json.loads(json.dumps(value))


def blueprint_of(published: Published) -> tuple[Blueprint, FamilyRequest]:
    """The family's graph, and what it was built from. What is not supported is refused."""
    config = Config(plain_json(published.config), f"the {hub.CONFIG} of {published.name}")
    if config.raw("quantization_config"):
        config.refuse("quantization_config", "Load the unquantized model, and use nn.quantize.")
    build, images = _family(published, config)
    if build is not t5.build:
        config.require(is_encoder_decoder=False)
    task = "states" if published.task in POOLED_TASKS else published.task
    request = FamilyRequest(config, published.outer_tensors, published.classes, images, task)
    blueprint = build(request)
    config.refuse_unread()
    return blueprint, request


def _family(published: Published, config: Config) -> tuple[_Build, pixels.Pixels | None]:
    if config.raw("architecture"):
        return resnet.from_timm, pixels.from_timm(config.section("pretrained_cfg"))
    build = config.choice("model_type", "", _FAMILIES)
    if published.processor is None:
        return build, None
    processor = Config(plain_json(published.processor), f"the {hub.PROCESSOR} of {published.name}")
    kind, channels = config.get("model_type", ""), config.get("num_channels", 3)
    images = pixels.from_processor(processor, kind, channels)
    processor.refuse_unread()
    return build, images


def graph_of(blueprint: Blueprint, published: Published, text: TextCodec | None) -> Graph:
    """The whole graph: the family's, with what the task and the options add to it."""
    output = blueprint.output
    if text and published.task in POOLED_TASKS:
        output = sentences.embedding(output, text)
    # Applying the layers again would lose the names that their blocks gave them.
    names = Graph(output).names
    if published.task == "similarity":
        output = sentences.similarity(output)
    return Graph(_with_segments(output, text) if text and text.packs else output, names)


def _with_segments(output: Node, text: TextCodec) -> Node:
    """The same layers, with an input that keeps the examples in a packed row apart."""
    if text.task != "generation" or text.start_id is not None:
        raise ConfigError("packed=True is for a causal language model, such as Llama.")
    segments = Input(SEGMENTS, (None, "time"), "int32", default=0)

    def connect(call: Call, inputs: tuple[Node, ...]) -> Node:
        # Rotary positions need no new start, since attention sees only their differences.
        takes_segments = isinstance(call.layer, Attention | LearnedPositions)
        return building.connect(call.layer, (*inputs, segments) if takes_segments else inputs)

    packed = surgery.rebuild(Graph(output), {}, connect)
    assert isinstance(packed, Node)
    return packed
