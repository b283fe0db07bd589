"""Forecast each ticker's next five prices, with 80% intervals, straight from CSV files."""

import argparse

import numpy as np
import vega_datasets

from axonal import data, nn, train

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("days", nargs="?", help="a folder or zip of files such as 2024-01-31.csv")
parser.add_argument("--quick", action="store_true", help="train for one epoch")
args = parser.parse_args()


class Relative(train.Quantile):  # Otherwise the dearest shares would decide everything.
    def __call__(self, prediction, price):
        return super().__call__(prediction / price, price / price)


rows = args.days or vega_datasets.data.stocks.filepath  # Without files, monthly prices.
options = {"names": ["symbol", "price", "pe"], "file_column": "date"} if args.days else {}
options |= {"time": "date", "group": "symbol", "duplicates": "last", "missing_values": ["0"]}
options |= {"missing": "drop", "gaps": "drop"}
windows = data.windows(rows, 20, range(1, 6), features="price", **options)
past, future = windows.split(0.8)

prices = nn.Input("prices", (None, 20))
last = prices >> nn.Slice(-1, None)  # The network sees and gives changes from the last price.
change = (prices / last - 1) * 10 >> nn.Dense(16) >> nn.ReLU() >> nn.Dense(15, kernel_init="zeros")
model = nn.Model(last * (1 + change) >> nn.Reshape((5, 3)))
trainer = train.Trainer(model, Relative([0.1, 0.5, 0.9]), metrics=["mae", "coverage"])
epochs = 1 if args.quick else 10
run = trainer.fit(past.shuffle(0).batch(32), epochs, validation=future.batch(512))

folds = windows.folds(3, gap=4)
study = train.search(lambda: trainer, {}, folds, epochs=epochs)
print(study)  # A backtest: each fold trains on the past, and forecasts the stretch that follows.
backtest = study.predictions().to_pandas()
backtest["true"] = np.concatenate([b.y for _, part in folds for b in part.batch(512)]).ravel()
backtest["held"] = backtest["true"].between(backtest["price_q10"], backtest["price_q90"])
shares = backtest.groupby("fold")["held"].mean().round(3)
print("Share of prices within the 80% intervals, by fold:", *shares)

predictor = run.predictor()
predictor.save("out/stocks.safetensors")
print(predictor.forecast(rows, missing="drop"))
