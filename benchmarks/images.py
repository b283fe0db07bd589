"""How fast `from_images` loads JPEG files, against PyTorch's DataLoader on the same cores.

    python benchmarks/images.py [--quick]

Both decode with Pillow, resize, cut out the middle and give uint8 batches, which are checked to be
equal. The DataLoader's workers persist, and their start is not timed. Each figure is the best of
three epochs. `--quick` only checks that everything runs: its ratios mean nothing.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, transforms

from axonal import data

# The files' width and height, the shorter side after resizing, the final size, and how many files.
CASES = {"photos": ((500, 375), 256, 224, 2048), "thumbnails": ((32, 32), 32, 32, 16384)}
BATCH = 64


def write(folder, shape, count):
    """Smooth shapes with some noise, which compress about as photographs do."""
    random = np.random.default_rng(0)
    for number in range(count):
        coarse = Image.fromarray(random.integers(20, 236, (12, 16, 3), np.uint8))
        pixels = np.asarray(coarse.resize(shape))
        pixels = (pixels + random.integers(-12, 13, pixels.shape)).clip(0, 255).astype(np.uint8)
        (path := folder / f"{number % 8}" / f"{number:05}.jpg").parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(path, quality=90)


def rate(batches, count):
    start = time.perf_counter()
    for _ in batches:
        pass
    return count / (time.perf_counter() - start)


def compare(folder, resize, size, cores):
    """Images a second, for Axonal and for PyTorch with the better number of workers."""
    ours = data.from_images(folder, size, resize=resize, threads=cores).batch(BATCH)
    steps = [transforms.Resize(resize), transforms.CenterCrop(size), transforms.PILToTensor()]
    files = datasets.ImageFolder(folder, transforms.Compose(steps))
    loaders = [
        torch.utils.data.DataLoader(files, BATCH, num_workers=n, persistent_workers=n > 0)
        for n in (0, cores)
    ]
    for loader in loaders:
        np.testing.assert_array_equal(next(iter(loader))[0].permute(0, 2, 3, 1), next(iter(ours)).x)
    rates = np.array([[rate(each, len(files)) for each in (ours, *loaders)] for _ in range(3)])
    return rates[:, 0].max(), rates[:, 1:].max()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="only check that everything runs")
    quick = parser.parse_args().quick
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    print(f"{f'Images a second on {cores} cores':<30}{'Axonal':>8}{'PyTorch':>9}{'ratio':>7}")
    for name, (shape, resize, size, count) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), shape, 16 if quick else count)
            ours, theirs = compare(folder, resize, size, cores)
        label = f"{name}, {shape[0]}x{shape[1]} to {size}"
        print(f"{label:<30}{ours:8.0f}{theirs:9.0f}{ours / theirs:7.2f}", flush=True)


if __name__ == "__main__":
    main()
