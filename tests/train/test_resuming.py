"""`resume=` goes on with the same experiment, and refuses every other."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from PIL import Image

from axonal import AxonalWarning, CheckpointError, data, nn, train
from axonal.data.dataset import pipeline
from axonal.identity import code, traces

X = np.random.default_rng(0).normal(size=(16, 3))
Y = X @ [1.0, -2.0, 0.5]
SETTINGS = {"factor": 1.0}


def rows(x=X, y=Y, weight=None):
    return data.from_arrays(x, y, weight).batch(8)


def model(*layers):
    node = nn.Input("x", (None, 3)) >> nn.Dense(2, name="base")
    for layer in layers:
        node >>= layer
    return nn.Model(node >> nn.Dense(1, name="head"))


def fit(directory, epochs=2, *, net=None, loss="mse", optimizer=None, dataset=None, **options):
    own = {name: options.pop(name) for name in ("metrics", "frozen") if name in options}
    trainer = train.Trainer(net or model(), loss, optimizer or optax.sgd(0.1), **own)
    return trainer.fit(dataset or rows(), epochs, resume=directory, progress=False, **options)


def files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def pinball(prediction, target, q):
    return jnp.maximum(q * (target - prediction), (q - 1) * (target - prediction))


def weighted(last):
    """A loss whose constants differ in the last of 4,000 bytes, inside a jitted function."""
    factors = jnp.ones(1000).at[-1].set(last)
    scale = jax.jit(lambda error: error * factors[-1])
    return lambda p, y: scale((p - y) ** 2)


def reversed_gradient(factor):
    @jax.custom_vjp
    def same(x):
        return x

    same.defvjp(lambda x: (x, None), lambda _, grad: (factor * grad,))
    return nn.Lambda(same)


def on_the_host(factor):
    def metric(p, y):
        return jax.pure_callback(lambda p: p * np.float32(factor), jax.typeof(p), p)

    return [metric]


def with_result(factor):
    class Scaled(train.Metric):
        def statistics(self, prediction, target, weight):
            return {"sum": prediction.sum()}

        def result(self, totals):
            return float(totals["sum"]) * factor

    return [Scaled()]


def with_base(value):
    weights = model().init()
    weights.params["base"]["bias"] = np.array([0, value], np.float32)
    return weights


def shifted(by):
    return rows().map(lambda batch: batch._replace(y=batch.y + by))


# Each gives `fit`'s options for 0 and for 1, and the row of the table that tells them apart.
CHANGES = {
    "targets": (lambda n: {"dataset": rows(y=Y + n * (np.arange(16) == 15))}, "data +#"),
    "order of rows": (lambda n: {"dataset": rows(x=X[:: 1 - 2 * n])}, "data +#"),
    "sample weights": (lambda n: {"dataset": rows(weight=np.full(16, 1 + n))}, "data +#"),
    "validation": (lambda n: {"validation": rows(y=Y + n)}, "validation data +#"),
    "list": (
        lambda n: {"dataset": [(X[:8], Y[:8]), (X[8:], Y[8:] + n)]},
        "data +as it was +other rows",
    ),
    "validation list": (
        lambda n: {"validation": [(X, Y + n)]},
        "validation data +as it was +other rows",
    ),
    "map": (lambda n: {"dataset": shifted(n)}, "data +as it was +other rows"),
    "a map more": (lambda n: {"dataset": shifted(0) if n else rows()}, "data maps +0 +1"),
    "mask of a weight decay": (
        lambda n: {
            "optimizer": optax.adamw(0.1, mask=lambda p: jax.tree.map(lambda x: x.ndim > n, p))
        },
        "optimizer mask +#",
    ),
    "a schedule for a constant": (
        lambda n: {"optimizer": optax.adam(optax.linear_schedule(0.1, 0, 9) if n else 0.1)},
        "learning rate kind +plain +.*_schedule",
    ),
    "seed": (lambda n: {"seed": n}, "seed +0 +1"),
    "weights": (lambda n: {"weights": model().init(n)}, "first weights: params.base.kernel and 1"),
    "frozen base": (
        lambda n: {"weights": with_base(1 + n * 1e-4), "frozen": "base"},
        "first weights: params.base.bias +norm 1 +norm 1.0001",
    ),
    "loss": (lambda n: {"loss": ["mse", "mae"][n]}, "loss +MSE +MAE"),
    "option of the loss": (lambda n: {"loss": train.Huber(1 + n)}, r"delta=1\) +Huber\(delta=2"),
    "sign": (
        lambda n: {"loss": [lambda p, y: (p - y) ** 2, lambda p, y: (p + y) ** 2][n]},
        "loss +code #",
    ),
    "closure": (lambda n: {"loss": lambda p, y: pinball(p, y, 0.1 + n / 2)}, "loss +code #"),
    "partial": (lambda n: {"loss": functools.partial(pinball, q=0.1 + n / 2)}, "loss +code #"),
    "large constant": (lambda n: {"loss": weighted(1 + n)}, "loss +code #"),
    "global": (
        lambda n: (
            SETTINGS.update(factor=1 + n)
            or {"net": model(nn.Lambda(lambda x: x * SETTINGS["factor"]))}
        ),
        "layer lambda_0 +code #",
    ),
    "gradient rule": (lambda n: {"net": model(reversed_gradient(-1 - n))}, "traced code +#"),
    "callback": (lambda n: {"metrics": on_the_host(1 + n)}, "metric metric +code #"),
    "result": (lambda n: {"metrics": with_result(1 + n)}, "metric scaled +code #"),
    "array option": (
        lambda n: {"net": model(nn.Dense(2, bias_init=np.array([0.0, n])))},
        r"layer dense_0 .*bias_init=float64\[2\] #",
    ),
    "augmentation": (
        lambda n: {"dataset": rows().augment(lambda key, x, y: (x + n, y))},
        "augmentation 1 +code #",
    ),
    "built-in augmentation": (
        lambda n: {"dataset": rows().augment(data.random_flip(0, 0.25 + n / 2))},
        "probability=0.25.*probability=0.75",
    ),
    "momentum": (
        lambda n: {"optimizer": optax.sgd(0.1, [0.9, 0.8][n])},
        "optimizer decay +0.9 +0.8",
    ),
    "weight decay": (
        lambda n: {"optimizer": optax.adamw(0.1, weight_decay=[0.1, 0.2][n])},
        "optimizer weight_decay +0.1 +0.2",
    ),
    "clipping": (
        lambda n: {"optimizer": optax.chain(*[optax.clip(1.0)] * n, optax.sgd(0.1))},
        "optimizer kind +identity +clip, identity",
    ),
}


QUICK = "targets", "list", "frozen base", "closure", "seed"


@pytest.mark.parametrize(
    "change", [pytest.param(c, marks=() if c in QUICK else pytest.mark.slow) for c in CHANGES]
)
def test_the_same_script_goes_on_and_any_other_is_refused(change, tmp_path, bits):
    options, row = CHANGES[change]
    first = fit(tmp_path, **options(0))
    before = files(tmp_path)
    for epochs in (2, 3):
        with pytest.raises(CheckpointError, match=rf"(?s){row}.*weights=train.checkpoint_weights"):
            fit(tmp_path, epochs, **options(1))
    assert bits(fit(tmp_path, **options(0))) == bits(first)
    assert files(tmp_path) == before
    assert len(fit(tmp_path, 3, **options(0)).history["loss"]) == 3


OPTIMIZERS = {
    "sgd": optax.sgd,
    "adamw": optax.adamw,
    "adafactor": optax.adafactor,
    "schedule": lambda rate: optax.adam(optax.cosine_decay_schedule(rate, int(1 / rate))),
    "own schedule": lambda rate: optax.adam(lambda step: rate / (1 + step)),
    "injected": optax.inject_hyperparams(optax.adam),
    "schedule free": optax.contrib.schedule_free_adamw,
    "by layer": lambda rate: train.by_layer({"head": optax.adam(rate), "*": "sgd"}),
    "in a branch": lambda rate: optax.MultiSteps(optax.sgd(rate), 2),
    "own": lambda rate: optax.stateless(lambda grads, _: jax.tree.map(lambda g: -rate * g, grads)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_another_rate_trains_on_but_is_never_given_the_finished_run(name, tmp_path, bits):
    make = OPTIMIZERS[name]
    first = fit(tmp_path, optimizer=make(0.1))
    with pytest.raises(
        CheckpointError, match=r"(?s)finished run.*(learning rate|optimizer's code)"
    ):
        fit(tmp_path, optimizer=make(0.05))
    expected = fit(None, 3, optimizer=make(0.05), state=first.state)
    assert bits(fit(tmp_path, 3, optimizer=make(0.05)).weights) == bits(expected.weights)


def test_a_script_that_trains_in_stages_restarts(tmp_path, bits):
    def script():
        run = fit(tmp_path, 2, optimizer=optax.sgd(0.1))
        return fit(tmp_path, 4, optimizer=optax.sgd(0.01), state=run.state)

    assert bits(script()) == bits(script())
    with pytest.raises(CheckpointError, match=r"epochs +4 +3"):
        fit(tmp_path, 3, optimizer=optax.sgd(0.01))
    with pytest.raises(CheckpointError, match=r"learning rate +0.01 +0.1"):
        fit(tmp_path, 4, optimizer=optax.sgd(0.1))


def test_a_finished_run_is_not_given_for_other_stopping_rules(tmp_path):
    def stopped(patience, epochs=9):
        handler = train.EarlyStopping("loss", patience, min_delta=100.0)
        return len(fit(tmp_path, epochs, handlers=[handler]).history["loss"])

    assert stopped(1) == stopped(1, epochs=20) == 2
    with pytest.raises(CheckpointError, match=r"patience=1\) +EarlyStopping\(patience=5"):
        stopped(5)


def test_a_run_at_its_step_limit_is_finished(tmp_path):
    def steps(limit, rate):
        run = fit(tmp_path, 9, optimizer=optax.sgd(rate), handlers=[train.StepLimit(limit)])
        return int(run.state.step)

    assert steps(3, 0.1) == steps(3, 0.1) == 3
    with pytest.raises(CheckpointError, match="learning rate"):
        steps(3, 0.01)
    assert steps(5, 0.01) == 5


def test_a_new_run_starts_from_the_weights_as_the_message_says(tmp_path):
    first = fit(tmp_path / "old")
    weights = train.checkpoint_weights(tmp_path / "old")
    found = fit(tmp_path / "new", loss="mae", weights=weights)
    assert found.history == fit(None, loss="mae", weights=first.weights).history


def test_edits_that_compute_the_same_go_on(tmp_path, capsys):
    def renamed(output, label):
        """Now with a docstring, and a print."""
        jax.debug.print("mean {}", output.mean())
        error = output - label
        return error**2

    fit(tmp_path, loss=lambda p, y: (p - y) ** 2, net=model(nn.Dropout(0)), validation=rows())
    again = {"net": model(nn.Dropout(0.0)), "validation": rows(x=X.copy())}
    assert len(fit(tmp_path, 3, loss=renamed, **again).history["loss"]) == 3
    assert "mean" in capsys.readouterr().out


def test_first_weights_that_another_processor_rounds_otherwise_are_the_same(tmp_path):
    weights = model().init()
    fit(tmp_path, weights=weights)
    fit(tmp_path, 3, weights=jax.tree.map(lambda x: np.nextafter(x, 2 * x), weights))


def test_one_label_beside_a_memory_map_or_one_value_within_it_is_noticed(tmp_path):
    x, y = np.ones((20_000, 3), np.float32), np.ones(20_000)

    def resume():
        np.save(tmp_path / "x.npy", x)
        dataset = data.from_arrays(np.load(tmp_path / "x.npy", mmap_mode="r"), y)
        fit(tmp_path / "run", 1, dataset=dataset.shuffle(0).split(0.999)[0].batch(4096))

    resume()
    for array in (x, y):
        array[12_345] = 0
        with pytest.raises(CheckpointError, match=r"data +#"):
            resume()
        array[12_345] = 1
    resume()


def test_every_kind_of_dataset_that_is_known_beforehand_has_a_checksum(tmp_path):
    def kinds(y):
        np.save(path := tmp_path / f"{y[-1]}.npy", y)
        yield data.from_arrays(X, np.load(path, mmap_mode="r"))
        yield data.from_arrays(X, Y, abs(y + 1))
        yield data.windows(y, 2)
        yield data.from_sequences(list(X), y)
        yield data.from_table({"x": Y, "y": y}, "x", "y", stream=True)
        Image.new("L", (2, 2), int(y[-1] > Y[-1])).save(image := tmp_path / "same size.bmp")
        yield data.from_images([image], 2)

    last_changed = Y + (np.arange(16) == 15)
    first, again, other = (
        [pipeline(d).source.checksum() for d in kinds(y)] for y in (Y, Y + 0, last_changed)
    )
    assert first == again
    assert not set(first) & set(other)


def custom(directory, epochs, rate=0.1, power=2, start=0.0, wrap=lambda make: make):
    optimizer = wrap(optax.adam)(rate)

    def step(state, batch, key):
        loss, grad = jax.value_and_grad(lambda w: jnp.mean(abs(batch.x @ w - batch.y) ** power))(
            state["w"]
        )
        update, opt_state = optimizer.update(grad, state["opt"])
        return {"w": state["w"] + update, "opt": opt_state}, {"loss": loss}

    w = np.full(3, start, np.float32)
    options = {"state": {"w": w, "opt": optimizer.init(w)}, "resume": directory, "progress": False}
    return train.CustomTrainer(step).fit(rows(), epochs, **options)


@pytest.mark.parametrize("wrap", [lambda make: make, optax.inject_hyperparams])
def test_a_custom_step_may_change_its_optax_rate_and_nothing_else(wrap, tmp_path, bits):
    resume = functools.partial(custom, tmp_path, wrap=wrap)
    assert bits(resume(2)) == bits(resume(2))
    with pytest.raises(CheckpointError, match=r"(?s)custom step +code.*like=state"):
        resume(3, power=3)
    with pytest.raises(CheckpointError, match="first weights: w"):
        resume(3, start=1.0)
    with pytest.raises(CheckpointError, match="finished run"):
        resume(2, rate=0.0)
    assert bits(resume(3, rate=0.0).weights["w"]) == bits(custom(None, 2, wrap=wrap).weights["w"])


def test_after_an_upgrade_the_code_is_compared_without_its_trace(tmp_path, monkeypatch):
    def resume(epochs, loss=lambda q: lambda p, y: pinball(p, y, q), q=0.1):
        fit(tmp_path, epochs, loss=loss(q), optimizer="adam")

    resume(1)
    monkeypatch.setattr(traces, "libraries", lambda: "newer")
    monkeypatch.setattr(traces, "trace_digest", lambda *_: "traced otherwise")
    with pytest.raises(CheckpointError, match=r"loss +code #"):
        resume(2, lambda q: lambda p, y: -pinball(p, y, q))
    resume(1)
    monkeypatch.setattr(code.sys.implementation, "cache_tag", "newer")
    with pytest.raises(CheckpointError, match=r"loss +code #"):
        resume(2, q=0.9)
    with pytest.warns(AxonalWarning, match="code in loss was compared only by the values"):
        resume(2)


SCRIPT = """
import sys
import numpy as np, optax
from axonal import data, nn, train

FILE = sys.argv[1] + "/class_weights.npy"

class Lookup(nn.Layer):
    file: str
    def forward(self, scope, x):
        return x * len({"secret word", "other", "words"} & {"other"})

def loss(prediction, target):
    return (prediction - target) ** 2 * (FILE != "secret word")

def noisy(batch):
    return batch._replace(x=batch.x + np.random.normal(size=batch.x.shape) * bool(FILE))

def make(file):
    node = nn.Input("x", (None, 1)) >> Lookup(file) >> nn.Dense(1)
    return train.Trainer(nn.Model(node), loss, optax.sgd(lambda step: 0.1))

rows = data.from_arrays(np.ones((8, 1)), np.ones(8)).map(noisy)
run = make(FILE).fit(rows.batch(4), 2, resume="run", progress=False)
options = {"epochs": 1, "resume": "study", "progress": False}
study = train.search(make, {"file": [FILE]}, rows.split(0.5), **options)
print(run.history["loss"], study.members[0].run.history["loss"])
"""


def test_another_process_finds_its_runs_which_hold_no_path_and_no_text_of_its_code(tmp_path):
    def run(folder, hash_seed):
        command = [sys.executable, "-W", "error::UserWarning", "-c", SCRIPT, str(folder)]
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output(command, cwd=tmp_path, env=environment)

    assert run(tmp_path, "1") == run(tmp_path / "moved", "2")
    stored = files(tmp_path)
    assert len(list(tmp_path.glob("study/*"))) == 1
    for secret in (str(tmp_path), "class_weights", "secret word", "site-packages"):
        assert [path for path, content in stored.items() if secret.encode() in content] == []
