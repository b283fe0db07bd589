"""The layers of a transformer in the forms that runtimes have fast operators for."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Primitive

from axonal.nn.execution.lowering import Lowering, lower
from axonal.nn.graph.graph import Graph
from axonal.nn.kernels.kernel import Kernel, Site, scale_and_bias
from axonal.nn.kernels.patterns import Chain
from axonal.nn.layer import Layer
from axonal.nn.layers.activations import GELU
from axonal.nn.layers.attention import Attention
from axonal.nn.layers.normalization import LayerNorm
from axonal.nn.plan import Plan
from axonal.nn.saving.onnx.builder import Value
from axonal.nn.saving.onnx.translator import Rule, Translator

# One of ONNX's operators by name, whose result has the shape and dtype of its first operand.
_operator = Primitive("onnx_operator")
_operator.def_abstract_eval(lambda x, *others, **attributes: x)


def _write_operator(t: Translator, equation: JaxprEqn, *operands: Value) -> str:
    attributes = dict(equation.params)
    return t.op(attributes.pop("op"), *operands, **attributes)


RULES: dict[str, Rule] = {_operator.name: _write_operator}


def _gelu(site: Site[GELU]) -> Array:
    """In the order of operations that a runtime recognises and fuses."""
    (x,) = site.inputs
    return x * (jax.lax.erf(x / math.sqrt(2)) + 1) * 0.5


def _is_over_features(site: Site[LayerNorm]) -> bool:
    mask = site.scope.mask()
    return site.layer.axis == -1 and (mask is None or mask.shape[-1] == 1)


def _layer_norm(site: Site[LayerNorm]) -> Array:
    (x,), epsilon = site.inputs, float(site.layer.epsilon)
    parameters = scale_and_bias(site, x.shape[-1])
    y: Array = _operator.bind(x, *parameters, op="LayerNormalization", epsilon=epsilon)
    return y


def _zeroed(x: Array, real: Array) -> Array:
    """`x` `(batch, time, width)` with 0 at its padding. `Where` takes ten times as long."""
    rows = jnp.concatenate([jnp.zeros((1, x.shape[2]), x.dtype), jax.lax.collapse(x, 0, 2)])
    numbers = jnp.arange(1, real.size + 1, dtype=jnp.int32).reshape(real.shape)
    return jnp.take(rows, numbers * real, 0, mode="clip")


def _is_plain(site: Site[Attention]) -> bool:
    return len(site.inputs) == 3 and not site.layer.window


def _attention(site: Site[Attention]) -> Array:
    layer, (query, key, value) = site.layer, site.inputs
    shaped_query, _, _, real = layer.by_head(site.scope, query, key, value)
    batch, queries, groups, shared, size = shaped_query.shape
    keys, lowest = key.shape[1], jnp.finfo(query.dtype).min
    if real is not None:
        real = jnp.broadcast_to(real, (batch, keys))
        key, value = _zeroed(key, real), _zeroed(value, real)
    # The heads that share a key are stacked as further queries: (batch, groups, queries, size).
    query = query.reshape(batch, queries, -1, size).swapaxes(1, 2).reshape(batch, groups, -1, size)
    key = key.reshape(batch, keys, groups, size).transpose(0, 2, 3, 1)
    value = value.reshape(batch, keys, groups, -1).swapaxes(1, 2)
    scores = _product(query, key) / math.sqrt(size)
    if real is not None:
        scores += jnp.where(real, 0, lowest / 4)[:, None, None]
    if layer.causal:
        # Lower still, so that a query with only padding before it takes that padding's zeros.
        later = jnp.where(jnp.arange(queries)[:, None] < jnp.arange(keys)[None], lowest / 2, 0)
        scores += jnp.tile(later, (shared, 1))[None, None]
    y = _product(_operator.bind(scores, op="Softmax"), value)
    return y.reshape(batch, layer.heads, queries, -1).swapaxes(1, 2).reshape(batch, queries, -1)


def _product(a: Array, b: Array) -> Array:
    return jax.lax.dot_general(a, b, (((3,), (2,)), ((0, 1), (0, 1))))


_KERNELS: dict[type[Layer], Kernel] = {
    GELU: Kernel("onnx_gelu", Chain(GELU), _gelu, lambda site: not site.layer.approximate),
    LayerNorm: Kernel("onnx_layer_norm", Chain(LayerNorm), _layer_norm, _is_over_features),
    Attention: Kernel("onnx_attention", Chain(Attention), _attention, _is_plain),
}


def lowering(graph: Graph) -> Lowering:
    """A graph with these kernels, and every other layer by its plain definition."""
    required = {c: _KERNELS[type(c.layer)] for c in graph.calls if type(c.layer) in _KERNELS}
    return lower(graph, Plan(), "onnx", "inference", required=required)
