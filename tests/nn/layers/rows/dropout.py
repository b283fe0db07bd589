from contract import SEQUENCE, Row

from axonal import nn

KINDS = nn.Dropout, nn.SpatialDropout, nn.AlphaDropout, nn.FeatureAlphaDropout, nn.StochasticDepth

ROWS = [Row(kind(0.3), [SEQUENCE], SEQUENCE) for kind in KINDS]
