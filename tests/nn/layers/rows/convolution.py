from contract import IMAGE, SEQUENCE, VOLUME, Row

from axonal import nn

ROWS = [
    Row(nn.Conv(2, 3, padding="same", dilation=2), [SEQUENCE], (None, "time", 2), 26),
    Row(nn.Conv(2, 2, 2), [SEQUENCE], (None, "time", 2), 18, refuses_masks=True),
    Row(nn.Conv(6, (3, 2), (2, 1), (1, (0, 2)), groups=2), [IMAGE], (None, 3, 7, 6), 78),
    Row(nn.Conv(3, 2, use_bias=False), [VOLUME], (None, 2, 3, 2, 3), 48),
    Row(nn.ConvTranspose(2, 3, 2, "same"), [IMAGE], (None, 10, 12, 2), 74),
    Row(nn.ConvTranspose(4, 3, padding="same"), [SEQUENCE], SEQUENCE, 52),
    Row(nn.DepthwiseConv(3, padding="same", multiplier=2), [SEQUENCE], (None, "time", 8), 32),
    Row(nn.SeparableConv(3, 3), [IMAGE], (None, 3, 4, 3), 51),
]
