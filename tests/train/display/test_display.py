import os
import pty
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from axonal import train
from axonal.train.display import bar

LOGS = r"cpu epoch \d/2  loss \S+  mae \S+  val_loss \S+  val_mae \S+"
RATE = r"  \S+ steps/s"


def test_a_log_file_gets_one_plain_line_per_epoch(fit, capsys):
    fit(2, progress=True)
    assert re.fullmatch(f"({LOGS}{RATE}\n){{2}}", capsys.readouterr().out)
    fit(2)
    assert capsys.readouterr() == ("", "")


def drain(descriptor):
    output = b""
    with suppress(OSError):
        while more := os.read(descriptor, 4096):
            output += more
    os.close(descriptor)
    return output.decode()


def test_a_terminal_gets_a_bar_that_fits_and_leaves_only_the_lines(fit, monkeypatch):
    import termios

    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, 80))
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(bar, "_REFRESH_SECONDS", 0)
    with ThreadPoolExecutor(1) as pool:
        output = pool.submit(drain, reader)
        with open(writer, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", terminal)
            fit(2, train.on("step", lambda event: print("mine"), every_steps=4), progress=True)
    bars = [part for part in re.split("[\r\n]", output.result()) if "% |" in part]
    assert any(re.search(r"50% \|█{10} {10}\| \S+ left  loss \d", bar) for bar in bars)
    assert max(map(len, bars)) <= 80
    screen = []
    for line in output.result().split("\r\n"):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        screen.append(shown.rstrip())
    assert re.fullmatch(f"(mine\n{LOGS}({RATE})?\n){{2}}", "\n".join(screen))
    assert max(map(len, screen)) <= 80


CELL = """
import numpy as np
from axonal import data, nn, train
trainer = train.Trainer(nn.Model(nn.Input("x", (None, 2)) >> nn.Dense(1), "float64"), "mse")
dataset = data.from_arrays(np.eye(2), np.ones(2)).batch(1)
run = trainer.fit(dataset, 2, handlers=[train.LivePlot()], resume="run")
"""


@pytest.mark.slow
def test_a_notebook_gets_one_live_plot_and_can_resume(tmp_path):
    import nbclient
    import nbformat

    again = "again = trainer.fit(dataset, 4, resume='run')\n"
    again += "assert again.history == trainer.fit(dataset, 4).history"
    cells = [nbformat.v4.new_code_cell(cell) for cell in (CELL, "run.history.plot()", again)]
    notebook = nbformat.v4.new_notebook(cells=cells)
    nbclient.execute(notebook, cwd=str(tmp_path))
    for cell in notebook.cells[:2]:
        assert sum("image/png" in output.get("data", {}) for output in cell.outputs) == 1
