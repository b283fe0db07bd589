import jax
import numpy as np
import pytest
from running import assert_equal, build, masked, normal, run

from axonal import DataError, ShapeError, nn

TABLE = normal(4, 2).astype(np.float32)


def ids(size, dtype="int32"):
    return nn.Input("ids", (None, size), dtype)


def test_uint16_gather_equals_numpy_eager_compiled_and_under_two_vmaps():
    model, weights = build(nn.Gather()(nn.Constant(TABLE), ids(8, "uint16")), "float32")
    many = np.random.default_rng(0).integers(0, 4, (2, 3, 1, 8), np.uint16)
    for mode in ("eager", "compiled"):
        y = model.predict(weights, many[0, 0], mode=mode)
        assert y.shape == (1, 8, 2)
        assert_equal(y, TABLE[many[0, 0]], 0)
    mapped = jax.vmap(jax.vmap(lambda indices: model.apply(weights, indices)))
    assert_equal(jax.jit(mapped)(many), TABLE[many], 0)


def test_narrow_indices_reach_the_rows_of_a_larger_table():
    y = nn.Gather(wrap=True)(nn.Constant(np.arange(1000)), ids(3, "int8"))
    assert run(y, np.array([[127, -1, -128]])).tolist() == [[127, 999, 872]]


def test_batched_gather_reads_each_rows_own_table():
    table, tables = nn.Input("table", (None, 4, 2)), normal(2, 4, 2)
    indices, gather = np.array([[3, 0, 3], [1, 2, 0]]), nn.Gather(batched=True)
    nodes = gather(table, ids(3)), gather(table, nn.Constant([2, 0]))
    own, fixed = run(nodes, {"table": tables, "ids": indices})
    assert_equal(own, np.take_along_axis(tables, indices[..., None], 1))
    assert_equal(fixed, tables[:, [2, 0]])


@pytest.mark.parametrize(("bad", "wrap", "low"), [(10, False, 0), (-1, False, 0), (-11, True, -10)])
def test_a_bad_index_in_the_last_batch_is_named_with_its_row_and_range(bad, wrap, low):
    model, weights = build(nn.Gather(wrap=wrap)(nn.Parameter((10, 2)), ids(1)))
    with pytest.raises(DataError, match=rf"(?s)(?=.*row 4)(?=.*{bad}).*{low} to 9"):
        model.predict(weights, np.array([[0], [9], [1], [2], [bad]]), batch_size=2)


@pytest.mark.parametrize("scatter", [False, True])
def test_an_index_computed_in_the_graph_never_reaches_another_row(scatter):
    table, index = nn.Constant(np.arange(4.0)), ids(1, "uint8") - 1
    y = nn.Scatter()(table, index, index) if scatter else nn.Gather()(table, index)
    model, weights = build(y, "float32")
    for value in (0, 5):
        with pytest.raises(DataError, match=f"index {value - 1} is outside the valid range 0 to 3"):
            model.predict(weights, np.array([[value]]))
    assert np.isnan(jax.jit(model.apply)(weights, np.array([[5]], np.uint8))).all()


def test_an_index_into_padding_is_an_error():
    model, weights = build(nn.Gather(batched=True)(masked("x", (None, "time")), ids(1)), "float32")
    inputs = {"x": [[1.0, 2, 3], [4, 5, 6]], "time": np.array([[1, 1, 0], [0, 1, 1]], bool)}
    assert model.predict(weights, inputs | {"ids": [[1], [2]]}).tolist() == [[2], [6]]
    with pytest.raises(DataError, match="padding"):
        model.predict(weights, inputs | {"ids": [[2], [2]]})


def test_scatter_adds_on_repeats():
    tables, updates, indices = normal(2, 4, 2), normal(2, 3, 2), np.array([[1, 1, -1], [0, 2, -4]])
    y = nn.Scatter(wrap=True)(
        nn.Input("table", (None, 4, 2)), ids(3), nn.Input("new", (None, 3, 2))
    )
    found = run(y, {"table": tables, "ids": indices, "new": updates})
    np.add.at(tables, ([[0], [1]], indices), updates)
    assert_equal(found, tables)


@pytest.mark.parametrize("computed", [False, True])
def test_overwriting_needs_unique_indices(computed):
    index = ids(2) * 1 if computed else ids(2)
    y = nn.Scatter("overwrite", wrap=True)(
        nn.Constant(np.ones(3)), index, nn.Input("new", (None, 2))
    )
    model, weights = build(y, "float32")
    assert model.predict(weights, {"ids": [[2, 0]], "new": [[5, 6]]}).tolist() == [[6, 1, 5]]
    with pytest.raises(DataError, match="repeat"):
        model.predict(weights, {"ids": [[2, -1]], "new": [[5, 6]]})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda table, x: nn.Gather()(x, ids(2)), "pass batched=True"),
        (lambda table, x: nn.Gather(batched=True)(table, ids(2)), "no batch axis"),
        (lambda table, x: nn.Gather()(table, x), "must be integers"),
        (lambda table, x: nn.Gather()(nn.Constant(1.0), ids(2)), "no axis to index"),
        (lambda table, x: nn.Scatter()(table, ids(2), x), r"followed by \(2,\)"),
        (lambda table, x: nn.Scatter()(x, ids(2), table), "need a batch axis"),
        (
            lambda table, x: nn.Scatter("overwrite")(x, *[masked("i", (None, "time"), "int8")] * 2),
            "padding cannot overwrite",
        ),
    ],
)
def test_impossible_shapes_are_explained(make, message):
    with pytest.raises(ShapeError, match=message):
        make(nn.Constant(TABLE), nn.Input("x", (None, 2)))
