from contract import SEQUENCE, VECTOR, Row
from flax import linen, nnx

from axonal import nn


class Normalised(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train)(linen.Dense(3)(x))
        return linen.Dropout(0.25, deterministic=not train)(x)


LINEN = nn.register(Normalised(), name="contract.normalised")
LINEAR = nnx.Linear(4, 3, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))

ROWS = [
    Row(nn.FlaxLayer(LINEN), [VECTOR], (None, 3), 27),
    Row(
        nn.FlaxLayer(LINEAR, mixes=(-1,)),
        [SEQUENCE],
        (None, "time", 3),
        15,
        opaque=True,
        saves=False,
    ),
]
