"""The check that a model gives the same numbers however and wherever it runs."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from axonal.core.errors import AxonalError, ConfigError, brief
from axonal.core.hardware import devices
from axonal.core.report import Report, Table
from axonal.nn.checks.probes import ByPort, Probed, probe, unmasked
from axonal.nn.execution import compiler, fit_scalers, marks, unrounded
from axonal.nn.execution.default_plan import default_plan
from axonal.nn.execution.lowering import Lowering, lower, mixes_rows
from axonal.nn.execution.tolerances import difference, rounding, tolerance
from axonal.nn.execution.xla import Compiled
from axonal.nn.graph.graph import Graph
from axonal.nn.host_arrays import HostArray
from axonal.nn.kernels.kernel import Mode
from axonal.nn.model import Model, boundary_of
from axonal.nn.node import Node
from axonal.nn.plan import Plan
from axonal.nn.precision import Precision, is_float
from axonal.nn.weights import Weights

_SAMPLE_ROWS, _SAMPLE_TILE = 8, 3
# Differences are relative to at least this, since values that cancel to 0 are all rounding noise.
_NOISE = 0.05


@dataclasses.dataclass(frozen=True)
class BackendRow:
    """One way of running a model, against running it op by op.

    Attributes:
        outputs: The largest relative difference in any layer's outputs.
        gradients: The same for gradients.
        layer: The first layer that disagrees, if one does.
        part: In what it disagrees.
        error: Why the model could not run this way, if it could not.
        tile: The rows of each tile, if it ran in tiles.
        kernels: The kernels that ran, each with its `layers` and its name as `kernel`.
    """

    backend: str
    outputs: float = np.nan
    gradients: float = np.nan
    layer: str | None = None
    part: Literal["outputs", "gradients"] | None = None
    error: str | None = None
    tile: int | None = None
    kernels: tuple[marks.Mark, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether it ran and agreed."""
        return self.layer is None and self.error is None


@dataclasses.dataclass(frozen=True, repr=False)
class BackendCheck(Report):
    """The result of `check_backends`."""

    precision: Precision
    rows: tuple[BackendRow, ...]
    platform: str = "cpu"

    @property
    def ok(self) -> bool:
        """Whether every way of running the model agrees with the eager one."""
        return all(row.ok for row in self.rows)

    @property
    def layer(self) -> str | None:
        """The first layer that disagrees, if one does."""
        return next((row.layer for row in self.rows if row.layer), None)

    def table(self) -> Table:
        def verdict(row: BackendRow) -> str:
            return row.error or ("agrees" if row.ok else f"{row.layer} differs in its {row.part}")

        planned = [
            f"The {row.backend} ran {f'in tiles of {row.tile} rows, ' * bool(row.tile)}with "
            f"{', '.join(dict.fromkeys(str(mark.kernel) for mark in row.kernels)) or 'no kernel'}."
            for row in self.rows
            if row.tile or row.kernels
        ]
        dtype = rounding(self.precision, self.platform)
        limits = (tolerance(dtype, gradients=g) for g in (False, True))
        return Table(
            f"Backends against eager ({self.precision.name})",
            ("Backend", "Outputs", "Gradients", "Result"),
            [(r.backend, f"{r.outputs:.1e}", f"{r.gradients:.1e}", verdict(r)) for r in self.rows],
            ["Tolerances: {:g} for outputs and {:g} for gradients.".format(*limits), *planned],
        )


def check_backends(
    model: Model,
    weights: Weights | None = None,
    inputs: object = None,
    *,
    training: bool = False,
    plan: Plan | None = None,
    device: devices.DeviceSpec = None,
) -> BackendCheck:
    """Run a model eagerly, compiled, under `vmap`, with the fast plan and on each device.

    Every layer's outputs and gradients are compared with the eager run's. The fast plan runs as
    `predict` or `fit` would run it, with its kernels, tiles and compiler options.

    Args:
        model: What to check.
        weights: By default, initial ones.
        inputs: One batch. By default, `model.sample_inputs`.
        training: Whether to check a training pass, with dropout and batch statistics.
        plan: The fast plan. By default, the one that `predict` or `fit` would choose for these
            inputs. Sample inputs are always cut into tiles, if a large batch would be.
        device: The devices to try. By default, the CPU and every local accelerator.
    """
    if not isinstance(model, Model):
        raise ConfigError(f"check_backends takes an nn.Model, not {type(model).__name__}.")
    named = boundary_of(model).on_host(
        model.sample_inputs(_SAMPLE_ROWS) if inputs is None else inputs
    )
    exact = named if inputs is None else boundary_of(model).by_name(inputs)
    places = devices.resolve(device) if device else _local_devices()
    graph, precision = model.graph, model.precision
    graph.select(plan.fast if plan else ())
    with precision.scope():
        weights = _initial(model) if weights is None else weights
        model.check(weights)
        centred = unrounded.input_names(graph, weights)
        named = unrounded.restore(named, {n: np.asarray(exact[n], float) for n in centred}, centred)
        check = _Check(model, weights, named, places[0], "training" if training else "inference")

        def plan_on(platform: str) -> Plan:
            shapes = {name: x.shape for name, x in named.items()}
            usual = default_plan(graph, model.precision, shapes, platform, check.mode)
            tiles = (
                inputs is None
                and usual.fast
                and platform == "cpu"
                and not mixes_rows(graph, check.mode)
            )
            return dataclasses.replace(usual, tile=_SAMPLE_TILE) if tiles else usual

        def runs() -> Iterator[tuple[str, Callable[[], BackendRow]]]:
            yield "compiled", functools.partial(check.compiled, places[0])
            yield "vmap", check.mapped
            for platform in dict.fromkeys(place.platform for place in places):
                place = next(place for place in places if place.platform == platform)
                name = "fast plan" + f" on {platform}" * (place is not places[0])
                yield name, functools.partial(check.planned, plan or plan_on(platform), place)
            for place in places:
                yield (
                    f"device {place.platform}:{place.id}",
                    functools.partial(check.compiled, place),
                )

        rows = tuple(_attempt(*each) for each in runs())
        return BackendCheck(precision, rows, places[0].platform)


def _attempt(backend: str, run: Callable[[], BackendRow]) -> BackendRow:
    try:
        return dataclasses.replace(run(), backend=backend)
    except AxonalError as error:
        return BackendRow(backend, layer=error.layer, error=str(error))
    except Exception as error:
        return BackendRow(backend, error=brief(error))


def _local_devices() -> tuple[devices.Device, ...]:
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


class _Check:
    """One batch with its eager run, and the other ways to run it, which each give a row."""

    def __init__(
        self,
        model: Model,
        weights: Weights,
        inputs: dict[str, HostArray],
        place: devices.Device,
        mode: Mode,
    ) -> None:
        self._model, self._inputs, self.mode = model, inputs, mode
        self._plain, self._dtype = (
            compiler.plain(model.graph),
            rounding(model.precision, place.platform),
        )
        self._weights, placed = jax.device_put((weights, inputs), place)
        with jax.disable_jit():
            self._expected = jax.device_get(self._probe(self._plain, self._weights, (placed, {})))
        self._data = jax.device_put((inputs, self._expected.values), place)
        self._compiled = jax.jit(functools.partial(self._probe, self._plain))

    def compiled(self, place: devices.Device) -> BackendRow:
        """The layers' plain definitions under `jit`, as users' own code runs them."""
        actual = self._compiled(*jax.device_put((self._weights, self._data), place))
        return self._compare(self._plain, actual)

    def mapped(self) -> BackendRow:
        """The same under `vmap`."""

        def second_of_two(weights: Weights, inputs: compiler.Inputs, anchors: ByPort) -> object:
            twice = jax.tree.map(lambda x: jnp.stack([x, x]), inputs)
            both = jax.vmap(lambda x: self._probe(self._plain, weights, (x, anchors)))(twice)
            return jax.tree.map(lambda x: x[1], both)

        return self._compare(self._plain, jax.jit(second_of_two)(self._weights, *self._data))

    def planned(self, plan: Plan, place: devices.Device) -> BackendRow:
        """The lowering of a plan, layer by layer and then, in inference, through `predict`."""
        lowering = lower(self._model.graph, plan, place.platform, self.mode)
        program = Compiled(functools.partial(self._probe, lowering), place.platform)
        arguments = jax.device_put((self._weights, self._data), place)
        row = self._compare(lowering, program(*arguments))
        if row.ok and self.mode == "inference":
            row = self._predicted(row, plan, place)
        kernels = marks.kernels_in(program.inline.trace(*arguments).jaxpr.jaxpr)
        tiled = plan.tile and plan.tile < len(next(iter(self._inputs.values())))
        return dataclasses.replace(row, tile=plan.tile if tiled else None, kernels=kernels)

    def _probe(
        self, lowering: Lowering, weights: Weights, data: tuple[compiler.Inputs, ByPort]
    ) -> Probed:
        key = jax.random.key(0) if self.mode == "training" else None
        return probe(self._model.graph, self._model.precision, lowering, weights, *data, key)

    def _predicted(self, row: BackendRow, plan: Plan, place: devices.Device) -> BackendRow:
        """A probe keeps every value, so XLA fuses less in it than in the program of `predict`."""
        model, graph, rows = self._model, self._model.graph, len(next(iter(self._inputs.values())))
        inputs = {name: unrounded.widened(x) for name, x in self._inputs.items()}
        actual = model.predict(self._weights, inputs, 2 * rows, device=place, plan=plan)
        with jax.disable_jit():
            eager = compiler.run(graph, model.precision, self._weights, self._data[0])
            expected = eager.outputs(graph, model.precision)
        for name, node in graph.outputs.items():
            pair = (y[str(name)] if isinstance(y, dict) else y for y in (actual, expected))
            tested, reference = (unmasked(y, eager.mask(node)) for y in pair)
            gap = difference(tested, reference, _NOISE)
            row = dataclasses.replace(row, outputs=max(row.outputs, gap))
            if gap > max(map(tolerance, (self._dtype, model.precision.output))):
                return dataclasses.replace(row, layer=graph.source(node), part="outputs")
        return row

    def _compare(self, lowering: Lowering, actual: Probed) -> BackendRow:
        graph, dtype = self._model.graph, self._dtype
        actual, expected = jax.device_get(actual), self._expected
        names = [graph.name(call) for call in graph.calls]
        forward, backward = [0.0] * len(names), []
        for port, value in actual.real.items():
            forward[port[0]] = max(forward[port[0]], difference(value, expected.real[port], _NOISE))
        sent = [_sent_back(graph, lowering, run.by_inputs) for run in (actual, expected)]
        first_use = {name: number for number, name in reversed(list(enumerate(names)))}
        for number, name in enumerate(names):
            # A shared layer's parameters have their whole gradient only at its first use.
            first = first_use[name] == number
            tested, reference = (
                (by_inputs[number], run.by_params.get(name) if first else None)
                for run, by_inputs in zip((actual, expected), sent, strict=True)
            )
            backward.append(difference(tested, reference, _NOISE))
        row = BackendRow("", max(forward, default=0.0), max(backward, default=0.0))
        for name, gap in zip(names, forward, strict=True):
            if gap > tolerance(dtype):
                return dataclasses.replace(row, layer=name, part="outputs")
        for name, gap in reversed(list(zip(names, backward, strict=True))):
            if gap > tolerance(dtype, gradients=True):
                return dataclasses.replace(row, layer=name, part="gradients")
        return row


def _sent_back(graph: Graph, lowering: Lowering, by_inputs: ByPort) -> list[list[HostArray]]:
    """For each call, the gradients that it sends to the nodes that it reads.

    A kernel for several calls sends back only their sum, which counts as that of its first call.
    """
    place = {call: number for number, call in enumerate(graph.calls)}
    sent: list[list[HostArray]] = [[] for _ in graph.calls]
    for group in lowering.groups:
        sums: dict[Node, HostArray] = {}
        for call in group.calls:
            for position, node in enumerate(call.inputs):
                if node.dtype is None and node.call not in group.calls:
                    gradient = np.asarray(by_inputs[place[call], position], np.float64)
                    sums[node] = sums[node] + gradient if node in sums else gradient
        sent[place[group.calls[0]]] = list(sums.values())
    return sent
