import numpy as np
import pytest
from harness import run

from axonal import ConfigError, nn

KINDS = nn.Dropout, nn.SpatialDropout, nn.AlphaDropout, nn.FeatureAlphaDropout
X = np.random.default_rng(0).standard_normal((200, 4, 50))


@pytest.mark.parametrize("kind", KINDS)
def test_dropout_drops_its_rate_and_keeps_its_moments(kind):
    out = run(kind(0.3), X)
    kept = out.by_inputs[0] != 0
    assert kept.mean() == pytest.approx(0.7, abs=0.02)
    assert (kept == kept[:, :1]).all() == (kind in (nn.SpatialDropout, nn.FeatureAlphaDropout))
    assert (kept != kept[:1]).any()
    if issubclass(kind, nn.AlphaDropout):
        assert (out.y.mean(), out.y.var()) == pytest.approx((0, 1), abs=0.03)
    else:
        np.testing.assert_allclose(out.y, kept * X / 0.7)


def test_dropout_does_nothing_in_inference():
    model = nn.Model(nn.Input("x", (None, 4, 50)) >> nn.Block(*(k() for k in KINDS)), "float64")
    np.testing.assert_array_equal(model.predict(model.init(), X), X)


@pytest.mark.parametrize("rate", [-0.1, 1, 50, float("nan")])
def test_a_rate_outside_its_range_is_refused(rate):
    with pytest.raises(ConfigError, match="rate must be at least 0 and below 1"):
        nn.SpatialDropout(rate)
