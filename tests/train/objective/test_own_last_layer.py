"""A loss on logits refuses probabilities, whichever layer of the user's made them."""

import jax
import jax.numpy as jnp
import pytest

from axonal import ConfigError, nn, train


def ending_in(function):
    return nn.Model(nn.Input("x", (None, 2)) >> nn.Dense(3) >> nn.Lambda(function))


@pytest.mark.parametrize(
    ("function", "loss"),
    [
        (lambda x: jax.nn.softmax(x / 2), "cross_entropy"),
        (lambda x: jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True), "cross_entropy"),
        (lambda x: 1 / (1 + jnp.exp(-x)), "binary_cross_entropy"),
    ],
)
def test_probabilities_are_refused_as_logits_but_serve_a_regression(function, loss):
    with pytest.raises(ConfigError, match="holds probabilities"):
        train.Trainer(ending_in(function), loss)
    assert train.Trainer(ending_in(function), "mse").init().step == 0


@pytest.mark.parametrize("function", [jax.nn.log_softmax, lambda x: 30 * jnp.tanh(x / 30)])
def test_logits_may_be_normalised_or_capped(function):
    assert train.Trainer(ending_in(function), "cross_entropy").init().step == 0
