"""Axonal's sides in `published.py`. Each imports what it needs, in its own process."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from published_peers import RANK, RATE, in_onnxruntime, random_ids

STEPS = 3


def save_int8(name, path):
    from axonal import nn

    nn.save(path, *nn.quantize(*nn.pretrained(name)))


def loaded(name, form, **options):
    """int8 comes from a file that another process wrote, so that its memory is its own."""
    from axonal import nn

    if form != "int8":
        return nn.pretrained(name, form, **options)
    spawning = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawning) as pool:
        pool.submit(save_int8, name, path := f"{folder}/m.safetensors").result()
        return nn.load(path)


def fitting(model, weights, ids, targets, **options):
    """A call of `fit` over several batches, which gives the times of all but the first."""
    import optax

    from axonal import data, train

    trainer = train.Trainer(model, "cross_entropy", optax.adamw(RATE), **options)
    batches = data.from_arrays(ids, targets).shuffle(None).batch(len(ids))

    def call():
        ends = []
        note = train.on("epoch_end", lambda event: ends.append(time.perf_counter()))
        trainer.fit(batches, STEPS, weights=weights, handlers=[note], progress=False)
        return np.diff(ends).tolist()

    return call


def tune(name, shape):
    model, weights = loaded(name, "float32", classes=2)
    return fitting(model, weights, random_ids(shape), np.arange(shape[0]) % 2)


def lora(name, shape, form):
    from axonal import nn

    model, weights = nn.add_lora(*loaded(name, form), ["*/query", "*/value"], rank=RANK)
    ids = random_ids((shape[0], shape[1] + 1))
    return fitting(model, weights, ids[:, :-1], ids[:, 1:], trainable="*/lora")


def predict(name, shape, form):
    (model, weights), ids = loaded(name, form), random_ids(shape)
    inputs = {"ids": ids, "mask": ids > 0}

    def call():
        model.predict(weights, inputs)

    return call


def exported(name, shape):
    from axonal import nn

    with tempfile.TemporaryDirectory() as folder:
        nn.export(f"{folder}/m.onnx", *loaded(name, "float32"))
        ids = random_ids(shape).astype(np.int32)
        return in_onnxruntime(f"{folder}/m.onnx", {"ids": ids, "mask": ids > 0, "types": 0 * ids})


def generate(name, prompt, tokens, form):
    """The time of a token is that of all, less that of the prompt and the first."""
    from axonal import nn

    (model, weights), ids = loaded(name, form), random_ids((1, prompt))

    def seconds(steps):
        start = time.perf_counter()
        nn.generate(model, weights, ids, steps, stop=())
        return time.perf_counter() - start

    return lambda: [(seconds(tokens + 1) - seconds(1)) / tokens]
