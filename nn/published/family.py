"""The input and result of a family's `build`, and the parts that several families share."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from axonal.core.errors import listing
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

T = TypeVar("T")

Names = Mapping[str, str | tuple[str, ...]]
"""Maps a regular expression for the start of a tensor's name to a layer's or a variable's name.

A tuple of names splits a fused tensor, and an empty one skips the tensor.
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
    """

    config: Config
    tensors: Collection[str]
    classes: int | None
    pixels: Pixels | None

    def task(self, known: Mapping[str, T]) -> T:
        """The task of the class in `architectures`. The first of those known is the default."""
        names = self.config.get("architectures", (next(iter(known)),))
        if len(names) != 1 or names[0] not in known:
            self.config.refuse("architectures", f"Supported: {listing(map(repr, known), 20)}.")
        return known[names[0]]

    def activation(self, key: str, default: str, name: str | None = "mlp_activation") -> Layer:
        return self.config.choice(key, default, _ACTIVATIONS)(name=name)

    def head(self, *, use_bias: bool = True) -> Layer:
        """The classifier: a new one, or the published one."""
        return Dense(self.outputs(), use_bias, name="head")

    def outputs(self) -> int:
        """The size of that classifier."""
        labels = len(self.config.get("id2label", {})) or self.config.get("num_labels", 2)
        return self.classes or labels

    def has_tensor(self, pattern: str) -> bool:
        return any(re.search(pattern, name) for name in self.tensors)


class Blueprint(NamedTuple):
    """A graph, with where its weights come from. The first entry of `names` that fits counts."""

    output: Node
    names: Names
    prefix: str = ""  # An optional prefix of every tensor's name.
    tied: bool = False  # Whether the published head is the embedding's table.
    generates: bool = False  # Whether it scores the next id.

    def rename(self, tensor: str) -> Sequence[str]:
        """The variables that a tensor fills. One that nothing expects keeps its name."""
        bare = tensor.removeprefix(self.prefix)
        for pattern, new in self.names.items():
            if match := re.match(rf"(?:{pattern})(?=\.|$)", bare):
                names = (new,) if isinstance(new, str) else new
                return [match.expand(name) + bare[match.end() :] for name in names]
        return [f"unexpected.{tensor}"]


def in_blocks(prefix: str, names: Names) -> Names:
    """The names within one block, for all the blocks that are numbered after a prefix."""
    return {
        rf"{prefix}.(\d+).{old}": tuple(rf"h\1.{name}" for name in as_tuple(new))
        for old, new in names.items()
    }


def numbered_block(block: TransformerBlock, number: int, **changes: Any) -> TransformerBlock:
    """The block `h<number>`, with layers of its own."""
    activation = block.activation
    activation = dataclasses.replace(activation) if isinstance(activation, Layer) else activation
    return dataclasses.replace(block, name=f"h{number}", activation=activation, **changes)


def ids_input() -> Input:
    """The ids of a text model, with a mask that may be left out."""
    mask = Input("mask", (None, "time"), bool, default=True)
    return Input("ids", (None, "time"), "int32", mask=mask)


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
    request: FamilyRequest, task: str, ids: Node, x: Node, embedding: Embedding, *, tied: bool
) -> Node:
    """A causal model's hidden states, its class by the last real position, or its next ids."""
    if request.classes or task == "class":
        # Where none is published, as for GPT-2, people pad with the id that ends a text.
        end = request.config.raw("eos_token_id")
        x = without_padding(request, x, ids, end if request.classes and type(end) is int else None)
        return x >> Select(-1, "time", name="last") >> request.head(use_bias=False)
    if task == "states":
        return x
    if tied:
        return x >> TiedProjection(embedding)
    return x >> Dense(embedding.vocabulary, use_bias=False, name="head")


def with_dropout(x: Node, rate: float, name: str) -> Node:
    return x >> Dropout(rate, name=name) if rate else x
