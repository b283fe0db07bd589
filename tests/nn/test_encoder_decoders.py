"""`generate` with an encoder, and with biases on attention, against the whole graph."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from axonal import nn
from axonal.core.errors import ConfigError

IDS = 7


def ids_input(name, axis, *, masked=True):
    mask = nn.Input(f"{name}_mask", (None, axis), bool, default=True) if masked else None
    return nn.Input(name, (None, axis), "int32", mask=mask)


def embedded(ids):
    return ids >> nn.Embedding(IDS, 8)


def alibi(x):
    steps = jnp.arange(x.shape[1])
    return (steps[None] - steps[:, None]) * jnp.array([0.5, 2.0])[None, :, None, None]


def band(x):
    steps = jnp.arange(x.shape[1])
    return jnp.broadcast_to((steps[:, None] - steps[None]) % 2 == 0, (len(x), *steps.shape * 2))


def transformer(source, target):
    context = embedded(source) >> nn.LearnedPositions(9) >> nn.TransformerBlock(2, 8)
    return nn.TransformerBlock(2, 8, causal=True, rotary=True)(embedded(target), context)


def recurrent(source, target):
    state = embedded(source) >> nn.GRU(8)
    return nn.GRU(8)(embedded(target), state)


def speech(_, target):
    frames = nn.Input("source", (None, "frames", 2)) >> nn.Conv(8, 2)
    x = embedded(target) >> nn.LSTM(8, return_sequences=True)
    return x + nn.MultiHeadAttention(2)(x, frames)


def lively(output):
    """A model whose weights are large enough that its choices vary."""
    model, rng = nn.Model(output >> nn.Dense(IDS)), np.random.default_rng(0)
    return model, jax.tree.map(lambda w: np.float32(rng.normal(0, 0.7, w.shape)), model.init())


def logprobs_of(model, weights, inputs, start, written):
    """Each new id's, with the whole graph run anew for it, and whether each was the likeliest."""
    rows = []
    for step in range(len(written)):
        target = {"target": [[*start, *written]], "target_mask": [np.arange(6) < len(start) + step]}
        logits = model.predict(weights, inputs | target).reshape(-1, IDS)
        rows.append(jax.nn.log_softmax(logits[: len(start) + step][-1]))
    return np.array(rows)[range(len(written)), written], np.argmax(rows, 1).tolist()


@pytest.mark.parametrize("build", [transformer, recurrent, speech])
def test_an_encoder_decoder_writes_what_its_whole_graph_would(build):
    model, weights = lively(build(ids_input("source", "s"), ids_input("target", "t")))
    sources = [np.int32(ids) for ids in ([1, 2, 3, 4, 5], [6, 2], [3, 3, 1, 0, 4])]
    sources = [np.float32(np.c_[ids, -ids]) for ids in sources] if build is speech else sources
    written = nn.generate(model, weights, sources, 4, start=[0, 5], logprobs=True)
    for source, (ids, logprobs) in zip(sources, written, strict=True):
        expected, likeliest = logprobs_of(model, weights, {"source": source[None]}, [0, 5], ids)
        assert ids.tolist() == likeliest
        np.testing.assert_allclose(logprobs, expected, atol=1e-4)


def test_the_encoder_runs_once_and_fixed_lengths_need_no_names():
    runs = []

    def counted(x):
        jax.debug.callback(lambda: runs.append(1))
        return x

    source, target = (nn.Input(name, (None, 4), "int32") for name in ("source", "target"))
    context = embedded(source) >> nn.Lambda(counted)
    model, weights = lively(nn.TransformerBlock(2, 8, causal=True)(embedded(target), context))
    with pytest.raises(ConfigError, match="Pass the id that 'target' begins with"):
        nn.generate(model, weights, [[1, 2, 3, 4]], 3)
    (ids,) = nn.generate(model, weights, [[1, 2, 3, 4]], 4, start=0)
    jax.effects_barrier()
    assert len(runs) == 1
    inputs = {"source": [[1, 2, 3, 4]], "target": [[0, *ids[:3]]]}
    assert model.predict(weights, inputs)[0].argmax(-1).tolist() == ids.tolist()


@pytest.mark.parametrize(
    "pairs",
    [
        lambda x: {"bias": x >> nn.RelativePositionBias(2, 8, 6, causal=True)},
        lambda x: {"bias": (x >> nn.Lambda(alibi)) * 0.5, "mask": x >> nn.Lambda(band)},
    ],
)
def test_attention_with_a_bias_goes_on_from_its_cache(pairs):
    x = embedded(ids_input("target", "t", masked=False))
    model, weights = lively(nn.TransformerBlock(2, 8, causal=True)(x, **pairs(x)))
    prompts = [[1, 2], np.arange(70) % IDS]
    for prompt, (ids, logprobs) in zip(
        prompts, nn.generate(model, weights, prompts, 5, logprobs=True), strict=True
    ):
        logits = model.predict(weights, [[*prompt, *ids]])[0, len(prompt) - 1 : -1]
        np.testing.assert_allclose(logprobs, jax.nn.log_softmax(logits).max(1), atol=1e-4)


@pytest.mark.parametrize("bias", [lambda x: alibi(x) / x.shape[1], lambda x: (x @ x.mT)[:, None]])
def test_a_bias_that_reads_the_values_or_the_length_is_refused(bias):
    x = embedded(ids_input("target", "t", masked=False))
    model, weights = lively(nn.TransformerBlock(2, 8, causal=True)(x, bias=x >> nn.Lambda(bias)))
    with pytest.raises(ConfigError, match=r"'lambda_0' is not: .* values or on its length"):
        nn.generate(model, weights, [[1]], 2)


def test_attention_that_pools_all_positions_is_refused():
    x = embedded(ids_input("target", "t", masked=False))
    query = nn.Input("source", (None, 1, 8))
    model, weights = lively(nn.Attention(2, name="pool")(query, x, x) >> nn.Flatten())
    with pytest.raises(ConfigError, match="'pool' is not"):
        nn.generate(model, weights, [np.ones((1, 8))], 2, start=0)


def test_enough_beams_find_the_likeliest_of_all_sequences():
    model, weights = lively(embedded(ids_input("target", "t")) >> nn.GRU(8, return_sequences=True))
    every = np.array(list(itertools.product(range(IDS), repeat=3)))
    for first in range(4):
        logits = model.predict(weights, np.c_[np.full(len(every), first), every[:, :2]])
        totals = np.take_along_axis(jax.nn.log_softmax(logits), every[..., None], 2).sum((1, 2))
        ((ids, logprobs),) = nn.generate(model, weights, [[first]], 3, beams=IDS**2, logprobs=True)
        assert ids.tolist() == every[totals.argmax()].tolist()
        assert logprobs.sum() == pytest.approx(float(totals.max()), abs=1e-4)
