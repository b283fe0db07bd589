"""Sample inputs hold indices that the layers which consume them accept."""

import jax.numpy as jnp
import numpy as np
import pytest

from axonal import ConfigError, DataError, nn


def read(rows, indices, **options):
    return nn.Gather(**options)(nn.Parameter(rows), indices)


def values(array):
    return np.unique(array).tolist()


def test_a_gather_gives_its_whole_range_in_the_inputs_own_dtype():
    sample = nn.Model(read(5, nn.Input("ids", (None, 4), "uint16"))).sample_inputs(32)
    assert (sample.dtype, values(sample)) == (np.uint16, [0, 1, 2, 3, 4])


def test_a_narrow_dtype_limits_the_range():
    sample = nn.Model(read(1000, nn.Input("ids", (None, 50), "int8"))).sample_inputs(50)
    assert values(sample) == list(range(128))


def test_two_tables_give_the_range_that_both_accept():
    ids = nn.Input("ids", (None, 4), "int32")
    assert values(nn.Model(read(9, ids) + read(3, ids)).sample_inputs(32)) == [0, 1, 2]


def test_ranges_follow_each_element_through_rearrangements():
    ids = nn.Input("ids", (None, 6), "uint8")
    grid = ids >> nn.Reshape((2, 3)) >> nn.Transpose((2, 1))
    flipped = grid >> nn.Lambda(lambda x: jnp.flip(x, 2), keeps_values=True)
    left, right = nn.Split((1, 2), axis=1)(flipped)
    model = nn.Model(
        {
            "a": read(2, left >> nn.Flatten()),
            "b": read(3, right >> nn.Select(0)),
            "c": read(4, right >> nn.Slice(1, 2)),
        }
    )
    sample = model.sample_inputs(100)
    assert (sample.max(0) + 1).tolist() == [2, 4, 4, 2, 3, 3]
    sample[7, 4] = 3
    with pytest.raises(DataError, match=r"(?s)row 7.*0 to 2"):
        model.predict(model.init(), sample)


def test_overwriting_indices_are_unique_across_joined_inputs():
    a, b = nn.Input("a", (None, 2), "int32"), nn.Input("b", (None, 3), "uint8")
    y = nn.Scatter("overwrite")(nn.Parameter(5), nn.Concatenate()(a, b), nn.Input("x", (None, 5)))
    sample = nn.Model(y).sample_inputs(20)
    assert (np.sort(np.hstack([sample["a"], sample["b"]])) == np.arange(5)).all()


def test_overwriting_indices_are_unique_within_their_slice():
    ids = nn.Input("ids", (None, 2, 3), "int32")
    first, second = (ids >> nn.Select(i, axis=1) for i in (0, 1))
    table = nn.Scatter("overwrite")(nn.Parameter(3), first, read(2, second))
    model = nn.Model(table)
    sample = model.sample_inputs(20)
    assert (np.sort(sample[:, 0]) == [0, 1, 2]).all()
    assert values(sample[:, 1]) == [0, 1]
    assert np.isfinite(model.predict(model.init(), sample)).all()


def test_too_few_rows_for_unique_indices_is_explained():
    ids = nn.Input("ids", (None, 4), "int32")
    with pytest.raises(ConfigError, match="4 different indices"):
        nn.Model(nn.Scatter("overwrite")(nn.Parameter(3), ids, ids)).sample_inputs(2)


def test_a_table_of_varying_size_sets_the_range_and_gets_no_padding():
    table = nn.Input("x", (None, "time"), mask=nn.Input("mask", (None, "time"), bool))
    model = nn.Model(nn.Gather(batched=True)(table, nn.Input("ids", (None, 4), "int32")))
    sample = model.sample_inputs(16, sizes={"time": 3})
    assert values(sample["ids"]) == [0, 1, 2]
    assert np.isfinite(model.predict(model.init(), sample)).all()


@pytest.mark.parametrize("change", [lambda ids: ids + 1, nn.Pad(1, axis=1)], ids=["sum", "pad"])
def test_an_unknown_range_is_asked_for(change):
    model = nn.Model(read(5, change(nn.Input("ids", (None, 4), "int32"))))
    with pytest.raises(ConfigError, match="Pass ranges="):
        model.sample_inputs(2)
    assert values(model.sample_inputs(32, ranges={"ids": (1, 4)})) == [1, 2, 3]


def test_the_default_length_is_one_that_the_graph_accepts():
    x = nn.Input("x", (None, "time", 2))
    lengths = [
        nn.Model(x >> layer).sample_inputs(1).shape[1]
        for layer in (nn.ReLU(), nn.LearnedPositions(10), nn.Select(40, "time"))
    ]
    assert lengths == [16, 8, 64]
