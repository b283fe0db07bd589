"""What an event offers is enough to write the built-in handlers, and is all that they use."""

import pytest

from axonal import ConfigError, train


def test_a_users_handler_can_do_what_validate_does(fit, bits):
    own = train.on("step", lambda event: event.validate(), every_steps=3)
    assert bits(fit(2, own)) == bits(fit(2, train.Validate(3)))
    with pytest.raises(ConfigError, match="needs validation data"):
        fit(1, own, validation=None)


def test_an_event_tells_the_setup_and_the_place_in_the_epoch(fit, tmp_path):
    seen = []

    def note(event):
        seen.append((event.in_epoch, event.lr_scale, event.all_hosts(False), event.setup))

    handlers = [train.on("step", note, every_steps=5), train.on("epoch_end", note, adds="mine")]
    fit(1, resume=tmp_path)
    fit(2, *handlers, resume=tmp_path)
    assert [each[:3] for each in seen] == [(True, 1.0, False), (False, 1.0, False)]
    setup = seen[0][3]
    assert setup.log_names == ("loss", "mae", "val_loss", "val_mae", "mine")
    assert (setup.epochs, setup.hosts, setup.resumed_from) == (2, 1, tmp_path)


def test_means_can_be_started_afresh(fit):
    losses = []

    def each_step(event):
        losses.append(event.logs["loss"])
        event.reset_means()

    fit(1, train.on("step", each_step, every_steps=1))
    assert sum(losses) / 5 == pytest.approx(fit(1).history["loss"][0], rel=1e-6)


def test_a_subclass_that_defines_its_own_on_step_needs_a_period(fit):
    class Kept(train.EarlyStopping):
        pass

    class Overridden(train.EarlyStopping):
        def on_step(self, event):
            pass

    assert len(fit(1, Kept()).history["loss"]) == 1
    with pytest.raises(ConfigError, match="needs every_steps"):
        fit(1, Overridden())
