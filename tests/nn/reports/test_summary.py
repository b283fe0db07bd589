import io
import sys
from html.parser import HTMLParser

import jax
import pytest
from rich.cells import cell_len

from axonal import ConfigError, nn


@pytest.fixture(scope="module")
def forecast():
    x = nn.Input("predictors", (None, 30, 3))
    return nn.Model(x >> nn.Flatten() >> nn.Dense(128) >> nn.ReLU() >> nn.Dense(1))


@pytest.fixture(scope="module")
def awkward():
    name = "<script>&\x1b[2J" + "気温" * 30
    block = nn.Block(nn.Dense(12345, False, "he_normal", name=name), nn.BatchNorm(), name="b" * 50)
    return nn.Model(nn.Input("é<i>", (None, "<time>", 7, 7, 4096)) >> block)


def test_shapes_and_totals_of_the_forecast_model(forecast):
    summary = forecast.summary(batch_size=32)
    assert [row.output_shape for row in summary.rows] == [(32, 90), (32, 128), (32, 128), (32, 1)]
    assert (summary.total_params, summary.param_bytes) == (11_777, 47_108)
    assert forecast.with_precision("float64").summary().param_bytes == 94_216
    for text in ("dense_0", "(32, 30, 3)", "units=128", "kernel: f32[90][128]", "47,108"):
        assert text in str(summary)
    with pytest.raises(ConfigError, match="batch_size"):
        forecast.summary(0)


def test_a_layer_takes_one_line_and_names_its_sources_only_outside_a_chain(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    x = nn.Input("x", (None, 4))
    body = x >> nn.Dense(4, name="body") >> nn.BatchNorm() >> nn.ReLU()
    lines = str(nn.Model(body + x).summary()).splitlines()[4:-3]
    assert [" ".join(line.split()) for line in lines] == [
        "body (dense) (None, 4) units=4 kernel: f32[4][4], bias: f32[4]",
        "batch_norm_0 (None, 4) scale, bias, mean, var: f32[4]",
        "relu_0 (None, 4)",
        "add_0 <- relu_0, x (None, 4)",
    ]


def test_a_chain_shows_its_input_shapes_within_80_columns(forecast, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = str(forecast.summary(32)).splitlines()
    assert "Input shape" in lines[2]
    assert len(lines[4:-3]) == 6
    assert " ".join(lines[5].split()).startswith("dense_0 (32, 90) (32, 128) units=128")


def test_state_counts_as_not_trainable():
    summary = nn.Model(nn.Input("x", (None, 3)) >> nn.BatchNorm(), "bfloat16").summary()
    assert "12 (6 trainable, 6 not trainable)" in str(summary)
    assert summary.param_bytes == 6 * 2 + 6 * 4


def test_a_summary_allocates_no_weights():
    before = sum(array.nbytes for array in jax.live_arrays())
    model = nn.Model(nn.Input("x", (None, 10**6)) >> nn.Dense(10**6, use_bias=False))
    assert model.summary().total_params == 10**12
    assert sum(array.nbytes for array in jax.live_arrays()) <= before + 1024


@pytest.mark.parametrize("encoding", ["ascii", "utf-8"])
def test_the_table_fits_80_columns_on_any_terminal(forecast, awkward, monkeypatch, encoding):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    for model in (forecast, awkward):
        text = str(model.summary(32))
        print(text)
        assert max(map(cell_len, text.splitlines())) <= 80
        assert "\x1b" not in text
        assert text.isascii() == (model is forecast or encoding == "ascii")


def test_a_narrow_terminal_gets_fewer_columns_instead_of_broken_cells(monkeypatch):
    model = nn.Model(nn.Input("image", (None, 28, 28, 1)) >> nn.Conv(32, 3, padding="same"))
    for columns, header in (("80", "Output shape"), ("100", "Input shape"), ("140", "Input shape")):
        monkeypatch.setenv("COLUMNS", columns)
        assert ("Input shape" in str(model.summary())) == (columns != "80")
        text = str(model.summary())
        for whole in (header, "(None, 28, 28, 32)", "padding='same'", "kernel: f32[3][3][1][32]"):
            assert whole in text


def test_html_keeps_names_as_text(awkward):
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed(awkward.summary()._repr_html_())
    assert tags == {"div", "b", "table", "thead", "tbody", "tr", "th", "td"}
    assert all(name in "".join(texts) for name in ("<script>&", "é<i>", "<time>"))


def test_a_flag_is_not_a_parameter():
    summary = nn.Model(nn.Input("x", (None, 3)) >> nn.Standardize()).summary()
    assert (summary.total_params, summary.param_bytes) == (9, 36)  # offset, mean and std
    assert "fitted" not in str(summary)
