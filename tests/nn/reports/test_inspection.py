import numpy as np
import pytest

from axonal import ConfigError, DataError, ShapeError, nn

X = np.random.default_rng(0).standard_normal((2, 4))


@pytest.fixture(scope="module")
def model():
    body = nn.Block(nn.Dense(4), nn.Tanh(), name="body")
    return nn.Model(nn.Input("x", (None, 4)) >> body >> nn.Dense(4, name="head"), "float64")


def test_activations_and_gradients_match_the_chain_rule(model):
    weights = model.init()
    first, last = (np.asarray(weights.params[name]["kernel"]) for name in ("body/dense_0", "head"))
    hidden = np.tanh(X @ first)
    values = model.activations(weights, X)
    assert list(values) == ["x", "body/dense_0", "body/tanh_0", "head"]
    np.testing.assert_allclose(values["body/tanh_0"], hidden, rtol=1e-12)

    found = model.gradients(weights, X, ["x", "body"], of=lambda y: (y * y).sum() / 2)
    assert list(found) == ["x", "body/dense_0", "body/tanh_0"]
    by_hidden = hidden @ last @ last.T
    np.testing.assert_allclose(found["body/tanh_0"], by_hidden, rtol=1e-11)
    np.testing.assert_allclose(found["x"], by_hidden * (1 - hidden**2) @ first.T, rtol=1e-11)


def test_a_shared_layer_gives_one_value_for_each_use_and_padding_has_no_gradient():
    real, shared = nn.Input("real", (None, "time"), bool), nn.ReLU()
    model = nn.Model(nn.Input("x", (None, "time"), mask=real) >> shared >> shared, "float64")
    found = model.gradients(model.init(), {"x": [[1, -1, 1]], "real": [[1, 1, 0]]})
    assert list(found) == ["x", "relu_0"]
    np.testing.assert_array_equal(found["relu_0"], [[[1, 0, 0]], [[1, 1, 0]]])


def test_mistakes_are_named(model):
    weights = model.init()
    with pytest.raises(ConfigError, match="Did you mean 'head'"):
        model.activations(weights, X, "haed")
    with pytest.raises(DataError, match="nan at row 0"):
        model.activations(weights, X * np.nan)
    with pytest.raises(ShapeError, match="one number"):
        model.gradients(weights, X, of=lambda y: y)
    with pytest.raises(ConfigError, match="Did you mean 'stablehlo'"):
        model.trace("stable_hlo")


def test_a_trace_names_the_layers_and_shows_the_policy(model):
    lines = model.trace(batch_size=7).splitlines()
    assert any("f64[7,4] = tanh" in line and "body/tanh_0" in line for line in lines)
    text = model.with_precision("mixed_bfloat16").trace("stablehlo", training=True)
    assert "tensor<1x4xbf16>" in text
    assert "layer:head/dot_general" in text


def test_mermaid_draws_every_edge_and_keeps_names_as_text():
    x = nn.Input("x", (None, 4))
    model = nn.Model({"end": x + (x >> nn.ReLU(name='"]<b>#\n%%`'))})
    assert model.to_mermaid().splitlines() == [
        "flowchart TD",
        '  in0(["x"])',
        '  n0["#34;#93;#60;b#62;#35;#10;#37;#37;#96;<br/>ReLU"]',
        '  in0 -->|"(None, 4)"| n0',
        '  n1["add_0<br/>Add"]',
        '  in0 -->|"(None, 4)"| n1',
        '  n0 -->|"(None, 4)"| n1',
        '  out0(["end"])',
        '  n1 -->|"(None, 4)"| out0',
    ]
