"""What `compare.py` trains: the sizes, the data and the arithmetic of each workload.

Every framework builds the same architecture, with Glorot uniform kernels, zero biases, an
orthogonal recurrent kernel and forget bias 1, and trains it in float32 on shuffled data in memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

LEARNING_RATE, ADAM_EPSILON = 1e-3, 1e-8
VOCABULARY, TOKENS, WIDTH, HEADS, HIDDEN = 256, 64, 128, 4, 512
PREDICT_ROWS = 256
EMBEDDING_LIMIT = 0.05  # Tables start uniform within this, by default in Axonal and Keras.
RESIDUAL_BLOCKS = ((16, 16, 1), (16, 32, 2), (32, 64, 2))  # Channels in, channels out, stride.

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
    """

    model: str
    task: Literal["regression", "classes", "tokens"]
    shape: tuple[int, ...]
    batch: int
    steps: int
    first: int
    rest: int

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
            successor = rng.permutation(VOCABULARY)
            text = rng.integers(VOCABULARY, size=(rows, TOKENS + 1), dtype=np.int32)
            for t in range(TOKENS):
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


def _residual_products() -> int:
    total, side = 64 * 10, 32
    for before, after, stride in RESIDUAL_BLOCKS:
        side //= stride
        total += side**2 * after * (9 * before + 9 * after + (before if stride > 1 else 0))
    return total


# Attention counts in full, although the causal mask discards half of it.
_BLOCK = 4 * WIDTH**2 + 2 * WIDTH * HIDDEN + 2 * TOKENS * WIDTH
_TRANSFORMER = TOKENS * (2 * _BLOCK + WIDTH * VOCABULARY)
_CNN = 11**2 * 9 * 32 * 64 + 5**2 * 64 * 10

WORKLOADS = {
    "forecast": Workload("forecast", "regression", (30, 3), 32, 8000, 90 * 128, 128),
    # A long epoch hides the time to start, so that is also measured with a short one.
    "forecast-short": Workload("forecast", "regression", (30, 3), 32, 400, 90 * 128, 128),
    "mlp": Workload("mlp", "classes", (784,), 128, 300, 784 * 256, 256 * 128 + 128 * 10),
    "cnn": Workload("cnn", "classes", (28, 28, 1), 128, 20, 26**2 * 9 * 32, _CNN),
    "lstm": Workload("lstm", "regression", (30, 3), 32, 200, 30 * 3 * 256, 30 * 64 * 256 + 64),
    "resnet": Workload(
        "resnet", "classes", (32, 32, 3), 64, 6, 32**2 * 27 * 16, _residual_products()
    ),
    "transformer": Workload("transformer", "tokens", (TOKENS,), 32, 6, 0, _TRANSFORMER),
}
