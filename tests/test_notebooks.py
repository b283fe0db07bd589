"""The notebooks are stored clean, and run from top to bottom."""

import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"
# What each must show besides plain text: tables, the graph and plots.
SHOWS = {
    "1-tensors-and-compilation": set(),
    "2-first-model": {"text/html", "text/markdown", "image/png"},
    "3-precision": {"text/html", "image/png"},
}


def test_notebooks_are_stored_without_outputs():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == set(SHOWS)
    for path in FOLDER.glob("*.ipynb"):
        for cell in json.loads(path.read_text("utf-8"))["cells"]:
            assert not cell.get("outputs"), path.name
            assert cell.get("execution_count") is None, path.name


@pytest.mark.slow
@pytest.mark.parametrize("name", SHOWS)
def test_a_notebook_runs_and_fails_only_where_it_means_to(name, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)

    shown = set()
    for cell in notebook.cells:
        outputs = cell.get("outputs", [])
        shown.update(kind for output in outputs for kind in output.get("data", ()))
        if "except AxonalError" in cell.source:
            assert any("Error: " in output.get("text", "") for output in outputs), cell.source
        if "train.LivePlot" in cell.source:
            assert "image/png" in outputs[0].get("data", {}), "the plot comes before the epochs"
    assert shown >= SHOWS[name]
