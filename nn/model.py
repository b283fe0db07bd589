"""`Model`: a graph with a precision policy, and what users do with one."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

import jax

from axonal.devices import DeviceSpec
from axonal.errors import ConfigError
from axonal.nn import adapt, compiler, samples
from axonal.nn import weights as _weights
from axonal.nn.graph import Graph, Outputs
from axonal.nn.inputs import Boundary
from axonal.nn.precision import Precision, entering
from axonal.nn.predict import Predictor, input_batches
from axonal.nn.summary import Summary, summarize
from axonal.nn.weights import Weights


@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class Model:
    """An immutable graph of layers with one precision policy. It holds no weights.

    Args:
        outputs: A node, or a dict of nodes by name.
        precision: A preset's name or a `Precision`.
    """

    graph: Graph
    precision: Precision

    def __init__(self, outputs: Outputs | Graph, precision: str | Precision = "float32") -> None:
        graph = outputs if isinstance(outputs, Graph) else Graph(outputs)
        object.__setattr__(self, "graph", graph)
        object.__setattr__(self, "precision", Precision.of(precision))
        graph.select(self.precision.pinned)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name} {node.shape}" for name, node in self.graph.inputs.items())
        return f"<Model of {len(self.graph.calls)} layers, {self.precision.name}, on {inputs}>"

    def with_precision(self, precision: str | Precision) -> "Model":
        """The same graph under another policy."""
        return Model(self.graph, precision)

    def summary(self, batch_size: int | None = None) -> Summary:
        """A table of the layers, their shapes and their parameters. It allocates no weights."""
        return summarize(self.graph, self.precision, batch_size)

    def init(self, seed: int = 0, reuse: Weights | None = None) -> Weights:
        """Initial weights. A layer's values depend only on the seed and its name.

        Args:
            seed: A whole number.
            reuse: Weights to copy, layer by layer, where names match. What was reused and what
                was initialised is reported through the `axonal` logger.
        """
        return _weights.initialize(self.graph, self.precision, seed, reuse)

    def check(self, weights: Weights) -> None:
        """Raise unless `weights` have exactly this model's layers, shapes and dtypes."""
        _weights.check(weights, self.weight_specs, self.precision)

    def cast(self, weights: Weights) -> Weights:
        """Weights converted to this model's policy."""
        return _weights.cast(weights, self.weight_specs, self.precision)

    def adapt(self, weights: Weights, dataset: Any) -> Weights:
        """Weights with every `Standardize` and `Unstandardize` fitted to a dataset."""
        self.check(weights)
        if hasattr(dataset, "shape") or isinstance(dataset, Mapping | tuple):
            raise ConfigError("adapt takes a dataset. Wrap arrays as data.from_arrays(x, y).")
        calls = adapt.scalers(self.graph)
        return adapt.adapt(self, weights, lambda: input_batches(dataset, 1024), calls)

    def apply(self, weights: Weights, inputs: Any) -> Any:
        """Pure inference, for use under `jit`, `grad` and `vmap`.

        Compiled code cannot raise, so there an index out of range or an unfitted `Standardize`
        makes the outputs NaN.
        """
        return self._run(weights, inputs, None)[0]

    def forward(self, weights: Weights, inputs: Any, key: jax.Array) -> tuple[Any, Weights]:
        """A pure training pass: the outputs, and the weights with their state updated."""
        if not isinstance(key, jax.Array):
            raise ConfigError(
                f"forward needs a random key, such as jax.random.key(0), not {key!r}."
            )
        return self._run(weights, inputs, key)

    def predict(
        self,
        weights: Weights,
        inputs: Any,
        batch_size: int = 256,
        mode: Literal["compiled", "eager"] = "compiled",
        *,
        device: DeviceSpec = None,
    ) -> Any:
        """Check the inputs, run them in batches and return NumPy: an array, or a dict of them.

        Args:
            weights: The model's weights.
            inputs: An array, a dict of arrays by input name, or a dataset.
            batch_size: The most rows that run at once.
            mode: `"eager"` runs op by op, so that `print` and breakpoints in a layer work.
            device: Where to run. By default, where the weights are.
        """
        return self._predictor(weights, inputs, batch_size, mode, device)

    def sample_inputs(
        self,
        batch_size: int,
        seed: int = 0,
        *,
        sizes: Mapping[str, int] = {},
        ranges: Mapping[str, tuple[float, float]] = {},
    ) -> Any:
        """Valid random inputs: an array, or a dict of them if there are several inputs.

        Index inputs are drawn from the range that the layers which consume them allow.

        Args:
            batch_size: The number of rows.
            seed: A whole number.
            sizes: Sizes of named axes; the default is 16.
            ranges: `(low, high)` by input name, for what the graph cannot tell.
        """
        named = samples.sample_inputs(self, batch_size, seed, sizes, ranges)
        return named if len(named) > 1 else next(iter(named.values()))

    @cached_property
    def weight_specs(self) -> Weights:
        """The weights' shapes and dtypes, as `jax.ShapeDtypeStruct` leaves."""
        return _weights.abstract(self.graph, self.precision)

    @cached_property
    def boundary(self) -> Boundary:
        """The checks on this model's inputs."""
        return Boundary(self.graph, self.precision)

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self)

    def _run(self, weights: Weights, inputs: Any, key: jax.Array | None) -> tuple[Any, Weights]:
        with entering(self.precision, (weights, inputs, key)):
            self.check(weights)
            named = self.boundary.on_device(inputs)
            result = compiler.run(self.graph, self.precision, weights, named, key=key)
            result.raise_faults()
            return result.outputs(self.graph, self.precision), Weights(weights.params, result.state)
