import numpy as np
import pytest

from axonal import ConfigError, ShapeError, nn

X = np.random.default_rng(0).standard_normal((2, 4)).astype(np.float32)


def names(model):
    return [row.name for row in model.summary().rows]


def dense(weights, name, x):
    return x @ np.asarray(weights.params[name]["kernel"]) + np.asarray(weights.params[name]["bias"])


@pytest.fixture(scope="module")
def model():
    body = nn.Block(nn.Dense(4, bias_init="normal"), nn.Tanh(), name="body")
    return nn.Model(nn.Input("x", (None, 4)) >> nn.Dense(4) >> body >> nn.Dense(2))


def test_up_to_a_layer_or_block_keeps_names_and_weights(model):
    assert names(model.up_to("body/dense_0")) == ["dense_0", "body/dense_0"]
    trained, features = model.init(5), model.up_to("body")
    found = features.predict(features.init(reuse=trained), X)
    expected = np.tanh(dense(trained, "body/dense_0", dense(trained, "dense_0", X)))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    with pytest.raises(ConfigError, match="Did you mean 'body'"):
        model.up_to("bdy")


def test_up_to_a_shared_layer_asks_which_use():
    shared = nn.Dense(4)
    left, _ = nn.Input("x", (None, 4)) >> shared >> nn.ReLU() >> shared >> nn.Split(2)
    model = nn.Model(left)
    with pytest.raises(ConfigError, match=r"applied 2 time.*use="):
        model.up_to("dense_0")
    assert [len(names(model.up_to("dense_0", use=use))) for use in (0, 1, -1)] == [1, 3, 3]
    assert list(model.up_to("split_0").graph.outputs) == ["split_0.0", "split_0.1"]


def test_a_removed_name_never_returns(model):
    once = model.replace({"dense_0": nn.Dense(4), "body/dense_0": nn.Dense(4)})
    assert names(once) == ["dense_2", "body/dense_1", "body/tanh_0", "dense_1"]
    twice = once.replace({"dense_2": nn.Dense(4), "body/tanh_0": lambda x: x})
    assert names(twice) == ["dense_3", "body/dense_1", "dense_1"]
    with pytest.raises(ConfigError, match="belonged to a removed layer"):
        twice.replace({"dense_1": nn.Dense(2, name="dense_0")})
    assert names(model) == ["dense_0", "body/dense_0", "body/tanh_0", "dense_1"]


def test_a_low_rank_adapter_wraps_every_dense_layer(model):
    class Adapter(nn.Composite):
        base: nn.Dense

        def build(self, x):
            return self.base(x) + (x >> nn.Dense(1) >> nn.Dense(self.base.units, True, "zeros"))

    adapted = model.rewrite(lambda _, layer: Adapter(layer) if type(layer) is nn.Dense else None)
    trained = model.init(5)
    weights = adapted.init(reuse=trained)
    adapters = ["adapter_0", "body/adapter_0", "adapter_1"]
    new = {f"{adapter}/dense_{i}" for adapter in adapters for i in (0, 1)}
    assert weights.params.keys() - trained.params.keys() == new
    np.testing.assert_allclose(adapted.predict(weights, X), model.predict(trained, X), rtol=1e-5)


def test_replacing_a_shared_layer_keeps_the_sharing():
    shared = nn.Dense(4)
    model = nn.Model(nn.Input("x", (None, 4)) >> shared >> shared)
    for new in (nn.Dense(4, use_bias=False), lambda x: x >> nn.Dense(4, use_bias=False)):
        assert model.replace({"dense_0": new}).summary().total_params == 16


def test_surgery_keeps_the_policy_and_the_pins_that_still_apply(model):
    pinned = model.with_precision(nn.Precision.of("bfloat16").pin("body", "dense_1"))
    assert pinned.up_to("body").precision == nn.Precision.of("bfloat16").pin("body")


def test_a_mask_that_a_replaced_layer_computes_is_rebuilt():
    ids = nn.Input("ids", (None, "time"), "int32")
    x = nn.Input("x", (None, "time"), mask=ids >> nn.Lambda(lambda ids: ids > 0))
    model = nn.Model(x >> nn.Softmax()).replace({"lambda_0": nn.Lambda(lambda ids: ids == 0)})
    found = model.predict(model.init(), {"ids": [[0, 7]], "x": [[1.0, 1.0]]})
    np.testing.assert_array_equal(found, [[1, 0]])


def test_replacements_that_cannot_work_are_named(model):
    for layers, error, message in [
        ({"dense0": nn.ReLU()}, ConfigError, "Did you mean 'dense_0'"),
        ({"body": nn.ReLU()}, ConfigError, "is a block.*body/dense_0"),
        ({"dense_0": nn.ReLU}, ConfigError, "with parentheses"),
        ({"dense_0": None}, ConfigError, "lambda x: x"),
        ({"dense_0": nn.Split(2)}, ShapeError, "must give 1 node"),
        ({"dense_0": nn.Embedding(3, 3)}, ShapeError, "at layer 'dense_0'"),
    ]:
        with pytest.raises(error, match=message):
            model.replace(layers)
    table = nn.Embedding(5, 4)
    tied = nn.Model(nn.Input("ids", (None,), "int32") >> table >> nn.TiedProjection(table))
    with pytest.raises(ConfigError, match="tied to 'embedding_0'"):
        tied.replace({"embedding_0": nn.Embedding(9, 4)})


def test_a_model_is_a_layer_and_brings_its_weights(model):
    inner, trained = model.replace({"body/tanh_0": nn.ReLU()}), model.init(5)
    outer = nn.Model(nn.Input("z", (None, 4)) >> inner.as_layer("encoder") >> nn.Dense(1))
    assert names(outer) == [*(f"encoder/{name}" for name in names(inner)), "dense_0"]
    weights = outer.init(reuse=trained.under("encoder"))
    expected = dense(weights, "dense_0", inner.predict(trained, X))
    np.testing.assert_allclose(outer.predict(weights, X), expected, rtol=1e-5)


def test_uses_of_a_model_share_weights_unless_asked_not_to(model):
    a, b = nn.Input("a", (None, 4)), nn.Input("b", (None, 4))
    siamese = nn.Model(model(a) - (b >> model))
    assert set(siamese.init().params) == set(model.init().under("model_0").params)
    pair = nn.Model(model.as_layer("left")(a) - model.as_layer("right", share=False)(b))
    pair.check(model.init(1).under("left") | model.init(2).under("right"))
    assert (a >> (model >> nn.Flatten())).shape == (None, 2)


def test_an_inner_model_takes_and_gives_dicts_and_follows_masks():
    real = nn.Input("real", (None, "time"), bool)
    x, gain = nn.Input("x", (None, "time"), mask=real), nn.Input("gain", (None, 1))
    inner = nn.Model({"share": x * gain >> nn.Softmax()})
    kept = nn.Input("kept", (None, "steps"), bool)
    series = nn.Input("series", (None, "steps"), mask=kept)
    outer = nn.Model(inner({"x": series, "gain": gain})["share"])
    found = outer.predict(outer.init(), {"series": [[1, 1, 9]], "kept": [[1, 1, 0]], "gain": [[2]]})
    np.testing.assert_array_equal(found, [[0.5, 0.5, 0]])
    with pytest.raises(ConfigError, match="dict of nodes by name: x, gain"):
        inner(series)
    with pytest.raises(ShapeError, match=r"needs \(None, 1\) float as its input 'gain'"):
        inner({"x": series, "gain": series})
    with pytest.raises(ShapeError, match="does not carry that mask"):
        inner({"x": nn.Input("bare", (None, "steps")), "real": kept, "gain": gain})
    with pytest.raises(ConfigError, match="predict or apply"):
        inner({"x": X, "gain": X})
