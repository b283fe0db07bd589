"""`axonal.features` scales a dataset's numbers and embeds its text."""

import numpy as np
import pytest

import axonal
from axonal import data, nn


def computed(dataset, **options):
    model = nn.Model(axonal.features(dataset, **options))
    weights = model.adapt(model.init(), dataset.batch(64))
    return model.predict(weights, dataset), weights


def standard(values, axis=0):
    values = np.asarray(values, np.float64)
    return (values - values.mean(axis, keepdims=True)) / values.std(axis, keepdims=True)


def test_numbers_are_scaled_and_text_is_embedded(homes):
    table = data.from_table(homes, target="size")
    assert table.encoding["features"] == {"numbers": ["area", "rooms"], "city": "city"}
    found, weights = computed(table)
    numbers = np.column_stack([homes["area"], homes["rooms"]])
    np.testing.assert_allclose(found[:, :2], standard(numbers), atol=1e-5)
    ids = np.searchsorted(["Bern", "NA", "Oslo"], homes["city"]) + 1
    np.testing.assert_array_equal(found[:, 2:], weights.params["city_embedding"]["embedding"][ids])


def test_each_column_in_a_list_of_text_has_its_own_table(homes):
    _, weights = computed(data.from_table(homes, ["city", "size"], "area"))
    assert list(weights.params) == ["features_city_embedding", "features_size_embedding"]


def test_arrays_are_scaled_by_column():
    x = np.random.default_rng(0).normal(1e3, [1, 50], (40, 2))
    np.testing.assert_allclose(computed(data.from_arrays(x))[0], standard(x), atol=1e-3)


def test_series_are_scaled_within_their_groups():
    rows = {"t": [0, 1, 2, 3] * 2, "g": [*"aaaabbbb"], "n": [1.0, 2, 4, 9, 100, 200, 400, 900]}
    windows = data.windows(rows, 2, target="n", time="t", group="g", static="g")
    expected = standard([[1, 2], [2, 4]], None)
    np.testing.assert_allclose(computed(windows)[0][:, :2], [*expected, *expected], atol=1e-5)


def test_an_input_may_also_be_used_elsewhere(homes):
    table, city = data.from_table(homes, target="area"), nn.Input("city", (None,), "int32")
    hidden = axonal.features(table, inputs=[city]) >> nn.Dense(1)
    model = nn.Model(nn.Unstandardize(groups=4)(hidden, city))
    assert set(model.graph.inputs) == {"numbers", "city", "size"}
    with pytest.raises(axonal.ConfigError, match="'town'"):
        axonal.features(table, inputs=[nn.Input("town", (None,))])
