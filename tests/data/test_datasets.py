import json
import threading
import time

import jax
import numpy as np
import pytest

from axonal import ConfigError, DataError, data
from axonal.data.dataset import pipeline
from axonal.data.prefetch import prefetch
from axonal.data.sources.arrays_and_loaders import as_dataset


def xs(batches):
    return [batch.x.tolist() for batch in batches]


def flat(batches):
    return [value for batch in xs(batches) for value in batch]


def test_a_short_last_batch_is_kept_or_dropped_on_request():
    rows = data.from_arrays(np.arange(10, dtype=np.uint8))
    assert xs(rows.batch(4)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert xs(rows.batch(4, remainder="drop")) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert [pipeline(rows.batch(4)).batch_rows(step) for step in range(3)] == [4, 4, 2]
    assert (len(rows), len(rows.batch(4)), rows.batched) == (10, 3, False)
    assert next(iter(rows.batch(4))).x.dtype == np.uint8


def test_order_depends_only_on_the_seed_and_the_epoch():
    def make(seed):
        return data.from_arrays(np.arange(50), -np.arange(50)).shuffle(seed).batch(8)

    orders = [flat(make(seed).batches(epoch)) for seed in (0, 1) for epoch in (0, 1)]
    assert len(set(map(tuple, orders))) == 4
    assert all(sorted(order) == list(range(50)) for order in orders)
    assert flat(make(1).batches(1, start=3)) == orders[3][24:]
    assert all((batch.x == -batch.y).all() for batch in make(0))


@pytest.mark.parametrize("remainder", ["keep", "drop"])
def test_the_resident_form_gathers_the_same_batches_under_jit(remainder):
    x = np.arange(22, dtype=np.float32).reshape(11, 2)
    dataset = data.from_arrays({"a": x}, np.arange(11)).shuffle(3).batch(4, remainder)
    resident = pipeline(dataset).resident()
    assert resident.arrays.x["a"] is x
    gathered = jax.jit(resident.gather)(resident.arrays, resident.order(2))
    expected = np.concatenate([batch.x["a"] for batch in dataset.batches(2)])
    np.testing.assert_array_equal(gathered.x["a"], expected)
    assert resident.locate(7, "x", "a", (1,)) == "row 7, column 1"


@pytest.mark.parametrize("kind", ["arrays", "mapped", "loader"])
def test_the_shares_of_the_hosts_make_up_each_batch(kind):
    dataset = data.from_arrays(np.arange(9)).batch(7)
    dataset = {
        "arrays": dataset,
        "mapped": dataset.map(lambda batch: batch),
        "loader": as_dataset(list(dataset)),
    }[kind]
    shares = [xs(dataset.batches(share=(i, 3))) for i in range(3)]
    assert shares == [[[0, 1, 2], [7]], [[3, 4, 5], [8]], [[6], []]]


def test_a_split_is_in_order_unless_shuffled_and_never_overlaps():
    rows = data.from_arrays(np.arange(20)).batch(20)
    assert [flat(part) for part in rows.split(at=17)] == [list(range(17)), [17, 18, 19]]
    assert flat(rows.split(0.75)[1]) == [15, 16, 17, 18, 19]
    first, rest = rows.shuffle(0).split(0.75)
    assert sorted(flat(first.batches(0)) + flat(rest.batches(5))) == list(range(20))
    assert sorted(flat(rest)) != [15, 16, 17, 18, 19]


def test_a_part_of_a_shuffled_split_can_return_to_its_natural_order():
    part, _ = data.from_arrays(np.arange(20)).batch(4).shuffle(0).split(0.75)
    assert not part.shuffle(None).shuffled
    assert flat(part.shuffle(None)) == sorted(flat(part)) != flat(part)


@pytest.mark.parametrize("one_hot", [False, True])
def test_a_stratified_split_divides_every_class(one_hot):
    labels = np.repeat([0, 1, 2], [80, 15, 5])
    dataset = data.from_arrays(labels, np.eye(3)[labels] if one_hot else labels).batch(100)
    first, rest = dataset.shuffle(1).split(0.8, stratify=True)
    assert np.bincount(flat(first)).tolist() == [64, 12, 4]
    assert np.bincount(flat(rest)).tolist() == [16, 3, 1]


def test_map_makes_a_stream_and_leaves_the_original_alone():
    rows = data.from_arrays(np.arange(4)).batch(2)
    doubled = rows.map(lambda batch: batch._replace(x=batch.x * 2))
    assert (xs(doubled), pipeline(doubled).resident()) == ([[0, 2], [4, 6]], None)
    assert xs(rows) == [[0, 1], [2, 3]]


def test_the_signature_is_json_and_follows_the_plan():
    rows = data.windows(np.arange(20), 3, [1, 2])
    plans = [rows.batch(2), rows.batch(3), rows.batch(2, "drop"), rows.shuffle(0).batch(2)]
    signatures = [pipeline(plan).signature() for plan in plans]
    assert json.loads(json.dumps(signatures)) == signatures
    assert len(set(map(str, signatures))) == 4


ROWS = data.from_arrays(np.arange(4), np.arange(4) / 3)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: data.from_arrays(np.ones(3), np.ones(4)), DataError, r"y +4"),
        (lambda: data.from_arrays(np.ones((0, 2))), DataError, "no rows"),
        (lambda: data.from_arrays(np.array([["a", "b"]])), DataError, "text: 'a' at row 0"),
        (lambda: data.from_arrays(np.array([1, None])), DataError, "None at row 1"),
        (lambda: data.from_arrays([[1, 2], [3]]), DataError, "from_sequences"),
        (lambda: data.from_arrays(np.ma.masked_equal([1, 2], 2)), DataError, "masked.*row 1"),
        (lambda: data.from_arrays(np.ones(2, complex)), DataError, "complex"),
        (lambda: data.from_arrays({"a": {"b": [1]}}), DataError, "flat dict"),
        (lambda: list(ROWS), DataError, r"\.batch\(32\)"),
        (lambda: ROWS.batch(0), ConfigError, "at least 1"),
        (lambda: ROWS.batch(2, "dorp"), ConfigError, "Did you mean 'drop'"),
        (lambda: ROWS.batch(5, "drop"), DataError, "no batches"),
        (lambda: ROWS.split(80), ConfigError, "between 0 and 1"),
        (lambda: ROWS.split(at=4), DataError, "0 in the rest"),
        (lambda: ROWS.split(0.5, stratify=True), DataError, "needs classes"),
        (lambda: list(ROWS.batch(2).map(lambda b: b.x)), DataError, "expected a Batch"),
        (lambda: as_dataset((np.ones(3), np.ones(3))), DataError, "from_arrays"),
        (lambda: as_dataset(np.ones(3)), DataError, "from_arrays"),
        (lambda: as_dataset([([1], [1])]).shuffle(), ConfigError, "own batches"),
    ],
)
def test_a_mistake_names_its_cause(make, error, message):
    with pytest.raises(error, match=message):
        make()


def three_batches():
    buffer = np.zeros(2)
    for step in range(3):
        buffer[:] = step
        yield buffer, buffer


def test_a_factory_starts_afresh_and_its_buffers_are_copied():
    dataset = data.from_generator(three_batches)
    assert xs(list(dataset) + list(dataset.batches(1, start=2))) == [[0, 0], [1, 1], [2, 2], [2, 2]]


def test_one_shot_and_empty_sources_are_refused():
    once = three_batches()
    for make in (data.from_generator, as_dataset, lambda it: data.from_generator(lambda: it)):
        with pytest.raises(DataError, match="only once"):
            make(once)
    with pytest.raises(DataError, match="no batches"):
        list(data.from_generator(lambda: iter([])))
    with pytest.raises(DataError, match="no batches"):
        as_dataset([])


def test_prefetch_gives_the_items_and_then_the_error():
    def failing():
        yield from range(5)
        raise OSError("disk gone")

    with prefetch(failing()) as items:
        assert [next(items) for _ in range(5)] == [0, 1, 2, 3, 4]
        with pytest.raises(OSError, match="disk gone"):
            next(items)


def test_leaving_prefetch_early_closes_the_source_and_ends_the_thread():
    made, before = [], threading.active_count()

    def endless():
        try:
            while True:
                made.append(threading.current_thread())
                yield 0
        finally:
            made.append("closed")

    with prefetch(endless(), depth=2) as items:
        next(items)
        time.sleep(0.02)
    assert made[0] is not threading.current_thread()
    assert made[-1] == "closed"
    assert len(made) <= 4
    assert threading.active_count() == before
