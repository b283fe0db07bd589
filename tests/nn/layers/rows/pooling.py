from contract import IMAGE, SEQUENCE, VECTOR, Row

from axonal import nn

ROWS = [
    Row(nn.MaxPool(2), [IMAGE], (None, 2, 3, 4)),
    Row(nn.MaxPool(3, 1, "same"), [SEQUENCE], SEQUENCE),
    Row(nn.AveragePool(3, 1, "same"), [SEQUENCE], SEQUENCE),
    Row(nn.LpPool(3, 1, "same", p=3), [SEQUENCE], SEQUENCE),
    Row(nn.BlurPool(stride=1), [SEQUENCE], SEQUENCE),
    Row(nn.GlobalMaxPool(), [SEQUENCE], VECTOR),
    Row(nn.GlobalAveragePool(keepdims=True), [(None, "height", "width", 4)], (None, 1, 1, 4)),
    Row(nn.GlobalLpPool(), [SEQUENCE], VECTOR),
    Row(nn.AdaptiveMaxPool((4, 2)), [(None, "time", 4, 2)], (None, 4, 2, 2), refuses_masks=True),
    Row(nn.AdaptiveAveragePool(4), [SEQUENCE], (None, 4, 4), refuses_masks=True),
    Row(nn.AdaptiveLpPool(4), [SEQUENCE], (None, 4, 4), refuses_masks=True),
]
