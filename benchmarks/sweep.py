"""Look for cliffs: `fit` against a `jax.jit` of XLA's own operations, called once per step.

Each case is two like blocks, so that there is a gradient of the input as well as the weights.
The two sides take turns, and the result is the median ratio of neighbouring turns: on a shared
machine, one side's fastest turn may fall in a quiet moment that the other never gets.

With `--form`, `predict` in that form is timed against float32, and `fit` against XLA in that form.
"""

import argparse
import sys
import time
from functools import partial
from statistics import median

import jax
import optax

from axonal import data, nn, train

LIMIT, TURNS = 1.1, 15
FORMS = "float32", "mixed_bfloat16", "bfloat16", "int8"
# Batch, spatial sizes, channels, and the options of Conv.
CONVOLUTIONS = [
    *((32, (16, 16), 16, {"kernel_size": size}) for size in (1, 2, 3, 5, 7)),
    *((32, (24, 24), 16, {"kernel_size": 3, "stride": stride}) for stride in (2, 3)),
    (32, (32, 32), 8, {"kernel_size": 4, "stride": 4}),
    (32, (16, 16), 16, {"kernel_size": 3, "dilation": 2}),
    *((16, (12, 12), channels, {"kernel_size": 3}) for channels in (1, 3, 64)),
    (4, (7, 7), 256, {"kernel_size": 3}),
    *((16, (12, 12), 32, {"kernel_size": 3, "groups": groups}) for groups in (2, 8, 32)),
    *((32, (128,), 32, {"kernel_size": size}) for size in (3, 15)),
    *((8, (40, 40), 24, {"kernel_size": size, "groups": 24}) for size in (3, 7)),
    (16, (24, 24), 32, {"kernel_size": 5}),
    (16, (24, 24), 8, {"kernel_size": 9}),
    (16, (256,), 8, {"kernel_size": 25}),
    *((16, (256,), 64, {"kernel_size": size}) for size in (3, 7, 15)),
    *((8, (24, 24), 32, {"kernel_size": size}) for size in (3, 7)),
    *((16, (32, 32), 64, {"kernel_size": size, "stride": 2}) for size in (3, 5)),
    *((16, (512,), 64, {"kernel_size": size, "stride": 2}) for size in (5, 15)),
    (16, (16, 16), 128, {"kernel_size": 1}),
    (8, (2048,), 2, {"kernel_size": 9}),
    (4, (8, 8, 8), 8, {"kernel_size": 3}),
    (4, (8, 8, 8), 16, {"kernel_size": 3, "stride": 2}),
    *((batch, (12, 12), 16, {"kernel_size": 3}) for batch in (1, 7, 127, 512)),
    (1, (96, 96), 16, {"kernel_size": 3}),
    (1, (144, 144), 48, {"kernel_size": 3}),  # Beyond the bound on patch matrices.
]


def conv(filters, **options):
    return nn.Conv(filters, padding="same", **options) >> nn.ReLU()


def dense(units):
    return nn.Dense(units) >> nn.ReLU()


def normed(filters):
    return nn.Conv(filters, 1) >> nn.BatchNorm() >> nn.ReLU()


def pooled(filters, window):
    return conv(filters, kernel_size=3) >> nn.MaxPool(window)


def upsampled(filters):
    return nn.ConvTranspose(filters, 4, stride=2, padding="same") >> conv(filters, kernel_size=3)


# Batch, the shape of an example, and what makes a block.
CASES = [
    *((batch, (*sizes, c), partial(conv, c, **o)) for batch, sizes, c, o in CONVOLUTIONS),
    *((b, (n,), partial(dense, n)) for b, n in ((1, 512), (16, 1024), (512, 512), (8192, 32))),
    *((32, (16, 16, n), partial(normed, n)) for n in (3, 24, 96)),
    *((32, (27, 27, 8), partial(pooled, 8, n)) for n in (2, 3, 5)),
    (8, (8, 8, 16), partial(upsampled, 16)),
    *(
        (batch, (steps, n), partial(nn.LSTM, n, return_sequences=True))
        for batch, steps, n in ((1, 100, 16), (256, 10, 32), (32, 20, 256))
    ),
    *(
        (batch, (steps, n), partial(nn.TransformerBlock, heads=4, hidden=2 * n))
        for batch, steps, n in ((64, 8, 32), (2, 512, 64), (4, 32, 256))
    ),
]


def by_hand(model, optimizer, batch):
    """A function that runs some steps of the plain layers, with a jitted call for each."""

    def loss(params, weights, x, y):
        found, weights = model.forward(weights.replace(params=params), x, jax.random.key(0))
        return ((found - y) ** 2).mean(), weights

    def step(weights, moments, x, y):
        grads, weights = jax.grad(loss, has_aux=True)(weights.params, weights, x, y)
        updates, moments = optimizer.update(grads, moments)
        return weights.replace(params=optax.apply_updates(weights.params, updates)), moments

    jitted, placed = jax.jit(step, donate_argnums=(0, 1)), jax.device_put(batch[:2])

    def run(steps):
        weights = model.init()
        state = jax.block_until_ready((weights, jax.jit(optimizer.init)(weights.params)))
        began = time.perf_counter()
        for _ in range(steps):
            state = jitted(*state, *placed)
        jax.block_until_ready(state)
        return (time.perf_counter() - began) / steps

    return run


def build(shape, block, precision="float32"):
    x = nn.Input("x", (None, *shape)) >> block() >> block()
    y = (x >> nn.GlobalAveragePool() if len(shape) > 1 else x) >> nn.Dense(1)
    return nn.Model(y, precision=precision)


def in_form(form, model, weights):
    if form == "int8":
        return nn.quantize(model, weights, "*")
    small = model.with_precision(form)
    return small, small.cast(weights)


def measure_predict(form, batch_size, shape, block):
    """Seconds for `predict`, and their ratio to float32's or, for float32, the reference plan's."""
    model, rows = build(shape, block), 2 * batch_size
    weights, x = model.init(), model.sample_inputs(rows)
    ours = in_form(form, model, weights)
    baseline = nn.Plan() if form == "float32" else None

    def seconds(model, weights, plan=None):
        model.predict(weights, x, rows, plan=plan)
        began = time.perf_counter()
        model.predict(weights, x, rows, plan=plan)
        return time.perf_counter() - began

    turns = [(seconds(*ours), seconds(model, weights, baseline)) for _ in range(TURNS)]
    return median(ours for ours, _ in turns), median(ours / plain for ours, plain in turns)


def measure_fit(form, batch_size, shape, block):
    """Seconds per step in `fit`, and their ratio to those by hand."""
    model, optimizer = build(shape, block, form), optax.adam(1e-3)
    trainer = train.Trainer(model, "mse", optimizer)
    plain = by_hand(model, optimizer, trainer.sample_batch(batch_size))
    plain(1)
    steps = max(2, min(100, int(0.1 / plain(2))))
    dataset = data.from_arrays(*trainer.sample_batch(batch_size * steps)).batch(batch_size)
    ours, theirs = [], []

    def turn(event):
        ours.append(time.perf_counter())
        theirs.append(plain(steps))
        ours.append(time.perf_counter())

    trainer.fit(dataset, TURNS + 1, handlers=[turn], progress=False)
    epochs = [(end - start) / steps for start, end in zip(ours[1::2], ours[2::2], strict=False)]
    return median(epochs), median(a / b for a, b in zip(epochs, theirs[1:], strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=int, help="numbers of cases; by default all")
    parser.add_argument("--predict", action="store_true", help="time predict in place of fit")
    parser.add_argument("--form", choices=FORMS, default="float32", help="of the weights")
    options, ratios = parser.parse_args(), []
    if options.form == "int8" and not options.predict:
        parser.error("int8 weights do not train, so that form needs --predict")
    measure = measure_predict if options.predict else measure_fit
    for number in options.cases or range(len(CASES)):
        batch, shape, block = CASES[number]
        ours, ratio = measure(options.form, batch, shape, block)
        ratios.append(ratio)
        case = f"{number:2} {(batch, *shape)} {block.func.__name__}{block.args} {block.keywords}"
        print(f"{case:72} {ours * 1e6:9,.0f} us, {ratio:.2f} of the baseline's", flush=True)
    print(f"median {median(ratios):.2f}, worst {max(ratios):.2f}; the limit is {LIMIT}")
    return max(ratios) > LIMIT


if __name__ == "__main__":
    sys.exit(main())
