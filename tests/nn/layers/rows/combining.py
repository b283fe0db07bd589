import jax.numpy as jnp
import numpy as np
from contract import SEQUENCE, VECTOR, Row, Typed

from axonal import nn

IDS = Typed((None, "time"), "uint16")

ROWS = [
    Row(nn.Concatenate(), [SEQUENCE, SEQUENCE], (None, "time", 8)),
    Row(nn.Where(), [Typed((None, 1), "bool"), VECTOR, VECTOR], VECTOR),
    Row(
        nn.Lambda(lambda x: jnp.sin(x)),
        [SEQUENCE],
        SEQUENCE,
        refuses_masks=True,
        opaque=True,
        saves=False,
    ),
    Row(nn.StopGradient(), [SEQUENCE], SEQUENCE, wire=lambda layer, x: x + 0 * layer(x)),
    Row(nn.GaussianSample(), [SEQUENCE, SEQUENCE], SEQUENCE),
    Row(nn.Gather(), [IDS], SEQUENCE, 20, wire=lambda layer, i: layer(nn.Parameter((5, 4)), i)),
    Row(
        nn.Scatter(),
        [IDS, SEQUENCE],
        (None, 5, 4),
        wire=lambda layer, *inputs: layer(nn.Constant(np.full((5, 4), 0.1)), *inputs),
    ),
]
