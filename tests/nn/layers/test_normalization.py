import numpy as np
import pytest
from harness import run

from axonal import ConfigError, ShapeError, nn

X = np.random.default_rng(0).standard_normal((2, 5, 4))


def standard(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


@pytest.mark.parametrize(
    ("layer", "normalized"),
    [
        (nn.LayerNorm(), standard(X, -1)),
        (nn.LayerNorm((2, 1)), standard(X, (1, 2))),
        (nn.RMSNorm(), X / np.sqrt(np.mean(X**2, -1, keepdims=True) + 1e-5)),
        (nn.GroupNorm(2), standard(X.reshape(2, 5, 2, 2), (1, 3)).reshape(X.shape)),
        (nn.InstanceNorm(), standard(X, 1)),
    ],
)
def test_norms_match_numpy(layer, normalized):
    out = run(layer, X)
    expected = normalized * out.params["scale"] + out.params.get("bias", 0)
    np.testing.assert_allclose(out.y, expected, atol=1e-13)


def test_each_row_is_normalised_over_its_own_real_positions():
    mask = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0]], bool)
    out = run(nn.InstanceNorm(use_scale=False, use_bias=False), X, mask=mask)
    np.testing.assert_allclose(out.y[mask], standard(X[mask], 0), atol=1e-13)
    assert not out.y[~mask].any()
    assert not out.by_inputs[0][~mask].any()


def test_statistics_far_from_zero_keep_their_digits_in_half_precision():
    out = run(nn.LayerNorm(use_scale=False, use_bias=False), X + 4000, precision="bfloat16")
    np.testing.assert_allclose(out.y, standard(X, -1), atol=5e-3)


@pytest.mark.parametrize(
    "make", [lambda: nn.InstanceNorm(64), lambda: nn.GroupNorm(8, 64), lambda: nn.RMSNorm(-1, 0)]
)
def test_a_channel_count_in_place_of_epsilon_is_refused(make):
    with pytest.raises(ConfigError, match="epsilon must be above 0 and below 1"):
        make()


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (nn.LayerNorm(64), (None, 64), r"no axis 64 in shape \(None, 64\)"),
        (nn.LayerNorm(0), (None, 4), "batch axis"),
        (nn.LayerNorm((1, -1)), (None, 4), "given twice"),
        (nn.LayerNorm("time"), (None, "time", 4), "'scale' would depend on"),
        (nn.GroupNorm(3), (None, 5, 4), "4 channels do not divide into 3 groups"),
        (nn.InstanceNorm(), (None, 4), "use nn.LayerNorm"),
    ],
)
def test_impossible_shapes_raise_when_the_layer_is_added(layer, shape, message):
    with pytest.raises(ShapeError, match=message):
        layer(nn.Input("x", shape))
