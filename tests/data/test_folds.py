"""Folds validate every example once, and fit nothing on the rows that they validate."""

import os

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from axonal import AxonalWarning, ConfigError, DataError, data

SEEDED = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def rows(dataset):
    return dataset.keys()["row"].to_numpy()


def whole(dataset):
    return next(iter(dataset.batch(10_000)))


@SEEDED
@given(st.integers(2, 6), st.integers(6, 90), st.booleans(), st.none() | st.integers(0, 9))
def test_every_example_is_validated_once_in_folds_of_even_size(k, count, stratify, seed):
    y = np.random.default_rng(count).choice(3, count, p=[0.7, 0.2, 0.1])
    folds = data.from_arrays(np.arange(count), y).folds(k, stratify=stratify, seed=seed)
    assert len(folds) == k
    assert sorted(np.concatenate([rows(v) for _, v in folds])) == list(range(count))
    assert np.ptp([len(v) for _, v in folds]) <= 1
    for training, validation in folds:
        assert sorted([*whole(training).x, *whole(validation).x]) == list(range(count))
    if stratify:
        counts = [np.bincount(whole(v).y, minlength=3) for _, v in folds]
        assert np.ptp(counts, axis=0).max() <= 1


@SEEDED
@given(st.integers(2, 5), st.integers(0, 99), st.booleans())
def test_a_group_stays_whole(k, seed, stratify):
    random = np.random.default_rng(seed)
    group, y = np.r_[np.arange(5), random.integers(0, 12, 60)], random.integers(0, 2, 65)
    folds = data.from_arrays(group, y).folds(k, group=group, stratify=stratify, seed=seed)
    assert sum(len(v) for _, v in folds) == 65
    for training, validation in folds:
        assert len(validation) > 0
        assert not set(whole(training).x) & set(whole(validation).x)


def test_groups_of_one_class_are_spread_over_the_folds():
    group = np.repeat(np.arange(12), 5)
    folds = data.from_arrays(group, group < 3).folds(3, group=group, stratify=True)
    assert [(len(v), whole(v).y.sum()) for _, v in folds] == [(20, 5)] * 3


def test_the_seed_decides_and_the_batching_does_not():
    dataset = data.from_arrays(np.arange(9))
    first, again, other = (dataset.shuffle(s).batch(2).folds(3, seed=s // 2)[0] for s in (0, 1, 2))
    assert list(rows(first[1])) == list(rows(again[1])) != list(rows(other[1]))
    assert not any(part.batched or part.shuffled for part in first)
    assert list(rows(dataset.folds(3, seed=None)[1][1])) == [3, 4, 5]


TABLE = pd.DataFrame(
    {
        "size": [1.0, 3.0, None, 10.0, 30.0, None],
        "town": ["a", "a", "b", "b", "c", "c"],
        "owner": [7, 8, 7, 8, 9, 9],
        "sold": ["no", "yes", "no", "yes", "no", "rare"],
    }
)
READING = {"target": "sold", "exclude": "owner", "missing": "fill", "quiet": True}


def test_words_and_fills_come_from_the_training_rows_alone():
    first, second = data.from_table(TABLE, **READING).folds(2, seed=None)
    for (training, validation), fill, words, ids in (
        (first, 20, ["b", "c"], [0, 0, 1]),
        (second, 2, ["a", "b"], [2, 0, 0]),
    ):
        assert training.encoding == validation.encoding
        assert validation.encoding["vocabularies"]["town"] == words
        assert list(whole(validation).x["town"]) == ids
        assert whole(validation).x["numbers"][2, 0] == whole(training).x["numbers"][2, 0] == fill
        assert training.encoding["vocabularies"]["sold"] == ["no", "rare", "yes"]


def test_the_part_of_a_split_is_fitted_again_but_a_given_encoding_stays():
    table = data.from_table(pd.concat([TABLE, TABLE]), **READING)
    assert table.split(at=6)[0].folds(2, seed=None)[0][0].encoding["fills"]["size"] == 20
    given = data.from_table(TABLE, encoding=table.encoding, quiet=True)
    assert given.folds(2, seed=None)[0][0].encoding == table.encoding


@pytest.mark.parametrize("as_file", [False, True])
def test_the_group_may_be_a_column_that_is_no_feature(as_file, tmp_path):
    frame = TABLE.copy()
    frame.to_csv(path := tmp_path / "t.csv", index=False)
    options = READING | {"missing": "drop", "types": {"town": "text"}}
    table = data.from_table(path if as_file else frame, **options)
    frame["owner"] = 0
    found = sorted(list(rows(v)) for _, v in table.folds(3, group="owner"))
    assert found == [[0], [1, 3], [4]]


def test_a_column_may_give_the_classes():
    folds = data.from_table(TABLE, unseen="keep", **READING).folds(2, stratify="owner")
    assert [sorted(TABLE["owner"][rows(v)]) for _, v in folds] == [[7, 8, 9]] * 2


def test_a_file_that_has_changed_gives_no_groups(tmp_path):
    TABLE.to_csv(path := tmp_path / "t.csv", index=False)
    table = data.from_table(path, **READING)
    TABLE[::-1].to_csv(path, index=False)
    os.utime(path, (0, 0))
    with pytest.raises(DataError, match="has changed since it was read"):
        table.folds(2, group="owner")


def test_a_feature_that_the_folds_never_share_is_told_of_once():
    frame = pd.DataFrame({"shop": np.repeat(list("abc"), 4), "y": np.arange(12.0)})
    with pytest.warns(AxonalWarning, match="fold 0:\nIn column 'shop', 4 of 4") as told:
        data.from_table(frame, target="y").folds(3, group="shop")
    assert len(told) == 1


@pytest.mark.parametrize("gap", [0, 3])
def test_windows_are_validated_after_all_that_they_train_on(gap):
    days = np.r_[np.arange(42), np.arange(10, 42)]
    frame = pd.DataFrame({"day": days, "shop": ["a"] * 42 + ["b"] * 32, "n": days * 1.0})
    windows = data.windows(frame, 4, [1, 3], features="n", time="day", group="shop")
    folds = windows.folds(3, gap=gap)
    # The first targets are at days 4 to 39, which makes four stretches of nine.
    for (training, validation), start in zip(folds, (13, 22, 31), strict=True):
        assert sorted(set(whole(validation).y[:, 0])) == list(range(start, start + 9))
        assert whole(training).y.max() == start - gap - 1
        assert whole(training).y.min() == 4
    assert [len(validation) for _, validation in folds] == [17, 18, 18]


def test_a_windows_fill_knows_no_later_row():
    frame = pd.DataFrame({"x": [None, 1, 1, 1, 1, 1, 9, 9, 9, 9, 9], "y": np.arange(11.0)})
    windows = data.windows(frame, 2, features="x", target="y", missing="fill", quiet=True)
    assert [t.encoding["fills"]["x"] for t, _ in windows.folds(2)] == [1, 3]


def test_sequences_and_plain_series_are_folded():
    sequences = data.from_sequences([np.ones(n) for n in range(1, 7)], np.arange(6) % 2)
    assert [whole(v).y.sum() for _, v in sequences.folds(3, stratify=True)] == [1, 1, 1]
    last = data.windows(np.arange(14.0), 2).folds(2)[1]
    assert [list(whole(part).y) for part in last] == [list(range(2, 10)), list(range(10, 14))]


ROWS, SERIES = data.from_arrays(np.arange(4), np.arange(4) / 2), data.windows(np.arange(9.0), 2)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ROWS.folds(1), ConfigError, "folds"),
        (lambda: ROWS.folds(5), DataError, "as many examples, but there are 4"),
        (lambda: ROWS.folds(3, group=[0, 0, 1, 1]), DataError, "as many groups, but there are 2"),
        (lambda: ROWS.folds(2, group=[0, 1]), ConfigError, "each of the 4 examples"),
        (lambda: ROWS.folds(2, group=[0, np.nan, 1, 1]), DataError, "row 1 has no group"),
        (lambda: ROWS.folds(2, group="id"), ConfigError, "not from data.from_table"),
        (lambda: ROWS.folds(2, stratify=True), DataError, "Bin them"),
        (lambda: ROWS.folds(2, gap=1), ConfigError, "gap= is for windows"),
        (lambda: SERIES.folds(2, stratify=True), ConfigError, "leaks the future"),
        (lambda: SERIES.folds(2, gap=5), DataError, "smaller gap"),
        (lambda: SERIES.folds(9), DataError, "fewer folds"),
        (lambda: data.from_generator(lambda: [(np.ones(2),)]).folds(2), ConfigError, "generator"),
    ],
)
def test_a_mistake_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
