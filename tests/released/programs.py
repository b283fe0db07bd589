"""Programs whose files a release has written. They use public names only, and never change."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen

from axonal import data, nn, train

EPOCHS, PAUSED_AT = 3, 7

ROWS = """\
shop,day,price,stock,size
north,2024-01-01,2.5,10,small
south,2024-01-01,4.0,,large
north,2024-01-02,3.0,14,large
east,2024-01-01,1.5,6,medium
south,2024-01-02,4.5,2,small
north,2024-01-03,3.5,8,small
south,2024-01-03,5.0,8,medium
"""
TABLE = {"features": {"numbers": ["price", "stock"], "shop": "shop"}, "target": "size"}
WINDOWS = {"length": 2, "time": "day", "group": "shop"}


class Normalised(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        return linen.BatchNorm(use_running_average=not train)(linen.Dense(3)(x))


def register():
    """The code that the model file names."""
    module = nn.register(Normalised(), name="released.normalised")
    return module, nn.register(jnp.sin, name="released.sin")


def examples(*shape):
    x = np.random.default_rng(0).normal(size=(20, *shape))
    return data.from_arrays(x, x.reshape(20, -1)[:, :3] @ [1.0, -2.0, 0.5])


def dense_model(precision):
    graph = nn.Input("x", (None, 3)) >> nn.Dense(4) >> nn.BatchNorm() >> nn.Dropout(0.25)
    return nn.Model(graph >> nn.Dense(1), precision)


def with_plan(folder, handlers, **options):
    """Options of every kind: tuples, arrays, functions, a shared layer and awkward names."""
    shared = nn.Dense(4, bias_init=np.full(4, 0.1), name="a, b=(1); c of 'd'")
    x = nn.Input("x", (None, 6, 2)) >> nn.Conv(4, (3,), padding=((1, 1),), use_bias=False)
    x = x >> shared >> nn.Lambda(lambda x: jnp.tanh(x), mixes_rows=False) >> shared
    x = 0.5 * x >> nn.TransformerBlock(2, 8, causal=True) >> nn.LSTM(3)
    model = nn.Model(x >> nn.Dense(1, kernel_init=jax.nn.initializers.ones))
    plan = nn.Plan(fast=["conv_0", "transformer_block_0", "lstm_*"], tile=2, unroll=2, remat=True)
    trainer = train.Trainer(model, "mse", optax.sgd(0.05), frozen="conv_0", plan=plan)
    return trainer.fit(examples(6, 2).shuffle(1).batch(4), handlers=handlers, **options)


def with_handlers(folder, handlers, **options):
    def count_epochs(event):
        event.memory["epochs"] = event.memory.get("epochs", 0) + 1
        event.log(counted=event.memory["epochs"])

    built_in = [
        train.Validate(3),
        train.EarlyStopping(patience=9),
        train.ReduceOnPlateau(factor=0.5, patience=1, min_delta=100.0),
        train.AverageWeights(every_steps=2),
        train.TimeLimit(3600),
        train.CSVLog(folder / "log.csv"),
        train.JSONLog(folder / "log.jsonl"),
        train.TensorBoard(folder / "board"),
        train.LivePlot(path=folder / "curves.png"),
        train.Checkpoint(options["resume"], every_steps=100, keep=1, monitor="val_loss"),
        train.on("epoch_end", count_epochs, adds="counted"),
    ]
    trainer = train.Trainer(dense_model("float32"), "mse", optax.sgd(0.05, 0.9), ["mae", "r2"])
    batches, validation = examples(3).shuffle(1).batch(4), examples(3).batch(8)
    return trainer.fit(batches, validation=validation, handlers=built_in + handlers, **options)


def mixed_float16(folder, handlers, **options):
    model = dense_model(nn.Precision.of("mixed_float16").pin("dense_1"))
    trainer = train.Trainer(model, "mse", optax.adam(0.01), accumulate=2)
    return trainer.fit(examples(3).shuffle(1).batch(4), handlers=handlers, **options)


def custom_trainer(folder, handlers, **options):
    def step(state, batch, key):
        def loss(w):
            return jnp.mean((batch.x @ w - batch.y) ** 2)

        value, grad = jax.value_and_grad(loss)(state["w"])
        noise = 0.01 * jax.random.normal(key, (3,))
        return {"w": state["w"] - 0.1 * grad + noise, "calls": state["calls"] + 1}, {"loss": value}

    state = {"w": np.zeros(3, np.float32), "calls": 0}
    batches = examples(3).shuffle(1).batch(4)
    return train.CustomTrainer(step).fit(batches, state=state, handlers=handlers, **options)


RUNS = {run.__name__: run for run in (with_plan, with_handlers, mixed_float16, custom_trainer)}


def fit(name, folder, *handlers):
    """Start or resume a run whose files are in `folder`."""
    options = {"epochs": EPOCHS, "resume": folder / "checkpoints", "progress": False}
    return RUNS[name](folder, list(handlers), **options)


def outcome(run):
    """A run's history and final weights, as JSON values by name."""
    weights = {
        jax.tree_util.keystr(path): np.asarray(leaf, np.float64).tolist()
        for path, leaf in jax.tree.leaves_with_path(run.weights)
    }
    by_step = {f"by_step {name}": values for name, values in run.history.by_step.items()}
    return dict(run.history) | by_step | weights
