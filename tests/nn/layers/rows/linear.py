from contract import SEQUENCE, Row, Typed

from axonal import nn

ROWS = [
    Row(nn.Dense(3), [SEQUENCE], (None, "time", 3), 15),
    Row(nn.Embedding(7, 4), [Typed((None, "time"), "int32")], SEQUENCE, 28),
]
