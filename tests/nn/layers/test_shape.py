import numpy as np
import pytest
from running import assert_equal, build, masked, normal, run

from axonal import ConfigError, DataError, ShapeError, nn

X = normal(2, 4, 6)


def test_values_move_as_in_numpy():
    expected = {
        nn.Reshape(-1): X.reshape(2, 24),
        nn.Reshape((2, -1, 3)): X.reshape(2, 2, 4, 3),
        nn.Transpose((-1, 1)): X.transpose(0, 2, 1),
        nn.Slice(1, -1, 2): X[..., 1:-1:2],
        nn.Slice(step=-1, axis=1): X[:, ::-1],
        nn.Select(-2, axis=1): X[:, -2],
        nn.Pad(1, value=7): np.pad(X, [(0, 0), (1, 1), (0, 0)], constant_values=7),
        nn.Pad(((0, 1), (2, 0)), (2, 1), "reflect"): np.pad(X, [(0, 0), (2, 0), (0, 1)], "reflect"),
        nn.Resize(scale=2): X.repeat(2, 1),
        nn.Resize(2, method="linear"): X.reshape(2, 2, 2, 6).mean(2),
    }
    x = nn.Input("x", (None, 4, 6))
    nodes = (*(x >> layer for layer in expected), *nn.Split(2)(x), *nn.Split((1, 3), 1)(x))
    arrays = [*expected.values(), X[..., :3], X[..., 3:], X[:, :1], X[:, 1:]]
    for y, array in zip(run(nodes, X), arrays, strict=True):
        assert_equal(y, array)


def test_a_node_without_a_batch_axis_is_rearranged_whole():
    table = nn.Constant(X[0])
    assert (table >> nn.Reshape((1, -1))).shape == (1, 24)
    assert (table >> nn.Transpose((1, 0))).shape == (6, 4)
    assert (table >> nn.Flatten()).shape == (24,)
    assert (table >> nn.Select(1, axis=0)).shape == (6,)


def test_select_counts_real_positions_only():
    x = masked("x", (None, 4, "time"))
    model, weights = build(tuple(x >> nn.Select(index, "time") for index in (0, 1, -1)))
    mask = np.array([[1, 0, 1, 1, 0, 0], [0, 0, 0, 0, 1, 1]], bool)
    found = model.predict(weights, {"x": X, "time": mask}).values()
    for y, places in zip(found, [(0, 4), (2, 5), (3, 5)], strict=True):
        assert_equal(y, X[(0, 1), :, places])
    mask[1, 4] = False
    with pytest.raises(DataError, match="too few real positions for index 1"):
        model.predict(weights, {"x": X, "time": mask})


@pytest.mark.parametrize(
    "layer",
    [
        nn.Reshape((6, "time")),
        nn.Reshape(-1),
        nn.Flatten(),
        nn.Slice(0, 1, axis="time"),
        nn.Slice(step=-1, axis="time"),
        nn.Split(2, "time"),
        nn.Pad(1),
        nn.Resize(scale=2),
    ],
    ids=repr,
)
def test_a_mask_that_could_not_follow_is_refused(layer):
    with pytest.raises(ShapeError, match="mask"):
        masked("x", (None, "time", 6)) >> layer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Reshape((None, 3)), "without the batch axis"),
        (lambda: nn.Reshape((-1, -1)), "at most one -1"),
        (lambda: nn.Reshape(0), "shape must be"),
        (lambda: nn.Slice(step=0), "other than 0"),
        (lambda: nn.Slice(0.5), "whole number"),
        (lambda: nn.Split((2, 0)), "above 0"),
        (lambda: nn.Pad(-1), "from 0 up"),
        (lambda: nn.Pad((1, 2, 3)), "before, after"),
        (lambda: nn.Pad(1, mode="edge", value=1), "left out"),
        (lambda: nn.Resize(), "or else scale"),
        (lambda: nn.Resize(scale=0), "above 0"),
        (lambda: nn.Resize(2, method="bilinear"), "Did you mean 'linear'"),
    ],
)
def test_invalid_options_are_explained(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.Reshape((5, -1)), r"Reshape.*\(None, 4, 6\).*exactly the values"),
        (nn.Reshape(("time", -1)), "unknown axis 'time'"),
        (nn.Transpose((0, 2, 1)), "batch axis"),
        (nn.Transpose((1, 1)), "none twice"),
        (nn.Transpose((2,)), r"each of the axes \(1, 2\)"),
        (nn.Slice(0, 7), "7 is beyond axis -1, of size 6"),
        (nn.Slice(3, 2), "empty"),
        (nn.Select(6), "only 6 positions"),
        (nn.Split(4), "of size 6"),
        (nn.Split((2, 3)), "of size 6"),
        (nn.Pad(((1, 1), (1, 1))), "one for each"),
        (nn.Resize((2, 2)), "one for each"),
    ],
)
def test_impossible_shapes_are_explained(layer, message):
    with pytest.raises(ShapeError, match=message):
        nn.Input("x", (None, 4, 6)) >> layer


@pytest.mark.parametrize("value", [-1, 0.5, 256])
def test_ids_are_not_padded_with_a_value_that_they_cannot_hold(value):
    with pytest.raises(ShapeError, match="uint8, which cannot hold"):
        nn.Input("ids", (None, 3), "uint8") >> nn.Pad(1, axis=1, value=value)
