"""Inputs on which float32 loses digits, and a kernel's error on them beside the plain definition's.

An error is the norm of the difference from float64, over the norm of the float64 array.
"""

import dataclasses
import zlib

import jax
import numpy as np

from axonal import nn
from axonal.nn.execution import compiler, marks, xla
from axonal.nn.execution.lowering import lower

MOST_TIMES_PLAIN = 4
# An error may come down to one rounding, which is luck. So the results of several draws are pooled.
DRAWS = 8
EPSILON, TINY = np.finfo("float32").eps, np.finfo("float32").tiny


def relative_error(found, exact):
    # XLA flushes subnormal numbers to zero, so values near them have no digits to keep.
    floor = TINY / EPSILON * np.sqrt(exact.size)
    return np.linalg.norm(np.float64(found) - exact) / max(np.linalg.norm(exact), floor)


def stacked(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *jax.device_get(trees))


def errors(found, exact):
    """The error of each array in a tree, by its path."""
    leaves = jax.tree.leaves_with_path(jax.tree.map(relative_error, found, exact))
    return {jax.tree_util.keystr(path, simple=True, separator="/"): e for path, e in leaves}


def assert_as_accurate(found, plain, exact, label=""):
    """The plain definition may be exact by luck, so its error counts as at least one rounding."""
    kernel_errors, plain_errors = errors(found, exact), errors(plain, exact)
    worse = [
        f"{label} {name}: {error:.1e}, where the plain definition has {plain_errors[name]:.1e}"
        for name, error in kernel_errors.items()
        if not error <= MOST_TIMES_PLAIN * max(plain_errors[name], EPSILON)
    ]
    assert not worse, "\n".join(worse)


@dataclasses.dataclass
class Sample:
    """The arrays of one pass. A hardship is a function that changes some of them in place."""

    params: dict
    state: dict
    inputs: dict
    output_grad: np.ndarray


class Comparison:
    """A model's pass with kernels, by the plain definitions, and by those in float64.

    Each is compiled once, for all hardships.
    """

    def __init__(self, output, rows, mode="training", frozen=(), platform="cpu", policy="float32"):
        self.model, self._output_shape = nn.Model(output, policy), output.shape
        self.rows, self.mode, self.frozen, self.platform = rows, mode, frozen, platform
        self._initial = jax.device_get(self.model.init())
        example = self._arguments(self.samples(ordinary, 1)[0])
        self._fast, self.kernels = self._compile(self.model, nn.Plan(fast="*"), example)
        self._plain, _ = self._compile(self.model, nn.Plan(), example)
        self._wide = self.model.with_precision("float64")
        with self._wide.precision.scope():
            self._exact, _ = self._compile(self._wide, nn.Plan(), widened(example))

    def samples(self, hardship, draws=DRAWS):
        rng = np.random.default_rng(zlib.crc32(hardship.__name__.encode()))
        samples = [self._draw(rng) for _ in range(draws)]
        for sample in samples:
            hardship(sample)
        return samples

    def fast(self, samples):
        return stacked([self._fast(*self._arguments(sample)) for sample in samples])

    def plain(self, samples):
        return stacked([self._plain(*self._arguments(sample)) for sample in samples])

    def exact(self, samples):
        with self._wide.precision.scope():
            return stacked([self._exact(*widened(self._arguments(sample))) for sample in samples])

    def _draw(self, rng):
        def shape_of(axes):
            """A named axis ends in its length, as in `time_12`."""
            sizes = (int(a.split("_")[1]) if isinstance(a, str) else a for a in axes[1:])
            return self.rows, *sizes

        inputs = {}
        for name, node in self.model.graph.inputs.items():
            values = rng.normal(size=shape_of(node.shape))
            inputs[name] = values < 0.5 if name.endswith("_mask") else values
        params = jax.tree.map(lambda p: p + rng.normal(0, 0.05, p.shape), self._initial.params)
        output_grad = rng.normal(size=shape_of(self._output_shape))
        return Sample(params, self._initial.state, inputs, output_grad)

    def _arguments(self, sample):
        arrays = nn.Weights(sample.params, sample.state), sample.inputs, sample.output_grad
        return jax.tree.map(lambda x: np.float32(x) if x.dtype.kind == "f" else x, arrays)

    def _compile(self, model, plan, example):
        """The program, under the options that training gives it, and the names of its kernels."""
        graph, precision = model.graph, model.precision
        lowering = lower(graph, plan, self.platform, self.mode)
        key = jax.random.key(0) if self.mode == "training" else None

        def run(weights, inputs, output_grad):
            def forward(params, floats):
                given = weights.replace(params=params), inputs | floats
                result = compiler.run(
                    graph, precision, *given, key=key, lowering=lowering, frozen=self.frozen
                )
                return result.outputs(graph, precision), result.state

            floats = {name: x for name, x in inputs.items() if x.dtype.kind == "f"}
            if self.mode == "inference":
                return {"output": forward(weights.params, floats)[0]}
            output, backward, state = jax.vjp(forward, weights.params, floats, has_aux=True)
            param_grads, input_grads = backward(output_grad)
            trained = {name: x for name, x in param_grads.items() if name not in self.frozen}
            return {"output": output, "state": state, "gradient": trained | input_grads}

        jaxpr = jax.jit(run).trace(*example).jaxpr.jaxpr
        options = xla.compiler_options(jaxpr, self.platform)
        kernels = {mark.kernel for mark in marks.kernels_in(jaxpr)}
        return jax.jit(run, compiler_options=options), kernels


def widened(arrays):
    return jax.tree.map(lambda x: np.float64(x) if x.dtype.kind == "f" else x, arrays)


def named(name):
    """Gives a hardship the name that seeds its draws and labels its failures."""

    def rename(function):
        function.__name__ = name
        return function

    return rename


def ordinary(sample):
    """Inputs of mean 0 and variance 1."""


def pressure_column(sample):
    """One feature is an air pressure in pascals."""
    x = sample.inputs["x"]
    x[..., 0] = 101_325 + 5 * x[..., 0]


def large_mean(sample):
    sample.inputs["x"] += 1000


def large_mean_and_gradient_mean(sample):
    sample.inputs["x"] += 1000
    sample.output_grad += 3


def tiny_variance(sample):
    """Far below a norm's epsilon."""
    sample.inputs["x"] = 1 + 1e-4 * sample.inputs["x"]


def tiny_values(sample):
    sample.inputs["x"] *= 1e-6
    for params in sample.params.values():
        for name in {"bias", "recurrent_bias"} & set(params):
            params[name] *= 1e-6


def huge_values(sample):
    sample.inputs["x"] *= 1e6


def first_value_is_an_outlier(sample):
    """A long sum that starts with it rounds away the other terms."""
    sample.inputs["x"].flat[0] = 1e4


def whole_numbers(sample):
    """The convolution is exact. Otherwise a near tie in a pool would move a gradient by chance."""
    params = sample.params["conv_0"]
    params["kernel"] = np.round(16 * params["kernel"])
    params["bias"] = np.round(16 * params["bias"])
    sample.inputs["x"] = np.round(4 * sample.inputs["x"])


def whole_pressures(sample):
    whole_numbers(sample)
    sample.inputs["x"][..., 0] += 101_325


def activations_near(centre):
    """Every input of the activation lies within about 0.5 of `centre`."""

    @named(f"activations_near_{centre:g}")
    def shift(sample):
        sample.inputs["x"] *= 0.2
        if sample.params:
            sample.params["linear"]["bias"] += centre
        else:
            sample.inputs["x"] += centre

    return shift


def gate_at(gate, bias):
    """One gate of a recurrent layer is saturated in every unit."""

    @named(f"gate_{gate}_at_{bias}")
    def saturate(sample):
        params = sample.params["cell"]
        units = len(params["recurrent_kernel"])
        params["bias"][gate * units : (gate + 1) * units] += bias

    return saturate


def saturated_gates(sample):
    sample.inputs["x"] *= 30


def sharp_softmax(sample):
    sample.inputs["query"] *= 30


def one_hot_softmax(sample):
    sample.inputs["query"] *= 1e12


def keys_with_large_mean(sample):
    """All of a query's logits are huge, and their differences are not."""
    sample.inputs["key"] += 1000


def values_with_large_mean(sample):
    sample.inputs["value"] += 1000


def keys_and_values_with_large_mean(sample):
    sample.inputs["key"] += 100
    sample.inputs["value"] += 100


def attention_sink(sample):
    """The first key takes nearly all of the weight."""
    sample.inputs["query"] += 2
    sample.inputs["key"][:, 0] += 2


def huge_masked_keys(sample):
    masked = ~sample.inputs["key_mask"]
    sample.inputs["key"][masked] = 1e30
    sample.inputs["value"][masked] = -1e30


FAR_FROM_UNIT_SCALE = [
    ordinary,
    pressure_column,
    large_mean,
    large_mean_and_gradient_mean,
    tiny_variance,
    tiny_values,
    huge_values,
    first_value_is_an_outlier,
]
EXACT_PRODUCTS = [whole_numbers, whole_pressures]
ACTIVATION_TAILS = [
    ordinary,
    tiny_values,
    *map(activations_near, (-1e6, -50, -11, -6, -3, 3, 6, 11, 50, 1e6)),
]
HARD_LOGITS = [
    ordinary,
    sharp_softmax,
    one_hot_softmax,
    keys_with_large_mean,
    values_with_large_mean,
    keys_and_values_with_large_mean,
    attention_sink,
]


def hard_gates(gates):
    each_gate = [gate_at(gate, bias) for gate in range(gates) for bias in (-14, -6, 6, 14)]
    return [ordinary, tiny_values, saturated_gates, *each_gate]


def sequence(name, length, width, masked=False):
    axis = f"time_{length}"
    mask = nn.Input(f"{name}_mask", (None, axis), bool) if masked else None
    return nn.Input(name, (None, axis, width), mask=mask)


def attention(length, causal=False, masked=False):
    query, value = (sequence(name, length, 32) for name in ("query", "value"))
    return nn.Attention(2, causal)(query, sequence("key", length, 32, masked), value)
