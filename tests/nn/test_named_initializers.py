import jax
import numpy as np
import pytest
from jax.nn import initializers as reference

from axonal import ConfigError, ShapeError, nn

SHAPE = (3, 3, 32, 64)
REFERENCES = {
    "glorot_uniform": reference.glorot_uniform(),
    "glorot_normal": reference.glorot_normal(),
    "he_uniform": reference.he_uniform(),
    "he_normal": reference.he_normal(),
    "lecun_uniform": reference.lecun_uniform(),
    "lecun_normal": reference.lecun_normal(),
    "normal": reference.normal(0.05),
    "truncated_normal": reference.truncated_normal(0.05),
    "uniform": lambda key, shape: reference.uniform(0.1)(key, shape) - 0.05,
    "orthogonal": reference.orthogonal(),
}


def kernel(init, shape=SHAPE):
    *window, channels, filters = shape
    layer = nn.Conv(filters, tuple(window), kernel_init=init) if window else None
    layer = layer or nn.Dense(filters, kernel_init=init)
    (params,) = nn.Model(layer(nn.Input("x", (None, *window, channels)))).init().params.values()
    return np.asarray(params["kernel"])


@pytest.mark.parametrize("name", REFERENCES)
def test_a_named_initialiser_draws_from_the_same_distribution_as_jax(name):
    ours = np.sort(kernel(name), None)
    theirs = np.sort(np.asarray(REFERENCES[name](jax.random.key(0), SHAPE)), None)
    # Kolmogorov-Smirnov: two samples of 18,432 differ by 0.02 once in a thousand draws.
    distance = np.abs(np.searchsorted(theirs, ours) - np.arange(ours.size)).max() / ours.size
    assert distance < 0.02
    assert ours.std() == pytest.approx(theirs.std(), rel=0.02)
    if name not in ("normal", "orthogonal"):
        assert np.abs(ours).max() == pytest.approx(np.abs(theirs).max(), rel=0.005)


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (2, 3, 4)])
def test_orthogonal_is_orthonormal_along_its_shorter_side(shape):
    singular = np.linalg.svd(kernel("orthogonal", shape).reshape(-1, shape[-1]), compute_uv=False)
    np.testing.assert_allclose(singular, 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("init", "expected"),
    [
        ("zeros", np.zeros((2, 3))),
        ("ones", np.ones((2, 3))),
        ("identity", np.eye(2, 3)),
        (0.5, np.full((2, 3), 0.5)),
        (np.arange(6).reshape(2, 3), np.arange(6).reshape(2, 3)),
        (reference.constant(2), np.full((2, 3), 2)),
    ],
)
def test_constants_arrays_and_jax_initialisers_give_their_values(init, expected):
    np.testing.assert_array_equal(kernel(init, (2, 3)), expected)


def test_a_wrong_initialiser_raises_when_the_layer_is_added():
    x = nn.Input("x", (None, 2))
    with pytest.raises(ConfigError, match="Did you mean 'he_normal'"):
        nn.Dense(3, kernel_init="henormal")(x)
    with pytest.raises(ShapeError, match=r"shape \(3, 2\), but \(2, 3\) is needed"):
        nn.Dense(3, kernel_init=np.zeros((3, 2)))(x)
