"""Sixty small networks: `train.search` against scikit-learn's GridSearchCV and a loop in Keras.

    python benchmarks/search.py [--quick] [--repeats N] [--only NAME ...]

All train 5 folds, 4 rates and 3 seeds of a 64-unit network on the breast cancer data, for 50 epochs
in batches of 32, with Adam on standardised features. Each has a new process, and its time runs from
the end of its imports to its last score, so compiling counts. Keras runs once, as it takes minutes.
"""

import argparse
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import time
import warnings

import numpy as np
from sklearn.datasets import load_breast_cancer

RATES, UNITS, BATCH = [3e-4, 1e-3, 3e-3, 1e-2], 64, 32
AT_LEAST = {"sklearn": 2, "keras": 20}


def with_axonal():
    import optax

    import axonal
    from axonal import data, nn, train

    def run(x, y, folds, seeds, epochs):
        table = data.from_arrays(x, y)

        def make(rate):
            graph = axonal.features(table) >> nn.Dense(UNITS) >> nn.ReLU() >> nn.Dense(1)
            model = nn.Model(graph)
            return train.Trainer(model, "binary_cross_entropy", optax.adam(rate), ["accuracy"])

        pairs = [tuple(data.from_arrays(x[rows], y[rows]) for rows in fold) for fold in folds]
        options = {"batch_size": BATCH, "epochs": epochs, "seeds": seeds, "progress": False}
        study = train.search(make, {"rate": RATES}, pairs, **options)
        return [member.run.history["val_accuracy"][-1] for member in study.members]

    return run


def with_sklearn():
    from sklearn.model_selection import GridSearchCV
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import StandardScaler

    def run(x, y, folds, seeds, epochs):
        network = MLPClassifier(
            (UNITS,), alpha=0, batch_size=BATCH, max_iter=epochs, n_iter_no_change=epochs
        )
        pipeline = Pipeline([("scale", StandardScaler()), ("net", network)])
        grid = {"net__learning_rate_init": RATES, "net__random_state": list(range(seeds))}
        with warnings.catch_warnings(action="ignore"):  # That the epochs ended before convergence.
            search = GridSearchCV(pipeline, grid, cv=folds, n_jobs=2, refit=False).fit(x, y)
        return search.cv_results_["mean_test_score"].tolist()

    return run


def with_keras():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    def run(x, y, folds, seeds, epochs):
        scores = []
        for rate, (rows, held_out), seed in itertools.product(RATES, folds, range(seeds)):
            keras.utils.set_random_seed(seed)
            scaled = ((x - x[rows].mean(0)) / x[rows].std(0)).astype(np.float32)
            model = keras.Sequential([keras.layers.Dense(UNITS, "relu"), keras.layers.Dense(1)])
            loss = keras.losses.BinaryCrossentropy(from_logits=True)
            model.compile(keras.optimizers.Adam(rate), loss)
            model.fit(scaled[rows], y[rows], batch_size=BATCH, epochs=epochs, verbose=0)
            scores.append(np.mean((np.ravel(model(scaled[held_out])) > 0) == y[held_out]))
        return scores

    return run


CONTENDERS = {"axonal": with_axonal, "sklearn": with_sklearn, "keras": with_keras}


def work(name, quick, seeds):
    """Run one contender in this process, and print what it measured."""
    from sklearn.model_selection import StratifiedKFold

    x, y = load_breast_cancer(return_X_y=True)
    folds = list(StratifiedKFold(5, shuffle=True, random_state=0).split(x, y))
    run = CONTENDERS[name]()
    began = time.perf_counter()
    scores = run(x, y, folds[:1] if quick else folds, seeds, 2 if quick else 50)
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps({"seconds": seconds, "accuracy": float(np.mean(scores)), "peak": peak / 1024}))


def measure(name, quick, seeds):
    command = [
        sys.executable,
        __file__,
        "--work",
        name,
        "--seeds",
        str(seeds),
        *["--quick"] * quick,
    ]
    began = time.perf_counter()
    result = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    return result | {"process": time.perf_counter() - began}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="only check that everything runs")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=list(AT_LEAST), default=list(AT_LEAST))
    parser.add_argument("--work", choices=list(CONTENDERS), help=argparse.SUPPRESS)
    parser.add_argument("--seeds", type=int, default=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return work(options.work, options.quick, options.seeds)
    runs = {name: [] for name in ("axonal", *options.only)}
    seeds, repeats = (1, 1) if options.quick else (3, options.repeats)
    for turn, name in itertools.product(range(repeats), runs):
        if name != "keras" or not turn:
            runs[name].append(measure(name, options.quick, seeds))
    medians = {
        name: {key: statistics.median(run[key] for run in own) for key in own[0]}
        for name, own in runs.items()
    }
    ours = medians["axonal"]
    for name, found in medians.items():
        line = f"{name:8}{found['seconds']:7.2f} s, {found['process']:.2f} s with imports"
        line += f", mean accuracy {found['accuracy']:.3f}"
        if name in AT_LEAST:
            ratio = found["seconds"] / ours["seconds"]
            verdict = "met" if ratio >= AT_LEAST[name] else "MISSED"
            line += f"; Axonal is {ratio:.1f}x as fast, >= {AT_LEAST[name]}x {verdict}"
        print(line)
    many = measure("axonal", options.quick, seeds * (2 if options.quick else 20))
    members = len(RATES) * seeds * (1 if options.quick else 5 * 19)
    print(
        f"Peak memory: {ours['peak']:.0f} MiB, and {many['peak']:.0f} MiB with {members:,} more "
        f"members, which take {(many['seconds'] - ours['seconds']) / members * 1e3:.0f} ms each."
    )


if __name__ == "__main__":
    main()
