from contract import SEQUENCE, VECTOR, Row

from axonal import nn

ELEMENTWISE = [
    *(nn.CELU(0.5), nn.ELU(0.5), nn.Exp(), nn.GELU(), nn.HardSigmoid(), nn.HardSiLU()),
    *(nn.HardTanh(), nn.LeakyReLU(0.2), nn.LogSigmoid(), nn.Mish(), nn.ReLU(), nn.ReLU6()),
    *(nn.SELU(), nn.Sigmoid(), nn.SiLU(), nn.Softplus(), nn.Softsign(), nn.Tanh()),
]

ROWS = [
    *(Row(layer, [VECTOR], VECTOR, ranges={"x0": (-7, 7)}) for layer in ELEMENTWISE),
    Row(nn.PReLU(), [VECTOR], VECTOR, 4),
    Row(nn.Softmax("time"), [SEQUENCE], SEQUENCE),
    Row(nn.LogSoftmax("time"), [SEQUENCE], SEQUENCE),
    Row(nn.LogSumExp("time"), [SEQUENCE], VECTOR),
]
