from contract import SEQUENCE, Row, Typed

from axonal import nn

CONTEXT = (None, "keys", 2)

ROWS = [
    Row(nn.Attention(2), [SEQUENCE, CONTEXT, CONTEXT], SEQUENCE),
    Row(nn.LearnedPositions(8), [SEQUENCE], SEQUENCE, 32),
    Row(nn.RotaryPositions(), [SEQUENCE], SEQUENCE),
    Row(nn.Attention(2, causal=True, window=2), [SEQUENCE] * 3, SEQUENCE),
    Row(
        nn.RelativePositionBias(2, 8, 4),
        [SEQUENCE],
        SEQUENCE,
        16,
        wire=lambda layer, x: nn.Attention(2)(x, x, x, bias=layer(x)),
    ),
    Row(nn.MultiHeadAttention(2, causal=True), [SEQUENCE], SEQUENCE, 80),
    Row(nn.TransformerBlock(2, 4), [SEQUENCE], SEQUENCE, 136),
    Row(
        nn.Attention(2),
        [(None, 3, 4), (None, 2, 3, 3), Typed((None, 3, 3), "bool"), Typed((None, 3), "int32")],
        (None, 3, 4),
        wire=lambda layer, x, *pairs: layer(x, x, x, *pairs),
        ranges={"x3": (0, 2)},
    ),
]
