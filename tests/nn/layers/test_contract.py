"""What every exported layer promises. A new layer adds a row to a module in `rows/`."""

import dataclasses
import functools
import importlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract import SEQUENCE, Row
from harness import disturbed, floats, is_float, jit

from axonal import CheckpointError, ShapeError, nn, train
from axonal.nn.execution.tolerances import TOLERANCES

ROWS = [
    row
    for path in sorted(Path(__file__).with_name("rows").glob("*.py"))
    for row in importlib.import_module(f"rows.{path.stem}").ROWS
]
PRESETS = ("float32", "float64", "mixed_bfloat16", "mixed_float16", "bfloat16")
BATCH, LENGTH, PADDING = 3, 6, 2


class Case:
    """A row's model in float64, with sample data and the one program that most checks share."""

    def __init__(self, row):
        self.row = row
        self.model = nn.Model(row.outputs(), "float64")
        self.inputs = self.sample(0)
        self.weights = disturbed(self.model.init())
        self.training_pass = training_pass(self.model)

    def sample(self, seed):
        sizes = dict.fromkeys(self.row.axes, LENGTH)
        inputs = self.model.sample_inputs(BATCH, seed, sizes=sizes, ranges=self.row.ranges)
        return (
            inputs if isinstance(inputs, dict) else dict.fromkeys(self.model.graph.inputs, inputs)
        )

    @functools.cached_property
    def eager(self):
        return self.model.predict(self.weights, self.inputs, mode="eager")

    @functools.cached_property
    def cotangents(self):
        rng = np.random.default_rng(1)
        return {name: rng.standard_normal(value.shape) for name, value in self.eager.items()}

    def train(self, params=None, inputs=None):
        weights = self.weights if params is None else self.weights.replace(params=params)
        return self.training_pass(weights, self.inputs | (inputs or {}), self.cotangents)


def differentiate(model, weights, inputs, cotangents):
    """A training pass, with the gradients of its outputs' projection on `cotangents`."""

    def project(params, varied):
        given = weights.replace(params=params)
        outputs, updated = model.forward(given, inputs | varied, jax.random.key(0))
        loss = sum(jnp.sum(y * cotangents[name]) for name, y in floats(outputs).items())
        return jnp.asarray(loss, model.precision.full), (outputs, updated.state)

    gradient = jax.value_and_grad(project, (0, 1), has_aux=True)
    (loss, (outputs, state)), (by_params, by_inputs) = gradient(weights.params, floats(inputs))
    return {"loss": loss, "y": outputs, "state": state, "params": by_params, "x": by_inputs}


def training_pass(model):
    compiled = jit(functools.partial(differentiate, model))

    def run(*arguments):
        with model.precision.scope():
            return jax.device_get(compiled(*arguments))

    return run


def assert_close(found, expected, tolerance=1e-12):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape
        assert np.isfinite(a).all(), path
        bound = tolerance * max(1, np.abs(b).max())
        np.testing.assert_allclose(a, b, rtol=0, atol=bound, err_msg=str(path))


def row_id(row):
    return re.sub(r"\s", "", repr(row.layer))[:70]


@pytest.fixture(scope="module", params=ROWS, ids=row_id)
def case(request):
    return Case(request.param)


@pytest.fixture(params=[0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 5))])
def preset_in_turn(request, case):
    """Every preset, of which the quick tests take a different one for each row."""
    return PRESETS[(ROWS.index(case.row) + request.param) % len(PRESETS)]


def exported_layers():
    exported = [getattr(nn, name) for name in nn.__all__]
    layers = {cls for cls in exported if isinstance(cls, type) and issubclass(cls, nn.Layer)}
    return {cls for cls in layers if hasattr(cls, "forward") or hasattr(cls, "build")}


def test_every_exported_layer_has_a_row():
    assert {cls.__name__ for cls in exported_layers() - {type(row.layer) for row in ROWS}} == set()


def test_the_manual_lists_every_layer_and_tolerance():
    manual = (Path(__file__).parents[3] / "docs" / "layers.md").read_text()
    assert {cls.__name__ for cls in exported_layers()} - set(re.findall(r"`(\w+)", manual)) == set()
    stated = re.findall(r"^\| (b?float\d+) \| (\S+) \|$", manual, re.MULTILINE)
    assert {dtype: float(bound) for dtype, bound in stated} == TOLERANCES


def test_inferred_shapes_are_the_real_ones(case):
    expected = case.row.output if isinstance(case.row.output, list) else [case.row.output]
    nodes = case.model.graph.outputs
    assert [node.shape for node in nodes.values()] == expected
    for name, node in nodes.items():
        assert is_float(case.eager[name]) == (node.dtype is None)
        for declared, size in zip(node.shape, case.eager[name].shape, strict=True):
            assert isinstance(declared, str) or size == (declared or BATCH)


def test_summary_gives_shapes_and_parameters(case):
    summary = case.model.summary()
    assert summary.total_params == case.row.params
    numbers = [leaf for leaf in jax.tree.leaves(case.weights) if leaf.dtype != bool]
    assert summary.param_bytes == sum(leaf.nbytes for leaf in numbers)
    shapes = {shape for row in summary.rows for shape in row.output_shapes}
    assert shapes >= {node.shape for node in case.model.graph.outputs.values()}
    if not isinstance(case.row.layer, nn.Composite):
        (row,) = [row for row in summary.rows if row.op == case.row.layer.op]
        assert row.options == case.row.layer.options()


def test_eager_compiled_and_vmap_agree(case):
    model = case.model
    # Mapping over single rows also shows that inference does not depend on the batch's size.
    axis = 0 if model.graph.mixes_rows else 1

    def both(weights, inputs):
        stacked = {name: jnp.expand_dims(value, axis) for name, value in inputs.items()}
        mapped = jax.vmap(model.apply, (None, 0))(weights, stacked)
        return model.apply(weights, inputs), {name: y.squeeze(axis) for name, y in mapped.items()}

    with model.precision.scope():
        assert_close(jit(both)(case.weights, case.inputs), (case.eager, case.eager))


def test_gradients_match_finite_differences_to_float64_accuracy(case):
    # One rounding to float32 anywhere would put an error of about 0.1 into these differences.
    rng, step, base = np.random.default_rng(2), 1e-6, case.train()
    for part, point in [("params", case.weights.params), ("x", floats(case.inputs))]:
        direction = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape), point)
        losses = []
        for signed in (step, -step):
            moved = jax.tree.map(lambda leaf, d, h=signed: leaf + h * d, point, direction)
            losses.append(
                (case.train(moved) if part == "params" else case.train(None, moved))["loss"]
            )
        slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, base[part], direction)))
        assert slope == pytest.approx((losses[0] - losses[1]) / (2 * step), rel=1e-6, abs=1e-6)


def test_claim_about_mixing_rows_is_true(case):
    other = case.sample(1)
    changed = {name: np.concatenate([x[:1], other[name][1:]]) for name, x in case.inputs.items()}
    before, after = case.train(), case.train(None, changed)
    same = all(np.array_equal(y[0], after["y"][name][0]) for name, y in before["y"].items())
    if not case.model.graph.mixes_rows:
        assert same
        assert_close(after["state"], before["state"])
    elif not case.row.opaque:
        assert not same, "it can say mixes_rows = False, which allows padding and tiling"


def test_masked_padding_changes_nothing_or_is_refused(case):
    row = case.row
    if row.refuses_masks:
        with pytest.raises(ShapeError, match="mask"):
            row.outputs(masked=True)
        return
    if row.flat:
        longer = [(spec._replace(shape=(None, "time", *spec.shape[1:]))) for spec in row.specs]
        with pytest.raises(ShapeError, match="it takes"):
            dataclasses.replace(row, inputs=longer).outputs(masked=True)
        return
    if not row.axes:
        covered = any(other.axes for other in ROWS if type(other.layer) is type(row.layer))
        exempt = isinstance(row.layer, nn.Pointwise | nn.Composite)
        assert covered or exempt, "a layer that mixes positions needs a row with a named axis"
        return
    model = nn.Model(row.outputs(masked=True), "float64")
    graph = case.model.graph

    def pad(arrays, nodes, mode="constant"):
        return {
            name: np.pad(x, [(0, PADDING * (size in row.axes)) for size in nodes[name].shape], mode)
            for name, x in arrays.items()
        }

    real = pad({name: np.ones(x.shape, bool) for name, x in case.inputs.items()}, graph.inputs)
    inputs = {
        name: np.where(real[name], x, 7 * x) if is_float(x) else x
        for name, x in pad(case.inputs, graph.inputs, "wrap").items()
    }
    mask = np.tile(np.arange(LENGTH + PADDING) < LENGTH, (BATCH, 1))
    inputs |= dict.fromkeys(row.axes, mask)
    found = training_pass(model)(case.weights, inputs, pad(case.cotangents, graph.outputs))
    expected = case.train()
    assert all(np.isfinite(y).all() for y in found["y"].values())
    found["y"] = {k: y[tuple(map(slice, expected["y"][k].shape))] for k, y in found["y"].items()}
    assert_close(found, expected | {"x": pad(expected["x"], graph.inputs)}, 1e-11)


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_keeps_its_dtypes(case, preset):
    model = case.model.with_precision(preset)
    specs, policy = model.weight_specs, model.precision
    with policy.scope():
        outputs, updated = jax.eval_shape(model.forward, specs, case.inputs, jax.random.key(0))
    assert {y.dtype for y in floats(outputs).values()} <= {policy.output}
    model.check(updated)


def test_a_training_step_has_a_clean_audit(case, preset_in_turn):
    def trained_before(layer, *inputs):
        # A parameter ahead of the layer brings its backward pass into the step.
        return case.row.wire(layer, *(x >> nn.Bias() if x.dtype is None else x for x in inputs))

    outputs = dataclasses.replace(case.row, wire=trained_before).outputs(prefix="z")
    outputs |= case.model.graph.outputs
    # A loss needs a floating output, which ArgMax does not give.
    outputs = {k: y if y.dtype is None else nn.Bias()(y * 1.0) for k, y in outputs.items()}
    trainer = train.Trainer(nn.Model(outputs, preset_in_turn), "mse", "sgd")
    assert (
        trainer.audit(batch_size=BATCH, sizes=dict.fromkeys(case.row.axes, LENGTH)).findings == ()
    )


def test_a_shared_layer_survives_saving(case, preset_in_turn, tmp_path):
    twice = case.model.graph.outputs | case.row.outputs(prefix="z")
    model, path = nn.Model(twice, preset_in_turn), tmp_path / "model.safetensors"
    weights = disturbed(model.init())
    if not case.row.saves:
        with pytest.raises(CheckpointError, match="register"):
            nn.save(path, model, weights)
        return
    nn.save(path, model, weights)
    loaded, loaded_weights = nn.load(path)
    assert loaded.summary() == model.summary()
    jax.tree.map(np.testing.assert_array_equal, loaded_weights, weights)
    inputs = case.inputs | {"z" + name[1:]: x for name, x in case.inputs.items()}

    def program(model):
        with model.precision.scope():
            return jax.jit(model.forward).lower(loaded_weights, inputs, jax.random.key(0)).as_text()

    assert program(loaded) == program(model)


@pytest.mark.slow
@pytest.mark.parametrize("preset", [preset for preset in PRESETS if preset != "float64"])
def test_every_preset_runs_within_its_tolerance(case, preset):
    model = case.model.with_precision(preset)
    weights, tolerance = model.cast(case.weights), TOLERANCES[model.precision.compute.name]
    compiled = model.predict(weights, case.inputs)
    assert_close(model.predict(weights, case.inputs, mode="eager"), compiled, tolerance)
    assert_close(compiled, case.eager, tolerance)
    result = training_pass(model)(weights, case.inputs, case.cotangents)
    assert all(np.isfinite(leaf.astype(np.float64)).all() for leaf in jax.tree.leaves(result))
    model.check(nn.Weights(result["params"], result["state"]))


class Broken(nn.Pointwise):
    fault: object

    def forward(self, scope, x):
        return self.fault(x)


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (
            lambda x: x.astype(jnp.float32).astype(x.dtype),
            test_gradients_match_finite_differences_to_float64_accuracy,
        ),
        (lambda x: x - x.mean(0), test_claim_about_mixing_rows_is_true),
        (lambda x: x / len(x), test_eager_compiled_and_vmap_agree),
        (lambda x: x - x.mean(1, keepdims=True), test_masked_padding_changes_nothing_or_is_refused),
    ],
    ids=["float32 detour", "mixes rows", "reads the batch size", "ignores a mask"],
)
def test_the_contract_catches_a_broken_layer(fault, check):
    case = Case(Row(Broken(fault), [SEQUENCE], SEQUENCE))
    with pytest.raises(AssertionError):
        check(case)
