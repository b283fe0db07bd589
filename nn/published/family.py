"""The input and result of a family's `build`, and the parts that several families share."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from axonal.codecs.text import IDS, MASK, Task
from axonal.core.errors import ConfigError, listing
from axonal.nn.layer import Layer
from axonal.nn.layers.activations import GELU, ReLU, SiLU
from axonal.nn.layers.dropout import Dropout
from axonal.nn.layers.linear import Dense, Embedding, TiedProjection
from axonal.nn.layers.padding_ids import ApplyMask, IsNotPadding
from axonal.nn.layers.shape import Select, as_tuple
from axonal.nn.layers.transformer import TransformerBlock
from axonal.nn.node import Input, Node
from axonal.nn.published.config import Config
from axonal.nn.published.pixels import Pixels

HEAD = "head"

Architectures = Mapping[str, Task]
"""The task of each of a family's classes in `transformers`. The first is the default."""

Names = Mapping[str, str | tuple[str, ...]]
"""Maps a regular expression for the start of a tensor's name to a layer's or a variable's name.

A tuple of names splits a fused tensor, and an empty one skips the tensor. Saving reads the map
backwards, so an expression that is not skipped holds only literal text and groups of digits.
"""

_TANH_GELU = functools.partial(GELU, approximate=True)
_ACTIVATIONS: dict[str, Callable[..., Layer]] = {
    "gelu": GELU,
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "relu": ReLU,
    "silu": SiLU,
    "swish": SiLU,
}


@dataclasses.dataclass(frozen=True)
class FamilyRequest:
    """A published model, and what the user wants of it.

    Attributes:
        tensors: The names of the published tensors, on which only the head may depend.
        classes: The size of a new head, in place of the published one.
        pixels: How an image model's input is prepared, if that is published.
        wanted: A task in place of the published one.
        looked_for: The patterns that `has_tensor` got. Without any, `tensors` made no difference.
    """

    config: Config
    tensors: Collection[str]
    classes: int | None
    pixels: Pixels | None
    wanted: Task | None = None
    looked_for: list[str] = dataclasses.field(default_factory=list)

    def task(self, known: Architectures) -> Task:
        """The task of the graph to build: the published one, unless the user changes it."""
        names = self.config.get("architectures", (next(iter(known)),))
        if len(names) != 1 or names[0] not in known:
            self.config.refuse("architectures", f"Supported: {listing(map(repr, known), 20)}.")
        published = known[names[0]]
        if not (self.wanted or self.classes):
            return published
        task = self.wanted or ("tagging" if published == "tagging" else "classification")
        if task not in known.values():
            raise ConfigError(
                f"Axonal has no head for {task} on a {names[0]}. Choose another model."
            )
        return task

    def activation(self, key: str, default: str, name: str | None = "mlp_activation") -> Layer:
        return self.config.choice(key, default, _ACTIVATIONS)(name=name)

    def head(self, *, use_bias: bool = True) -> Layer:
        """The classifier: a new one, or the published one."""
        return Dense(self.outputs(), use_bias, name=HEAD)

    def outputs(self) -> int:
        """The size of that classifier."""
        labels = len(self.config.get("id2label", {})) or self.config.get("num_labels", 2)
        return self.classes or labels

    def has_tensor(self, pattern: str) -> bool:
        self.looked_for.append(pattern)
        return any(re.search(pattern, name) for name in self.tensors)


class Blueprint(NamedTuple):
    """A graph, with where its weights come from. The first entry of `names` that fits counts."""

    output: Node
    names: Names
    task: Task
    architectures: Architectures
    prefix: str = ""  # An optional prefix of every tensor's name.
    tied: bool = False  # Whether the published head is the embedding's table.
    modules: Names | None = None  # Where transformers 5 names its modules unlike its files.

    def for_adapters(self) -> "Blueprint":
        """The same under the names of the modules, by which PEFT knows them."""
        return self._replace(names={**(self.modules or {}), **self.names})

    def rename(self, tensor: str) -> Sequence[str]:
        """The variables that a tensor fills. One that nothing expects keeps its name."""
        bare = tensor.removeprefix(self.prefix)
        for pattern, new in self.names.items():
            if match := re.match(rf"(?:{pattern})(?=\.|$)", bare):
                names = (new,) if isinstance(new, str) else new
                return [match.expand(name) + bare[match.end() :] for name in names]
        return [f"unexpected.{tensor}"]


def in_blocks(prefix: str, names: Names, stack: str = "") -> Names:
    """The names within one block, for all the blocks that are numbered after a prefix."""
    return {
        rf"{prefix}.(\d+).{old}": tuple(rf"{stack}h\1.{name}" for name in as_tuple(new))
        for old, new in names.items()
    }


def numbered_block(block: TransformerBlock, number: int, **changes: Any) -> TransformerBlock:
    """The block `h<number>`, with layers of its own."""
    activation = block.activation
    activation = dataclasses.replace(activation) if isinstance(activation, Layer) else activation
    return dataclasses.replace(block, name=f"h{number}", activation=activation, **changes)


def image_tasks(prefix: str) -> Architectures:
    """The task of each class of a family of image models."""
    return {f"{prefix}Model": "states", f"{prefix}ForImageClassification": "classification"}


def ids_input(prefix: str = "") -> Input:
    """The ids of a text model, with a mask that may be left out."""
    shape = None, f"{prefix}time"
    return Input(prefix + IDS, shape, "int32", mask=Input(prefix + MASK, shape, bool, default=True))


def without_padding(request: FamilyRequest, x: Node, ids: Node, default: int | None) -> Node:
    """A sequence whose mask also leaves out the published padding id, if there is one."""
    padding = request.config.raw("pad_token_id")
    padding = default if padding is None else padding
    if padding is None:
        return x
    real = IsNotPadding(request.config.get("pad_token_id", padding), name="real")(
        ids, ids.masks["time"]
    )
    return ApplyMask(name="masked")(x, real)


def decoder_output(
    request: FamilyRequest, task: Task, ids: Node, x: Node, embedding: Embedding, *, tied: bool
) -> Node:
    """A causal model's hidden states, its class by the last real position, or its next ids."""
    if task == "classification":
        x = without_padding(request, x, ids, padding_for_new_head(request))
        return x >> Select(-1, "time", name="last") >> request.head(use_bias=False)
    if task == "states":
        return x
    if tied:
        return x >> TiedProjection(embedding)
    return x >> Dense(embedding.vocabulary, use_bias=False, name="head")


def padding_for_new_head(request: FamilyRequest) -> int | None:
    """Where no padding id is published, as for GPT-2, people pad with the id that ends a text."""
    end = request.config.raw("eos_token_id")
    return end if request.classes and type(end) is int else None


def decoder_heads(task: Task) -> Names:
    """The names of the tensors of a causal model's heads."""
    return {"lm_head": "head"} if task == "generation" else {"score": "head", "lm_head": ()}


def with_dropout(x: Node, rate: float, name: str) -> Node:
    return x >> Dropout(rate, name=name) if rate else x
