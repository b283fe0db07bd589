"""A model that can read its targets from its inputs is refused, and its neighbours train."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from axonal import DataError, data, nn, train

RANDOM = np.random.default_rng(0)
NOISE = RANDOM.integers(0, 9, 200)
ROWS = NOISE.reshape(20, 10)
NEXT_IDS = data.windows(NOISE, 10, per_step=True)


def trainer(*layers):
    x = nn.Input("ids", (None, "time"), "int32") >> nn.Embedding(9, 4)
    return train.Trainer(nn.Model(x >> nn.Block(*layers, nn.Dense(9))), "cross_entropy")


def loss(trainer, dataset):
    return trainer.evaluate(trainer.model.init(), dataset.batch(64))["loss"]


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (nn.TransformerBlock(1, 4, name="h0"), "h0/attention"),
        (nn.Conv(4, 3, padding="same", name="wide"), "wide"),
        (nn.Lambda(lambda x: x + jnp.roll(x, -1, 1), name="own"), "own"),
    ],
)
def test_a_layer_that_sees_later_targets_is_refused_by_name(layer, name):
    with pytest.raises(DataError, match=f"layer '{name}.* sees later positions"):
        trainer(layer).fit(NEXT_IDS.batch(16), progress=False)


def test_targets_shifted_by_hand_and_series_of_numbers_are_seen_through():
    with pytest.raises(DataError, match="sees later positions"):
        loss(trainer(nn.Conv(4, 3, padding="same")), data.from_arrays(ROWS[:, :-1], ROWS[:, 1:]))
    series = data.windows(RANDOM.normal(size=(99, 2)), 8, horizon=2, target=1, per_step=True)
    graph = nn.Input("x", (None, 8, 2)) >> nn.Flatten() >> nn.Dense(8)
    with pytest.raises(DataError, match="sees later positions"):
        loss(train.Trainer(nn.Model(graph), "mse"), series)


def test_a_causal_model_refuses_labels_that_were_not_shifted():
    causal = trainer(nn.Conv(4, 2, padding="causal"))
    with pytest.raises(DataError, match="does not shift labels"):
        loss(causal, data.from_arrays(ROWS, ROWS))
    assert loss(causal, NEXT_IDS) > 2


def test_the_users_own_causal_layer_passes():
    assert loss(trainer(nn.Lambda(lambda x: jnp.cumsum(x, 1))), NEXT_IDS) > 2


def test_tagging_and_autoencoding_may_see_both_ways():
    both_ways = trainer(nn.Conv(4, 3, padding="same"))
    for targets in (ROWS % 2, ROWS):
        assert np.isfinite(loss(both_ways, data.from_arrays(ROWS, targets)))


def test_rows_that_are_sorted_by_class_need_a_shuffle_or_a_word_that_the_order_is_meant():
    model = nn.Model(nn.Input("x", (None, 2)) >> nn.Dense(2))
    classifier = train.Trainer(model, "cross_entropy")
    rows = data.from_arrays(RANDOM.normal(size=(80, 2)), np.repeat([0, 1], 40))
    with pytest.raises(DataError, match="sorted by class"):
        classifier.fit(rows.batch(8), progress=False)
    for meant in (rows.shuffle(0), rows.shuffle(None)):
        assert int(classifier.fit(meant.batch(8), progress=False).state.step) == 10


def test_padding_small_batches_one_hot_vectors_and_noise_hide_no_leak():
    rows = [row[: 4 + n % 6] for n, row in enumerate(ROWS)]
    pairs = [row[:-1] for row in rows], [row[1:] for row in rows]
    lines = data.from_sequences(*pairs, per_step=True, name="ids", buckets=1)
    ids = nn.Input("ids", (None, "time"), "int32", mask=nn.Input("mask", (None, "time"), bool))
    masked = nn.Model(ids >> nn.Embedding(9, 4) >> nn.Conv(9, 3, padding="same"))
    dense = nn.Model(nn.Input("x", (None, 9, 9)) >> nn.Conv(9, 3, padding="same"))
    one_hot = data.from_arrays(np.eye(9)[ROWS[:, :-1]], ROWS[:, 1:]).batch(8)
    noisy = one_hot.augment(lambda key, x, y: (x + 0.1 * jax.random.normal(key, x.shape), y))
    for model, dataset in [(masked, lines.batch(1)), (dense, one_hot), (dense, noisy)]:
        with pytest.raises(DataError, match="sees later positions"):
            train.Trainer(model, "cross_entropy").fit(dataset, progress=False)
