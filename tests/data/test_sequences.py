import numpy as np
import pytest

from axonal import DataError, data


def test_sequences_are_padded_with_zeros_to_a_bucket_and_masked():
    dataset = data.from_sequences([[5], [6, 7, 8], [9]], [0, 1, 2], mask="real", buckets=[2, 4])
    first, second = dataset.batch(2)
    assert first.x["tokens"].tolist() == [[5, 0, 0, 0], [6, 7, 8, 0]]
    np.testing.assert_array_equal(first.x["real"], first.x["tokens"] > 0, strict=True)
    assert (second.x["tokens"].tolist(), second.y.tolist()) == ([[9, 0]], [2])


def test_shuffled_batches_have_few_shapes_little_padding_and_every_sequence():
    lengths = np.random.default_rng(0).integers(1, 100, 403)
    dataset = data.from_sequences([np.ones((n, 2)) for n in lengths], np.arange(403))
    dataset = dataset.shuffle(0).batch(8)
    batches = list(dataset.batches(1))
    assert len({batch.x["tokens"].shape[1] for batch in batches}) == 4
    assert [len(batch.y) for batch in batches] == [8] * 50 + [3]
    assert sorted(np.concatenate([batch.y for batch in batches])) == list(range(403))
    assert all((batch.x["mask"].sum(1) == lengths[batch.y]).all() for batch in batches)
    assert sum(batch.x["mask"].size for batch in batches) < 1.4 * lengths.sum()
    np.testing.assert_equal(tuple(next(dataset.batches(1, start=7))), tuple(batches[7]))
    half = next(dataset.batches(1, share=(1, 2)))
    np.testing.assert_array_equal(half.x["mask"], batches[0].x["mask"][4:])


def test_targets_for_each_step_get_no_weight_in_the_padding():
    dataset = data.from_sequences([[1], [2, 3]], [[4], [5, 6]], [2.0, 3.0], per_step=True)
    _, y, weight = next(iter(dataset.batch(2)))
    assert (y.tolist(), weight.tolist()) == ([[4, 0], [5, 6]], [[2, 0], [3, 3]])


def test_the_parts_of_a_split_share_their_buckets():
    first, rest = data.from_sequences([[1], [1, 2], [3], [1, 2, 3]], buckets=1).batch(2).split(0.5)
    assert next(iter(first)).x["tokens"].tolist() == [[1, 0, 0], [1, 2, 0]]
    assert next(iter(rest)).x["tokens"].tolist() == [[3, 0, 0], [1, 2, 3]]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([[1], []],), {}, r"sequences\[1\] has no steps"),
        (([["a"]],), {}, "text"),
        (([np.ones((1, 2)), np.ones((1, 3))],), {}, "first axis"),
        (([[1, 2, 3]],), {"buckets": [2]}, "longer bucket"),
        (([[1], [1, 2]], [[1], [1, 2]]), {}, "per_step=True"),
        (([[1], [1, 2]], [[1], [1]]), {"per_step": True}, "2 steps but 1 targets"),
        (([[1], [1, 2]], [1]), {}, "number of rows"),
    ],
)
def test_a_mistake_names_its_cause(arguments, options, message):
    with pytest.raises(DataError, match=message):
        data.from_sequences(*arguments, **options)
