from contract import SEQUENCE, Row

from axonal import nn

ROWS = [
    Row(nn.BatchNorm(), [SEQUENCE], SEQUENCE, 16),
    Row(nn.LayerNorm(), [SEQUENCE], SEQUENCE, 8),
    Row(nn.RMSNorm(("time", -1), use_scale=False), [SEQUENCE], SEQUENCE),
    Row(nn.GroupNorm(2), [SEQUENCE], SEQUENCE, 8),
    Row(nn.InstanceNorm(), [SEQUENCE], SEQUENCE, 8),
]
