import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PARTS = ("data", "nn", "train")

MAIN_PROGRAM = """
import numpy as np
import optax

import axonal
from axonal import data, nn, train

rng = np.random.default_rng(0)
x = rng.normal(size=(600, 30, 3))
y = x[:, -1, 0]
graph = nn.Input("predictors", (None, 30, 3)) >> nn.Flatten()
graph = graph >> nn.Dense(128) >> nn.ReLU() >> nn.Dense(1)
model = nn.Model(graph, precision="float32")
print(model.summary(batch_size=32))
trainer = train.Trainer(model, loss="mse", optimizer=optax.adam(1e-3), metrics=["mae"])
run = trainer.fit(
    data.from_arrays(x[:500], y[:500]).shuffle(seed=0).batch(32),
    epochs=25,
    validation=data.from_arrays(x[500:], y[500:]).batch(256),
)
assert run.history["val_mae"][-1] < run.history["val_mae"][0]
assert model.predict(run.weights, x[:5]).shape == (5, 1)
nn.save("forecast.safetensors", model, run.weights)
print(*(module.__file__ for module in (axonal, data, nn, train)), sep="\\n")
"""

IMPORTS = """
import sys
import jax

before = dict(jax.config.values)
import axonal.cli, axonal.data, axonal.nn, axonal.train

assert {name: jax.config.values[name] for name in before} == before
heavy = {"keras", "torch", "matplotlib", "pandas", "pyarrow", "tensorboard", "orbax.checkpoint"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once a backend has started.
assert jax.device_count("cpu") == 3
"""


def installed_files():
    """Each file of the package by its path once installed, with its place in the tree."""
    files = {}
    for top in ("axonal", *PARTS):
        for folder, _, names in os.walk(ROOT / top):  # It does not follow the links in axonal/.
            for path in (Path(folder, name) for name in names):
                if path.suffix != ".pyc" and not path.name.startswith("."):
                    prefix = "" if top == "axonal" else "axonal/"
                    if path.relative_to(ROOT / top).as_posix() not in PARTS:
                        files[prefix + path.relative_to(ROOT).as_posix()] = path
    return files


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_list_of_packages_matches_the_tree():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {name.rpartition("/")[0] for name in installed_files() if name.endswith(".py")}
    assert sorted(listed) == sorted(folder.replace("/", ".") for folder in folders)


def test_importing_changes_no_setting_starts_no_backend_and_loads_nothing_heavy(tmp_path):
    run(sys.executable, "-c", IMPORTS, cwd=tmp_path)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree as it is now, so that builds leave the checkout alone."""
    clone = tmp_path_factory.mktemp("clone")
    for name in ("axonal", *PARTS):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, clone / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy the tree"]):
        run(*git, *arguments, cwd=clone)
    return clone


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    """Built from a source distribution, as `python -m build` does by default."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-P", "-m", "build", "--outdir", folder, clone)
    return next(folder.glob("*.whl"))


@pytest.mark.slow
def test_the_wheel_holds_exactly_the_files_of_the_tree(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" not in name]
    assert sorted(names) == sorted(installed_files())


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "clone"])
def test_the_main_program_runs_installed_beside_a_users_train_and_data(source, request, tmp_path):
    path = request.getfixturevalue(source)
    site, project = tmp_path / "site", tmp_path / "project"
    requirement = path if source == "wheel" else f"git+{path.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    (project / "data").mkdir(parents=True)
    (project / "data" / "__init__.py").write_text("raise ImportError('this is not axonal.data')")
    (project / "train.py").write_text(MAIN_PROGRAM)
    options = {"cwd": project, "env": os.environ | {"PYTHONPATH": str(site)}}

    printed = run(sys.executable, "train.py", **options)
    assert "11,777" in printed
    assert all(Path(line).is_relative_to(site) for line in printed.splitlines()[-4:])
    assert "11,777" in run(site / "bin" / "axonal", "summary", "forecast.safetensors", **options)
