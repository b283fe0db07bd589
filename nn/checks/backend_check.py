"""The check that a model gives the same numbers however and wherever it runs."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from axonal import devices
from axonal.errors import AxonalError, ConfigError, brief
from axonal.nn.checks import probes
from axonal.nn.checks.probes import Probed, difference, probe
from axonal.nn.execution import fit_scalers
from axonal.nn.execution.plan import Plan, bind, default_plan
from axonal.nn.model import Model
from axonal.nn.precision import Precision, is_float
from axonal.nn.weights import Weights
from axonal.report import Report, Table

_SAMPLE_ROWS = 8
# Values that cancel to 0 leave rounding noise, so nothing counts as smaller than this.
_NOISE = 0.05


@dataclasses.dataclass(frozen=True)
class Row:
    """One way of running a model, against running it op by op.

    Attributes:
        outputs: The largest relative difference in any layer's outputs.
        gradients: The same for gradients.
        layer: The first layer that disagrees, if one does.
        part: In what it disagrees.
        error: Why the model could not run this way, if it could not.
    """

    backend: str
    outputs: float = np.nan
    gradients: float = np.nan
    layer: str | None = None
    part: Literal["outputs", "gradients"] | None = None
    error: str | None = None

    @property
    def ok(self) -> bool:
        """Whether it ran and agreed."""
        return self.layer is None and self.error is None


@dataclasses.dataclass(frozen=True, repr=False)
class BackendCheck(Report):
    """The result of `check_backends`."""

    precision: Precision
    rows: tuple[Row, ...]

    @property
    def ok(self) -> bool:
        """Whether every way of running the model agrees with the eager one."""
        return all(row.ok for row in self.rows)

    @property
    def layer(self) -> str | None:
        """The first layer that disagrees, if one does."""
        return next((row.layer for row in self.rows if row.layer), None)

    def table(self) -> Table:
        def verdict(row: Row) -> str:
            return row.error or ("agrees" if row.ok else f"{row.layer} differs in its {row.part}")

        limits = (probes.tolerance(self.precision.compute, gradients=g) for g in (False, True))
        return Table(
            f"Backends against eager ({self.precision.name})",
            ("Backend", "Outputs", "Gradients", "Result"),
            [(r.backend, f"{r.outputs:.1e}", f"{r.gradients:.1e}", verdict(r)) for r in self.rows],
            ["Tolerances: {:g} for outputs and {:g} for gradients.".format(*limits)],
        )


def check_backends(
    model: Model,
    weights: Weights | None = None,
    inputs: Any = None,
    *,
    training: bool = False,
    plan: Plan | None = None,
    device: devices.DeviceSpec = None,
) -> BackendCheck:
    """Run a model eagerly, compiled, under `vmap`, with the fast plan and on each device.

    Every layer's outputs and gradients are compared with the eager run's.

    Args:
        model: What to check.
        weights: By default, initial ones.
        inputs: One batch. By default, `model.sample_inputs`.
        training: Whether to check a training pass, with dropout and batch statistics.
        plan: The fast plan. By default, the one that training would choose.
        device: The devices to try. By default, the CPU and every local accelerator.
    """
    if not isinstance(model, Model):
        raise ConfigError(f"check_backends takes an nn.Model, not {type(model).__name__}.")
    named = model.boundary.on_host(model.sample_inputs(_SAMPLE_ROWS) if inputs is None else inputs)
    places = devices.resolve(device) if device else _local_devices()
    with model.precision.scope():
        weights = _initial(model) if weights is None else weights
        model.check(weights)
        arguments = jax.device_put((weights, named), places[0])

        def run(*arguments: Any, **options: Any) -> Probed:
            return probe(model, *arguments, key=jax.random.key(0) if training else None, **options)

        with jax.disable_jit():
            expected, rows = jax.device_get(run(*arguments)), []
        arguments = jax.device_put((*arguments, expected.values), places[0])
        shapes = {name: x.shape for name, x in named.items()}
        plan = plan or default_plan(model.graph, shapes, places[0].platform)
        for backend, function in _backends(run, bind(plan, model.graph), arguments, places):
            try:
                rows.append(_compare(model, backend, jax.device_get(function()), expected))
            except Exception as error:
                text = str(error) if isinstance(error, AxonalError) else brief(error)
                named_in = (name for name in model.graph.names.values() if repr(name) in text)
                rows.append(Row(backend, layer=next(named_in, None), error=text))
    return BackendCheck(model.precision, tuple(rows))


def _local_devices() -> tuple[Any, ...]:
    best = devices.resolve(None)[0]
    return tuple(dict.fromkeys([best, *jax.local_devices(), *devices.resolve("cpu")]))


def _initial(model: Model) -> Weights:
    """Initial weights, with each scaler marked as fitted to a mean of 0 and a deviation of 1."""
    weights = model.init()
    names = {model.graph.name(call) for call in fit_scalers.unfitted(model.graph, weights)}
    state = {
        layer: {
            k: v if is_float(v.dtype) else jnp.ones_like(v) for k, v in weights.state[layer].items()
        }
        for layer in names
    }
    return Weights(weights.params, weights.state | state)


def _backends(
    run: Callable[..., Probed], kernels: Mapping[Any, Any], arguments: Any, places: tuple[Any, ...]
) -> Iterator[tuple[str, Callable[[], Probed]]]:
    compiled = jax.jit(run)

    def mapped(weights: Weights, inputs: Any, anchors: Any) -> Any:
        twice = jax.tree.map(lambda x: jnp.stack([x, x]), inputs)
        return jax.tree.map(lambda x: x[1], jax.vmap(run, (None, 0, None))(weights, twice, anchors))

    def on(place: Any) -> Any:
        return compiled(*jax.device_put(arguments, place))

    planned = jax.jit(functools.partial(run, kernels=kernels)) if kernels else compiled
    yield "compiled", lambda: compiled(*arguments)
    yield "vmap", lambda: jax.jit(mapped)(*arguments)
    yield "fast plan", lambda: planned(*arguments)
    for place in places:
        yield f"device {place.platform}:{place.id}", functools.partial(on, place)


def _compare(model: Model, backend: str, found: Probed, expected: Probed) -> Row:
    graph, dtype = model.graph, model.precision.compute
    names = [graph.name(call) for call in graph.calls]
    forward = [difference(a, b, _NOISE) for a, b in zip(found.real, expected.real, strict=True)]

    def gradients(run: Probed, number: int) -> Any:
        # A shared layer's parameters have their whole gradient only at its first use.
        first = names.index(names[number]) == number
        return run.by_inputs[number], run.by_params.get(names[number]) if first else None

    backward = [
        difference(gradients(found, i), gradients(expected, i), _NOISE) for i in range(len(names))
    ]
    row = Row(backend, max(forward, default=0.0), max(backward, default=0.0))
    for name, gap in zip(names, forward, strict=True):
        if gap > probes.tolerance(dtype):
            return dataclasses.replace(row, layer=name, part="outputs")
    for name, gap in reversed(list(zip(names, backward, strict=True))):
        if gap > probes.tolerance(dtype, gradients=True):
            return dataclasses.replace(row, layer=name, part="gradients")
    return row
