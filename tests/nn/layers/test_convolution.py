import itertools

import numpy as np
import pytest
from harness import column, run

from axonal import ConfigError, ShapeError, nn


def correlate(x, kernel, strides, dilations, padding, groups):
    """A 2-D grouped convolution, one kernel position at a time."""
    x = np.pad(x, [(0, 0), *padding, (0, 0)])
    sizes = [x.shape[1 + a] - (kernel.shape[a] - 1) * dilations[a] for a in (0, 1)]
    y = 0
    for i, j in itertools.product(*map(range, kernel.shape[:2])):
        part = x[:, i * dilations[0] :, j * dilations[1] :]
        part = part[:, : sizes[0] : strides[0], : sizes[1] : strides[1]]
        both = zip(np.split(part, groups, -1), np.split(kernel[i, j], groups, -1), strict=True)
        y = y + np.concatenate([a @ b for a, b in both], -1)
    return y


@pytest.mark.parametrize(
    ("layer", "geometry"),
    [
        (nn.Conv(6, (3, 2), (2, 1), (1, (0, 2)), (1, 2), 2), ((2, 1), (1, 2), ((1, 1), (0, 2)), 2)),
        (nn.Conv(3, 3, 2, "same"), ((2, 2), (1, 1), ((1, 1), (0, 1)), 1)),
        (nn.Conv(3, 3, padding="causal", dilation=2), ((1, 1), (2, 2), ((4, 0), (2, 2)), 1)),
        (nn.DepthwiseConv(2, multiplier=2), ((1, 1), (1, 1), ((0, 0), (0, 0)), 4)),
    ],
)
def test_convolution_matches_numpy(layer, geometry):
    x = np.random.default_rng(0).standard_normal((2, 5, 6, 4))
    out = run(layer, x)
    assert layer.geometry(x.shape)[1:] == geometry
    expected = correlate(x, out.params["kernel"], *geometry) + out.params["bias"]
    np.testing.assert_allclose(out.y, expected, atol=1e-13)


@pytest.mark.parametrize(
    ("options", "crop"),
    [
        ({}, slice(0, 8)),
        ({"padding": "same"}, slice(1, 7)),
        ({"padding": "causal"}, slice(0, 6)),
        ({"padding": 2, "output_padding": 1}, slice(2, 7)),
    ],
)
def test_transposed_convolution_adds_a_kernel_for_each_position(options, crop):
    out = run(nn.ConvTranspose(1, 4, 2, use_bias=False, **options), column(1, 2, 3))
    full = np.convolve([1, 0, 2, 0, 3], out.params["kernel"].ravel())
    np.testing.assert_allclose(out.y.ravel(), full[crop], atol=1e-13)


def test_transposed_same_multiplies_the_size_even_with_a_narrow_kernel():
    assert nn.ConvTranspose(1, 1, 3, "same")(nn.Input("x", (None, 4, 1))).shape == (None, 12, 1)


def test_masked_positions_count_as_zeros_wherever_they_are():
    layer = nn.Conv(2, 3, padding="same")
    masked = run(layer, column(9, 1, 9, 2, 9), mask=[[0, 1, 0, 1, 0]])
    np.testing.assert_array_equal(masked.y, run(layer, column(0, 1, 0, 2, 0)).y)
    assert not masked.by_inputs[0][0, ::2].any()


def test_separable_convolution_names_its_parts():
    model = nn.Model(nn.Input("x", (None, 8, 3)) >> nn.SeparableConv(5, 3, name="s"))
    assert list(model.graph.params) == ["s/depthwise", "s/pointwise"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Conv(0, 3), "filters must be a whole number above 0"),
        (lambda: nn.Conv(4, None), "kernel_size must be"),
        (lambda: nn.Conv(4, (3, 2.5)), "kernel_size must be"),
        (lambda: nn.Conv(4, 3, "same"), "stride must be"),
        (lambda: nn.Conv(4, 3, padding="SAME"), "Did you mean 'same'"),
        (lambda: nn.Conv(4, 3, padding=-1), "padding must be"),
        (lambda: nn.Conv(4, 3, padding=((1, 2, 3),)), "padding must be"),
        (lambda: nn.Conv(4, 3, groups=3, name="c"), r"Conv 'c': groups must be a divisor.*\(4\)"),
        (lambda: nn.ConvTranspose(4, 3, output_padding=-1), "output_padding must be"),
        (lambda: nn.DepthwiseConv(3, multiplier=0), "multiplier must be"),
        (lambda: nn.SeparableConv(4, 3, dilation=0), "SeparableConv: dilation must be"),
    ],
)
def test_invalid_options_raise_at_once(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (nn.Conv(4, 3, name="c"), (None, 8), r"name='c'\) cannot take \(None, 8\).*1 to 3 axes"),
        (nn.Conv(4, 5), (None, 3, 32, 32), "axis 1 has only 3.*channels are the last axis"),
        (nn.Conv(4, (3, 3)), (None, 28, 28), "kernel_size has 2 entries.*1 spatial axis"),
        (nn.Conv(4, 3, padding=(1, 2)), (None, 8, 2), r"write \(\(1, 2\),\)"),
        (nn.Conv(4, 3, groups=2), (None, 8, 3), "3 channels do not divide into 2 groups"),
        (nn.Conv(4, 3), (None, 8, "width"), "'kernel' would depend on the size of axis 'width'"),
        (nn.ConvTranspose(4, 3, output_padding=1), (None, 8, 2), "less than the stride"),
        (nn.ConvTranspose(4, 2, padding=3), (None, 2, 2), "empty"),
        (nn.SeparableConv(4, 9, name="s"), (None, 8, 2), r"SeparableConv 's'.*\(None, 8, 2\)"),
    ],
)
def test_impossible_shapes_raise_when_the_layer_is_added(layer, shape, message):
    with pytest.raises(ShapeError, match=message):
        layer(nn.Input("x", shape))


def test_a_sequence_shorter_than_the_kernel_is_explained_when_it_arrives():
    model = nn.Model(nn.Input("x", (None, "time", 1)) >> nn.Conv(2, 5))
    with pytest.raises(ShapeError, match=r"'conv_0'.*spans 5 positions, but axis 1 has only 3"):
        model.predict(model.init(), column(1, 2, 3))
