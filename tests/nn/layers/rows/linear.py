from contract import SEQUENCE, VECTOR, Row, Typed

from axonal import nn

IDS = Typed((None, "time"), "int32")

ROWS = [
    Row(nn.Dense(3), [SEQUENCE], (None, "time", 3), 15),
    Row(nn.Bilinear(2), [SEQUENCE, (None, "time", 3)], (None, "time", 2), 26),
    Row(nn.Bias(), [VECTOR], VECTOR, 4),
    Row(nn.Scale(), [VECTOR], VECTOR, 4),
    Row(nn.Embedding(7, 4), [IDS], SEQUENCE, 28),
    Row(nn.EmbeddingBag(7, 4), [IDS], VECTOR, 28),
    Row(
        nn.TiedProjection(nn.Embedding(7, 4)),
        [IDS],
        (None, "time", 7),
        28,
        wire=lambda layer, ids: ids >> layer.embedding >> layer,
    ),
]
