"""Valid random batches, for tuning, benchmarks and reports."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from axonal.core.errors import ConfigError, brief, unknown
from axonal.data import Batch
from axonal.nn import Input
from axonal.nn.execution import sample_inputs
from axonal.nn.host_arrays import HostArray
from axonal.nn.model import boundary_of
from axonal.train.objective.heads import Head
from axonal.train.scores import BuiltIn
from axonal.train.step.supervised import Supervised
from axonal.train.targets import Dims, Target

Range = tuple[float, float]


def batch_specs(program: Supervised, batch_size: int, sizes: Mapping[str, int]) -> Batch:
    """The shapes and dtypes of a batch, which need no knowledge of valid values."""
    shapes = sample_inputs.input_shapes(program.model.graph, program.precision, batch_size, sizes)
    dtypes = boundary_of(program.model).dtypes
    x = {name: jax.ShapeDtypeStruct(shape, dtypes[name]) for name, shape in shapes.items()}
    y = {head.name: _spec(head, target) for head, _, target in _targets(program, shapes)}
    return _batch(program, x, y)


def sample_batch(
    program: Supervised,
    batch_size: int,
    seed: int,
    sizes: Mapping[str, int],
    ranges: Mapping[str, Range],
    target_range: Range | Mapping[str, Range] | None,
) -> Batch:
    """See `Trainer.sample_batch`."""
    x = sample_inputs.sample_inputs(
        program.model.graph, program.precision, batch_size, seed, sizes, ranges
    )
    names = [head.name for head in program.objective.heads]
    range_of: dict[Any, Any] = dict.fromkeys(names, target_range)
    if isinstance(target_range, Mapping):
        range_of = dict(target_range)
        for name in range_of.keys() - set(names):
            raise ConfigError(unknown("output", name, filter(None, names)))
    rng = np.random.default_rng((seed, 1))
    y = {}
    for head, output, target in _targets(program, {name: value.shape for name, value in x.items()}):
        drawn = _draw(rng, head, target, range_of.get(head.name)).astype(_spec(head, target).dtype)
        if any(score.reads_mask for score in head.scores):
            # Such a loss aligns sequences, as CTC does, and needs fewer labels than real steps.
            masks = (mask.name for mask in head.node.masks.values() if isinstance(mask, Input))
            x |= {name: np.ones_like(x[name]) for name in masks}
            while drawn.shape[-1] > 1 and head.scores[0].refusal(output, drawn, None):
                drawn = drawn[..., : drawn.shape[-1] // 2]
        y[head.name] = drawn
    return _batch(program, x, y)


def _batch(program: Supervised, x: dict[str, Any], y: dict[str | None, Any]) -> Batch:
    one_output = len(program.model.graph.outputs) == 1
    return Batch(
        x if len(x) > 1 else next(iter(x.values())),
        next(iter(y.values())) if one_output and y else y or None,
    )


def _spec(head: Head, target: Target) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(target.shape, np.int32 if target.integer else head.full)


def _targets(
    program: Supervised, shapes: Mapping[str, Dims]
) -> Iterator[tuple[Head, Dims, Target]]:
    """Each head with the shape of its output and the form of its target."""
    for joint in program.objective.joints:
        if joint.loss.target:
            raise ConfigError(
                f"cannot tell what target {joint.title} takes. Pass a batch of your own data."
            )
    rows = next(iter(shapes.values()))[0]
    outputs = program.batch_check.output_shapes(tuple((n, s[1:]) for n, s in shapes.items()))
    for head, shape in zip(program.objective.heads, outputs, strict=True):
        with program.precision.scope():
            target = _target(head, (rows, *shape))
        yield head, (rows, *shape), target


def _target(head: Head, prediction: Dims) -> Target:
    """The first of the usual forms of target that the head's loss and metrics all take."""
    values = [(prediction, False)]
    labels = [(prediction[:n], is_integer) for n in (-1, 1) for is_integer in (True, False)]
    failures = []
    for shape, is_integer in labels + values if head.task == "classes" else values + labels:
        try:
            specs = [head.target(score, prediction, shape) for score in head.scores]
            stated = [spec.integer for spec in specs if spec.integer is not None]
            target = specs[0]._replace(
                integer=any(stated) if stated else is_integer,
                low=max(spec.low for spec in specs),
                high=min(spec.high for spec in specs),
                sums_to_one=any(spec.sums_to_one for spec in specs),
                choices=next((spec.choices for spec in specs if spec.choices), ()),
            )
            if not isinstance(head.scores[0], BuiltIn):
                # A user's function does not declare its target, so trace it with this candidate.
                output = jax.ShapeDtypeStruct(prediction, head.full)
                jax.eval_shape(head.scores[0].__call__, output, _spec(head, target))
        except Exception as error:
            failures.append(error)
        else:
            return target
    raise ConfigError(
        f"cannot tell what target {head.scores[0].label!r} takes for {head.title}, of shape "
        f"{prediction} ({brief(failures[0])}).\n"
        "Pass a batch of your own data, or give the loss a `target` method."
    )


def _draw(rng: np.random.Generator, head: Head, target: Target, limits: Range | None) -> HostArray:
    shape, low, high = target.shape, target.low, target.high + bool(target.integer)
    if limits:
        low, high = max(low, limits[0]), min(high, limits[1])
    if low >= high or (target.integer and math.isinf(high - low)):
        raise ConfigError(
            f"cannot tell which targets {head.scores[0].label!r} takes for {head.title}.\n"
            "Pass target_range=(low, high) with valid values, where high is excluded."
        )
    choices = target.choices or ((0, 1) if head.task == "binary" and (low, high) == (0, 1) else ())
    if target.sums_to_one:
        return rng.dirichlet(np.ones(shape[-1]), shape[:-1])
    if choices:
        return rng.choice(choices, shape)
    if target.integer:
        labels = np.arange(int(low), int(high))
        return rng.choice(labels[labels != target.ignore], shape)
    if not math.isinf(high - low):
        return rng.uniform(low, high, shape)
    if math.isinf(low) and math.isinf(high):
        # (0, 1) suits a function that takes a logarithm or a probability, too.
        return rng.uniform(0.01, 1, shape)
    distance = rng.exponential(size=shape)
    return high - distance if math.isinf(low) else low + distance
