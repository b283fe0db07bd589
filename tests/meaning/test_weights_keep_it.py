"""The encoding survives every operation on weights, and never comes from other weights."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import serialization

from axonal import data, nn, train

MODEL = nn.Model(nn.Input("x", (None, 2)) >> nn.Dense(1, name="head"))
ROWS = pd.DataFrame({"a": [3.0], "b": [2.0], "y": [10.0]})
KEY = jax.random.key(0)


def table(*columns):
    return data.from_table(ROWS, list(columns), "y").batch(1)


@pytest.fixture(scope="module")
def weights():
    """They give 4a - b."""
    head = {"kernel": jnp.array([[4.0], [-1.0]]), "bias": jnp.zeros(1)}
    return nn.Weights({"head": head}).with_encoding(table("a", "b").encoding)


def step(weights):
    trainer = train.Trainer(MODEL, "mse", optax.sgd(0.0))
    return trainer.step(trainer.init(weights=weights), next(iter(table("a", "b"))))[0].weights


OPERATIONS = {
    "reuse": lambda w: MODEL.init(reuse=w),
    "replace": lambda w: w.replace(state={}),
    "or": lambda w: w | nn.Weights({}),
    "or, second": lambda w: MODEL.init() | w,
    "forward": lambda w: MODEL.forward(w, np.ones((1, 2)), KEY)[1],
    "map": lambda w: jax.tree.map(jnp.copy, w),
    "map with fresh": lambda w: jax.tree.map(lambda x, _: x, w, MODEL.init()),
    "map over fresh": lambda w: jax.tree.map(lambda _, x: x, MODEL.init(), w),
    "map with path": lambda w: jax.tree.map_with_path(lambda _, y, x: x, MODEL.init(), w),
    "optax": lambda w: optax.incremental_update(w, MODEL.init(), 1.0),
    "jit": jax.jit(lambda w: w),
    "scan": lambda w: jax.lax.scan(lambda w, _: (w, None), w, length=2)[0],
    "host": jax.device_get,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "flax": lambda w: serialization.from_bytes(w, serialization.to_bytes(w)),
    "nnx": lambda w: MODEL.to_nnx(w).weights,
    "step": step,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_swapped_columns_are_still_read_by_name(weights, name):
    assert MODEL.predict(OPERATIONS[name](weights), ROWS[["b", "a"]]).item() == 10


def test_weights_inside_another_model_keep_it(weights):
    outer = nn.Model(nn.Input("rows", (None, 2)) >> MODEL.as_layer("inner"))
    assert outer.predict(outer.init(reuse=weights.under("inner")), ROWS[["b", "a"]]).item() == 10


def test_a_compiled_function_returns_the_encoding_that_it_was_given(weights):
    same = jax.jit(lambda w: w)
    for encoding in (None, weights.encoding, table("b", "a").encoding, None):
        assert same(weights.with_encoding(encoding)).encoding == encoding


def test_map_leaves_its_arguments_as_they_were(weights):
    fresh = MODEL.init()
    jax.tree.map(jnp.add, fresh, weights)
    assert fresh.encoding is None


def test_what_a_fresh_layer_reads_or_gives_has_no_meaning_yet():
    rows = {"x": [1.0, 2.0], "city": ["Bern", "Oslo"], "kind": ["flat", "house"]}
    encoding = data.from_table(rows, {"x": ["x"], "city": "city"}, "kind").encoding
    x, city = nn.Input("x", (None, 1)), nn.Input("city", (None,), "int32")
    both = nn.Concatenate()(x, city >> nn.Embedding(3, 2, name="cities"))
    model = nn.Model(both >> nn.Dense(4, name="body") >> nn.Dense(2, name="head") >> nn.Softmax())
    weights = model.init().with_encoding(encoding)

    def meaning(**layers):
        kept = model.replace(layers).init(reuse=weights).encoding
        return kept["features"], kept["target"], sorted(kept["vocabularies"])

    assert meaning(head=nn.Dense(5, name="new")) == (encoding["features"], None, ["city"])
    assert meaning(cities=nn.Embedding(9, 2, name="new")) == ({"x": ["x"]}, "kind", ["kind"])
    assert meaning(body=nn.Dense(4, name="new")) == ({"city": "city"}, "kind", ["city", "kind"])


def test_a_custom_step_may_build_new_weights(weights):
    def halve(w, batch, key):
        return nn.Weights(jax.tree.map(lambda p: p / 2, w.params)), {"loss": batch.x.sum()}

    run = train.CustomTrainer(halve).fit(table("a", "b"), state=weights, progress=False)
    assert MODEL.predict(run.weights, ROWS[["b", "a"]]).item() == 5


def test_a_custom_step_may_return_weights_that_it_closed_over(weights):
    def reset(w, batch, key):
        return weights.replace(state=w.state), {"loss": batch.x.sum()}

    run = train.CustomTrainer(reset).fit(table("a", "b"), state=MODEL.init(), progress=False)
    assert MODEL.predict(run.weights, ROWS[["b", "a"]]).item() == 10
