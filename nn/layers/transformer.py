"""Multi-head attention and the transformer block, both made of ordinary layers."""

import dataclasses
from collections.abc import Callable

from axonal.errors import ShapeError, lookup
from axonal.nn.graph.composite import Composite
from axonal.nn.layer import Layer, as_layer
from axonal.nn.layers.activations import GELU, ReLU, SiLU
from axonal.nn.layers.arithmetic import Add
from axonal.nn.layers.attention import Attention, RotaryPositions
from axonal.nn.layers.dropout import Dropout
from axonal.nn.layers.linear import Dense
from axonal.nn.layers.normalization import LayerNorm
from axonal.nn.node import Node

_ACTIVATIONS: dict[str, type[Layer]] = {"gelu": GELU, "relu": ReLU, "silu": SiLU}


class _Attending(Composite):
    """What the two layers below check alike."""

    heads: int
    kv_heads: int | None = dataclasses.field(default=None, kw_only=True)
    rotary: bool = dataclasses.field(default=False, kw_only=True)

    def check_attention(self, dropout: float) -> None:
        self.require_positive("heads", "kv_heads")
        self.require("kv_heads", self.heads % (self.kv_heads or 1) == 0, "a divisor of heads")
        self.require("dropout", 0 <= dropout < 1, "at least 0 and below 1")

    def width(self, x: Node, parts: int = 1) -> int:
        """The number of features of a sequence, which must split into `parts`."""
        width = x.shape[-1] if len(x.shape) == 3 else None
        if not isinstance(width, int):
            raise ShapeError(
                f"{self!r} cannot take {x.shape}: it needs (batch, time, features), with a fixed "
                "number of features."
            )
        if width % parts:
            raise ShapeError(
                f"{self!r} cannot take {x.shape}: {width} features do not split into {parts} "
                "heads. Change the width or the number of heads."
            )
        return width


class MultiHeadAttention(_Attending):
    """Self-attention, `layer(x)`, or cross-attention, `layer(x, context)` or `layer(x, k, v)`.

    Inputs are `(batch, time, features)`, and masked keys get no weight. Inside are the `Dense`
    layers `query`, `key`, `value` and `output`, around an `Attention` named `attend`.

    Attributes:
        head_size: The size of a head; by default the width of `x` divided by `heads`.
        causal: Whether a position sees only itself and earlier ones.
        dropout: The share of attention weights that training drops.
        units: The width of the result; by default that of `x`.
        kv_heads: Fewer heads for keys and values, which groups of query heads then share.
        rotary: Whether queries and keys pass through `RotaryPositions`.
    """

    head_size: int | None = None
    causal: bool = False
    dropout: float = 0.0
    units: int | None = None
    use_bias: bool = True

    def check(self) -> None:
        self.check_attention(self.dropout)
        self.require_positive("head_size", "units")

    def build(self, x: Node, key: Node | None = None, value: Node | None = None) -> Node:
        key = key or x
        value = value or key
        for node in (key, value):
            self.width(node)
        size = self.head_size or self.width(x, self.heads) // self.heads
        units, groups = self.units or self.width(x), self.kv_heads or self.heads
        query = x >> Dense(self.heads * size, self.use_bias, name="query")
        key = key >> Dense(groups * size, self.use_bias, name="key")
        value = value >> Dense(groups * size, self.use_bias, name="value")
        if self.rotary:
            query = query >> RotaryPositions(self.heads, name="query_rotary")
            key = key >> RotaryPositions(groups, name="key_rotary")
        y = Attention(self.heads, self.causal, self.dropout, name="attend")(query, key, value)
        return y >> Dense(units, self.use_bias, name="output")


class TransformerBlock(_Attending):
    """Self-attention and then a two-layer perceptron, each with a residual and a `LayerNorm`.

    The shape `(batch, time, features)` is kept. `block(x, context)` is a decoder block, which
    attends to `context` in between. The layers with weights are `attention/query`, `.../key`,
    `.../value`, `.../output`, `attention_norm`, `mlp_in`, `mlp_out` and `mlp_norm`, and in a
    decoder also `cross_attention/...` and `cross_attention_norm`.

    Attributes:
        hidden: The inner width of the perceptron.
        norm_first: Whether a norm precedes each branch, as in GPT-2, or follows each sum, as in
            BERT.
        dropout: The rate on the attention weights and on each branch's result.
        activation: `"gelu"`, `"relu"`, `"silu"` or a layer.
        epsilon: That of the norms.
        causal, kv_heads, rotary: As in `MultiHeadAttention`, for the self-attention.
    """

    hidden: int
    causal: bool = False
    norm_first: bool = True
    dropout: float = 0.0
    activation: str | Layer = "gelu"
    epsilon: float = 1e-5

    def check(self) -> None:
        self.check_attention(self.dropout)
        self.require_positive("hidden")
        self.require("epsilon", self.epsilon > 0, "above 0")
        self._activation()

    def build(self, x: Node, context: Node | None = None) -> Node:
        width = self.width(x, self.heads)
        cross = MultiHeadAttention(self.heads, dropout=self.dropout, name="cross_attention")
        own = dataclasses.replace(
            cross, causal=self.causal, kv_heads=self.kv_heads, rotary=self.rotary, name="attention"
        )
        x = self._residual("attention", x, own)
        if context is not None:
            x = self._residual("cross_attention", x, lambda y: cross(y, context))
        mlp = Dense(self.hidden, name="mlp_in") >> self._activation()
        return self._residual("mlp", x, mlp >> Dense(width, name="mlp_out"))

    def _activation(self) -> Layer:
        if isinstance(self.activation, str):
            return lookup("activation", self.activation, _ACTIVATIONS)(name="mlp_activation")
        return as_layer(self.activation)

    def _residual(self, name: str, x: Node, branch: Callable[[Node], Node]) -> Node:
        norm = LayerNorm(epsilon=self.epsilon, name=f"{name}_norm")
        y = branch(norm(x) if self.norm_first else x)
        if self.dropout:
            y = y >> Dropout(self.dropout, name=f"{name}_dropout")
        y = Add(name=f"{name}_residual")(x, y)
        return y if self.norm_first else norm(y)
