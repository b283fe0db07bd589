"""Predict a stock's next percent change from its last 30, straight from CSV files.

    python examples/stocks.py [FOLDER] [--quick]

FOLDER holds one file for each day, named by its date, with rows of ticker, price and P/E ratio
and no header. Without it, the monthly prices that `vega_datasets` ships are used. Prices are
close to a random walk, so expect an error near that of predicting no change.
"""

import argparse

import numpy as np

from axonal import data, nn, train

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", nargs="?", help="a folder of daily files such as 2024-01-31.csv")
parser.add_argument("--quick", action="store_true", help="train for one epoch")
args = parser.parse_args()

if args.folder:
    table = data.read_table(args.folder, names=["symbol", "price", "pe"], file_column="date")
else:
    import vega_datasets

    table = data.read_table(vega_datasets.data.stocks.filepath)

prices = table.to_pandas().drop_duplicates(["symbol", "date"]).sort_values("date")
print(f"{len(prices):,} prices, after removing {len(table) - len(prices):,} repeated rows")
# A price of 0 is no price, so it has no change and its windows go.
prices["change"] = 100 * prices.price.where(prices.price > 0).groupby(prices.symbol).pct_change()
prices = prices[prices.duplicated("symbol")]  # A ticker's first row has no change either.
windows = data.windows(prices, 30, features="change", time="date", group="symbol", missing="drop")
past, future = windows.split(0.8)

graph = nn.Input("changes", (None, 30)) >> nn.Standardize(axis=None) >> nn.Dense(32) >> nn.ReLU()
model = nn.Model(graph >> nn.Dropout(0.2) >> nn.Dense(1))
run = train.Trainer(model, loss="mae").fit(
    past.shuffle(seed=0).batch(128), epochs=1 if args.quick else 10, validation=future.batch(1024)
)

baseline = np.abs(np.concatenate([batch.y for batch in future.batch(1024)])).mean()
print(f"{len(past):,} windows for training and {len(future):,} later ones for validation")
print(f"mean error {run.history['val_loss'][-1]:.3f} points; predicting no change {baseline:.3f}")
