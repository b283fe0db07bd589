"""Every kind of dataset trains through `fit` as the plain arrays that it stands for do."""

import threading

import jax
import numpy as np
import optax
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from axonal import DataError, data, nn, train

X = np.random.default_rng(0).normal(size=(22, 3)).astype(np.float32)
Y = X.sum(1)


@pytest.fixture(scope="module")
def trainer():
    return train.Trainer(nn.Model(nn.Input("x", (None, 3)) >> nn.Dense(1)), "mse", optax.sgd(0.1))


def assert_trains_alike(trainer, dataset, expected):
    found, wanted = (trainer.fit(d, epochs=2, progress=False) for d in (dataset, expected))
    assert found.history["loss"] == pytest.approx(wanted.history["loss"], rel=1e-5)
    for a, b in zip(jax.tree.leaves(found.weights), jax.tree.leaves(wanted.weights), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)


def test_windows_train_as_their_materialised_copies(trainer):
    series = X.ravel()[:25]
    copies = data.from_arrays(np.lib.stride_tricks.sliding_window_view(series[:-1], 3), series[3:])
    windows = data.windows(series, 3)
    assert_trains_alike(trainer, windows.shuffle(1).batch(8), copies.shuffle(1).batch(8))


def test_a_streamed_table_trains_as_arrays_in_memory(trainer, tmp_path):
    pq.write_table(pa.table([*X.T, Y], list("abcy")), tmp_path / "t.parquet", row_group_size=5)
    streamed = data.from_table(tmp_path / "t.parquet", list("abc"), "y", stream=True)
    arrays = data.from_arrays(X, Y)
    assert_trains_alike(trainer, streamed.shuffle(1).batch(8), arrays.shuffle(1).batch(8))


def test_an_error_in_the_background_reaches_fit_and_leaves_no_thread(trainer):
    def batches():
        yield from [(X[:8], Y[:8])] * 3
        raise OSError("disk gone")

    with pytest.raises(OSError, match="disk gone"):
        trainer.fit(data.from_generator(batches), progress=False)
    assert not [thread for thread in threading.enumerate() if "axonal" in thread.name]


def test_a_value_that_overflows_the_model_is_traced_to_its_file(trainer, tmp_path):
    (tmp_path / "t.csv").write_text("a,b,c,y\n1,2,3,4\n1,1e39,3,4\n")
    with pytest.raises(DataError, match=r"t\.csv, row 1 \(line 3\), column 'b'"):
        trainer.fit(data.from_table(tmp_path / "t.csv", list("abc"), "y").batch(2), progress=False)


def test_augmentation_changes_training_but_not_evaluation(trainer):
    plain = data.from_arrays(X, Y).batch(8)
    flipped = plain.augment(data.random_flip(axis=0, probability=1))
    assert_trains_alike(trainer, flipped, data.from_arrays(X[:, ::-1], Y).batch(8))
    weights = trainer.model.init()
    assert trainer.evaluate(weights, flipped) == trainer.evaluate(weights, plain)


def test_a_model_saved_with_its_encoding_labels_new_rows(tmp_path):
    rows = {"city": ["Oslo", "Rome"] * 4, "climate": ["cold", "warm"] * 4}
    dataset = data.from_table(rows, "city", "climate")
    graph = nn.Input("city", (None,), "int32") >> nn.Embedding(dataset.encoding.size("city"), 2)
    model = nn.Model(graph)
    trainer = train.Trainer(model, "cross_entropy", optax.sgd(1.0))
    weights = trainer.fit(dataset.batch(8), epochs=5, progress=False).weights
    nn.save(tmp_path / "m.safetensors", model, weights, metadata={"encoding": dataset.encoding})

    encoding = data.Encoding(nn.read_metadata(tmp_path / "m.safetensors")["encoding"])
    new = data.from_table({"city": ["Rome", "Oslo"]}, encoding=encoding).batch(8)
    assert encoding.decode(model.predict(weights, new).argmax(-1)).tolist() == ["warm", "cold"]


def test_padding_does_not_change_the_loss_of_sequences():
    mask = nn.Input("mask", (None, "time"), bool)
    tokens = nn.Input("tokens", (None, "time"), "int32", mask=mask)
    trainer = train.Trainer(nn.Model(tokens >> nn.Embedding(4, 4)), "cross_entropy", optax.sgd(0.0))
    sequences = [[1], [2, 3, 1], [3, 3], [1, 2, 3, 1], [2]]
    dataset = data.from_sequences(sequences, sequences, buckets=[2, 4], per_step=True)
    run = trainer.fit(dataset.shuffle(0).batch(2), progress=False)
    logits = np.asarray(jax.tree.leaves(run.weights.params)[0], np.float64)
    losses = np.log(np.exp(logits).sum(1)) - np.diag(logits)
    assert run.history["loss"] == pytest.approx([losses[np.concatenate(sequences)].mean()])


@pytest.mark.slow
def test_a_pytorch_loader_goes_straight_to_fit(trainer):
    import torch

    tensors = torch.utils.data.TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))
    loader = torch.utils.data.DataLoader(tensors, batch_size=8)
    assert_trains_alike(trainer, loader, data.from_arrays(X, Y).batch(8))


@pytest.mark.slow
@pytest.mark.parametrize("record", [lambda i: (X[i], Y[i]), lambda i: {"x": X[i], "y": Y[i]}])
def test_a_grain_loader_goes_straight_to_fit(trainer, record):
    import grain

    rows = grain.MapDataset.range(len(X)).map(record)
    for loader in (rows.batch(8), rows.to_iter_dataset().batch(8)):
        assert_trains_alike(trainer, loader, data.from_arrays(X, Y).batch(8))
