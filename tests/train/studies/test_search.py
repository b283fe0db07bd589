"""A member of a study is the run that `fit` gives, however the study trains it."""

import signal

import jax
import numpy as np
import optax
import pytest

from axonal import AxonalWarning, CheckpointError, ConfigError, DivergenceError, data, nn, train
from axonal.core.hardware import memory
from axonal.nn.saving import container
from axonal.train.devices.placement import Placement
from axonal.train.studies import epochs, groups, trial
from axonal.train.trainer import program_of

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(3, 2, (50, 3))
Y = X @ [1.0, -2.0, 0.5] + RANDOM.normal(size=50)
FOLDS = data.from_arrays(X, Y).folds(3)
QUIET = {"batch_size": 8, "progress": False}
AS_FIT = QUIET | {"stop_on": "validation"}


def linear(rate, optimizer=optax.sgd):
    graph = nn.Input("x", (None, 3)) >> nn.Standardize() >> nn.Dense(1)
    return train.Trainer(nn.Model(graph), "mse", optimizer(rate), ["r2"])


def assert_as_fit(study, make, folds, count, handlers=()):
    for member in study.members:
        training, validation = folds[member.fold]
        run = make(**member.params).fit(
            training.shuffle(member.seed).batch(8),
            count or len(member.run.history.epochs),
            validation=validation.batch(8),
            seed=member.seed,
            handlers=handlers,
            progress=False,
        )
        assert list(member.run.history) == list(run.history)
        assert member.run.history.kept_epoch == run.history.kept_epoch
        assert int(member.run.state.step) == int(run.state.step)
        both = [(dict(each.history), each.weights) for each in (member.run, run)]
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4), *both)


@pytest.fixture(params=["cpu", "accelerator"])
def widths(request, monkeypatch):
    """Runs a test on cores, and under `vmap` as on an accelerator. Gives the groups' widths."""
    if request.param == "accelerator":
        monkeypatch.setattr(Placement, "runs_ahead", True)
    found, compile = [], epochs.EpochLoop.compile
    monkeypatch.setattr(epochs.EpochLoop, "compile", lambda *a: found.append(a[-1]) or compile(*a))
    yield found
    assert (max(found) > 1) == program_of(linear(0)).placement.runs_ahead


@pytest.mark.slow
def test_members_stop_and_diverge_each_on_its_own(widths):
    rates = {"rate": [0.3, 1e9, 0.02]}
    study = train.search(linear, rates, FOLDS, epochs=12, seeds=[0, 5], patience=2, **AS_FIT)
    order = [(m.params["rate"], m.fold, m.seed) for m in study.members]
    assert order == [(r, f, s) for r in rates["rate"] for f in range(3) for s in (0, 5)]
    assert len(widths) == 1
    for member in study.members[6:12]:
        assert member.run is None
        assert isinstance(member.error, DivergenceError)
        assert "diverged at step" in str(member.error)
        assert member.error.state is None
    assert "0 of 6, 6 diverged" in str(study).replace("\n", " ")
    assert study.to_dataframe()["rate"].tolist()[-1] == 1e9
    del study.members[6:12]
    assert len({len(member.run.history.epochs) for member in study.members}) > 2
    assert_as_fit(study, linear, FOLDS, 12, [train.EarlyStopping(patience=2)])


def rich(rate):
    graph = (
        nn.Input("x", (None, 3)) >> nn.Dense(4, use_bias=False) >> nn.BatchNorm() >> nn.Dropout(0.2)
    )
    optimizer = optax.chain(optax.add_noise(1e-4, 0.5, jax.random.key(0)), optax.adam(rate))
    model = nn.Model(graph >> nn.Dense(1), "float64")
    return train.Trainer(model, "binary_cross_entropy", optimizer, ["roc_auc"], accumulate=2)


@pytest.mark.slow
def test_short_batches_noise_accumulation_and_exact_areas_are_those_of_fit(widths, tmp_path):
    folds = [data.from_arrays(X, Y > -1).split(at=21)]
    options = {"epochs": 4, "halving": 2, "resume": tmp_path}
    study = train.search(rich, {"rate": [0.01, 0.03, 0.1]}, folds, **options, **QUIET)
    assert_as_fit(study, rich, folds, None)


def test_a_group_fits_the_devices_memory(monkeypatch):
    monkeypatch.setattr(Placement, "runs_ahead", True)
    monkeypatch.setattr(memory, "capacity", lambda device: 2 << 30)
    monkeypatch.setattr(epochs.EpochLoop, "step_values", 75 << 20)
    sizes, make = [], groups.TrialGroup.__init__
    monkeypatch.setattr(
        groups.TrialGroup, "__init__", lambda *a: sizes.append(len(a[1])) or make(*a)
    )
    study = train.search(linear, {"rate": [0.1]}, FOLDS[0], epochs=2, seeds=8, **QUIET)
    assert sizes == [3, 3, 2]
    assert_as_fit(study, linear, FOLDS, 2)


def test_streams_go_through_fit_with_the_same_result():
    folds = data.from_arrays(X, Y).map(lambda batch: batch._replace(y=-batch.y)).folds(2)
    study = train.search(linear, [{"rate": 0.3}], folds, epochs=9, patience=1, **AS_FIT)
    assert_as_fit(study, linear, folds, 9, [train.EarlyStopping(patience=1)])


def test_settings_are_ranked_by_their_mean_in_the_logs_direction(compilations, capsys, tmp_path):
    train.search(linear, {"rate": [0.5]}, FOLDS[0], epochs=1, **QUIET)
    with compilations() as names:
        grid = {"rate": np.array([0.001, 0.1, 0.01])}
        study = train.search(linear, grid, FOLDS, epochs=3, batch_size=8, monitor="val_r2")
    assert names == []
    assert capsys.readouterr().out.splitlines()[-1].endswith("members 9/9")
    frame, scores = study.to_dataframe(), [m.run.history["val_r2"][-1] for m in study.members[3:6]]
    assert (study.best, frame["rate"].tolist()) == ({"rate": 0.1}, [0.1, 0.01, 0.001])
    assert frame["val_r2"][0] == pytest.approx(np.mean(scores))
    assert frame["val_r2_std"][0] == pytest.approx(np.std(scores, ddof=1))
    assert study.to_dataframe(members=True)["val_r2"][3:6].tolist() == scores
    assert str(study).splitlines()[4].split()[:2] == ["0.1", f"{np.mean(scores):.4g}"]
    labels = study.plot(path=tmp_path / "study.png").axes[0].get_yticklabels()
    assert [label.get_text() for label in labels] == ["rate=0.1", "rate=0.01", "rate=0.001"]
    with pytest.raises(ConfigError, match=r"weights=member\.run\.weights"):
        linear(0.1).fit(FOLDS[0][0].batch(8), 9, state=study.members[0].run.state)


RATES = {"rate": [1e-4, 0.03, 1e-3, 3e-3, 0.01]}


def test_halving_trains_the_better_settings_longer():
    study = train.search(linear, RATES, FOLDS[0], epochs=8, halving=2, **QUIET)
    assert [len(member.run.history.epochs) for member in study.members] == [2, 8, 2, 4, 8]
    assert study.to_dataframe()["rate"].tolist() == [0.03, 0.01, 3e-3, 1e-3, 1e-4]
    assert_as_fit(study, linear, FOLDS, None)


@pytest.fixture
def trained(monkeypatch):
    """The members that reach a pause. With a `limit`, Ctrl-C comes after so many."""

    class Paused(list):
        limit = None

    seen, receive = Paused(), groups.TrialGroup.receive

    def counting(self, *arguments):
        advanced, failed = receive(self, *arguments)
        seen.extend(t for t in advanced if t.epochs_ahead(self._until) <= 0)
        if seen.limit and len(seen) >= seen.limit:
            seen.limit = None
            signal.raise_signal(signal.SIGINT)
        return advanced, failed

    monkeypatch.setattr(groups.TrialGroup, "receive", counting)
    return seen


def same_members(first, second):
    for a, b in zip(first.members, second.members, strict=True):
        assert (str(a.error), a.run is None) == (str(b.error), b.run is None)
        if a.run:
            assert (dict(a.run.history), a.run.history.kept_epoch) == (
                dict(b.run.history),
                b.run.history.kept_epoch,
            )
            jax.tree.map(np.testing.assert_array_equal, a.run.state, b.run.state)


def test_ctrl_c_keeps_the_finished_members_and_resuming_trains_only_the_rest(trained, tmp_path):
    def search(rates=(0.3, 0.02), **options):
        return train.search(
            linear, {"rate": rates}, FOLDS, epochs=9, patience=2, **options, **QUIET
        )

    trained.limit = 2
    with pytest.raises(KeyboardInterrupt):
        search(resume=tmp_path)
    so_far = train.interrupted_study()
    assert sum(member.run is not None for member in so_far.members) == 2
    assert "of 3" in str(so_far)
    with pytest.raises(ConfigError, match="no setting has all of its members"):
        so_far.predictor()
    resumed = search(resume=tmp_path)
    assert len(trained) == 6
    with pytest.raises(ConfigError, match="no study"):
        train.interrupted_study()
    grown = search((0.3, 0.02, 1e9), resume=tmp_path)
    same_members(grown, search((0.3, 0.02, 1e9), resume=tmp_path))
    assert len(trained) == 6
    same_members(resumed, search())


@pytest.mark.parametrize("limit", [3, 7, 9])
def test_halving_resumes_from_any_round(limit, trained, tmp_path):
    def search(**options):
        def make(rate):
            return linear(rate, optax.adam)

        return train.search(make, RATES, FOLDS[0], epochs=8, halving=2, **options, **QUIET)

    trained.limit = limit
    with pytest.raises(KeyboardInterrupt):
        search(resume=tmp_path)
    resumed = search(resume=tmp_path)
    assert len(trained) <= 11  # Ten pauses in all, and the one that was cut short.
    same_members(resumed, search())


def guarded(factor):
    """An optimizer whose rate is hidden in a branch."""
    return lambda rate: optax.apply_if_finite(optax.sgd(rate * factor), 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"make": lambda rate: linear(rate, guarded(2))},
        {"folds": FOLDS[1]},
        {"epochs": 2},
    ],
)
def test_a_member_of_another_study_is_not_taken_and_not_lost(change, trained, tmp_path):
    options = {"settings": {"rate": [0.1]}, "folds": FOLDS[0], "epochs": 1}
    options["make"] = lambda rate: linear(rate, guarded(1))
    train.search(**options, resume=tmp_path, **QUIET)
    with pytest.warns(AxonalWarning, match="another study"):
        train.search(**options | change, resume=tmp_path, **QUIET)
    train.search(**options, resume=tmp_path, **QUIET)
    assert len(trained) == 2


@pytest.mark.slow
def test_a_loss_sees_what_make_has_set_for_its_own_setting(tmp_path):
    shared = {"offset": 0.0}

    def make(scale):
        def loss(prediction, target):
            return (prediction - shared["scale"] * target + shared["offset"]) ** 2

        shared["scale"] = scale
        return train.Trainer(linear(0).model, loss, optax.sgd(0.1))

    def search():
        return train.search(make, {"scale": [1, 5]}, FOLDS[0], epochs=1, resume=tmp_path, **QUIET)

    assert_as_fit(search(), make, FOLDS, 1)
    shared["offset"] = 1.0
    with pytest.warns(AxonalWarning, match="another study"):
        assert_as_fit(search(), make, FOLDS, 1)


def test_another_metric_or_a_few_mended_targets_on_disk_give_new_members(tmp_path):
    x = np.random.default_rng(0).normal(size=(20_000, 2))
    y = np.digitize(x[:, 0], [0, 1.5])

    def search(average, resume=tmp_path / "study"):
        np.save(tmp_path / "y.npy", y)
        rows = data.from_arrays(x, np.load(tmp_path / "y.npy", mmap_mode="r"))
        model = nn.Model(nn.Input("x", (None, 2)) >> nn.Dense(3))
        trainer = train.Trainer(model, "cross_entropy", metrics=[train.F1(average=average)])
        options = {"epochs": 1, "batch_size": 2048, "resume": resume, **QUIET}
        return train.search(lambda: trainer, {}, rows.split(0.5), **options).members[0].run.history

    histories = [search("micro")]
    for mended in (0, 5):
        y[12_345 : 12_345 + mended] = 2
        with pytest.warns(AxonalWarning, match="another study"):
            histories.append(search("macro"))
        assert histories[-1] == search("macro", None) != histories[-2]


def test_under_halving_a_changed_rival_gives_all_members_anew(trained, tmp_path):
    def search(factor):
        def make(rate):
            return linear(rate * factor if rate == 0.1 else rate)

        options = {"epochs": 2, "halving": 2, "resume": tmp_path, **QUIET}
        return train.search(make, {"rate": [0.1, 0.01, 0.02]}, FOLDS[0], **options)

    assert search(1).best == {"rate": 0.1}
    with pytest.warns(AxonalWarning, match="another study"):
        assert search(0).best == {"rate": 0.02}
    count = len(trained)
    assert (search(1).best, search(0).best, len(trained)) == ({"rate": 0.1}, {"rate": 0.02}, count)


def test_other_losses_are_not_ranked_by_their_values_unasked():
    def make(l2):
        return train.Trainer(linear(0).model, "mse", penalties=[train.Penalty(l2=l2)])

    with pytest.raises(ConfigError, match="differ in their penalties"):
        train.search(make, {"l2": [0.1, 1]}, FOLDS, epochs=1)


def test_a_damaged_member_is_trained_again_and_a_newer_one_is_refused(tmp_path):
    def search():
        return train.search(linear, {"rate": [0.1]}, FOLDS[0], epochs=1, resume=tmp_path, **QUIET)

    first, (path,) = search(), tmp_path.glob("*.safetensors")
    assert nn.read_metadata(path) == {"params": {"rate": "0.1"}, "fold": 0, "seed": 0}
    jax.tree.map(np.testing.assert_array_equal, nn.load_weights(path), first.members[0].run.weights)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.warns(AxonalWarning, match="damaged"):
        same_members(first, search())
    container.write(path, {"member": {"version": 3}}, {})
    with pytest.raises(CheckpointError, match="Upgrade"):
        search()


def test_a_finished_member_holds_its_weights_and_no_more(monkeypatch):
    trials, make = [], trial.Trial.__post_init__
    monkeypatch.setattr(
        trial.Trial, "__post_init__", lambda self: trials.append(self) or make(self)
    )
    study = train.search(lambda: linear(0.1, optax.adam), {}, FOLDS[0], epochs=2, **QUIET)
    assert trials[0].state is None
    assert not hasattr(trials[0], "trainer")
    state = study.members[0].run.state
    assert state.opt_state is None
    assert all(leaf.base is None for leaf in jax.tree.leaves(state.weights))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"make": linear(0.1)}, "lambda: trainer"),
        ({"make": lambda rate: linear(rate).model}, "must return a train.Trainer"),
        ({"settings": {"rate": 0.1}}, r"Write \{'rate': \[0.1\]\}"),
        ({"settings": {"rate": []}}, "no settings"),
        ({"settings": [0.1]}, "is a grid"),
        ({"folds": FOLDS[0][0]}, r"dataset.folds\(5\)"),
        ({"folds": 5}, r"dataset.folds\(5\)"),
        ({"monitor": "val_r3"}, "Did you mean 'val_r2'"),
        ({"seeds": [1, 1]}, "different numbers"),
        ({"halving": 1}, "halving"),
    ],
)
def test_a_mistake_is_named_before_anything_trains(change, words):
    options = {"make": linear, "settings": {"rate": [0.1]}, "folds": FOLDS, "epochs": 1}
    with pytest.raises(ConfigError, match=words):
        train.search(**options | change)
