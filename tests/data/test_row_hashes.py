"""Passes over the same rows count as the same, however a loader shuffles or perturbs them."""

import json

import numpy as np
import pytest

from axonal.data import Batch
from axonal.data.row_hashes import RowHashes, Verdict, compare_rows

X = np.random.default_rng(0).normal(size=(1003, 2))
Y = (np.random.default_rng(1).random(1003) < 0.1).astype(np.int32)


def loader(rng, x=X, y=Y, *, drop=False, noise=0.0, size=50):
    def read():
        order = rng.permutation(len(x))[: len(x) - len(x) % size * drop]
        parts = np.split(order, range(size, len(order), size))
        return RowHashes.of(Batch(x[i] + noise * rng.normal(size=x[i].shape), y[i]) for i in parts)

    return read


def saved(read):
    return RowHashes.from_json(json.loads(json.dumps(read().to_json())))


def test_steady_rows_are_compared_exactly_in_any_order():
    rng = np.random.default_rng(0)
    first = saved(loader(rng))
    assert compare_rows(first, loader(rng, size=7)) is Verdict.OTHER_BATCH_SIZES
    assert compare_rows(first, loader(rng)) is Verdict.SAME
    assert compare_rows(first, loader(rng, y=Y ^ (np.arange(1003) == 500))) is Verdict.OTHER_ROWS
    assert compare_rows(first, loader(rng, y=np.roll(Y, 1))) is Verdict.OTHER_ROWS


@pytest.mark.parametrize("options", [{"drop": True}, {"noise": 1.0}, {"drop": True, "noise": 1.0}])
def test_varying_rows_are_never_taken_for_other_data_but_other_labels_are(options):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        first = saved(loader(rng, **options))
        assert compare_rows(first, loader(rng, **options)) is Verdict.UNKNOWN
        assert compare_rows(first, loader(rng, y=1 - Y, **options)) is Verdict.OTHER_ROWS


def test_other_inputs_are_noticed_although_a_short_batch_is_dropped():
    rng = np.random.default_rng(0)
    assert (
        compare_rows(saved(loader(rng, drop=True)), loader(rng, X + 1, drop=True))
        is Verdict.OTHER_ROWS
    )


@pytest.mark.slow
def test_a_small_table_that_loses_a_tenth_of_its_rows_in_each_pass_is_told_from_others():
    x, y = X[:178], np.repeat([0, 1, 2], [59, 71, 48])
    for seed in range(50):
        rng = np.random.default_rng(seed)
        first = saved(loader(rng, x, y, drop=True, size=32))
        assert compare_rows(first, loader(rng, x, y, drop=True, size=32)) is Verdict.UNKNOWN
        for other in (x + 1, y), (x, (y + 1) % 3):
            assert (
                compare_rows(first, loader(rng, *other, drop=True, size=32)) is Verdict.OTHER_ROWS
            )
