"""Forecast each ticker's next five prices, with 80% intervals, straight from CSV files."""

import argparse

import vega_datasets

import axonal

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("days", nargs="?", help="a folder or zip of files such as 2024-01-31.csv")
parser.add_argument("--quick", action="store_true", help="train for one epoch")
args = parser.parse_args()

rows = args.days or vega_datasets.data.stocks.filepath  # Without files, monthly prices.
reading = {"names": ["symbol", "price", "pe"], "file_column": "date"} if args.days else {}
reading |= {"duplicates": "last", "missing_values": ["0"]}

forecaster = axonal.Forecaster(horizon=5, epochs=1 if args.quick else None)
forecaster.fit(rows, "price", time="date", group="symbol", **reading)
print(forecaster.backtest)
print(forecaster.forecast().to_pandas())
forecaster.predictor.save("out/stocks.safetensors")
