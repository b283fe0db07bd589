"""What `compare.py` trains: the sizes, the data and the arithmetic of each workload.

Every framework builds the same architecture, with Glorot uniform kernels, zero biases, an
orthogonal recurrent kernel and forget bias 1, and trains it on shuffled data in memory: in float32
or, if it is one of the large ones, with products in bfloat16.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

ADAM_EPSILON = 1e-8
VOCABULARY, TOKENS, WIDTH, HEADS, HIDDEN = 256, 64, 128, 4, 512
PREDICT_ROWS = 256
EMBEDDING_LIMIT = 0.05  # Tables start uniform within this, by default in Axonal and Keras.
RESIDUAL_BLOCKS = ((16, 16, 1), (16, 32, 2), (32, 64, 2))  # Channels in, channels out, stride.

# In the same terms: ResNet-18, and MobileNet's depthwise and pointwise pairs at half width.
RESNET18_BLOCKS = (
    *((64, 64, 1), (64, 64, 1), (64, 128, 2), (128, 128, 1)),
    *((128, 256, 2), (256, 256, 1), (256, 512, 2), (512, 512, 1)),
)
MOBILENET_BLOCKS = (
    *((16, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2)),
    *((256, 256, 1),) * 5,
    *((256, 512, 2), (512, 512, 1)),
)

# A framework calls this with the mean training loss, once an epoch has finished on the device.
EpochEnd = Callable[[float], None]


@dataclass(frozen=True)
class Workload:
    """A model and the data that it trains on.

    Attributes:
        model: The architecture, which is the name of a function in each framework's module.
        shape: The shape of one example.
        steps: Steps per epoch, so that an epoch is long enough to time in the fastest framework.
        first: Multiply-adds per example in the layer that reads the data.
        rest: Multiply-adds per example in all other matrix products and convolutions.
        sizes: For a large model, the options of that function.
        rate: Adam's learning rate.
    """

    model: str
    task: Literal["regression", "classes", "tokens"]
    shape: tuple[int, ...]
    batch: int
    steps: int
    first: int
    rest: int
    sizes: Mapping[str, int | tuple[int, ...]] = field(default_factory=dict)
    rate: float = 1e-3

    @property
    def flops(self) -> int:
        """Matrix FLOPs per step. A product has two gradients, but data needs none."""
        return 2 * self.batch * (2 * self.first + 3 * self.rest)

    @property
    def convolutional(self) -> bool:
        """On a CPU, XLA's convolution is several times slower inside a loop than outside it."""
        return len(self.shape) == 3

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """One epoch of learnable examples. Noise keeps the loss well above zero."""
        rng = np.random.default_rng(0)
        rows = self.batch * self.steps
        if self.task == "tokens":
            vocabulary, (tokens,) = self.sizes.get("vocabulary", VOCABULARY), self.shape
            successor = rng.permutation(vocabulary)
            text = rng.integers(vocabulary, size=(rows, tokens + 1), dtype=np.int32)
            for t in range(tokens):
                follows = rng.random(rows) < 0.8
                text[follows, t + 1] = successor[text[follows, t]]
            return text[:, :-1].copy(), text[:, 1:].copy()
        x = rng.standard_normal((rows, *self.shape), dtype=np.float32)
        if self.task == "regression":
            y = x[:, -1, 0] + np.tanh(x[:, -3:, 1].sum(axis=1)) + 0.5 * rng.standard_normal(rows)
            return x, y.astype(np.float32)[:, None]
        classes = rng.integers(10, size=rows, dtype=np.int32)
        # Each class has a pattern, and a colour that survives global pooling.
        patterns = 0.3 * rng.standard_normal((10, *self.shape), dtype=np.float32)
        x += (patterns + patterns[..., :1, :1, :] if self.convolutional else patterns)[classes]
        wrong = rng.random(rows) < 0.2
        classes[wrong] = rng.integers(10, size=wrong.sum())
        return x, classes


def _residual_products(blocks: tuple[tuple[int, int, int], ...], side: int) -> int:
    total = blocks[-1][1] * 10
    for before, after, stride in blocks:
        side //= stride
        total += side**2 * after * (9 * before + 9 * after + (before if stride > 1 else 0))
    return total


def _separable_products(side: int) -> int:
    total = MOBILENET_BLOCKS[-1][1] * 10
    for before, after, stride in MOBILENET_BLOCKS:
        side //= stride
        total += side**2 * before * (9 + after)
    return total


def bottlenecks(width: int, stages: tuple[int, ...]) -> list[tuple[int, int, int]]:
    """ResNet-50's blocks: the channels that enter, those inside, and the stride."""
    blocks, before = [], width
    for stage, count in enumerate(stages):
        for block in range(count):
            blocks.append((before, width << stage, 2 if stage and not block else 1))
            before = 4 * width << stage
    return blocks


def gpt2(batch: int, tokens: int, vocabulary: int, width: int, heads: int, layers: int) -> Workload:
    products = tokens * width * (layers * (12 * width + 2 * tokens) + vocabulary)
    sizes = {"vocabulary": vocabulary, "width": width, "heads": heads, "layers": layers}
    return Workload("gpt2", "tokens", (tokens,), batch, 20, 0, products, sizes | {"tokens": tokens})


def resnet50(batch: int, pixels: int, width: int, stages: tuple[int, ...]) -> Workload:
    side, products = pixels // 4, 0
    for before, inner, stride in bottlenecks(width, stages):
        products += side**2 * before * inner
        side //= stride
        products += side**2 * inner * (13 * inner + 4 * before * (before != 4 * inner))
    first, sizes = (pixels // 2) ** 2 * 49 * 3 * width, {"width": width, "stages": stages}
    shape = pixels, pixels, 3
    return Workload("resnet50", "classes", shape, batch, 12, first, products + 4000 * inner, sizes)


def lstm2(batch: int, steps: int, features: int, units: int) -> Workload:
    first, rest = steps * features * 4 * units, steps * 12 * units**2 + units
    shape, sizes = (steps, features), {"features": features, "units": units}
    return Workload("lstm2", "regression", shape, batch, 100, first, rest, sizes)


# Attention counts in full, although the causal mask discards half of it.
_BLOCK = 4 * WIDTH**2 + 2 * WIDTH * HIDDEN + 2 * TOKENS * WIDTH
_TRANSFORMER = TOKENS * (2 * _BLOCK + WIDTH * VOCABULARY)
_MOBILENET = _separable_products(64)
_CNN = 11**2 * 9 * 32 * 64 + 5**2 * 64 * 10
_RESNET, _RESNET18 = (
    _residual_products(RESIDUAL_BLOCKS, 32),
    _residual_products(RESNET18_BLOCKS, 56),
)

WORKLOADS = {
    "forecast": Workload("forecast", "regression", (30, 3), 32, 8000, 90 * 128, 128),
    # A long epoch hides the time to start, so that is also measured with a short one.
    "forecast-short": Workload("forecast", "regression", (30, 3), 32, 400, 90 * 128, 128),
    "mlp": Workload("mlp", "classes", (784,), 128, 300, 784 * 256, 256 * 128 + 128 * 10),
    "cnn": Workload("cnn", "classes", (28, 28, 1), 128, 20, 26**2 * 9 * 32, _CNN),
    "lstm": Workload("lstm", "regression", (30, 3), 32, 200, 30 * 3 * 256, 30 * 64 * 256 + 64),
    "resnet": Workload("resnet", "classes", (32, 32, 3), 64, 6, 32**2 * 27 * 16, _RESNET),
    "transformer": Workload("transformer", "tokens", (TOKENS,), 32, 6, 0, _TRANSFORMER),
    # At the usual rate, the losses of these two vary with the seed in the few steps that are run.
    "resnet18": Workload(
        "resnet18", "classes", (224, 224, 3), 16, 2, 112**2 * 147 * 64, _RESNET18, rate=3e-5
    ),
    "mobilenet": Workload(
        "mobilenet", "classes", (128, 128, 3), 32, 4, 64**2 * 27 * 16, _MOBILENET, rate=2e-4
    ),
}
# Keras is far behind on convolutions, so it has no such model.
TORCH_ONLY = ("resnet18", "mobilenet")
# For a GPU. A quick run takes the tiny ones in their place.
LARGE = {
    "gpt2": gpt2(16, 1024, 50_257, 768, 12, 12),
    "resnet50": resnet50(128, 224, 64, (3, 4, 6, 3)),
    "lstm2": lstm2(64, 128, 64, 512),
}
TINY = {
    "gpt2": gpt2(2, 16, 50, 16, 2, 1),
    "resnet50": resnet50(2, 32, 4, (1, 1)),
    "lstm2": lstm2(2, 4, 2, 8),
}


def named(name: str, quick: bool) -> Workload:
    return (WORKLOADS | (TINY if quick else LARGE))[name]
