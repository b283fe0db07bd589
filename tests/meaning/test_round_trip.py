"""Any rows, in any order and format, give the arrays that they gave in training."""

import json
import warnings

import jax
import numpy as np
import pandas as pd
import pytest

from axonal import AxonalWarning, data

FEATURES = {"numbers": ["price", "weight", "stock", "open"], "codes": ["shop", "zip", "city"]}
TYPES = {"shop": "text", "zip": "text"}


def table(random, rows=24):
    """Values that each lose their meaning in some subset or format."""
    stock = pd.array(random.integers(0, 3000, rows), "Int64")
    stock[random.random(rows) < 0.2] = None
    frame = pd.DataFrame(
        {
            "day": pd.Timestamp("1968-12-25") + pd.to_timedelta(np.arange(rows) // 2 * 2, "D"),
            "price": random.choice([2.0, 1.234, 1234.0, 0.5, 17.125, 1500.75], rows),
            "weight": random.random(rows).astype(np.float32),
            "stock": stock,
            "open": random.random(rows) < 0.5,
            "shop": np.tile([10, 9], rows // 2),
            "zip": random.choice(["02134", "10001", "00501"], rows),
            "city": random.choice(["Zürich", "NA", "São Paulo", "1"], rows),
            "size": random.choice(["small", "large", "7"], rows),
            "sales": random.choice([1.0, 2.0, 2.5], rows),
        }
    )
    frame.loc[0, ["price", "sales"]] = 0.5
    return frame


def german(frame, path):
    """With decimal commas, points between thousands, and the day first."""
    swap = str.maketrans(",.", ".,")
    frame = frame.assign(
        day=frame["day"].dt.strftime("%d.%m.%y"),
        price=[f"{v:,.3f}".removesuffix(".000").translate(swap) for v in frame["price"]],
        stock=[None if v is pd.NA else f"{v:,}".translate(swap) for v in frame["stock"]],
    )
    frame.to_csv(path, sep=";", decimal=",", na_rep="k.A.", index=False, encoding="cp1252")


def lossy(frame):
    """As a trip through pandas leaves codes: as floats, and without their zeros."""
    return frame.assign(shop=frame["shop"].astype(float), zip=frame["zip"].astype(int))


def json_lines(frame, path):
    frame = frame.assign(day=frame["day"].astype(str), weight=frame["weight"].astype(float))
    frame.to_json(path, orient="records", lines=True, double_precision=15)


FORMATS = {
    "t.csv": lambda frame, path: frame.to_csv(path, index=False),
    "lossy.csv.gz": lambda frame, path: lossy(frame).to_csv(path),
    "t.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "t.csv.zip": lambda frame, path: frame.to_csv(path, index=False),
    "t.jsonl": json_lines,
    "t.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "t.parquet": lambda frame, path: frame.to_parquet(path, index=False),
    "lossy.feather": lambda frame, path: lossy(frame).reset_index(drop=True).to_feather(path),
    "german.csv": german,
    "frame": None,
}


def saved(frame, folder, name):
    if name == "frame":
        return frame
    folder.mkdir(exist_ok=True)
    FORMATS[name](frame, folder / name)
    return folder / name


def trained_on(name, frame, folder):
    """A source for training, its options, and the formats in which its rows can come again."""
    frame = (
        frame
        if name in ("frame", "t.parquet")
        else frame.astype({"weight": float}).round({"weight": 6})
    )
    options = {"types": {**TYPES, "city": "text"}, "missing": "fill"}
    if name == "german.csv":
        return frame, saved(frame, folder, name), options | {"missing_values": ["k.A."]}, [name]
    return frame, saved(frame, folder, name), options, [n for n in FORMATS if n != "german.csv"]


def everything(dataset):
    return next(iter(dataset.batch(10_000)))


def assert_same(found, expected, rows, note):
    def check(new, old):
        np.testing.assert_array_equal(new, old[rows], strict=True, err_msg=note)

    jax.tree.map(check, found, expected)


@pytest.fixture(autouse=True)
def _fills_are_expected():
    with warnings.catch_warnings():
        filled = r"Filled \d+ missing values in 'stock'\.\nWith quiet=True.*$"
        warnings.filterwarnings("ignore", filled, AxonalWarning)
        yield


TRAINING = ["frame", "t.csv", "t.parquet", "t.xlsx", "german.csv"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", TRAINING)
def test_rows(tmp_path, name, seed):
    random = np.random.default_rng(seed)
    frame, source, options, formats = trained_on(name, table(random), tmp_path / "training")
    target = {"size": "size", "sales": "sales"}
    options["types"]["size"] = "text"
    dataset = data.from_table(source, FEATURES, target, **options)
    expected, encoding = everything(dataset), json.loads(json.dumps(dataset.encoding))
    for form in formats * (9 // len(formats)):
        for size in (1, 2, random.integers(3, len(frame))):
            rows = random.permutation(len(frame))[:size]
            new = saved(frame.iloc[rows, random.permutation(frame.shape[1])], tmp_path, form)
            found = data.from_table(new, target=target, encoding=encoding, stream=size == 2)
            assert_same(everything(found), expected, rows, f"{form}, rows {rows}")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", TRAINING)
def test_windows(tmp_path, name, seed):
    random = np.random.default_rng(seed)
    frame, source, options, formats = trained_on(name, table(random), tmp_path / "training")
    features = {"numbers": FEATURES["numbers"], "shop": "shop", "city": "city"}
    del options["types"]["zip"]
    options["fill"] = {"stock": 7.5}  # A group's last value would depend on the rows before.
    dataset = data.windows(
        source, 2, [1, 2], features=features, target="sales", time="day", group="shop", **options
    )
    expected, encoding = everything(dataset), json.loads(json.dumps(dataset.encoding))
    days, per_shop = len(frame) // 2, len(dataset) // 2
    for form in formats * (9 // len(formats)):
        shop, first = random.integers(2), random.integers(days - 3)
        last = random.integers(first + 4, days + 1)
        rows = random.permutation(np.arange(first, last) * 2 + shop)
        found = data.windows(saved(frame.iloc[rows], tmp_path, form), encoding=encoding)
        windows = shop * per_shop + np.arange(first, last - 3)
        assert_same(everything(found), expected, windows, f"{form}, rows {rows}")
