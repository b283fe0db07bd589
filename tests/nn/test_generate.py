"""`generate` against recomputing the whole sequence for every id."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from axonal import nn
from axonal.core.errors import ConfigError, DataError, ShapeError
from axonal.nn.generation.sampling import Sampling

WORDS = 23
PROMPTS = [list(np.random.default_rng(n).integers(WORDS, size=n)) for n in (70, 1, 9)]


def embedded(length="time", masked=False):
    mask = nn.Input("mask", (None, length), bool) if masked else None
    return nn.Input("ids", (None, length), "int32", mask=mask) >> nn.Embedding(WORDS, 8, "normal")


def built(x):
    model = nn.Model(x >> nn.Dense(WORDS))
    rng = np.random.default_rng(0)
    weights = model.init()
    params = jax.tree.map(lambda a: np.float32(rng.normal(0, 0.6, a.shape)), weights.params)
    return model, weights.replace(params=params)


class Squared(nn.Layer):
    """A user's own layer, which does not say that it keeps positions apart."""

    def forward(self, scope, x):
        return x * jnp.tanh(x)


class Numbered(nn.Pointwise):
    """It claims to keep positions apart, and yet counts them."""

    def forward(self, scope, x):
        return x + jnp.arange(x.shape[1], dtype=x.dtype)[None, :, None]


def block(**options):
    return nn.TransformerBlock(4, 12, causal=True, **options)


CAUSAL = {
    "learned": lambda: embedded(masked=True) >> nn.LearnedPositions(80) >> block() >> block(),
    "rotary": lambda: embedded() >> block(rotary=True, kv_heads=2, norm="rms", gated=True),
    "recurrent": lambda: embedded() >> nn.LSTM(6, True) >> nn.GRU(5, True) >> Squared(),
    "convolved": lambda: (
        embedded()
        >> nn.Conv(6, 3, padding="causal", dilation=2)
        >> nn.BatchNorm()
        >> nn.Tanh()
        >> nn.DepthwiseConv(4, padding=((3, 0),))
        >> nn.Conv(6, 1)
    ),
}


def scores_by_recomputing(model, weights, sequences):
    """The scores at every position. The model is causal, so one pass stands for all prefixes."""
    ids = np.stack([np.pad(own, (0, 80 - len(own))) for own in sequences])
    inputs = {"ids": ids, "mask": np.ones_like(ids, bool)}
    given = {name: inputs[name] for name in inputs if name in model.graph.inputs}
    return model.predict(weights, given, plan=nn.Plan())


def assert_greedy(model, weights, prompts, written):
    sequences = [np.concatenate(pair) for pair in zip(prompts, written, strict=True)]
    scores = scores_by_recomputing(model, weights, sequences)
    for prompt, own, row in zip(prompts, written, scores, strict=True):
        assert own.tolist() == row[len(prompt) - 1 :][: len(own)].argmax(-1).tolist()


@pytest.mark.parametrize("kind", CAUSAL)
def test_greedy_ids_equal_those_of_recomputing_everything(kind, monkeypatch):
    model, weights = built(CAUSAL[kind]())
    written = nn.generate(model, weights, PROMPTS, 10)
    assert [own.shape for own in written] == [(10,)] * 3
    assert_greedy(model, weights, PROMPTS, written)

    # A random model's greedy ids soon repeat, so the scores after varied ids are compared too.
    seen = []
    monkeypatch.setattr(Sampling, "choose", lambda _, x, rng: seen.append(x) or rng.integers(WORDS))
    written = nn.generate(model, weights, PROMPTS, 10)
    sequences = [np.concatenate(pair) for pair in zip(PROMPTS, written, strict=True)]
    for row, scores in enumerate(scores_by_recomputing(model, weights, sequences)):
        np.testing.assert_allclose(seen[row::3], scores[len(PROMPTS[row]) - 1 :][:10], atol=2e-4)


@pytest.mark.slow
def test_a_shared_block_a_quantized_model_and_a_fixed_length_generate_too():
    shared = block(rotary=True)
    first = nn.GRU(8, True)(embedded(80), nn.Parameter((1, 8)))
    model, weights = built(first >> shared >> shared >> nn.Conv(8, 2, padding="causal"))
    for pair in (model, weights), nn.quantize(model, weights):
        assert_greedy(*pair, PROMPTS, nn.generate(*pair, PROMPTS, 6))


@pytest.mark.slow
@pytest.mark.parametrize("last", [nn.LSTM(6), block() >> nn.Select(-1, "time")], ids=repr)
def test_a_model_may_score_the_last_position_alone(last):
    model, weights = built(embedded() >> last)
    for prompt, own in zip(PROMPTS, nn.generate(model, weights, PROMPTS, 3), strict=True):
        for step in range(3):
            assert own[step] == model.predict(weights, [[*prompt, *own[:step]]]).argmax()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float64", "mixed_bfloat16", "bfloat16"])
def test_each_policy_generates_what_its_own_scores_favour(precision):
    model, weights = built(CAUSAL["learned"]() >> nn.GRU(8, True) >> nn.Conv(8, 2, 1, "causal"))
    model = model.with_precision(precision)
    weights = model.cast(weights)
    (own,) = nn.generate(model, weights, PROMPTS[:1], 8)
    scores = scores_by_recomputing(model, weights, [[*PROMPTS[0], *own]])[0, 69:77]
    gaps = scores.max(-1) - scores[np.arange(8), own]
    assert gaps.max() <= (0 if precision == "float64" else 0.3)


@pytest.fixture(scope="module")
def small():
    return built(embedded() >> nn.LearnedPositions(40) >> block())


def test_lengths_steps_and_settings_compile_nothing_new(small, caplog):
    nn.generate(*small, [[1, 2]], 2)
    with jax.log_compiles():
        for length in range(1, 30, 4):
            nn.generate(
                *small, [[3] * length], 11, temperature=length, top_k=length, stop=length % 9
            )
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]


def test_a_stop_ends_its_own_sequence_and_is_kept(small):
    prompts = [[1, 2], [5]]
    whole = nn.generate(*small, prompts, 12, temperature=5, seed=0)
    stop = next(int(i) for i in whole[0][1:] if i not in whole[1] and i != whole[0][0])
    first, second = nn.generate(*small, prompts, 12, temperature=5, stop=[stop], seed=0)
    assert first.tolist() == whole[0][: list(whole[0]).index(stop) + 1].tolist()
    assert second.tolist() == whole[1].tolist()


def test_draws_follow_the_seed_and_the_place_in_the_list(small):
    def drawn(prompts, seed):
        return [own.tolist() for own in nn.generate(*small, prompts, 8, temperature=9, seed=seed)]

    pair = drawn([[1], [1]], 0)
    assert pair[0] != pair[1]
    assert drawn([[1]], 0) == pair[:1] != drawn([[1]], 1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((1, None, None), [0.1, 0.4, 0.2, 0.3]),
        ((0.5, None, None), [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ((1, 2, None), [0, 4 / 7, 0, 3 / 7]),
        ((1, None, 0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
        ((1, 3, 0.75), [0, 4 / 7, 0, 3 / 7]),
        ((1e-9, None, None), [0, 1, 0, 0]),
    ],
)
def test_draws_have_the_probabilities_worked_out_by_hand(options, expected):
    sampling, rng = Sampling(*options), np.random.default_rng(0)
    drawn = [sampling.choose(np.log([0.1, 0.4, 0.2, 0.3]) + 50, rng) for _ in range(3000)]
    shares = np.bincount(drawn, minlength=4) / 3000
    np.testing.assert_allclose(shares, expected, atol=0.025)
    assert (shares > 0).tolist() == [share > 0 for share in expected]


@pytest.mark.parametrize("option", [{"top_k": 20}, {"top_p": 0.99}])
def test_a_limit_on_the_draws_asks_for_sampling(small, option):
    def drawn(**options):
        return nn.generate(*small, [[1]], 30, **options)[0].tolist()

    assert drawn(**option, seed=3) == drawn(**option, seed=3, temperature=1) != drawn()
    assert drawn(**option, temperature=0) == drawn()


def test_draws_without_a_seed_differ_between_calls(small):
    first, second = (nn.generate(*small, [[1]], 30, temperature=9)[0].tolist() for _ in range(2))
    assert first != second


def test_a_softmax_is_sampled_as_its_logits_are():
    model, weights = built(embedded())
    soft = nn.Model(model.graph.outputs[None] >> nn.Lambda(jax.nn.softmax))
    first, second = (
        nn.generate(m, weights, [[1]], 30, temperature=0.7, seed=0) for m in (model, soft)
    )
    assert first[0].tolist() == second[0].tolist()


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (nn.TransformerBlock(2, 4, name="b"), "'b/attention/attend' is not.*causal=True"),
        (nn.Bidirectional(nn.GRU(2, True), name="b"), "'b/backward' is not.*from its end"),
        (nn.Conv(2, 3, padding="same", name="b"), "'b' is not.*padding='causal'"),
        (nn.Conv(2, 3, 2, "causal", name="b"), "'b' is not.*stride of 1"),
        (nn.Softmax("time", name="b"), "'b' is not.*other positions"),
        (nn.Mean("time", name="b"), "'b' is not.*other positions"),
        (nn.GroupNorm(2, name="b"), "'b' is not.*other positions"),
        (nn.MaxPool(3, 1, "same", name="b"), "'b' is not.*other positions"),
        (nn.Lambda(lambda x: x[:, ::-1], name="b"), "'b' is not.*other positions"),
        (nn.Lambda(lambda x: x - x.mean(0), name="b"), "'b' is not"),
        (Numbered(name="b"), "'b' is not.*position's number"),
    ],
    ids=repr,
)
def test_a_graph_that_is_not_causal_is_refused_with_the_layers_name(layers, message):
    with pytest.raises(ConfigError, match=message):
        nn.generate(*built(embedded() >> layers), [[1, 2]], 2)


class Table(nn.Layer):
    def forward(self, scope, x):
        return x + 0.01 * scope.param("table", (64, 8))[None, : x.shape[1]]


def test_a_faint_table_a_long_lag_and_a_count_of_ids_are_refused_too():
    model, weights = built(embedded() >> Table(name="b"))
    with pytest.raises(ConfigError, match="'b' is not"):
        nn.generate(model.with_precision("mixed_bfloat16"), weights, [[1]], 4)
    lag = nn.Lambda(lambda x: x + jnp.pad(x, ((0, 0), (20, 0), (0, 0)))[:, :-20], name="b")
    with pytest.raises(ConfigError, match="'b' is not"):
        nn.generate(*built(embedded() >> lag), [[1] * 19], 4)
    counts = nn.Input("ids", (None, "time"), int) >> nn.Lambda(lambda i: (i == 9).cumsum(1))
    with pytest.raises(ConfigError, match=r"'lambda_0' is not.*\n.*mixed_axes"):
        nn.generate(*built(counts >> nn.Embedding(99, 2)), [[1]], 4)


@pytest.mark.slow
def test_a_model_for_packed_sequences_generates_one():
    segments = nn.Input("segments", (None, "time"), "int32", default=0)
    x = nn.LearnedPositions(80)(embedded(), segments=segments)
    model, weights = built(block()(x, segments=segments))
    assert_greedy(model, weights, PROMPTS, nn.generate(model, weights, PROMPTS, 4))


def test_a_window_and_a_summary_that_feeds_back_are_refused():
    with pytest.raises(ConfigError, match=r"'dense_0' is not.*exactly 5 positions"):
        nn.generate(*built(embedded(5) >> nn.Flatten()), [[1, 2]], 2)
    x = embedded()
    with pytest.raises(ConfigError, match=r"'b' is not.*summary"):
        nn.generate(*built(nn.GRU(4, True, name="b")(x, x >> nn.GRU(4))), [[1, 2]], 2)


@pytest.mark.parametrize(
    ("ids", "options", "error", "message"),
    [
        ([1, 2], {}, ShapeError, r"For one prompt, pass \[ids\]"),
        (["Once"], {}, DataError, "prompt 0 is text"),
        ({"input_ids": [[1]]}, {}, DataError, "list of prompts"),
        ([[1], []], {}, DataError, "prompt 1 is empty"),
        ([[1], [2, WORDS]], {}, DataError, "23 at position 1 of prompt 1.*only 0 to 22"),
        ([[1.5]], {}, DataError, "whole numbers"),
        ([[1] * 38], {"steps": 4}, ShapeError, "40 positions, too few for 4 steps"),
        ([[1]], {"steps": 0}, ConfigError, "steps must be"),
        ([[1]], {"temperature": -1}, ConfigError, "temperature must be"),
        ([[1]], {"temperature": 1, "top_p": 0}, ConfigError, "top_p must be"),
        ([[1]], {"stop": "</s>"}, ConfigError, "stop is an id below 23"),
        ([[1]], {"stop": [[1, 2]]}, ConfigError, "stop is an id below 23"),
    ],
)
def test_a_mistake_is_named(small, ids, options, error, message):
    with pytest.raises(error, match=message):
        nn.generate(*small, ids, **{"steps": 2} | options)


def test_the_last_position_of_a_table_can_be_used(small):
    assert len(nn.generate(*small, [[1] * 38], 3)[0]) == 3


def test_scores_that_are_not_finite_raise(small):
    model, weights = small
    with pytest.raises(DataError, match="not finite"):
        nn.generate(model, jax.tree.map(lambda a: a * np.nan, weights), [[1]], 2)


def test_attention_stays_within_its_trained_length_and_a_recurrence_need_not():
    block = nn.TransformerBlock(2, 8, causal=True, rotary=True)
    model, weights = built(embedded(6) >> block)
    assert len(nn.generate(model, weights, [[1, 2]], 5)[0]) == 5
    with pytest.raises(ShapeError, match="take 7 positions, but this model was trained on 6"):
        nn.generate(model, weights, [[1, 2]], 6)
    assert len(nn.generate(model, weights, [[1, 2]], 6, max_length=7)[0]) == 6
    recurrent = built(embedded(6) >> nn.GRU(4, return_sequences=True))
    assert len(nn.generate(*recurrent, [[1, 2]], 9)[0]) == 9
