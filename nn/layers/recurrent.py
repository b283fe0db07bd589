"""Recurrent layers. They run along axis 1, and skip its masked steps wherever those lie."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.core.errors import ConfigError, ShapeError
from axonal.nn.graph.composite import Composite
from axonal.nn.initializers import Init
from axonal.nn.layer import Layer, as_layer
from axonal.nn.layers.arithmetic import Add
from axonal.nn.layers.combining import Concatenate
from axonal.nn.node import Node
from axonal.nn.scope import Scope

Carry = tuple[Array, ...]
"""The state between steps. Its first part is also the step's output."""


class Recurrent(Layer):
    """`(batch, time, features) -> (batch, units)`, the output of the last real step.

    The state starts at zero, or is given as further inputs: `LSTM(8)(x, h, c)`.

    Attributes:
        return_sequences: Whether to give every step's output, `(batch, time, units)`, with zeros
            at masked steps.
        return_state: Whether to give a tuple: the output, then each part of the final state.
        reverse: Whether to read from the last step to the first. Outputs keep their positions.
    """

    units: int
    return_sequences: bool = False
    _: dataclasses.KW_ONLY
    return_state: bool = False
    reverse: bool = False
    use_bias: bool = True
    kernel_init: Init = "glorot_uniform"
    recurrent_init: Init = "orthogonal"

    floats_only = True
    mixes_rows = False
    # The initial bias of each gate, and the names of the state's parts.
    gate_biases: ClassVar[tuple[float, ...]]
    state_names: ClassVar[tuple[str, ...]] = ("h",)

    def check(self) -> None:
        self.require_positive("units")

    def forward(self, scope: Scope, x: Array, *state: Array) -> Array | tuple[Array, ...]:
        return self.run(scope, x, state, self.recur)

    def run(
        self, scope: Scope, x: Array, state: Carry, recur: Callable[..., tuple[Carry, Array]]
    ) -> Array | tuple[Array, ...]:
        """`forward`, with `recur` or a faster equivalent for the loop."""
        self.window(x.ndim)  # Checks the rank.
        mask = scope.mask()
        if mask is not None:
            if any(size != 1 for size in mask.shape[2:]):
                raise ShapeError("only axis 1, along which it runs, may have a mask.")
            x = jnp.where(mask, x, 0)
            mask = mask.swapaxes(0, 1)
            mask = jnp.broadcast_to(mask, (x.shape[1], *mask.shape[1:]))
        carry = self._initial(scope, (x.shape[0], *x.shape[2:-1], self.units), state)

        carry, outputs = recur(scope, x.swapaxes(0, 1), carry, mask)
        y = outputs.swapaxes(0, 1) if self.return_sequences else carry[0]
        return (y, *carry) if self.return_state else y

    def recur(
        self, scope: Scope, x: Array, carry: Carry, mask: Array | None
    ) -> tuple[Carry, Array]:
        """Run the loop, and return the last carry and the `(time, batch, units)` outputs.

        Args:
            scope: The layer's scope.
            x: The inputs, `(time, batch, features)`.
            carry: The initial state, each part `(batch, units)`.
            mask: `(time, batch, 1)`, true at real steps, or `None`.
        """
        projected, weights = self.input_gates(scope, x), self.cell_weights(scope, x.ndim)
        return self.loop(projected, carry, mask, weights, scope.unroll)

    def loop(
        self,
        projected: Array,
        carry: Carry,
        mask: Array | None,
        weights: Sequence[Array],
        unroll: int = 1,
    ) -> tuple[Carry, Array]:
        """`recur` from `input_gates`, `(time, batch, gates * units)`, and `cell_weights`."""

        def step(old: Carry, inputs: tuple[Array, Array | None]) -> tuple[Carry, Array]:
            gates, real = inputs
            new = self.cell(gates, old, *weights)
            if real is None:
                return new, new[0]
            kept = tuple(jnp.where(real, a, b) for a, b in zip(new, old, strict=True))
            return kept, jnp.where(real, new[0], 0)

        return jax.lax.scan(step, carry, (projected, mask), reverse=self.reverse, unroll=unroll)

    def cell(self, gates: Array, carry: Carry, /, *weights: Array) -> Carry:
        """One step, from its `input_gates`, `(batch, gates * units)`, and `cell_weights`."""
        parts = len(self.gate_biases)
        recurrent = jnp.split(self.project(carry[0], weights[0]), parts, -1)
        recurrent[-1] = sum(weights[1:], recurrent[-1])  # A GRU's last gate has a bias here too.
        return self.gated(jnp.split(gates, parts, -1), recurrent, carry)

    def gated(self, inputs: Sequence[Array], recurrent: Sequence[Array], carry: Carry) -> Carry:
        """The next state, from each gate's input and recurrent terms, both `(batch, units)`."""
        raise NotImplementedError

    def input_gates(self, scope: Scope, x: Array) -> Array:
        """The gates' input terms. One product for all steps is much faster than many."""
        kernel, bias = self.input_weights(scope, x)
        projected = self.project(x, kernel)
        return projected if bias is None else projected + jnp.expand_dims(bias, range(x.ndim - 1))

    def input_weights(self, scope: Scope, x: Array) -> tuple[Array, Array | None]:
        """The kernel and the bias that give the gates' input terms."""
        biases = np.repeat(self.gate_biases, self.units)
        shape = (*self.window(x.ndim), x.shape[-1], biases.size)
        kernel = scope.param("kernel", shape, self.kernel_init)
        return kernel, scope.param("bias", biases.shape, biases) if self.use_bias else None

    def cell_weights(self, scope: Scope, rank: int) -> tuple[Array, ...]:
        """The parameters that every step uses, for an input of this rank."""
        shape = (*self.window(rank), self.units, len(self.gate_biases) * self.units)
        return (scope.param("recurrent_kernel", shape, self.recurrent_init),)

    def window(self, rank: int) -> tuple[int, ...]:
        """The leading axes of both kernels, for an input of this rank."""
        if rank != 3:
            raise ShapeError("it needs (batch, time, features). Use nn.Reshape to get there.")
        return ()

    def project(self, x: Array, kernel: Array) -> Array:
        """Apply a kernel to inputs or to a state."""
        # As a plain matrix, since XLA would transpose the whole gradient of a deeper one.
        return (jax.lax.collapse(x, 0, x.ndim - 1) @ kernel).reshape(*x.shape[:-1], kernel.shape[1])

    def _initial(self, scope: Scope, shape: tuple[int, ...], state: Carry) -> Carry:
        if not state:
            return tuple(jnp.zeros(shape, scope.dtype) for _ in self.state_names)
        fitting = [part.shape in (shape, (1, *shape[1:])) for part in state]
        if len(state) != len(self.state_names) or not all(fitting):
            raise ShapeError(
                f"its initial state is {' and '.join(self.state_names)}, passed after the "
                f"sequence, of shape {(None, *shape[1:])}."
            )
        return tuple(jnp.broadcast_to(part.astype(scope.dtype), shape) for part in state)


class SimpleRNN(Recurrent):
    """`h = activation(x @ kernel + h @ recurrent_kernel + bias)`. See `Recurrent` for options."""

    activation: Literal["tanh", "relu"] = "tanh"

    gate_biases = (0.0,)

    def gated(self, inputs: Sequence[Array], recurrent: Sequence[Array], carry: Carry) -> Carry:
        total = inputs[0] + recurrent[0]
        return (jnp.tanh(total) if self.activation == "tanh" else jax.nn.relu(total),)


class GRU(Recurrent):
    """A gated recurrent unit with gates in the order r, z, n. See `Recurrent` for options.

    As in PyTorch, the reset gate acts after the product: `r * (h @ kernel_n + recurrent_bias)`.

    References:
        Cho et al., 2014: <https://arxiv.org/abs/1406.1078>
    """

    gate_biases = (0.0, 0.0, 0.0)

    def cell_weights(self, scope: Scope, rank: int) -> tuple[Array, ...]:
        (kernel,) = super().cell_weights(scope, rank)
        if not self.use_bias:
            return kernel, jnp.zeros((1, self.units), scope.dtype)
        return kernel, scope.param("recurrent_bias", (self.units,), "zeros")[None]

    def gated(self, inputs: Sequence[Array], recurrent: Sequence[Array], carry: Carry) -> Carry:
        (x_r, x_z, x_n), (h_r, h_z, h_n), (h,) = inputs, recurrent, carry
        reset, keep = jax.nn.sigmoid(x_r + h_r), jax.nn.sigmoid(x_z + h_z)
        return ((1 - keep) * jnp.tanh(x_n + reset * h_n) + keep * h,)


class _LongShortTerm(Recurrent):
    gate_biases = (0.0, 1.0, 0.0, 0.0)
    state_names = ("h", "c")

    def gated(self, inputs: Sequence[Array], recurrent: Sequence[Array], carry: Carry) -> Carry:
        i, f, g, o = map(jnp.add, inputs, recurrent)
        c = jax.nn.sigmoid(f) * carry[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        return jax.nn.sigmoid(o) * jnp.tanh(c), c


class LSTM(_LongShortTerm):
    """Long short-term memory, with the state `(h, c)`. See `Recurrent` for options.

    The gates are in the order i, f, g, o, and the forget gate's bias starts at 1.

    Examples:
        >>> days = nn.Input("days", (None, 30, 3))
        >>> (days >> nn.LSTM(64)).shape  # The output of the last step.
        (None, 64)
    """


class ConvLSTM(_LongShortTerm):
    """An LSTM whose products are convolutions with `"same"` padding, over 1 to 3 spatial axes.

    `(batch, time, *spatial, channels) -> (batch, *spatial, units)`. See `Recurrent` for options.

    References:
        Shi et al., 2015: <https://arxiv.org/abs/1506.04214>
    """

    return_sequences: bool = dataclasses.field(default=False, kw_only=True)
    kernel_size: int | tuple[int, ...] = 3

    def check(self) -> None:
        self.require("kernel_size", bool(self.kernel_size), "a size, or one for each axis")
        self.require_positive("units", "kernel_size")

    def window(self, rank: int) -> tuple[int, ...]:
        size = self.kernel_size
        window = size if isinstance(size, tuple) else (size,) * (rank - 3)
        if not 1 <= len(window) == rank - 3 <= 3:
            raise ShapeError(
                "it needs (batch, time, *spatial, channels) with 1 to 3 spatial axes, and one "
                "kernel size, or one for each."
            )
        return window

    def project(self, x: Array, kernel: Array) -> Array:
        spatial = "DHW"[: kernel.ndim - 2]
        y = jax.lax.conv_general_dilated(
            jax.lax.collapse(x, 0, x.ndim - kernel.ndim + 1),
            kernel,
            (1,) * len(spatial),
            "SAME",
            dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        )
        return y.reshape(*x.shape[:-1], kernel.shape[-1])


class Bidirectional(Composite):
    """Two copies of a recurrent layer, named `forward` and `backward`, that read opposite ways.

    An initial state, like a returned one, lists the forward parts and then the backward ones.

    Attributes:
        merge: Whether the two outputs are joined on the last axis, or added.
    """

    layer: Recurrent
    merge: Literal["concatenate", "add"] = "concatenate"

    def check(self) -> None:
        self.require("layer", isinstance(as_layer(self.layer), Recurrent), "a recurrent layer")
        self.require("layer", not self.layer.reverse, "without reverse=True")

    def build(self, x: Node, *state: Node) -> Any:
        names = self.layer.state_names
        if len(state) not in (0, 2 * len(names)):
            raise ConfigError(
                f"{self.title} takes an initial {' and '.join(names)} for each direction, "
                f"{2 * len(names)} nodes in all, but was given {len(state)}."
            )
        forward_layer = dataclasses.replace(self.layer, name="forward")
        backward_layer = dataclasses.replace(self.layer, name="backward", reverse=True)
        forward = forward_layer(x, *state[: len(names)])
        backward = backward_layer(x, *state[len(names) :])
        merge = Add(name="merge") if self.merge == "add" else Concatenate(name="merge")
        if not self.layer.return_state:
            return merge(forward, backward)
        return merge(forward[0], backward[0]), *tuple(forward)[1:], *tuple(backward)[1:]
