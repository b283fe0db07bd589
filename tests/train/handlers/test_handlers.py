import csv
import gc
import json
import signal
import time
import weakref

import jax
import numpy as np
import optax
import pytest

from axonal import ConfigError, PrecisionError, ShapeError, data, nn, train
from axonal.train.trainer import runner_of


def test_events_come_in_order_with_their_position(fit):
    seen = []

    def watch(name, **options):
        return train.on(name, lambda e: seen.append((name, e.epoch, e.step)), **options)

    names = "close", "run_end", "interrupt", "epoch_end", "epoch_start", "run_start"
    fit(2, *map(watch, names), watch("step", every_steps=4))
    assert seen == [
        ("run_start", 0, 0),
        *[("epoch_start", 0, 0), ("step", 0, 4), ("epoch_end", 1, 5)],
        *[("epoch_start", 1, 5), ("step", 1, 8), ("epoch_end", 2, 10)],
        *[("run_end", 2, 10), ("close", 2, 10)],
    ]


def test_handlers_that_only_watch_leave_the_result_bit_identical(fit, bits, tmp_path):
    states = []
    watched = fit(
        3,
        train.on("step", lambda event: states.append(event.state), every_steps=3),
        train.on("step", lambda event: event.history, every_seconds=1e-6),
        train.CSVLog(tmp_path / "log.csv", every_steps=2),
        train.Checkpoint(tmp_path / "run", every_steps=7),
    )
    assert bits(watched) == bits(fit(3))
    assert [int(state.step) for state in states] == [3, 6, 9, 12, 15]


def test_a_handler_can_cut_an_epoch_short(fit):
    run = fit(2, train.on("step", train.Event.stop_epoch, every_steps=3), train.Event.stop_epoch)
    assert (int(run.state.step), len(run.history["loss"])) == (6, 2)


def test_a_replaced_state_is_used_and_validated(fit, trainer, bits):
    def freeze(event):
        event.replace_state(event.state.replace(lr_scale=np.float32(0)))

    def halve(event):
        state = event.state
        weights = jax.tree.map(lambda x: np.asarray(x, np.float16), state.weights)
        event.replace_state(state.replace(weights=weights))

    run = fit(1, train.on("run_start", freeze))
    assert bits(run.weights.params) == bits(trainer.init().weights.params)
    with pytest.raises(PrecisionError):
        fit(1, halve)


class Misspelt(train.Handler):
    def on_epoch_ends(self, event): ...


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: train.EarlyStopping("val_los"), "Did you mean 'val_loss'"),
        (lambda: train.ReduceOnPlateau("val_mea"), "Did you mean 'val_mae'"),
        (lambda: train.EarlyStopping(every_steps=2), r"Validate\(every_steps=2\)"),
        (lambda: train.EarlyStopping(mode="lowest"), "unknown mode"),
        (lambda: train.EarlyStopping, "Handler object"),
        (lambda: train.ReduceOnPlateau(factor=2), "factor must be"),
        (lambda: train.TimeLimit(0), "seconds must be"),
        (lambda: train.LivePlot("los"), "Did you mean 'loss'"),
        (lambda: train.on("epoch_ended", print), "Did you mean 'epoch_end'"),
        (lambda: train.on("step", print), "needs every_steps"),
        (lambda: train.on("epoch_end", print, every_steps=2), "only to the step"),
        (lambda: train.on("epoch_end", print, adds="loss"), "name is taken"),
        (lambda: train.Checkpoint("gs://bucket/run"), "local or mounted"),
        (Misspelt, "Did you mean 'on_epoch_end'"),
    ],
)
def test_mistakes_raise_before_the_first_step(fit, make, words):
    started = []
    with pytest.raises(ConfigError, match=words):
        fit(1, train.on("epoch_start", started.append), make())
    assert not started


def test_missing_or_misshapen_validation_data_raises_before_the_first_step(fit):
    started = []
    start = train.on("epoch_start", started.append)
    for handler in (train.EarlyStopping(), train.Validate(2)):
        with pytest.raises(ConfigError, match="needs validation data"):
            fit(1, start, handler, validation=None)
    with pytest.raises(ShapeError, match="validation data"):
        fit(1, start, validation=data.from_arrays(np.ones((4, 2)), np.ones(4)).batch(4))
    assert not started


def test_an_event_cannot_be_used_later_or_log_undeclared_names(fit):
    events = []
    fit(1, events.append)
    with pytest.raises(ConfigError, match="event is over"):
        events[0].stop_run()
    with pytest.raises(ConfigError, match=r"adds=\['extra'\]"):
        fit(1, lambda event: event.log(extra=1))


@pytest.mark.parametrize(("patience", "epochs"), [(10, 4), (1, 3)])
def test_early_stopping_ends_with_the_best_weights_and_statistics(
    fit, bits, scripted, patience, epochs
):
    stopping = train.EarlyStopping("score_loss", patience)
    for _ in range(2):  # It keeps nothing between runs.
        run = fit(4, stopping, scripted(5, 3, 4, 4))
        assert run.history["score_loss"] == [5, 3, 4, 4][:epochs]
        assert bits(run.weights) == bits(fit(2).weights)


def test_the_direction_and_margin_of_a_monitor(fit, scripted):
    stopping = train.EarlyStopping("score_loss", 2, mode="max", min_delta=0.5)
    assert len(fit(6, stopping, scripted(np.nan, 1, 2, 2.4, 2.3, 9)).history["loss"]) == 5
    opaque = train.on("epoch_end", print, adds="thing")
    with pytest.raises(ConfigError, match="mode='min' or mode='max'"):
        fit(1, opaque, train.EarlyStopping("thing"))


def test_a_plateau_reduces_the_updates_without_a_recompile(fit, trainer, scripted):
    plain, loops = fit(7), dict(runner_of(trainer).training._compiled)
    plateau = train.ReduceOnPlateau("score_loss", 0.5, 1, min_scale=0.2, cooldown=1)
    run = fit(7, plateau, scripted(*[1] * 7))
    assert run.history["lr_scale"] == pytest.approx([1, 1, 0.5, 0.5, 0.25, 0.25, 0.2])
    assert run.history["loss"][:2] == plain.history["loss"][:2]
    assert run.history["loss"][2] != plain.history["loss"][2]
    assert runner_of(trainer).training._compiled == loops


def test_a_time_limit_ends_the_call_but_not_the_run(fit, tmp_path):
    slow = train.on("step", lambda event: time.sleep(0.02), every_steps=1)
    assert int(fit(2, slow, train.TimeLimit(0.01), resume=tmp_path).state.step) == 1
    assert int(fit(2, train.TimeLimit(3600), resume=tmp_path).state.step) == 10


def test_validation_within_an_epoch_reaches_handlers_and_history(fit, trainer, examples):
    seen = []
    watch = train.on("step", lambda e: seen.append((e.logs["val_mae"], e.weights)), every_steps=4)
    by_step = fit(2, watch, train.Validate(2)).history.by_step
    assert by_step["step"] == [2, 4, 6, 8, 10]
    logged, weights = seen[1]
    assert by_step["val_mae"][3] == logged == trainer.evaluate(weights, examples.batch(4))["mae"]


@pytest.mark.parametrize(
    ("decay", "shares"), [(None, [0, 1 / 3, 1 / 3, 1 / 3]), (0.5, [0, 0.25, 0.25, 0.5])]
)
def test_the_average_of_the_weights(fit, decay, shares):
    seen = []
    run = fit(4, train.AverageWeights(decay, skip_epochs=1), lambda e: seen.append(e.weights))
    for ours, *samples in zip(*map(jax.tree.leaves, (run.weights, *seen)), strict=True):
        expected = np.average(np.array(samples, np.float64), 0, shares)
        np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("raised_by", ["signal", "handler"])
def test_after_ctrl_c_the_run_so_far_is_at_hand(fit, bits, raised_by):
    def press(event):
        if raised_by == "handler":
            raise KeyboardInterrupt
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt) as interrupt:
        fit(3, train.on("step", press, every_steps=7))
    run = train.interrupted_run()
    assert bits(run) == bits(interrupt.value.run)
    assert (int(run.state.step), len(run.history["loss"])) == (7, 1)
    continued = fit(3, state=run.state)
    assert bits(continued.state) == bits(fit(3).state)
    assert list(continued.history.epochs) == [2, 3]


def test_a_finished_run_is_not_kept_alive(fit):
    kept = weakref.ref(fit(1).weights.params["dense_0"]["kernel"])
    gc.collect()
    assert kept() is None
    with pytest.raises(ConfigError, match="no run behind"):
        train.interrupted_run()


def fail(event):
    raise RuntimeError


def test_logs_stay_right_across_a_resume(fit, tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    def logs(name):
        return (
            train.CSVLog(tmp_path / name / "log.csv", every_steps=3),
            train.JSONLog(tmp_path / name / "log.jsonl", every_steps=3),
            train.TensorBoard(tmp_path / name / "board", every_steps=3),
        )

    history = fit(3, *logs("whole")).history
    saver = train.Checkpoint(tmp_path / "run", every_steps=7)
    with pytest.raises(RuntimeError):
        fit(3, *logs("parts"), saver, train.on("step", fail, every_steps=13))
    fit(3, *logs("parts"), resume=tmp_path / "run")

    for name in ("log.csv", "log.jsonl"):
        assert (tmp_path / "parts" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    rows = list(csv.DictReader((tmp_path / "parts/log.csv").read_text().splitlines()))
    lines = [json.loads(line) for line in (tmp_path / "parts/log.jsonl").read_text().splitlines()]
    for table in (rows, lines):
        assert [int(row["step"]) for row in table] == [3, 5, 6, 9, 10, 12, 15, 15]
        assert [float(r["val_mae"]) for r in table if r["event"] == "epoch"] == history["val_mae"]
    board = EventAccumulator(str(tmp_path / "parts/board")).Reload()
    assert [point.step for point in board.Tensors("step/loss")] == [3, 6, 9, 12, 15]
    values = [point.tensor_proto.float_val[0] for point in board.Tensors("epoch/val_loss")]
    assert values == pytest.approx(history["val_loss"])


def test_a_log_keeps_an_earlier_file_and_grows_with_a_continued_run(fit, tmp_path):
    (path := tmp_path / "log.csv").write_text("precious")
    fit(2, train.CSVLog(path), state=fit(1, train.CSVLog(path)).state)
    assert (tmp_path / "log.1.csv").read_text() == "precious"
    assert [line.split(",")[1] for line in path.read_text().splitlines()] == ["epoch", "1", "2"]


def test_names_stay_text_and_json_stays_strict(fit, tmp_path):
    name = '=HYPERLINK("a,b")'
    odd = train.on("epoch_end", lambda event: event.log(**{name: np.inf}), adds=name)
    fit(1, odd, train.CSVLog(tmp_path / "a.csv"), train.JSONLog(tmp_path / "a.jsonl"))
    assert next(csv.reader((tmp_path / "a.csv").read_text().splitlines()))[-1] == f"'{name}"
    assert json.loads((tmp_path / "a.jsonl").read_text())[name] is None


def test_the_history_as_a_frame_and_as_plots(fit, tmp_path):
    history = fit(3, train.LivePlot("mae", path=tmp_path / "live.png")).history
    assert history.to_dataframe().loc[3, "val_mae"] == history["val_mae"][2]
    loss, mae = history.plot(path=tmp_path / "history.svg").axes
    assert [loss.get_title("left"), mae.get_title("left")] == ["loss", "mae"]
    assert [list(line.get_ydata()) for line in mae.lines] == [history["mae"], history["val_mae"]]
    assert (tmp_path / "live.png").read_bytes().startswith(b"\x89PNG")


def test_the_rate_finder_follows_gradient_descent_until_it_blows_up():
    # The loss is (w - 1)^2, so a step multiplies w - 1 by 1 - 2 * rate, and rates above 1 diverge.
    graph = nn.Input("x", (None, 1)) >> nn.Dense(1, use_bias=False, kernel_init="zeros")
    trainer = train.Trainer(nn.Model(graph), "mse", optax.sgd(0.3))
    dataset = data.from_arrays(np.ones((6, 1)), np.ones(6)).batch(2)
    sweep = train.find_learning_rate(trainer, dataset, optax.sgd, low=1e-3, high=1e4, steps=20)
    gaps = np.cumprod([1, *(1 - 2 * np.array(sweep.rates[:-1]))])
    assert sweep.losses == pytest.approx(gaps**2, rel=1e-2)
    assert len(sweep.rates) < 20
    assert 0.05 < sweep.suggestion < 1
    with pytest.raises(ConfigError, match="function of the rate"):
        train.find_learning_rate(trainer, dataset)
