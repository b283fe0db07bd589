import jax
import numpy as np
import pytest
from harness import column, run

from axonal import ConfigError, ShapeError, nn


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.MaxPool(2, padding="same"), [4, 0, -5]),
        (nn.AveragePool(2, padding="same"), [3.5, -6, -5]),
        (nn.AveragePool(2, padding="same", count_padding=True), [3.5, -6, -2.5]),
        (nn.LpPool(2, padding="same"), [5, 12, 5]),
        (nn.BlurPool(), [10 / 3, -2, -22 / 3]),
        (nn.GlobalLpPool(1), [24]),
        (nn.AdaptiveMaxPool(3), [4, 4, -5]),
        (nn.AdaptiveAveragePool(3), [3.5, -8 / 3, -8.5]),
        (nn.AdaptiveLpPool(2), [5, 13]),
    ],
    ids=repr,
)
def test_pools_give_worked_values(layer, expected):
    np.testing.assert_allclose(run(layer, column(3, 4, 0, -12, -5)).y.ravel(), expected)


@pytest.mark.parametrize("layer", [nn.MaxPool(2), nn.GlobalMaxPool(), nn.AdaptiveMaxPool(1)])
def test_the_first_of_tied_maxima_gets_the_gradient(layer):
    out = run(layer, np.array([[0.0, 1], [1, 1]]).reshape(1, 2, 2, 1))
    np.testing.assert_array_equal(out.by_inputs[0].ravel(), [0, out.cotangent.item(), 0, 0])


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.GlobalMaxPool(), [-3]),
        (nn.GlobalAveragePool(), [-3.5]),
        (nn.GlobalLpPool(), [5]),
        (nn.MaxPool(2, 1, "same"), [-3, -3, -4, -4]),
        (nn.AveragePool(3, 1, "same"), [-3, -3, -3.5, -4]),
    ],
    ids=repr,
)
def test_pools_skip_masked_positions_and_give_zero_for_an_empty_row(layer, expected):
    x = np.tile(column(9, -3, 9, -4), (2, 1, 1))
    mask = np.array([[0, 1, 0, 1], [0, 0, 0, 0]], bool)
    out = run(layer, x, mask=mask)
    np.testing.assert_allclose(out.y.reshape(2, -1), [expected, np.zeros(len(expected))])
    assert np.isfinite(out.by_inputs[0]).all()
    assert not out.by_inputs[0][~mask].any()


def test_lp_pooling_survives_zeros_and_high_powers():
    out = run(nn.LpPool(2, p=40), column(0, 0, 1e3, 1e3, 1e-3, 0), precision="float32")
    np.testing.assert_allclose(out.y.ravel(), [0, 1e3 * 2 ** (1 / 40), 1e-3], rtol=1e-6)
    assert np.isfinite(out.by_inputs[0]).all()


def test_a_long_mean_is_not_summed_in_half_precision():
    out = run(nn.AveragePool(2000), np.full((1, 2000, 1), 100.0), precision="mixed_float16")
    assert out.y.item() == pytest.approx(100, rel=1e-6)


def test_geometry_gives_explicit_windows():
    geometry = nn.MaxPool((3, 2), padding="same").geometry((1, 7, 6, 4))
    assert geometry == ((3, 2), (3, 2), (1, 1), ((1, 1), (0, 0)), 4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.MaxPool(0), "window must be"),
        (lambda: nn.MaxPool(2, 0), "stride must be"),
        (lambda: nn.AveragePool(2, padding="full"), "unknown padding"),
        (lambda: nn.LpPool(2, p=0.5), "p must be finite and at least 1"),
        (lambda: nn.GlobalLpPool(np.inf), "p must be finite"),
        (lambda: nn.AdaptiveLpPool((2, 0)), "size must be"),
    ],
)
def test_invalid_options_raise_at_once(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (nn.MaxPool(4), (None, 3, 2), r"MaxPool\(window=4\) cannot take \(None, 3, 2\)"),
        (nn.MaxPool(2, padding=2), (None, 8, 2), "narrower than the window"),
        (nn.GlobalAveragePool(), (None, 8), "1 to 3 axes of positions"),
        (nn.AdaptiveMaxPool((2, 2)), (None, 8, 2), "size has 2 entries"),
    ],
)
def test_impossible_shapes_raise_when_the_layer_is_added(layer, shape, message):
    with pytest.raises(ShapeError, match=message):
        layer(nn.Input("x", shape))


def test_a_strided_pool_refuses_a_mask_that_could_not_follow_it():
    x = nn.Input("x", (None, "time", 2), mask=nn.Input("mask", (None, "time"), bool))
    with pytest.raises(ShapeError, match="cannot follow a change of that axis's size"):
        nn.MaxPool(2)(x)


def test_strided_and_adaptive_layers_export_for_any_length():
    strided = nn.Conv(2, 3, 2, "same") >> nn.Conv(2, 1, 2, "same") >> nn.BlurPool()
    series = nn.Input("x", (None, "time", 1))
    model = nn.Model({"strided": strided(series), "adaptive": nn.AdaptiveMaxPool(3)(series)})
    weights, x = model.init(), column(*np.sin(np.arange(29))).astype(np.float32)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, time, 1"), x.dtype)
    exported = jax.export.export(jax.jit(lambda x: model.apply(weights, x)))(spec)
    for name, expected in model.predict(weights, x).items():
        np.testing.assert_allclose(exported.call(x)[name], expected, atol=1e-6)
