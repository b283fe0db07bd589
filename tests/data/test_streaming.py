import gzip
import struct

import numpy as np
import polars as pl
import pytest

from axonal import DataError, data
from axonal.data.dataset import pipeline
from axonal.data.table.read import delimited

N = 3001


def order(batches):
    return np.concatenate([batch.x.reshape(-1) for batch in batches]).astype(int).tolist()


@pytest.fixture(params=["npy", "csv", "parquet"])
def stream(request, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "FRAGMENT_CHARACTERS", 8000)
    path, values = tmp_path / f"rows.{request.param}", np.arange(N)
    if request.param == "npy":
        np.save(path, values)
        return data.from_arrays(data.read_array(path, stream=True), -values)
    frame = pl.DataFrame({"x": values, "y": -values})
    if request.param == "csv":
        frame.write_csv(path)
    else:
        frame.write_parquet(path, row_group_size=700)
    return data.from_table(path, ["x"], "y", stream=True)


def test_a_stream_is_shuffled_reproducibly_and_resumes_anywhere(stream):
    dataset = stream.shuffle(5, buffer_bytes=30_000).batch(64)
    assert pipeline(dataset).resident() is None
    batches = list(dataset.batches(1))
    assert [len(batch.x) for batch in batches] == [64] * 46 + [57]
    assert all((batch.x.reshape(-1) == -batch.y).all() for batch in batches)
    assert sorted(order(batches)) == list(range(N))
    assert order(batches) == order(dataset.batches(1)) != order(dataset.batches(2))
    assert order(dataset.batches(1, start=20)) == order(batches[20:])
    assert order(dataset.batches(1, share=(1, 2)))[:32] == order(batches)[32:64]
    # Each batch draws on the whole of a sorted file, though the buffer holds a sixth of it.
    assert all(np.ptp(batch.x) > N / 2 for batch in batches)


def test_a_stream_keeps_its_order_splits_and_drops_its_remainder(stream):
    first, rest = stream.batch(1000, "drop").split(at=1500)
    assert (order(first), order(rest)) == (list(range(1000)), list(range(1500, 2500)))


def test_a_stream_that_fits_the_buffer_is_shuffled_as_in_memory(stream):
    in_memory = data.from_arrays(np.arange(N)).shuffle(2).batch(500)
    assert order(stream.shuffle(2).batch(500)) == order(in_memory)


def test_windows_over_a_memory_map_match_those_in_memory(tmp_path):
    series = np.arange(200.0).reshape(100, 2)
    np.save(tmp_path / "s.npy", series)
    mapped = np.load(tmp_path / "s.npy", mmap_mode="r")
    pair = [data.windows(s, 5, target=1).shuffle(0).batch(32) for s in (series, mapped)]
    assert pipeline(pair[1]).resident() is None
    for expected, found in zip(*pair, strict=True):
        np.testing.assert_equal(tuple(found), tuple(expected))


def test_edits_to_a_copy_on_write_map_survive_reading(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(4))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="c")
    mapped[1] = 7
    dataset = data.from_arrays(mapped).batch(4)
    assert order(dataset) == order(dataset) == [0, 7, 0, 0]


IDX = struct.pack(">4B2I6h", 0, 0, 11, 2, 2, 3, 1, 2, 3, 4, 5, -300)


@pytest.mark.parametrize(
    ("content", "stream"), [(IDX, 0), (IDX, 1), (gzip.compress(IDX, mtime=0), 0)]
)
def test_an_idx_file_gives_native_numbers(tmp_path, content, stream):
    (tmp_path / "idx").write_bytes(content)
    x = next(iter(data.from_arrays(data.read_array(tmp_path / "idx", stream=stream)).batch(2))).x
    np.testing.assert_array_equal(x, np.array([[1, 2, 3], [4, 5, -300]], np.int16), strict=True)


@pytest.mark.parametrize("stream", [False, True])
def test_broken_and_pickled_array_files_are_named(tmp_path, stream):
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    np.save(tmp_path / "whole.npy", np.ones(100))
    files = {
        "cut.npy": (tmp_path / "whole.npy").read_bytes()[:-8],
        "cut.idx": IDX[:-1],
        "header.idx": IDX[:6],
        "cut.gz": gzip.compress(IDX, mtime=0)[:-9],
        "text.idx": b"a,b\n",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    for name in [*files, "pickled.npy", "absent.npy"]:
        with pytest.raises(DataError, match=name):
            data.read_array(tmp_path / name, stream=stream)
