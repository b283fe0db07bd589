import pytest

import axonal
from axonal import nn
from axonal.cli import main


def test_version(capsys):
    with pytest.raises(SystemExit) as caught:
        main(["--version"])
    assert caught.value.code == 0
    assert capsys.readouterr().out == f"axonal {axonal.__version__}\n"


@pytest.mark.parametrize(
    "arguments",
    [[], ["docter"], ["summary"], ["doctor", "--timeout", "0"], ["doctor", "--timeout=x"]],
)
def test_a_wrong_command_line_shows_the_usage(arguments, capsys):
    with pytest.raises(SystemExit) as caught:
        main(arguments)
    assert caught.value.code == 2
    assert capsys.readouterr().err.startswith("usage: axonal")


def test_summary_prints_a_saved_model(tmp_path, capsys):
    model = nn.Model(nn.Input("x", (None, 400)) >> nn.Dense(3, name="head"))
    nn.save(tmp_path / "model.safetensors", model, model.init())
    assert main(["summary", str(tmp_path / "model.safetensors")]) == 0
    printed = capsys.readouterr().out
    assert "head" in printed
    assert "1,203" in printed


@pytest.mark.parametrize("name", ["missing", "text", "folder"])
def test_summary_of_a_bad_file_is_a_message_and_not_a_traceback(tmp_path, capsys, name):
    (tmp_path / "text").write_text("not a model")
    (tmp_path / "folder").mkdir()
    assert main(["summary", str(tmp_path / name)]) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert printed.err.startswith("CheckpointError: ")
    assert name in printed.err
