import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from axonal import ConfigError, DataError, DivergenceError, PrecisionError, ShapeError, data, train

X = np.random.default_rng(0).normal(3, 1, (10, 2))
ADAM = optax.adam(0.05)


def descend(state, batch, key, lr_scale):
    gap = state["mean"] - batch.x
    mean = state["mean"] - lr_scale * state["rate"] * gap.mean(0)
    return state | {"mean": mean, "count": state["count"] + 1}, {"loss": (gap**2).sum(1)}


def measure(state, batch):
    return {"loss": ((state["mean"] - batch.x) ** 2).sum(1).mean()}


def first(dtype=np.float32):
    return {"mean": np.zeros(2, dtype), "rate": 0.5, "count": 0, "best": float("inf")}


def fit(trainer, state, epochs=1, *handlers, x=X, **options):
    dataset = data.from_arrays(x).batch(4)
    return trainer.fit(dataset, epochs, state=state, handlers=handlers, progress=False, **options)


@pytest.fixture(scope="module")
def descent():
    return train.CustomTrainer(descend, measure)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
def test_a_custom_step_matches_numpy(descent, precision, tolerance):
    if precision == "float64":
        descent = train.CustomTrainer(descend, measure, precision=precision)
    held_out = data.from_arrays(X).batch(5)
    run = fit(descent, first(precision), validation=held_out)
    mean, losses = np.zeros(2), []
    for x in (X[:4], X[4:8], X[8:]):
        losses.extend(((mean - x) ** 2).sum(1))
        mean = mean - 0.5 * (mean - x).mean(0)
    final = pytest.approx(((mean - X) ** 2).sum(1).mean(), rel=tolerance)
    np.testing.assert_allclose(run.weights["mean"], mean, tolerance)
    assert dict(run.history) == {
        "loss": [pytest.approx(np.mean(losses), rel=tolerance)],
        "val_loss": [final],
    }
    assert descent.evaluate(run.weights, held_out) == {"loss": final}
    assert (int(run.weights["count"]), run.weights["rate"].dtype) == (3, precision)


def test_handlers_steer_a_custom_step(descent, scripted):
    plateau = train.ReduceOnPlateau("score_loss", 1e-9, patience=1)
    run = fit(descent, first(), 3, plateau, scripted(1, 1, 1))
    np.testing.assert_allclose(run.weights["mean"], fit(descent, first(), 2).weights["mean"])


def test_a_replaced_state_must_keep_its_form(descent):
    def grow(event):
        weights = event.weights | {"mean": np.zeros(3, np.float32)}
        event.replace_state(event.state.replace(weights=weights))

    with pytest.raises(ShapeError, match=r"(?s)a handler changes the state.*mean"):
        fit(descent, first(), 1, train.on("step", grow, every_steps=1))


def test_eager_mode_agrees(descent):
    eager, compiled = (fit(descent, first(), mode=mode) for mode in ("eager", "compiled"))
    assert eager.history["loss"] == pytest.approx(compiled.history["loss"])


def gan(state, batch, key):
    own, shake = jax.random.split(state["key"])
    noise = jax.random.normal(key, batch.x.shape) + jax.random.uniform(shake) / 10

    def score(shift, critic):
        return (batch.x @ critic).mean() - ((noise + shift) @ critic).mean() - critic @ critic

    value, (down, up) = jax.value_and_grad(score, (0, 1))(state["shift"], state["critic"])
    new = state | {"key": own}
    for name, grad in (("shift", down), ("critic", -up)):
        update, new[f"{name} optimizer"] = ADAM.update(grad, state[f"{name} optimizer"])
        new[name] = state[name] + update
    return new, {"score": value, "gap_loss": jnp.abs(batch.x.mean() - state["shift"].mean())}


def test_two_optimizers_and_typed_keys_resume_exactly(bits, pause, tmp_path):
    zeros = jnp.zeros(2)
    state = {"shift": zeros, "critic": zeros, "key": jax.random.key(5), "none": np.ones(0, bool)}
    state |= {"shift optimizer": ADAM.init(zeros), "critic optimizer": ADAM.init(zeros)}
    trainer, handlers = train.CustomTrainer(gan), [train.EarlyStopping("gap_loss")]
    whole = fit(trainer, state, 4, *handlers, x=X[:8])
    fit(trainer, state, 4, *handlers, pause(3), x=X[:8], resume=tmp_path)
    assert bits(fit(trainer, state, 4, *handlers, x=X[:8], resume=tmp_path)) == bits(whole)
    latest = fit(trainer, state, 4, x=X[:8]).weights
    assert bits(train.checkpoint_weights(tmp_path, like=state)) == bits(latest)
    assert list(whole.history) == ["score", "gap_loss"]
    assert np.all(np.asarray(fit(trainer, state, 2, train.AverageWeights()).weights["shift"]) > 0)
    with pytest.raises(ConfigError, match="like="):
        train.checkpoint_weights(tmp_path)
    with pytest.raises(ConfigError, match="lr_scale"):
        fit(trainer, state, 1, train.ReduceOnPlateau("gap_loss"))


@pytest.mark.parametrize(
    ("step", "error", "words"),
    [
        (lambda s, b, k: (s | {"count": s["count"] + 0.5}, {}), PrecisionError, "count +int32 +f"),
        (lambda s, b, k: (s | {"mean": b.x}, {}), ShapeError, r"mean +\(2,\) +\(4, 2\)"),
        (lambda s, b, k: s, ConfigError, r"\(state, logs\)"),
        (lambda s, b, k: (s, b.x.sum()), ConfigError, "flat dict"),
        (lambda s, b, k: (s, {"loss": float(b.x.sum())}), ConfigError, "traced array"),
        (lambda s, b: (s, {}), ConfigError, r"step\(state, batch, key\)"),
    ],
)
def test_a_faulty_step_is_explained(step, error, words):
    with pytest.raises(error, match=words):
        fit(train.CustomTrainer(step), first())


def test_the_state_and_the_data_are_checked(descent):
    with pytest.raises(PrecisionError, match=r"mean +float32 +float64"):
        fit(descent, first(np.float64))
    with pytest.raises(ConfigError, match="'name' is a str"):
        fit(descent, first() | {"name": "mine"})
    with pytest.raises(DataError, match="'count'"):
        fit(descent, first() | {"count": 2**40})
    with pytest.raises(DataError, match="nan at row 9"):
        fit(descent, first(), x=np.vstack([X[:9], [0, np.nan]]))
    with pytest.raises(ConfigError, match="measure="):
        fit(train.CustomTrainer(descend), first(), validation=data.from_arrays(X).batch(5))


def test_divergence_gives_the_last_good_state(descent):
    with pytest.raises(DivergenceError, match="the log 'loss'") as error:
        fit(descent, first() | {"rate": 1e6}, 9)
    assert error.value.step == error.value.state.weights["count"] == 4
    assert np.isfinite(error.value.state.weights["mean"]).all()
