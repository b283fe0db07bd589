"""Forecast Seattle's daily high a week ahead from the last 30 days of weather.

    python examples/forecast.py [--lstm] [--out FOLDER] [--quick]

The data is NOAA's, as shipped by the `vega_datasets` package. Training uses 2012 to 2014 and
validation 2015. `--lstm` also trains a recurrent model, and reports it beside the dense one.
"""

import argparse
from pathlib import Path

import numpy as np
import optax
import vega_datasets
from matplotlib import dates
from matplotlib.figure import Figure

from axonal import data, nn, train

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--lstm", action="store_true", help="also train an LSTM")
parser.add_argument("--out", type=Path, default=Path("out"), help="where the plot and models go")
parser.add_argument("--quick", action="store_true", help="train for two epochs")
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)

weather = vega_datasets.data.seattle_weather()
series = weather[["temp_max", "temp_min", "precipitation"]].to_numpy()  # float64
first_of_2015 = int((weather.date < "2015").sum())
past, future = data.windows(series, 30, horizon=7, target=0).split(at=first_of_2015)

days = nn.Input("days", (None, 30, 3)) >> nn.Standardize()
bodies = {"dense": nn.Flatten() >> nn.Dense(128) >> nn.ReLU()}
if args.lstm:
    bodies["lstm"] = nn.LSTM(32)

actual = series[first_of_2015:, 0]
forecasts = {"same as today": series[first_of_2015 - 7 : -7, 0]}
for name, body in bodies.items():
    model = nn.Model(days >> body >> nn.Dense(1) >> nn.Unstandardize(), precision="float32")
    print(model.summary(batch_size=32))
    trainer = train.Trainer(model, loss="mse", optimizer=optax.adam(3e-4), metrics=["mae"])
    run = trainer.fit(
        past.shuffle(seed=0).batch(32),
        epochs=2 if args.quick else 25,
        validation=future.batch(256),
    )
    forecasts[name] = model.predict(run.weights, future)[:, 0]
    nn.save(args.out / f"forecast-{name}.safetensors", model, run.weights)

figure = Figure(figsize=(10, 4), layout="constrained")
axes = figure.subplots()
when = weather.date[first_of_2015:]
axes.plot(when, actual, color="0.65", linewidth=1, label="measured")
print("\nMean absolute error in 2015, in degrees Celsius:")
for name, forecast in forecasts.items():
    error = np.abs(forecast - actual).mean()
    print(f"  {name:<14} {error:.2f}")
    if name in bodies:
        axes.plot(when, forecast, label=f"{name} forecast, error {error:.2f} °C")
axes.set(title="Seattle's daily high in 2015, forecast 7 days ahead", ylabel="°C")
axes.xaxis.set_major_formatter(dates.DateFormatter("%b"))
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False)
figure.savefig(args.out / "forecast.png", dpi=120)
print(f"Saved the plot and the model in {args.out}/")
