import math

import numpy as np
import pytest
from harness import column, run

from axonal import ConfigError, nn

X = np.array([[-700, -3, -1, -0.25, 0, 0.5, 1, 3, 6, 700]])
SOFTPLUS = np.logaddexp(X, 0)
SIGMOID = np.exp(X - SOFTPLUS)
HARD = np.clip(X / 6 + 0.5, 0, 1)
FORMULAS = {
    nn.ReLU6(): np.clip(X, 0, 6),
    nn.LeakyReLU(): np.maximum(X, 0.01 * X),
    nn.PReLU(): np.maximum(X, 0.25 * X),
    nn.ELU(2): np.where(X > 0, X, 2 * np.expm1(X)),
    nn.CELU(2): np.where(X > 0, X, 2 * np.expm1(X / 2)),
    nn.SELU(): 1.0507009873554805 * np.where(X > 0, X, 1.6732632423543772 * np.expm1(X)),
    nn.GELU(): X * np.vectorize(math.erfc)(-X / np.sqrt(2)) / 2,
    nn.GELU(True): X / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (X + 0.044715 * X**3))),
    nn.SiLU(): X * SIGMOID,
    nn.Mish(): X * np.tanh(SOFTPLUS),
    nn.Softplus(): SOFTPLUS,
    nn.Softsign(): X / (1 + np.abs(X)),
    nn.LogSigmoid(): X - SOFTPLUS,
    nn.HardSigmoid(): HARD,
    nn.HardSiLU(): X * HARD,
    nn.HardTanh(): np.clip(X, -1, 1),
    nn.Exp(): np.exp(X),
    nn.LogSumExp(keepdims=True): np.logaddexp.reduce(X, 1, keepdims=True),
}


def test_activations_match_their_formulas():
    x = nn.Input("x", (None, X.shape[1]))
    model = nn.Model({repr(layer): layer(x) for layer in FORMULAS}, "float64")
    outputs = model.predict(model.init(), X)
    for layer, expected in FORMULAS.items():
        np.testing.assert_allclose(outputs[repr(layer)], expected, 1e-12, 1e-15, err_msg=str(layer))


def test_the_approximate_gelu_keeps_the_digits_of_its_negative_tail():
    x = np.array([[-3.0, -5.0, -7.0]])
    expected = x / (1 + np.exp(-np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)))
    np.testing.assert_allclose(run(nn.GELU(True), x, precision="float32").y, expected, 2e-5)


def test_exp_does_not_overflow_float16():
    y = run(nn.Exp(), [[20.0]], precision="mixed_float16").y
    assert y.item() == pytest.approx(np.exp(20), rel=1e-6)


def test_log_sum_exp_leaves_no_huge_value_at_a_masked_position():
    out = run(nn.LogSumExp(), column(2, 5), mask=[[1, 0]])
    np.testing.assert_array_equal(out.y, [[2, 0]])


def test_automatic_names_keep_acronyms_whole():
    layers = nn.LeakyReLU(), nn.PReLU(), nn.ReLU6(), nn.HardSiLU(), nn.GELU(), nn.RMSNorm()
    names = ["leaky_relu", "prelu", "relu6", "hard_silu", "gelu", "rms_norm"]
    assert [layer.op for layer in layers] == names


@pytest.mark.parametrize("make", [lambda: nn.CELU(0), lambda: nn.LeakyReLU(np.nan)])
def test_invalid_options_raise_at_once(make):
    with pytest.raises(ConfigError, match="must be finite"):
        make()
