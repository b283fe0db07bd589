import datetime

import jax
import numpy as np
import pyarrow as pa
import pytest

from axonal import ConfigError, DataError, data
from axonal.data.dataset import pipeline


def everything(dataset):
    return next(iter(dataset.batch(10_000)))


def test_windows_of_three_over_ten_rows_make_seven_pairs():
    x, y, _ = everything(data.windows(np.arange(10), 3))
    assert x.tolist() == [[i, i + 1, i + 2] for i in range(7)]
    assert y.tolist() == [3, 4, 5, 6, 7, 8, 9]


@pytest.mark.parametrize("table", [False, True])
def test_each_row_can_have_a_target_and_no_target_is_on_both_sides_of_a_split(table):
    source, features = (pa.table({"n": range(12)}), "n") if table else (np.arange(12), None)
    past, future = data.windows(source, 3, features=features, per_step=True).split(at=7)
    for part, starts in ((past, range(4)), (future, range(6, 9))):
        x, y, _ = everything(part)
        assert x.tolist() == [[i, i + 1, i + 2] for i in starts]
        assert y.tolist() == (x + 1).tolist()
    with pytest.raises(ConfigError, match="horizon is one number"):
        data.windows(source, 3, [1, 2], per_step=True)


def test_stride_columns_and_several_steps_agree_on_host_and_device():
    series = np.arange(60, dtype=np.float32).reshape(20, 3)
    dataset = data.windows(series, 4, [1, 3], features=[0, 2], target=1, stride=5)
    resident = pipeline(dataset).resident()
    assert resident.arrays.x.shape == (20, 2)
    for x, y, _ in (everything(dataset), jax.jit(resident.gather)(resident.arrays, resident.ids)):
        np.testing.assert_array_equal(x, [series[i : i + 4, ::2] for i in (0, 5, 10)])
        np.testing.assert_array_equal(y, [series[[i + 4, i + 6], 1] for i in (0, 5, 10)])
    assert {resident.gather} == {pipeline(data.windows(series[:9], 4, (1, 3))).resident().gather}
    assert resident.locate(5, "x", None, (2, 1)) == "row 7, column 1 of the series"
    assert resident.locate(5, "y", None, (1,)) == "row 11 of the target"


def test_without_a_horizon_the_last_window_ends_at_the_last_row():
    x, y, _ = everything(data.windows(np.arange(5), 3, horizon=None))
    assert (x[-1].tolist(), y) == ([2, 3, 4], None)


@pytest.mark.parametrize("horizon", [1, 7, [1, 2, 3]])
@pytest.mark.parametrize("table", [False, True])
def test_a_split_at_time_80_leaks_nothing(horizon, table):
    source = pa.table({"v": np.arange(100)}) if table else np.arange(100)
    first, rest = map(everything, data.windows(source, 5, horizon).shuffle(0).split(at=80))
    assert first.x.max() < 79
    assert (first.y.max(), rest.y.min(), rest.y.max()) == (80 - np.min(horizon), 80, 99)
    assert first.y.max() == rest.x[:, -1].min()
    for gap in (0, 9):
        first, _ = data.windows(source, 5, horizon).split(at=80, gap=gap)
        assert everything(first).y.max() == 79 - gap


def test_a_fraction_counts_windows():
    first, rest = data.windows(np.arange(103), 3).split(0.8)
    assert (len(first), len(rest)) == (80, 20)


def prices():
    """Rows out of order, in which a price is 100 times the ticker's number plus the day."""
    days = {"T": range(1, 11), "F": range(4, 11), "NA": range(1, 11)}
    rows = [
        {"day": f"{day} Mar 2024", "ticker": ticker, "price": 100.0 * i + day}
        for i, ticker in enumerate(sorted(days), 1)
        for day in days[ticker]
    ]
    return [rows[i] for i in np.random.default_rng(0).permutation(len(rows))]


def by_ticker(rows, **options):
    options = {"features": ["price"], "target": "price", **options}
    return data.windows(pa.Table.from_pylist(rows), 3, time="day", group="ticker", **options)


def test_windows_follow_the_date_and_stay_within_a_group():
    dataset = by_ticker(prices(), features={"price": ["price"], "ticker": "ticker"})
    x, y, _ = everything(dataset)
    assert y.tolist() == [*range(107, 111), *range(204, 211), *range(304, 311)]
    np.testing.assert_array_equal(x["price"][..., 0], y[:, None] - [3, 2, 1])
    assert dataset.encoding.decode(x["ticker"], "ticker").tolist() == [
        *["F"] * 4,
        *["NA"] * 7,
        *["T"] * 7,
    ]


@pytest.mark.parametrize(
    "cut",
    [{"at": "2024-03-08"}, {"at": datetime.date(2024, 3, 8)}, {"at": 7}, {"fraction": 0.55}],
)
def test_all_groups_are_cut_at_one_time(cut):
    first, rest = map(everything, by_ticker(prices()).split(**cut))
    assert (set(first.y % 100), set(rest.y % 100)) == ({4, 5, 6, 7}, {8, 9, 10})


def test_a_repeated_time_raises_unless_one_is_chosen():
    rows = [*prices(), {"day": "2024-03-10", "ticker": "T", "price": -1.0}]
    with pytest.raises(DataError, match=r"row 27, column 'day'.*2024-03-10.*'T'"):
        by_ticker(rows)
    for keep, last in (("first", 310), ("last", -1)):
        with pytest.warns(UserWarning, match="repeat"):
            dataset = by_ticker(rows, duplicates=keep)
        assert (everything(dataset).y[-1], dataset.report) == (last, {"repeated_rows": 1})


def test_short_groups_are_reported():
    with pytest.warns(UserWarning, match="fewer than 4 rows: 'NEW'"):
        dataset = by_ticker([*prices(), {"day": "2024-03-10", "ticker": "NEW", "price": 1.0}])
    assert (len(dataset), dataset.report) == (18, {"short_groups": 1})


def test_a_gap_is_named_or_its_windows_left_out_or_filled_from_the_past():
    table = {"v": [0, 1, 2, np.nan, 4, 5, 6, 7, 800, 900]}
    with pytest.raises(DataError, match="row 3, column 'v': the value is NaN"):
        data.windows(pa.table(table), 2)
    with pytest.warns(UserWarning, match="3 windows"):
        dropped = data.windows(table, 2, features="v", missing="drop")
    assert everything(dropped).y.tolist() == [2, 6, 7, 800, 900]
    with pytest.warns(UserWarning, match="Filled 1"):
        first, _ = data.windows(table, 2, features="v", missing="fill").split(at=8)
    x, y, _ = everything(first)
    assert y.tolist() == [2, 4, 5, 6, 7]
    assert x[1].tolist() == [2, 2]


def test_a_window_locates_a_value_in_the_unsorted_table():
    rows = prices()
    resident = pipeline(by_ticker(rows)).resident()
    row = [row["price"] for row in rows].index(106)
    assert resident.locate(0, "x", None, (2, 0)) == f"the table, row {row}, column 'price'"


def test_an_encoding_reads_new_series_alike():
    features = {"price": ["price"], "ticker": "ticker"}
    encoding = by_ticker(prices(), features=features).encoding
    new = [row for row in prices() if row["ticker"] == "T"]
    x = everything(by_ticker(new, features=None, horizon=None, encoding=encoding)).x
    assert set(x["ticker"]) == {3}
    assert x["price"][-1, :, 0].tolist() == [308, 309, 310]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: data.windows(np.ones(3), 3), DataError, "too short"),
        (lambda: data.windows(np.ones(9), 3, -1), ConfigError, "horizon"),
        (lambda: data.windows(np.ones((9, 2)), 3, target=2), ConfigError, "2 columns"),
        (lambda: data.windows(np.ones(9), 3, time="day"), ConfigError, "pass a table"),
        (lambda: data.windows(np.ones(9), 3).split(0.5, stratify=True), ConfigError, "by time"),
        (lambda: by_ticker(prices()).split(at="2025-01-01"), DataError, "2024-03-10"),
        (lambda: by_ticker(prices()).split(at="03/08/2024"), ConfigError, "2024-01-31"),
        (lambda: by_ticker(prices(), duplicate="last"), ConfigError, "'duplicates'"),
    ],
)
def test_a_mistake_names_its_cause(make, error, message):
    with pytest.raises(error, match=message):
        make()
