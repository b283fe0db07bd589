from contract import SEQUENCE, Row

from axonal import nn

STATE = (None, 2)

ROWS = [
    Row(nn.SimpleRNN(2), [SEQUENCE], STATE, 14),
    Row(nn.GRU(2, return_sequences=True), [SEQUENCE], (None, "time", 2), 44),
    Row(nn.LSTM(2, return_state=True), [SEQUENCE, STATE, STATE], [STATE] * 3, 56),
    Row(nn.ConvLSTM(1, 2), [(None, "time", 3, 2)], (None, 3, 1), 28),
    Row(nn.Bidirectional(nn.SimpleRNN(2, return_sequences=True)), [SEQUENCE], SEQUENCE, 28),
]
