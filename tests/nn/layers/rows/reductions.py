from contract import SEQUENCE, VECTOR, Row

from axonal import nn

ROWS = [
    Row(reduction("time"), [SEQUENCE], VECTOR)
    for reduction in (nn.Sum, nn.Product, nn.Mean, nn.Variance, nn.Max, nn.Min, nn.ArgMax)
]
