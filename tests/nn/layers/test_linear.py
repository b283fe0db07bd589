import numpy as np
import pytest
from harness import run

from axonal import ConfigError, ShapeError, nn


def test_bilinear_is_one_quadratic_form_for_each_unit():
    a, b = np.array([[1.0, 2]]), np.array([[3.0, -1, 2]])
    out = run(nn.Bilinear(2), a, b)
    forms = [a[0] @ out.params["kernel"][..., k] @ b[0] for k in range(2)]
    np.testing.assert_allclose(out.y[0], forms + out.params["bias"])


def test_a_tied_projection_uses_and_trains_the_embeddings_table():
    embedding, ids = nn.Embedding(5, 3), np.array([4, 0], np.int32)
    out = run(embedding >> nn.TiedProjection(embedding), ids)
    (table,) = out.params.values()
    np.testing.assert_allclose(out.y, table[ids] @ table.T)
    expected = out.cotangent.T @ table[ids]
    expected[ids] += out.cotangent @ table
    np.testing.assert_allclose(out.by_params["embedding"], expected)


def test_a_tied_projection_computes_in_the_compute_dtype():
    embedding = nn.Embedding(5, 3)
    y = run(embedding >> nn.TiedProjection(embedding), [1], precision="mixed_float16").y
    np.testing.assert_array_equal(y, y.astype(np.float16))


def test_a_tied_projection_needs_an_embedding_and_takes_its_name():
    with pytest.raises(ConfigError, match=r"must be an nn\.Embedding"):
        nn.TiedProjection(nn.Dense(3))
    with pytest.raises(ConfigError, match="the embedding's name is used"):
        nn.TiedProjection(nn.Embedding(5, 3), name="head")


def test_impossible_shapes_raise_when_the_layer_is_added():
    x = nn.Input("x", (None, 4))
    with pytest.raises(ShapeError, match="the embedding's 3 features"):
        nn.TiedProjection(nn.Embedding(5, 3))(x)
    with pytest.raises(ShapeError, match=r"\(None, 4\), \(None, 2, 4\).*same axes"):
        nn.Bilinear(2)(x, nn.Input("b", (None, 2, 4)))
    with pytest.raises(ShapeError, match="second input is int32"):
        nn.Bilinear(2)(x, nn.Input("b", (None, 4), "int32"))
