"""Tensors that fit by shape and not by layout are told, and the advice gives the right result."""

import re

import numpy as np
import pytest

from axonal import ShapeError, nn

RNG = np.random.default_rng(0)


def model_of(shape, *layers):
    node = nn.Input("x", (None, *shape))
    for layer in layers:
        node = node >> layer
    return nn.Model(node)


def advised(caught):
    """The function that an error proposes."""
    return eval(re.search(r"lambda \w: .*?(?=, and|\.$)", str(caught.value), re.M)[0])


def test_a_transposed_convolution_and_a_gru_of_another_framework_are_refused(tmp_path):
    model = model_of((4, 4, 2), nn.ConvTranspose(2, 3, use_bias=False, name="up"))
    tensors = {"up/kernel": RNG.normal(size=(3, 3, 2, 2))}
    with pytest.raises(ShapeError, match="'up/kernel': ConvTranspose takes"):
        nn.import_weights(tensors, model)
    weights, _ = nn.import_weights(tensors, model, convert={"up/*": np.asarray})
    nn.save_weights(tmp_path / "own", weights)
    nn.import_weights(tmp_path / "own", model)

    gru = model_of((4, 2), nn.GRU(2, use_bias=False, name="g"))
    with pytest.raises(ShapeError, match="Keras has z, r, n"):
        nn.import_weights({"g/kernel": np.ones((2, 6)), "g/recurrent_kernel": np.ones((2, 6))}, gru)


def test_square_matrices_among_converted_ones_are_refused():
    layers = (nn.Dense(n, use_bias=False, name=name) for name, n in (("proj", 3), ("up", 6)))
    model = model_of((3,), *layers)
    tensors = {"proj.weight": RNG.normal(size=(3, 3)), "up.weight": RNG.normal(size=(3, 6))}
    with pytest.raises(ShapeError, match=r"'proj.weight': These square matrices were transposed"):
        nn.import_weights(tensors, model, convert={"up.weight": lambda w: w})
    weights, _ = nn.import_weights(tensors, model, convert={"*.weight": np.asarray})
    expected = np.ones((1, 3)) @ tensors["proj.weight"] @ tensors["up.weight"]
    np.testing.assert_allclose(model.predict(weights, np.ones((1, 3))), expected, 1e-5)


@pytest.mark.slow
def test_the_advice_for_a_keras_transposed_convolution_is_right(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras")
    layer = keras.layers.Conv2DTranspose(2, 3, strides=2, use_bias=False)
    x = RNG.normal(size=(1, 4, 4, 2)).astype(np.float32)
    expected, tensors = np.asarray(layer(x)), {"up/kernel": np.asarray(layer.kernel)}
    model = model_of((4, 4, 2), nn.ConvTranspose(2, 3, 2, use_bias=False, name="up"))
    with pytest.raises(ShapeError) as caught:
        nn.import_weights(tensors, model)
    weights, _ = nn.import_weights(tensors, model, convert={"*": advised(caught)})
    np.testing.assert_allclose(model.predict(weights, x), expected, 1e-4, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_pytorch_state_dict_with_a_linear_after_flatten(dtype):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    theirs = torch.nn.Sequential(
        torch.nn.Conv2d(1, 2, 3), torch.nn.Flatten(), torch.nn.Linear(8, 3)
    )
    tensors = dict(theirs.to(getattr(torch, dtype)).named_parameters())
    model = model_of((4, 4, 1), nn.Conv(2, 3, name="0"), nn.Flatten(), nn.Dense(3, name="2"))
    with pytest.raises(ShapeError, match="Flatten puts the channels last") as caught:
        nn.import_weights(tensors, model)
    weights, _ = nn.import_weights(tensors, model, convert={"2.weight": advised(caught)})
    x = torch.randn(5, 1, 4, 4)
    expected = theirs.float()(x).detach()
    np.testing.assert_allclose(model.predict(weights, x.permute(0, 2, 3, 1)), expected, 1e-4, 1e-5)


@pytest.mark.parametrize(
    "between", [[nn.Reshape((8,))], [nn.Flatten(), nn.LayerNorm(use_scale=False, use_bias=False)]]
)
def test_every_way_to_flatten_a_convolution_is_refused(between):
    ends = nn.Conv(2, 3, use_bias=False, name="c"), nn.Dense(3, use_bias=False, name="fc")
    tensors = {"c.weight": np.ones((2, 1, 3, 3)), "fc.weight": np.ones((3, 8))}
    with pytest.raises(ShapeError, match="Flatten puts the channels last"):
        nn.import_weights(tensors, model_of((4, 4, 1), ends[0], *between, ends[1]))


def test_a_pytorch_linear_may_follow_a_sum_that_starts_with_a_constant():
    shifted = nn.Constant(np.ones((1, 2))) + nn.Input("x", (None, 2))
    model = nn.Model(shifted >> nn.Dense(3, use_bias=False, name="fc"))
    weight = RNG.normal(size=(3, 2))
    weights, _ = nn.import_weights({"fc.weight": weight}, model)
    np.testing.assert_allclose(model.predict(weights, np.zeros((1, 2)))[0], weight.sum(1), 1e-5)
