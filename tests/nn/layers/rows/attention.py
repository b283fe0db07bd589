from contract import SEQUENCE, Row

from axonal import nn

CONTEXT = (None, "keys", 2)

ROWS = [
    Row(nn.Attention(2), [SEQUENCE, CONTEXT, CONTEXT], SEQUENCE),
    Row(nn.LearnedPositions(8), [SEQUENCE], SEQUENCE, 32),
    Row(nn.RotaryPositions(), [SEQUENCE], SEQUENCE),
    Row(nn.MultiHeadAttention(2, causal=True), [SEQUENCE], SEQUENCE, 80),
    Row(nn.TransformerBlock(2, 4), [SEQUENCE], SEQUENCE, 136),
]
