"""How fast `from_images` loads JPEG files, against PyTorch's DataLoader on the same cores.

    python benchmarks/images.py [--quick]

Both decode with Pillow, resize, cut out the middle and give uint8 batches, which are checked to be
equal. The DataLoader's workers persist, and their start is not timed. Axonal keeps pixels that
fit in 256 MB, so its first epoch and its later ones are shown apart. Each figure is the best of
three. `--quick` only checks that everything runs: its ratios mean nothing.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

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


class Files(torch.utils.data.Dataset):
    """The work of torchvision's `ImageFolder`, `Resize`, `CenterCrop` and `PILToTensor`."""

    def __init__(self, folder, resize, size):
        self.paths, self.resize, self.size = sorted(Path(folder).glob("*/*.jpg")), resize, size

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(path := self.paths[index]) as file:
            image = file.convert("RGB")
        sides = [self.resize * side // min(image.size) for side in image.size]
        left, top = (round((side - self.size) / 2) for side in sides)
        image = image.resize(sides, Image.Resampling.BILINEAR)
        image = image.crop((left, top, left + self.size, top + self.size))
        return torch.from_numpy(np.array(image)), int(path.parent.name)


def rate(batches, count):
    start = time.perf_counter()
    for _ in batches:
        pass
    return count / (time.perf_counter() - start)


def compare(folder, resize, size, cores):
    """Images a second: Axonal's first and second epoch, and PyTorch's with or without workers."""
    files, rates = Files(folder, resize, size), []
    loaders = [
        torch.utils.data.DataLoader(files, BATCH, num_workers=n, persistent_workers=n > 0)
        for n in (0, cores)
    ]
    firsts = [next(iter(loader))[0] for loader in loaders]
    for _ in range(3):
        ours = data.from_images(folder, size, resize=resize, threads=cores).batch(BATCH)
        rates.append([rate(each, len(files)) for each in (ours, ours, *loaders)])
    for first in firsts:
        np.testing.assert_array_equal(first, next(iter(ours)).x)
    best = np.max(rates, 0)
    return best[0], best[1], best[2:].max()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="only check that everything runs")
    quick = parser.parse_args().quick
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    print(f"{f'Images a second on {cores} cores':<40}{'Axonal':>8}{'PyTorch':>9}{'ratio':>7}")
    for name, (shape, resize, size, count) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), shape, 16 if quick else count)
            first, later, theirs = compare(folder, resize, size, cores)
        for epoch, ours in ("first", first), ("later", later):
            label = f"{name}, {shape[0]}x{shape[1]} to {size}, {epoch} epoch"
            print(f"{label:<40}{ours:8.0f}{theirs:9.0f}{ours / theirs:7.2f}", flush=True)


if __name__ == "__main__":
    main()
