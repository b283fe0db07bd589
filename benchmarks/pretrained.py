"""Loading a published language model and generating from it, against transformers.

    python benchmarks/pretrained.py [MODEL ...] [--quick]

Each side greedily adds 100 ids to a prompt of 400, in float32. They take turns in one process,
after a first call whose time is shown apart. The peak memory of loading is measured in a process of
its own, above what the imports took. `--quick` runs a tiny random model: its figures mean nothing.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
from worker import peak_memory

from axonal import nn

MODELS = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, STEPS, TURNS = 400, 100, 3


def timed(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def loading(name):
    """The seconds that it takes, and its peak memory as a multiple of the weights' size."""
    jax.numpy.zeros(1).block_until_ready()
    before = peak_memory()
    (_, weights), seconds = timed(lambda: nn.pretrained(name))
    return seconds, (peak_memory() - before) / sum(x.nbytes for x in jax.tree.leaves(weights))


def compare(name):
    import torch
    import transformers

    model, weights = nn.pretrained(name)
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    prompt = np.random.default_rng(0).integers(peer.config.vocab_size, size=(1, PROMPT))
    options = {"max_new_tokens": STEPS, "do_sample": False, "eos_token_id": None}
    options |= {"attention_mask": torch.ones(prompt.shape, dtype=torch.long)}
    sides = {
        "axonal": lambda: nn.generate(model, weights, prompt, STEPS)[0],
        "transformers": lambda: peer.generate(torch.tensor(prompt), **options)[0, PROMPT:],
    }
    turns = [{side: timed(call) for side, call in sides.items()} for _ in range(1 + TURNS)]
    if turns[0]["axonal"][0].tolist() != turns[0]["transformers"][0].tolist():
        raise SystemExit(f"{name}: the two sides wrote different ids.")
    warm = {side: statistics.median(turn[side][1] for turn in turns[1:]) for side in sides}
    for side in sides:
        print(f"  {side:13} {warm[side]:.2f} s; the first call {turns[0][side][1]:.2f} s")
    print(f"  speed against transformers: {warm['transformers'] / warm['axonal']:.2f} (at least 1)")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, peak = pool.submit(loading, name).result()
    print(f"  loading: {seconds:.1f} s, in {peak:.2f} times the weights' size (under 1.5)")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.quick:
            import transformers

            transformers.set_seed(0)
            config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2)
            transformers.GPT2LMHeadModel(config).save_pretrained(folder)
        for name in [folder] if options.quick else options.models:
            print(name, flush=True)
            compare(name)


if __name__ == "__main__":
    main()
