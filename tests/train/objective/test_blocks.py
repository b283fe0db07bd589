"""A loss in blocks of positions equals the loss on all logits, and never holds them."""

import jax
import numpy as np
import optax
import pytest

from axonal import data, nn, train
from axonal.train.objective import blocks

CLASSES, METRICS = 11, ["accuracy", "perplexity", "top_3_accuracy"]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "FEWEST_CLASSES", 2)
    monkeypatch.setitem(blocks.BLOCK_VALUES, jax.default_backend(), 6 * CLASSES)


def sequences():
    random, table = np.random.default_rng(0), nn.Embedding(CLASSES, 4)
    ids = nn.Input("ids", (None, "time"), "int32", mask=nn.Input("mask", (None, "time"), bool))
    x = {"ids": random.integers(0, CLASSES, (5, 17)), "mask": random.random((5, 17)) < 0.8}
    y = np.where(random.random((5, 17)) < 0.2, -100, random.integers(0, CLASSES, (5, 17)))
    dataset = data.from_arrays(x, y, random.random((5, 17))).batch(3)
    return ids >> table >> nn.Tanh() >> nn.TiedProjection(table), dataset


def rows():
    random = np.random.default_rng(0)
    arrays = random.normal(size=(50, 3)), random.integers(0, CLASSES, 50), random.random(50)
    graph = nn.Input("x", (None, 3)) >> nn.Dense(4) >> nn.Dense(CLASSES)
    return graph, data.from_arrays(*arrays).batch(29)


@pytest.mark.parametrize(
    ("problem", "plan"), [(sequences, {}), (sequences, {"tile": 2, "remat": True}), (rows, {})]
)
@pytest.mark.slow
def test_training_and_evaluation_equal_the_reference(problem, plan):
    graph, dataset = problem()
    loss, model = train.CrossEntropy(-100, label_smoothing=0.1), nn.Model(graph, "float64")
    runs = []
    for own in (nn.Plan(), nn.Plan(fast="*", **plan)):
        trainer = train.Trainer(model, loss, optax.sgd(1.0), METRICS, class_weight={1: 3}, plan=own)
        run = trainer.fit(dataset, 2, validation=dataset, progress=False)
        runs.append((run.weights, dict(run.history)))
    assert "kernel blockwise_loss" in trainer.trace(batch=next(iter(dataset)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-10, 1e-12), *runs)


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_no_array_of_the_compiled_step_has_all_the_logits(policy):
    model = nn.Model(nn.Input("x", (None, 40, 2)) >> nn.Dense(2) >> nn.Dense(CLASSES), policy)
    trainer = train.Trainer(model, "cross_entropy", metrics=METRICS)
    program = trainer.trace("stablehlo", batch_size=3)
    assert f"3x2x{CLASSES}x" in program
    assert f"40x{CLASSES}x" not in program
    assert f"120x{CLASSES}x" not in program
    assert trainer.audit(batch_size=3).ok


@pytest.mark.parametrize("width", [4, 6000], ids=["small", "read as stored"])
@pytest.mark.parametrize("tied", [True, False])
def test_the_last_layer_may_be_in_int8(tied, width):
    table = nn.Embedding(CLASSES, width, name="table")
    x = nn.Input("ids", (None, 17), "int32") >> table >> nn.LayerNorm(name="norm")
    model = nn.Model(x >> (nn.TiedProjection(table) if tied else nn.Dense(CLASSES)))
    small, weights = nn.quantize(model, model.init(), "*")
    batch, steps = tuple(np.random.default_rng(0).integers(CLASSES, size=(2, 3, 17))), []
    for plan in nn.Plan(), nn.Plan(fast="*"):
        trainer = train.Trainer(small, "cross_entropy", optax.sgd(1.0), plan=plan)
        steps.append(trainer.step(trainer.init(weights=weights), batch)[0].weights.params)
    assert "kernel blockwise_loss" in trainer.trace(batch=batch)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, 1e-5), *steps)


def test_in_bfloat16_blocks_and_whole_logits_score_alike():
    x = nn.Input("x", (None, 6, 6000)) >> nn.LayerNorm() >> nn.Dense(CLASSES, name="head")
    model = nn.Model(x, "bfloat16")
    weights, trainer = model.init(), train.Trainer(model, "cross_entropy")
    weights.params["head"]["bias"] -= 60  # As in GPT-2. bfloat16 has steps of 0.25 there.
    rows = data.from_arrays(*trainer.sample_batch(4))
    whole, in_blocks = (trainer.evaluate(weights, rows.batch(size))["loss"] for size in (1, 4))
    assert in_blocks == pytest.approx(whole, abs=1e-5)
    assert len(np.unique(model.predict(weights, rows))) > 0.9 * 4 * 6 * CLASSES


def test_a_score_that_may_join_positions_gets_all_the_logits():
    class Own(train.CrossEntropy):
        pass

    model = nn.Model(nn.Input("x", (None, 40, 2)) >> nn.Dense(CLASSES))
    for loss, metrics in [(Own(), []), ("cross_entropy", ["roc_auc"])]:
        assert "blockwise_loss" not in train.Trainer(model, loss, metrics=metrics).trace()


@pytest.mark.parametrize("weight", [1e-7, 1e6])
def test_float16_gradients_have_the_loss_scale(weight):
    model = nn.Model(nn.Input("x", (None, 40, 2)) >> nn.Dense(CLASSES), "mixed_float16")
    steps = []
    for plan in (nn.Plan(), nn.Plan(fast="*")):
        trainer = train.Trainer(model, "cross_entropy", optax.sgd(1 / weight), plan=plan)
        state, (x, y, _) = trainer.init(), trainer.sample_batch(3)
        state = state.replace(loss_scale=state.loss_scale.replace(scale=np.float32(1 / weight)))
        steps.append(trainer.step(state, (x, y, np.full(3, weight)))[0].weights.params["dense_0"])
    assert np.abs(steps[0]["bias"]).max() > 0.02
    np.testing.assert_allclose(steps[1]["bias"], steps[0]["bias"], atol=1e-3)
