"""Multi-head attention and the transformer block, both made of ordinary layers."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal

from axonal.core.errors import ShapeError, lookup
from axonal.core.options import is_number
from axonal.nn.graph.composite import Composite
from axonal.nn.layer import Layer, as_layer
from axonal.nn.layers.activations import GELU, ReLU, SiLU
from axonal.nn.layers.arithmetic import Add, Arithmetic, Multiply
from axonal.nn.layers.attention import Attention
from axonal.nn.layers.attention_pairs import TakesPairs, kind_of, pairs_among
from axonal.nn.layers.dropout import Dropout, StochasticDepth
from axonal.nn.layers.linear import Dense, Scale
from axonal.nn.layers.normalization import LayerNorm, RMSNorm
from axonal.nn.layers.positions import RotaryPositions
from axonal.nn.layers.shape import Reshape
from axonal.nn.node import Node

_ACTIVATIONS: dict[str, type[Layer]] = {"gelu": GELU, "relu": ReLU, "silu": SiLU}


class _Attending(Composite, TakesPairs):
    """What the two layers below check alike."""

    heads: int
    kv_heads: int | None = dataclasses.field(default=None, kw_only=True)
    rotary: bool | RotaryPositions = dataclasses.field(default=False, kw_only=True)
    window: int | None = dataclasses.field(default=None, kw_only=True)
    qkv_bias: bool | None = dataclasses.field(default=None, kw_only=True)
    qk_norm: bool | RMSNorm | LayerNorm = dataclasses.field(default=False, kw_only=True)
    scaled: bool = dataclasses.field(default=True, kw_only=True)

    def check_attention(self, causal: bool, dropout: float) -> None:
        self.require_positive("heads", "kv_heads", "window")
        self.require("window", causal or not self.window, "left out unless causal=True")
        self.require("kv_heads", self.heads % (self.kv_heads or 1) == 0, "a divisor of heads")
        self.require("dropout", 0 <= dropout < 1, "at least 0 and below 1")
        valid = isinstance(self.rotary, bool | RotaryPositions)
        self.require("rotary", valid, "True, False or an nn.RotaryPositions")
        valid = isinstance(self.qk_norm, bool | RMSNorm | LayerNorm)
        self.require("qk_norm", valid, "True, False, an nn.RMSNorm or an nn.LayerNorm")

    def __call__(self, *inputs: Node, **pairs: Node | None) -> Node:
        """Add this layer to the graph, with any `bias`, `mask` and `segments` for `Attention`."""
        for node in inputs:
            if isinstance(node, Node) and node is not inputs[0] and kind_of(node):
                raise ShapeError(
                    f"{self!r} cannot attend to {node!r}.\nPass bias=, mask= and segments= by "
                    "name. A mask of padding goes on the input, as nn.Input(..., mask=mask)."
                )
        return super().__call__(*inputs, **pairs)

    def split_inputs(self, *others: Node | None) -> tuple[list[Node], dict[str, Node]]:
        """Split the extra inputs into sequences, and `bias`, `mask` and `segments` by name."""
        nodes = list(filter(None, others))
        sequences = [node for node in nodes if not kind_of(node)]
        return sequences, pairs_among(filter(kind_of, nodes)).given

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
    layers `query`, `key`, `value` and `output`, around an `Attention` named `attend`. A call takes
    its `bias=`, `mask=` and `segments=`.

    Attributes:
        head_size: The size of a head; by default the width of `x` divided by `heads`.
        causal: Whether a position sees only itself and earlier ones.
        dropout: The share of attention weights that training drops.
        units: The width of the result; by default that of `x`.
        kv_heads: Fewer heads for keys and values, which groups of query heads then share.
        rotary: Whether queries and keys pass through `RotaryPositions`, or one to take the options
            from, as in `rotary=nn.RotaryPositions(base=500_000)`.
        window: A sliding window, as in `Attention`.
        qkv_bias: Whether `query`, `key` and `value` have biases, where `use_bias` says otherwise.
        qk_norm: Whether each head's queries and keys pass through an `RMSNorm`, or a norm to take
            the options from, as in `qk_norm=nn.LayerNorm()`.
        scaled: Whether scores are divided by the root of the head's size, which T5 leaves out.

    References:
        Vaswani et al., 2017: <https://arxiv.org/abs/1706.03762>
    """

    head_size: int | None = None
    causal: bool = False
    dropout: float = 0.0
    units: int | None = None
    use_bias: bool = True

    def check(self) -> None:
        self.check_attention(self.causal, self.dropout)
        self.require_positive("head_size", "units")

    def build(
        self, x: Node, key: Node | None = None, value: Node | None = None, *more: Node
    ) -> Node:
        sequences, pairs = self.split_inputs(key, value, *more)
        if len(sequences) > 2:
            raise ShapeError(f"{self!r} takes at most three sequences: a query, a key and a value.")
        key, value = (sequences or [x])[0], (sequences or [x])[-1]
        for node in (key, value):
            self.width(node)
        size = self.head_size or self.width(x, self.heads) // self.heads
        units = self.units or self.width(x)
        groups = self.kv_heads or self.heads
        use_bias = self.use_bias if self.qkv_bias is None else self.qkv_bias
        query = x >> Dense(self.heads * size, use_bias, name="query")
        key = key >> Dense(groups * size, use_bias, name="key")
        value = value >> Dense(groups * size, use_bias, name="value")
        if self.qk_norm:
            norm = RMSNorm() if self.qk_norm is True else self.qk_norm
            query = _by_head(query, self.heads, size, norm, "query")
            key = _by_head(key, groups, size, norm, "key")
        if self.rotary:
            rotary = RotaryPositions() if self.rotary is True else self.rotary
            query = query >> dataclasses.replace(rotary, heads=self.heads, name="query_rotary")
            key = key >> dataclasses.replace(rotary, heads=groups, name="key_rotary")
        if not self.scaled:  # This undoes the division, so that every kernel of attention applies.
            query >>= Arithmetic("*", math.sqrt(size), name="query_scale")
        attend = Attention(self.heads, self.causal, self.dropout, window=self.window, name="attend")
        return attend(query, key, value, **pairs) >> Dense(units, self.use_bias, name="output")


def _by_head(x: Node, heads: int, size: int, norm: Layer, name: str) -> Node:
    """A norm over each head's features, with one set of weights for all heads."""
    x >>= Reshape((-1, heads, size), name=f"{name}_heads")
    x >>= dataclasses.replace(norm, name=f"{name}_norm")
    return x >> Reshape((-1, heads * size), name=f"{name}_joined")


class TransformerBlock(_Attending):
    """Self-attention and then a two-layer perceptron, each with a residual and a norm.

    The shape `(batch, time, features)` is kept. `block(x, context)` is a decoder block, which
    attends to `context` in between. The layers with weights are `attention/query`, `.../key`,
    `.../value`, `.../output`, `attention_norm`, `mlp_in`, `mlp_out` and `mlp_norm`, and in a
    decoder also `cross_attention/...` and `cross_attention_norm`. A call's `bias=`, `mask=` and
    `segments=` go to the self-attention.

    Attributes:
        hidden: The inner width of the perceptron.
        norm_first: Whether a norm precedes each branch, as in GPT-2, or follows each sum, as in
            BERT.
        dropout: The rate on the attention weights and on each branch's result.
        activation: `"gelu"`, `"relu"`, `"silu"` or a layer.
        epsilon: That of the norms.
        norm: `LayerNorm` or, as in Llama, `RMSNorm`.
        gated: Whether the perceptron multiplies `mlp_in` by the activation of a third layer,
            `mlp_gate`. With `"silu"`, that is SwiGLU.
        use_bias: Whether the dense layers and a `LayerNorm` have biases.
        attention_dropout: The rate on the attention weights, where it differs from `dropout`.
        mlp_dropout: The same for the perceptron's result.
        hidden_dropout: A rate on the perceptron's hidden units.
        stochastic_depth: The chance that training leaves a branch out for an example.
        layer_scale: The first value of a learned factor on each feature of a branch's result.
        causal, kv_heads, rotary, window, qk_norm: As in `MultiHeadAttention`, for the
            self-attention.
        head_size, qkv_bias, scaled: As in `MultiHeadAttention`.
    """

    hidden: int
    causal: bool = False
    norm_first: bool = True
    dropout: float = 0.0
    activation: str | Layer = "gelu"
    epsilon: float = 1e-5
    _: dataclasses.KW_ONLY
    norm: Literal["layer", "rms"] = "layer"
    gated: bool = False
    use_bias: bool = True
    head_size: int | None = None
    attention_dropout: float | None = None
    mlp_dropout: float | None = None
    hidden_dropout: float = 0.0
    stochastic_depth: float = 0.0
    layer_scale: float | None = None

    def check(self) -> None:
        self.check_attention(self.causal, self.dropout)
        self.require_positive("hidden", "head_size")
        for option in "attention_dropout", "mlp_dropout", "hidden_dropout", "stochastic_depth":
            rate = getattr(self, option)
            valid = rate is None or (isinstance(rate, int | float) and 0 <= rate < 1)
            self.require(option, valid, "at least 0 and below 1")
        self.require("epsilon", self.epsilon > 0, "above 0")
        is_factor = self.layer_scale is None or is_number(self.layer_scale)
        self.require("layer_scale", is_factor, "a first value such as 1e-5, or None")
        self._activation()

    def build(self, x: Node, context: Node | None = None, *more: Node) -> Node:
        width = self.width(x, 1 if self.head_size else self.heads)
        contexts, pairs = self.split_inputs(context, *more)
        if len(contexts) > 1:
            raise ShapeError(f"{self!r} takes a sequence, and at most one more as its context.")
        rate = self.dropout if self.attention_dropout is None else self.attention_dropout
        cross = MultiHeadAttention(
            self.heads,
            self.head_size,
            dropout=rate,
            use_bias=self.use_bias,
            qkv_bias=self.qkv_bias,
            scaled=self.scaled,
            name="cross_attention",
        )
        attention = dataclasses.replace(
            cross,
            causal=self.causal,
            kv_heads=self.kv_heads,
            rotary=self.rotary,
            window=self.window,
            qk_norm=self.qk_norm,
            name="attention",
        )
        x = self._residual("attention", x, lambda y: attention(y, **pairs), self.dropout)
        if contexts:
            x = self._residual("cross_attention", x, lambda y: cross(y, *contexts), self.dropout)
        out = Dense(width, self.use_bias, name="mlp_out")
        mlp_rate = self.dropout if self.mlp_dropout is None else self.mlp_dropout
        return self._residual("mlp", x, lambda y: self._hidden(y) >> out, mlp_rate)

    def _hidden(self, x: Node) -> Node:
        y = x >> Dense(self.hidden, self.use_bias, name="mlp_in")
        if self.gated:
            gate = x >> Dense(self.hidden, self.use_bias, name="mlp_gate") >> self._activation()
            y = Multiply(name="mlp_product")(gate, y)
        else:
            y >>= self._activation()
        return (
            y >> Dropout(self.hidden_dropout, name="hidden_dropout") if self.hidden_dropout else y
        )

    def _activation(self) -> Layer:
        if isinstance(self.activation, str):
            return lookup("activation", self.activation, _ACTIVATIONS)(name="mlp_activation")
        return as_layer(self.activation)

    def _residual(self, name: str, x: Node, branch: Callable[[Node], Node], dropout: float) -> Node:
        kind, norm_bias = (RMSNorm, False) if self.norm == "rms" else (LayerNorm, self.use_bias)
        norm = kind(epsilon=self.epsilon, use_bias=norm_bias, name=f"{name}_norm")
        y = branch(norm(x) if self.norm_first else x)
        if self.layer_scale is not None:
            y = y >> Scale(scale_init=self.layer_scale, name=f"{name}_scale")
        if dropout:
            y = y >> Dropout(dropout, name=f"{name}_dropout")
        if self.stochastic_depth:
            y = y >> StochasticDepth(self.stochastic_depth, name=f"{name}_depth")
        y = Add(name=f"{name}_residual")(x, y)
        return y if self.norm_first else norm(y)
