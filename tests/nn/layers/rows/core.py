"""Rows for the layers that the graph itself builds on: blocks, arithmetic and scaling."""

from contract import SEQUENCE, VECTOR, Row, Typed

from axonal import nn

ROWS = [
    Row(nn.Block(nn.Dense(3), nn.Tanh()), [VECTOR], (None, 3), 15),
    Row(nn.Residual(nn.Dense(4)), [VECTOR], VECTOR, 20),
    Row(nn.Add(), [SEQUENCE, (None, 1, 4)], SEQUENCE),
    Row(nn.Subtract(), [VECTOR, VECTOR], VECTOR),
    Row(nn.Multiply(), [VECTOR, VECTOR, VECTOR], VECTOR),
    Row(nn.Divide(), [VECTOR, VECTOR], VECTOR, ranges={"x1": (0.5, 2)}),
    Row(nn.Flatten(), [SEQUENCE], (None, "time"), refuses_masks=True),
    Row(nn.Standardize(), [SEQUENCE], SEQUENCE, 12),
    Row(nn.Unstandardize(groups=2), [VECTOR, Typed((None,), "int32")], VECTOR, 24),
    Row(nn.StandardizeWindow(), [SEQUENCE], SEQUENCE),
    Row(nn.UnstandardizeWindow(), [VECTOR, SEQUENCE], VECTOR),
    Row(nn.NumberEmbedding(3, bins=2), [VECTOR], (None, 4, 3), 76, flat=True),
    Row(
        nn.PoolCategories((7, 7), min_count=1), [Typed((None,), "int32")] * 2, (None, 2), flat=True
    ),
]
