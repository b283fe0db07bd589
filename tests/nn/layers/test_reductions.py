import numpy as np
import pytest
from running import assert_equal, masked, normal, run

from axonal import ShapeError, nn

NUMPY = {
    nn.Sum: np.sum,
    nn.Product: np.prod,
    nn.Mean: np.mean,
    nn.Variance: np.var,
    nn.Max: np.max,
    nn.Min: np.min,
}
MASK = np.array([[1, 1, 0, 0], [0, 1, 0, 1], [0, 0, 0, 0]], bool)


def test_only_real_positions_count_and_an_empty_row_is_finite():
    x, node = normal(3, 4, 2), masked("x", (None, "time", 2))
    nodes = tuple(node >> kind(("time", -1), keepdims=True) for kind in NUMPY)
    for kind, y in zip(NUMPY, run(nodes, {"x": x, "time": MASK}), strict=True):
        expected = [NUMPY[kind](x[row, MASK[row]]) for row in (0, 1)] + [kind is nn.Product]
        assert_equal(y, np.reshape(expected, (3, 1, 1)))


def test_integers_and_bools_reduce_without_overflow():
    ids = masked("ids", (None, "time"), "uint8")
    nodes = ids >> nn.Sum(), ids >> nn.Min(), ids >> nn.Max(), ids.masks["time"] >> nn.Sum()
    found = run(nodes, {"ids": np.tile([200, 100, 255, 250], (3, 1)), "time": MASK})
    assert_equal(found, [[300, 350, 0], [100, 100, 0], [200, 250, 0], [2, 2, 0]])
    assert found[1].dtype == np.uint8


def test_argmax_never_picks_padding():
    inputs = {"x": np.tile([-3.0, -2.0, 9.0, -1.0], (2, 1)), "time": MASK[:2]}
    assert run(masked("x", (None, "time")) >> nn.ArgMax(), inputs).tolist() == [1, 3]


def test_a_long_sum_is_not_rounded_to_half_precision():
    y = run(nn.Input("x", (None, 1001)) >> nn.Sum(), np.ones((1, 1001)), "bfloat16")
    assert y.tolist() == [1001]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.Sum(0), "batch axis"),
        (nn.Mean("tim"), "Did you mean 'time'"),
        (nn.Max(3), "no axis 3"),
        (nn.Min((1, "time")), "none twice"),
        (nn.ArgMax((1, 2)), "one axis"),
    ],
)
def test_impossible_axes_are_explained(layer, message):
    with pytest.raises(ShapeError, match=message):
        nn.Input("x", (None, "time", 2)) >> layer
