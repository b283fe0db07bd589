"""The code in the README, CONTRIBUTING and the manual runs, and prints what they show."""

import html
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import axonal
from axonal import data, nn, train

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
TOUR = ROOT / "docs" / "index.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return list(re.finditer(rf"^```{language}\n(.*?)^```$", page.read_text("utf-8"), re.M | re.S))


def run(page, folder, then=""):
    """Run a page's blocks as one script, with the page's line numbers, and return its output.

    It has a process of its own, since a page may register names or configure devices.
    """
    script = ""
    for block in blocks(page, "python"):
        line = block.string.count("\n", 0, block.start(1))
        script += "\n" * (line - script.count("\n")) + block[1]
    path = folder / f"{page.name}.py"
    path.write_text(script + then, "utf-8")
    (folder / "empty").mkdir()
    done = subprocess.run(
        [sys.executable, path],
        cwd=folder / "empty",
        env=os.environ | {"COLUMNS": "80", "MPLBACKEND": "agg", "PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert "AxonalWarning" not in done.stderr, done.stderr
    return done.stdout


# In training, XLA is the faster below 64 rows, and the README's batches have 32.
IN_LARGER_BATCHES = """
print(trainer.summary(batch_size=64))
larger = trainer.fit(past.shuffle(seed=0).batch(64), epochs=25, validation=future.batch(256))
print(run.history["val_mae"][-1], larger.history["val_mae"][-1])
"""


def test_the_model_of_the_readme_trains_on_the_native_kernels(tmp_path):
    printed = run(README, tmp_path, then=IN_LARGER_BATCHES)
    assert blocks(README, "text")[0][1] in printed
    assert "native_dense" in printed
    errors = map(float, printed.splitlines()[-1].split())
    assert max(errors) < 4  # Degrees. Always forecasting the mean is off by over 6.


@pytest.mark.slow
def test_the_tour_shows_what_its_program_prints(tmp_path):
    assert blocks(TOUR, "text")[0][1] in run(TOUR, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page not in (README, TOUR) and blocks(page, "python")],
    ids=lambda page: page.name,
)
def test_the_code_of_a_page_runs(page, tmp_path):
    run(page, tmp_path)


def code(page):
    return [block[1] for block in blocks(page, "python")]


def released_pages():
    """The pages of each release's manual, less those whose code a page of today's still has."""
    current = list(map(code, PAGES))
    pages = sorted(ROOT.glob("tests/released/*/manual/*.md"))
    assert pages
    return [page for page in pages if code(page) not in current]


@pytest.mark.slow
@pytest.mark.parametrize("page", released_pages(), ids=lambda p: f"{p.parents[1].name}-{p.name}")
def test_the_code_of_a_released_page_still_runs(page, tmp_path):
    run(page, tmp_path)


def test_the_readme_links_to_every_page_and_notebook_and_to_nothing_missing():
    linked = {ROOT / path for path in re.findall(r"\]\(([\w./-]+)[#)]", README.read_text("utf-8"))}
    assert {*PAGES, *ROOT.glob("notebooks/*.ipynb")} - linked == {README}
    assert [path for path in linked if not path.exists()] == []


@pytest.mark.slow
def test_the_reference_has_every_export_with_its_options(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    site = "".join(page.read_text("utf-8") for page in (tmp_path / "api").glob("*.html"))
    exports = {f"{m.__name__}.{name}" for m in (axonal, data, nn, train) for name in m.__all__}
    assert exports - set(re.findall(r'<h2 id="([\w.]+)"', site)) == set()
    text = re.sub(r"\s", "", html.unescape(re.sub(r"<[^>]+>", "", site)))
    assert "Dense(units,use_bias=True," in text
