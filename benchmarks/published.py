"""Tuning, predicting and generating with published models, in each format and against peers.

    python benchmarks/published.py [WORK ...] [--encoder NAME] [--decoder NAME]

Each side has a process of its own, and they take turns after a first call that is not timed.
The table has each side's median time, its speed relative to the first side, and its peak memory.
PyTorch gets the tuned allocator. llama.cpp is left out unless its `llama-bench` is on the path.
"""

import argparse
import functools
import multiprocessing
import os
import shutil
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from unittest import mock

import published_axonal as ours
import published_peers as peers
from compare import ALLOCATOR
from worker import peak_memory

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = "float32", "bfloat16", "int8"
PROMPT, TOKENS = 256, 128
TURN_SECONDS = 1
LLAMA_CPP = "llama.cpp Q8_0"

_call = None  # A process's own side.


def works(encoder, decoder):
    """For each work, its sides: functions that load a model, and give a call to time."""

    def in_formats(side, *arguments):
        return {f"axonal {f}": functools.partial(side, *arguments, f) for f in FORMATS}

    def predicting(shape):
        return in_formats(ours.predict, encoder, shape) | {
            "torch": functools.partial(peers.predict, encoder, shape),
            "onnxruntime, published": functools.partial(peers.exported, encoder, shape),
            "onnxruntime, exported": functools.partial(ours.exported, encoder, shape),
        }

    llama_cpp = functools.partial(peers.llama_cpp, decoder, PROMPT, TOKENS)
    return {
        "tune": {
            "axonal float32": functools.partial(ours.tune, encoder, (16, 128)),
            "torch": functools.partial(peers.tune, encoder, (16, 128)),
        },
        "lora": in_formats(ours.lora, decoder, (4, 128))
        | {"torch": functools.partial(peers.lora, decoder, (4, 128))},
        "predict": predicting((32, 128)),
        "one-row": predicting((1, 16)),
        "generate": in_formats(ours.generate, decoder, PROMPT, TOKENS)
        | ({LLAMA_CPP: llama_cpp} if shutil.which("llama-bench") else {}),
    }


def prepare(side):
    global _call
    _call = side()
    _call()


def take_turn():
    """The median seconds of a step, over about a second of calls. A call may time its own."""
    seconds, start = [], time.perf_counter()
    while not seconds or time.perf_counter() - start < TURN_SECONDS:
        began = time.perf_counter()
        seconds += _call() or [time.perf_counter() - began]
    return statistics.median(seconds)


def start(name, side, stack):
    """A process in which a side is ready."""
    pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
    with mock.patch.dict(os.environ, ALLOCATOR if name == "torch" else {}):
        pool.submit(prepare, side).result()
    return pool


def compare(sides, turns):
    with ExitStack() as stack:
        pools = {name: start(name, side, stack) for name, side in sides.items()}
        rounds = [
            [pool.submit(take_turn).result() for pool in pools.values()] for _ in range(turns)
        ]
        peaks = [pool.submit(peak_memory).result() for pool in pools.values()]
    first = statistics.median(times[0] for times in rounds)
    for name, seconds, peak in zip(sides, zip(*rounds, strict=True), peaks, strict=True):
        median = statistics.median(seconds)
        spread = f"({1e3 * min(seconds):,.2f} to {1e3 * max(seconds):,.2f})"
        memory = "" if name == LLAMA_CPP else f"{peak / 1e9:.2f} GB"  # It runs in a child.
        print(f"  {name:23}{1e3 * median:9,.2f} ms {spread:23}{first / median:5.2f}x  {memory}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("works", nargs="*", default=list(works("", "")))
    parser.add_argument("--encoder", default=ENCODER)
    parser.add_argument("--decoder", default=DECODER)
    parser.add_argument("--sides", default="", help="only those whose name has one of these words")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    for work in options.works:
        print(work, flush=True)
        sides = works(options.encoder, options.decoder)[work]
        words = options.sides.split(",")
        chosen = {name: side for name, side in sides.items() if any(w in name for w in words)}
        compare(chosen, options.turns)


if __name__ == "__main__":
    main()
