import jax
import numpy as np
import pytest

from axonal import nn, train
from axonal.core.errors import ConfigError

X = np.random.default_rng(0).standard_normal((3, 5, 8))


def transformer(precision="float32"):
    model = nn.Model(nn.Input("x", (None, "time", 8)) >> nn.TransformerBlock(2, 6, name="h0"))
    model = model.with_precision(precision)
    return model, model.init()


def tuned(weights):
    """As if `up` had trained."""
    rng, params = np.random.default_rng(1), dict(weights.params)
    for name in (name for name in params if name.endswith("/lora/up")):
        params[name] = {"kernel": np.float32(rng.standard_normal(params[name]["kernel"].shape))}
    return weights.replace(params=params)


def test_adapters_are_named_after_their_layers_and_start_without_effect():
    base, start = transformer()
    model, weights = nn.add_lora(base, start, ["*/query", "h0/mlp_in"], rank=2)
    added = {name: own["kernel"].shape for name, own in weights.params.items() if "lora" in name}
    assert added == {
        "h0/attention/query/lora/down": (8, 2),
        "h0/attention/query/lora/up": (2, 8),
        "h0/mlp_in/lora/down": (8, 2),
        "h0/mlp_in/lora/up": (2, 6),
    }
    np.testing.assert_allclose(model.predict(weights, X), base.predict(start, X), atol=1e-6)


def test_an_adapter_and_its_merge_compute_the_low_rank_sum(tmp_path):
    dense = nn.Dense(8, name="d")
    base = nn.Model(nn.Input("x", (None, 5, 8)) >> dense >> dense)
    model, weights = nn.add_lora(base, base.init(), "d", rank=2, alpha=6)
    nn.save(tmp_path / "m", model, tuned(weights))
    model, weights = nn.load(tmp_path / "m")
    d, down, up = (
        np.float64(weights.params[n]["kernel"]) for n in ("d", "d/lora/down", "d/lora/up")
    )
    whole = d + 3 * down @ up
    np.testing.assert_allclose(model.predict(weights, X), X @ whole @ whole, atol=1e-3)

    merged, plain = nn.merge_lora(model, weights)
    assert [merged.graph.name(call) for call in merged.graph.calls] == ["d", "d"]
    np.testing.assert_allclose(plain.params["d"]["kernel"], whole, atol=1e-6)
    base.check(plain)
    assert "d/lora/up" in nn.add_lora(merged, plain, "d")[1].params


def test_adapters_are_float32_beside_a_base_in_bfloat16(tmp_path):
    model, weights = nn.add_lora(*transformer("bfloat16"), "h0/attention")
    nn.save(tmp_path / "m", model, weights)
    model, weights = nn.load(tmp_path / "m")
    dtypes = {
        ("lora" in n, a.dtype.name) for n, own in weights.params.items() for a in own.values()
    }
    assert dtypes == {(True, "float32"), (False, "bfloat16")}
    merged, plain = nn.merge_lora(model, tuned(weights))
    assert merged.precision == nn.Precision.of("bfloat16")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(plain)} == {"bfloat16"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": "*/qeury"}, "unknown layer"),
        ({"layers": ["*/query", "*_norm"]}, r"layers='\*_norm' names none"),
        ({"layers": []}, "names none"),
        ({"layers": "h0", "rank": 0}, "rank must be"),
        ({"layers": "h0", "alpha": 0}, "alpha must be"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(ConfigError, match=message):
        nn.add_lora(*transformer(), **options)


def test_what_cannot_be_merged_or_added_twice_is_refused():
    with pytest.raises(ConfigError, match="has no adapters"):
        nn.merge_lora(*transformer())
    model, weights = nn.add_lora(*transformer(), "*/query")
    with pytest.raises(ConfigError, match="adapters on h0/attention/query already"):
        nn.add_lora(model, weights, "h0")
    changed = model.rewrite(lambda name, _: (lambda x: x) if name.endswith("scale") else None)
    with pytest.raises(ConfigError, match="changed after add_lora"):
        nn.merge_lora(changed, changed.init())


@pytest.mark.parametrize("layers", [["a", "b"], None])
def test_an_adapter_merges_into_an_int8_layer_as_floats(layers):
    rng = np.random.default_rng(0)
    base = nn.Model(nn.Input("x", (None, 4)) >> nn.Dense(3, name="a") >> nn.Dense(2, name="b"))
    model, weights = nn.add_lora(base, base.init(), "a", rank=2)
    weights = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, np.float32), weights)
    small, packed = nn.quantize(model, weights, layers)
    merged, sums = nn.merge_lora(small, packed)
    x = rng.standard_normal((5, 4))
    np.testing.assert_allclose(merged.predict(sums, x), small.predict(packed, x), atol=1e-4)
    assert (sums.params["a"]["kernel"].dtype, sums.state["b"]["kernel"].dtype) == (
        "float32",
        "int8",
    )


@pytest.mark.parametrize(("size", "dtype"), [(1e-3, "float32"), (1.0, "bfloat16")])
def test_a_merge_keeps_a_change_that_bfloat16_would_round_away(size, dtype):
    base = nn.Model(nn.Input("x", (None, 8)) >> nn.Dense(8, name="d"), "bfloat16")
    start = base.init()
    model, weights = nn.add_lora(base, start, "d", rank=2, alpha=2 * size)
    weights = tuned(weights)
    down, up = (np.float64(weights.params[f"d/lora/{end}"]["kernel"]) for end in ("down", "up"))
    kernel = nn.merge_lora(model, weights)[1].params["d"]["kernel"]
    change = np.float64(kernel) - np.float64(start.params["d"]["kernel"])
    assert kernel.dtype == dtype
    assert np.linalg.norm(change - size * down @ up) < 0.05 * np.linalg.norm(size * down @ up)


def test_a_trainer_must_say_whether_the_base_trains():
    model, weights = nn.add_lora(*transformer(), "*/query")
    with pytest.raises(ConfigError, match="the whole base would train"):
        train.Trainer(model, "mse").init(weights=weights)
    for meant in ({"trainable": "*"}, {"trainable": "*/lora"}, {"frozen": "*/bias"}):
        assert train.Trainer(model, "mse", **meant).init(weights=weights).step == 0


def test_quantizing_leaves_adapters_to_train():
    base = nn.Model(nn.Input("x", (None, 4)) >> nn.Dense(3, name="a"))
    quantized = nn.quantize(*nn.add_lora(base, base.init(), "a", rank=2))
    assert list(quantized.layers) == ["a"]
    assert set(quantized[1].params) == {"a", "a/lora/down", "a/lora/up"}
