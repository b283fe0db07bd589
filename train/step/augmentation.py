"""Running a dataset's augmentations on a batch."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.core.errors import ConfigError, ShapeError
from axonal.data import Batch, Dataset
from axonal.data.augment.augmentation import OverBatch, Spatial
from axonal.data.augment.mixing import VALUES, Mix
from axonal.identity.facts import Facts, describe
from axonal.nn import host_arrays
from axonal.nn.graph.shape_inference import explain
from axonal.train.objective.batch_check import Where
from axonal.train.step.program import Program

Augmentations = tuple[Callable[..., Any], ...]


def augment(
    key: Array, batch: Batch, functions: Sequence[Callable[..., Any]], first_row: int | None = None
) -> Batch:
    """The batch after each function in turn. Each example has random bits of its own.

    Where one key serves many batches, `first_row` is the number of this one's first example.
    """
    keyed = [(jax.random.fold_in(key, n), function) for n, function in enumerate(functions)]
    for whole, group in itertools.groupby(keyed, lambda pair: isinstance(pair[1], OverBatch)):
        run = list(group)
        try:
            if whole and first_row is not None:
                run = [(jax.random.fold_in(key, first_row), function) for key, function in run]
            if whole:
                batch = functools.reduce(_over_batch, run, batch)
            else:
                batch = _by_example(batch, run, first_row)
        except Exception as error:
            form = "(key, batch) -> batch" if whole else "(key, x, y) -> (x, y)"
            raise explain(error, f"an augmentation, {form}, failed") from error
    return batch


def with_fixed_key(
    program: Program, functions: Augmentations, batch: Batch, first_row: int | None = None
) -> Batch:
    """A batch as it entered, augmented alike every time: for checks, and for evaluation."""
    return augment(jax.random.key(0), program.widen(batch), functions, first_row)


def _by_example(
    batch: Batch, keyed: Sequence[tuple[Array, Callable[..., Any]]], first_row: int | None
) -> Batch:
    def transform(row: Array, example: Batch) -> Batch:
        for key, function in keyed:
            if isinstance(function, Spatial):
                example = function.apply(jax.random.fold_in(key, row), example)
            else:
                x, y = function(jax.random.fold_in(key, row), example.x, example.y)
                example = Batch(x, y, example.weight)
        return example

    rows = jnp.arange(len(jax.tree.leaves(batch)[0]), dtype=jnp.int32)
    return jax.vmap(transform)(rows if first_row is None else rows + first_row, batch)


def _over_batch(batch: Batch, keyed: tuple[Array, Callable[..., Any]]) -> Batch:
    key, function = keyed
    result = function(key, batch)
    if not isinstance(result, Batch):
        raise ConfigError(f"it gave a {type(result).__name__}. Return batch._replace(x=...).")
    rows = len(jax.tree.leaves(batch)[0])
    if shapes := [x.shape for x in jax.tree.leaves(result) if x.shape[:1] != (rows,)]:
        raise ShapeError(f"it must keep the batch's {rows} rows, but gave the shape {shapes[0]}.")
    return result


def settled(dataset: Dataset, program: Program) -> Augmentations:
    """A dataset's augmentations, told what the model's outputs say of the targets."""
    functions = dataset.augmentations
    if not functions or not (trained := program.trained()):
        return functions
    graph = trained.model.graph
    ranks = {(output.kind, len(graph.outputs[output.name].shape)) for output in trained.outputs}
    if ranks == {("classes", 2)} and len(graph.inputs) == 1:
        # One-hot labels may happen to be as long as an input's axis.
        functions = tuple(_leaving_target(f) for f in functions)
    if not any(isinstance(f, Mix) for f in functions):
        return functions
    classes: dict[str | None, int] = {}
    for output in trained.outputs:
        size = trained.model.graph.outputs[output.name].shape[-1]
        if output.kind == "signs":
            raise ConfigError(
                "mixup and cutmix give targets between two classes, which a margin loss cannot "
                "take.\nUse 'binary_cross_entropy'."
            )
        if output.kind == "classes" and isinstance(size, int):
            classes[output.name] = size
        elif output.kind in ("values", "quantiles", "binary"):
            classes[output.name] = VALUES
    if len(classes) == 1 == sum(output.kind != "raw" for output in trained.outputs):
        classes = dict.fromkeys([None], *classes.values())  # Its target may have any name.
    return tuple(
        dataclasses.replace(f, classes=(*f.classes, *classes.items())) if isinstance(f, Mix) else f
        for f in functions
    )


def _leaving_target(function: Callable[..., Any]) -> Callable[..., Any]:
    is_open = isinstance(function, Spatial) and function.target is None
    return dataclasses.replace(function, target=False) if is_open else function  # type: ignore[type-var]


def describe_all(functions: Augmentations) -> Facts:
    """A fact for each augmentation."""
    return {f"augmentation {n}": describe(function) for n, function in enumerate(functions, 1)}


def before_mixing(functions: Augmentations) -> Augmentations:
    """The functions less the mixes at their end, which keep a valid batch valid."""
    while functions and isinstance(functions[-1], Mix):
        functions = functions[:-1]
    return functions


def check_labels(batch: Batch, functions: Augmentations, where: Where) -> None:
    """Refuse a label on the host that a mix has no class for, such as one that a loss ignores."""
    mix = next((f for f in functions if not isinstance(f, Spatial)), None)
    if not isinstance(mix, Mix) or batch.y is None:
        return
    for name, y in batch.y.items() if isinstance(batch.y, Mapping) else [(None, batch.y)]:
        if classes := mix.label_count(name, y):
            weight = batch.weight.get(name) if isinstance(batch.weight, Mapping) else batch.weight
            bad = (y < 0) | (y >= classes)
            if weight is not None and np.size(weight) == y.size:
                bad &= np.reshape(weight, y.shape) != 0
            fix = (
                f"{mix.name} takes labels 0 to {classes - 1}. To leave a row out, give it weight 0."
            )
            host_arrays.refuse(bad, y, "the target", where("y", name), fix)
