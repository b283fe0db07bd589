import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PARTS = ("data", "nn", "train")
SUFFIX = next(suffix for suffix in EXTENSION_SUFFIXES if ".abi3" in suffix)
ROUTINES = f"axonal/nn/kernels/native/_routines{SUFFIX}"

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
print(model.trace(batch_size=32))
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
                if path.suffix not in (".pyc", ".so") and not path.name.startswith("."):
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
    for name in ("axonal", "native", *PARTS):
        ignore = shutil.ignore_patterns("__pycache__", "*.so")
        shutil.copytree(ROOT / name, clone / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy the tree"]):
        run(*git, *arguments, cwd=clone)
    return clone


def install(requirement, site, **environment):
    """The environment in which this installation is the one that Python imports."""
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir"
    run(*pip, "--target", site, requirement, env=os.environ | environment)
    return os.environ | {"PYTHONPATH": str(site)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiles", "source"),
    [(True, "wheel"), (False, "wheel"), (False, "git")],  # The tests below compile from git.
    ids=["compiler-wheel", "none-wheel", "none-git"],
)
def test_the_main_program_runs_installed_beside_a_users_train_and_data(
    compiles, source, clone, tmp_path
):
    site, project, requirement = tmp_path / "site", tmp_path / "project", f"git+{clone.as_uri()}"
    compiler = {} if compiles else dict.fromkeys(("CC", "CXX"), str(tmp_path / "no-compiler"))
    if source == "wheel":  # From a source distribution, as `python -m build` does by default.
        build = sys.executable, "-P", "-m", "build", "--outdir", tmp_path, clone
        run(*build, env=os.environ | compiler)
        (requirement,) = tmp_path.glob("*.whl")
        with zipfile.ZipFile(requirement) as archive:
            names = [name for name in archive.namelist() if ".dist-info/" not in name]
        assert sorted(names) == sorted([*installed_files(), *[ROUTINES] * compiles])
    options = {"cwd": project, "env": install(requirement, site, **compiler)}
    (project / "data").mkdir(parents=True)
    (project / "data" / "__init__.py").write_text("raise ImportError('this is not axonal.data')")
    (project / "train.py").write_text(MAIN_PROGRAM)

    printed = run(sys.executable, "train.py", **options)
    assert "11,777" in printed
    assert ("# kernel native_dense:" if compiles else "# kernel dense:") in printed
    assert all(Path(line).is_relative_to(site) for line in printed.splitlines()[-4:])
    assert "11,777" in run(site / "bin" / "axonal", "summary", "forecast.safetensors", **options)
    report = json.loads(run(site / "bin" / "axonal", "doctor", "--json", **options))
    fixes = [f["fix"] for f in report["findings"] if f["code"] == "no-native-kernels"]
    assert bool(report["native_kernels"]) == compiles
    assert ["C++17 compiler" in fix for fix in fixes] == [True] * (not compiles)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it preloads GCC's runtime libraries")
def test_the_native_kernels_pass_their_tests_with_asserts_and_address_sanitizer(clone, tmp_path):
    flags = dict.fromkeys(("CFLAGS", "CXXFLAGS"), "-fsanitize=address -UNDEBUG")
    environment = install(f"git+{clone.as_uri()}", tmp_path, **flags)
    binary = (tmp_path / ROUTINES).read_bytes()
    assert b"__asan_report_load" in binary
    assert b"__assert_fail" in binary
    runtimes = (run("g++", f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so"))
    environment["LD_PRELOAD"] = " ".join(map(str.strip, runtimes))
    # Python frees little when it exits, and a stack for each allocation would slow XLA's compiler.
    environment["ASAN_OPTIONS"] = "detect_leaks=0:malloc_context_size=0"
    python, options = (sys.executable, "-P"), {"cwd": ROOT, "env": environment}
    assert str(tmp_path) in run(*python, "-c", "import axonal; print(axonal.__file__)", **options)
    seeds = " or ".join(f"-{seed}]" for seed in range(4))
    chosen = "tests/nn/kernels/native", "-k", f"handler or matches_numpy or matches and ({seeds})"
    run(*python, "-m", "pytest", "-q", "--capture=sys", *chosen, **options)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="no cross-compiler")
def test_the_native_kernels_build_for_arm(clone, tmp_path):
    compiler = dict.fromkeys(("CC", "CXX"), "aarch64-linux-gnu-g++") | {"CFLAGS": "-O3"}
    linker = dict.fromkeys(("LDSHARED", "LDCXXSHARED"), "aarch64-linux-gnu-g++ -shared")
    install(f"git+{clone.as_uri()}", tmp_path, **compiler, **linker)
    binary = (tmp_path / ROUTINES).read_bytes()
    assert binary[18] == 183  # The ELF header's number for AArch64.
    assert b"__assert_fail" not in binary
