"""Sentence embeddings: the settings of Sentence Transformers, and the layers that follow them."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from axonal.codecs.text import SECOND, TextCodec
from axonal.core.errors import CheckpointError, ConfigError, listing
from axonal.nn.graph import building, surgery
from axonal.nn.graph.graph import Graph
from axonal.nn.layer import Layer
from axonal.nn.layers.arithmetic import Arithmetic, Multiply
from axonal.nn.layers.combining import Concatenate
from axonal.nn.layers.normalization import RMSNorm
from axonal.nn.layers.reductions import Max, Mean, Sum
from axonal.nn.layers.shape import Select
from axonal.nn.node import Input, Node
from axonal.nn.published import hub

MODULES = "modules.json"
_ENCODER, _PROMPTS = "sentence_bert_config.json", "config_sentence_transformers.json"
_STEPS = ("Transformer", "Pooling", "Normalize")
# In the order in which several are joined. The axis goes by number, so that a second text can pass.
_POOLS: dict[str, Callable[[], Layer]] = {
    "cls": lambda: Select(0, 1, name="first"),
    "max": lambda: Max(1, name="max"),
    "mean": lambda: Mean(1, name="mean"),
    "lasttoken": lambda: Select(-1, 1, name="last"),
}
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_EPSILON = 1e-24  # It only keeps a vector of zeros from becoming NaN.


@dataclass(frozen=True)
class SentenceSettings:
    """How a model makes embeddings. One that does not say takes the mean of its states."""

    pooling: Sequence[str] = ("mean",)
    normalizes: bool = False
    max_length: int | None = None
    prefix: str = ""
    lower_case: bool = False


def makes_embeddings(name_or_folder: str | os.PathLike[str], revision: str | None) -> bool:
    """Whether a model was published for sentence embeddings."""
    listed = hub.Repository(name_or_folder, revision).text(MODULES)
    return "Pooling" in (listed or "")


def read(source: hub.Repository) -> SentenceSettings:
    """The published settings. Any step but pooling and a norm is refused."""
    if (listed := source.text(MODULES)) is None:
        return SentenceSettings()
    try:
        folders = [(m["type"].rpartition(".")[2], m["path"]) for m in json.loads(listed)]
    except (AttributeError, LookupError, TypeError, ValueError):
        raise CheckpointError(f"the {MODULES} of {source.name} is no list of modules.") from None
    steps = tuple(step for step, _ in folders)
    if steps not in (_STEPS[:2], _STEPS):
        raise ConfigError(
            f"{source.name} makes its embeddings with {listing(map(repr, steps))}, which is not "
            f"supported.\nSupported: {listing(_STEPS[:2])} and, optionally, {_STEPS[2]}."
        )
    encoder, prompts = source.settings(_ENCODER), source.settings(_PROMPTS)
    prefix = prompts.section("prompts").get(prompts.get("default_prompt_name", ""), "")
    return SentenceSettings(
        _pooling(source, f"{folders[1][1]}/{hub.CONFIG}", prefix),
        steps == _STEPS,
        encoder.get("max_seq_length", 0) or None,
        prefix,
        encoder.get("do_lower_case", False),
    )


def _pooling(source: hub.Repository, file: str, prefix: str) -> list[str]:
    if source.file(file) is None:
        raise CheckpointError(f"cannot load {source.name}: it has no {file}.")
    config = source.settings(file)
    config.require(pooling_mode_mean_sqrt_len_tokens=False, pooling_mode_weightedmean_tokens=False)
    if prefix:
        config.require(include_prompt=True)
    named = config.raw("pooling_mode") or [m for m, f in _FLAGS.items() if config.get(f, False)]
    modes = named if isinstance(named, list) else [named]
    if not modes or modes != [mode for mode in _POOLS if mode in modes]:
        config.refuse("pooling_mode", f"Supported: {listing(map(repr, _POOLS))}.")
    return modes


def files(text: TextCodec, width: int) -> dict[str, Any]:
    """The JSON by which Sentence Transformers opens a folder, in its older form, which all read."""
    steps = _STEPS if text.normalizes else _STEPS[:2]
    kinds = "sentence_transformers.models"
    flags = {flag: mode in text.pooling for mode, flag in _FLAGS.items()}
    prompts = {"prompts": {"default": text.prefix}, "default_prompt_name": "default"}
    return {
        MODULES: [
            {
                "idx": n,
                "name": str(n),
                "path": f"{n}_{step}" if n else "",
                "type": f"{kinds}.{step}",
            }
            for n, step in enumerate(steps)
        ],
        f"1_Pooling/{hub.CONFIG}": {"word_embedding_dimension": width, **flags},
        _ENCODER: {"max_seq_length": text.max_length, "do_lower_case": False},
        _PROMPTS: prompts if text.prefix else {},
    }


def embedding(states: Node, text: TextCodec) -> Node:
    """`(batch, features)`, from the hidden states."""
    pooled = [states >> _POOLS[mode]() for mode in text.pooling]
    x = Concatenate(name="pooled")(*pooled) if pooled[1:] else pooled[0]
    return _of_length_one(x, "unit") if text.normalizes else x


def similarity(first: Node) -> Node:
    """`(batch, 1)`: an embedding's cosine with that of a second text, by the same layers."""
    first = _of_length_one(first, "direction")
    graph, others = Graph(first), dict[Node, Node]()
    for name, node in graph.inputs.items():  # A mask comes before its ids.
        masks = [others[mask] for mask in node.masks.values()]
        shape = None, f"{SECOND}time"
        others[node] = Input(SECOND + name, shape, node.dtype, mask=masks, default=node.default)
    second = surgery.rebuild(graph, others, lambda call, x: building.connect(call.layer, x))
    assert isinstance(second, Node)
    return Multiply(name="products")(first, second) >> Sum(keepdims=True, name="similarity")


def _of_length_one(x: Node, name: str) -> Node:
    x >>= RMSNorm(epsilon=_EPSILON, use_scale=False, name=f"{name}_norm")
    return x >> Arithmetic("*", int(x.shape[-1] or 0) ** -0.5, name=f"{name}_scale")
