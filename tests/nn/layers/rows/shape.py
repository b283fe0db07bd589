from contract import SEQUENCE, VECTOR, Row

from axonal import nn

ROWS = [
    Row(nn.Reshape(("time", 2, -1)), [SEQUENCE], (None, "time", 2, 2)),
    Row(nn.Transpose((2, "time")), [SEQUENCE], (None, 4, "time")),
    Row(nn.Slice(1, 3), [SEQUENCE], (None, "time", 2)),
    Row(nn.Select(-1, "time"), [SEQUENCE], VECTOR),
    Row(nn.Split((1, 3)), [SEQUENCE], [(None, "time", 1), (None, "time", 3)]),
    Row(nn.Pad((1, 2)), [SEQUENCE], SEQUENCE, refuses_masks=True),
    Row(nn.Resize(5, method="linear"), [SEQUENCE], (None, 5, 4), refuses_masks=True),
]
