"""The benchmark's arithmetic and checks. Nothing here is timed."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def run(config, step=1.0, **changes):
    usual = {
        "start": 1,
        "memory": 100,
        "losses": [2, 1],
        "parameters": 5,
        "predict": 4,
        "jitted": 1,
        "batch_predict": step,
    }
    return {"workload": "cnn", "config": config, "step": step, **usual, **changes}


def results(*runs):
    return {"machine": "", "quick": False, "peak_flops": 1e11, "runs": list(runs)}


def test_targets_compare_medians_with_the_best_rival(load):
    ours = [run("axonal", step) for step in (1.0, 2.0, 9.0)]
    peers = [run("keras", 10.0), run("keras-best", 7.0), run("torch", 3.0), run("jax-step", 0.1)]
    text = load("verdicts").report(results(*ours, *peers))
    rows = [[cell.strip() for cell in line.split("|")[2:-1]] for line in text.splitlines()]
    assert ["speed against the fastest peer", "1.50", ">= 2", "MISSED"] in rows
    assert ["speed against Keras", "3.50", ">= 4", "MISSED"] in rows
    assert ["predict against PyTorch", "1.50", ">= 1.2", "met"] in rows
    assert ["one-row predict against a jitted call", "4.00", "<= 3", "MISSED"] in rows


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"parameters": 6}, "parameter counts differ"),
        ({"losses": [2, 1.5]}, "not about 1.000"),
        ({"losses": [1, 1]}, "did not learn"),
        ({"losses": [2, float("nan")]}, "loss of nan"),
        ({"error": "exit status 1"}, "failed"),
    ],
)
def test_an_unfair_comparison_is_a_problem(load, changes, expected):
    fair = [run("keras"), run("torch", losses=[2, 1, 0.5])]
    assert load("verdicts").problems(results(*fair)) == []
    (problem,) = load("verdicts").problems(results(*fair, run("axonal", **changes)))
    assert expected in problem


@pytest.mark.slow
@pytest.mark.parametrize("name", ["forecast", "mlp", "cnn", "resnet", "resnet18", "resnet50"])
def test_the_flops_agree_with_pytorchs_count(load, name):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    workload = load("workloads").named(name, quick=False)
    model, x = load("with_torch").build(workload), torch.ones(2, *workload.shape)
    with FlopCounterMode(display=False) as counter:
        model(x.movedim(-1, 1) if workload.convolutional else x).sum().backward()
    assert counter.get_total_flops() * workload.batch // 2 == workload.flops


@pytest.mark.slow
@pytest.mark.parametrize("name", ["forecast", "mlp", "cnn", "lstm", "resnet", "transformer"])
def test_every_framework_builds_a_model_of_the_same_size(load, name, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    workload = load("workloads").WORKLOADS[name]
    frameworks = map(load, ("with_axonal", "with_keras", "with_torch"))
    assert len({each.count_parameters(each.build(workload)) for each in frameworks}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["forecast", "transformer"])
def test_every_framework_trains_a_model_of_the_same_size(name, tmp_path):
    configs = ["axonal", "keras-best", "torch-best", "jax-step"]
    command = [sys.executable, BENCHMARKS / "compare.py", "--quick", "--json", tmp_path / "runs"]
    result = subprocess.run(
        [*command, "--workloads", name, "--configs", *configs], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    runs = json.loads((tmp_path / "runs").read_text())["runs"]
    assert [run["config"] for run in runs] == configs
    assert all(run["batch_predict"] > 0 for run in runs[:3])
    assert len({run["parameters"] for run in runs}) == 1


@pytest.mark.parametrize(("name", "published"), [("gpt2", 124_439_808), ("resnet50", 25_557_032)])
def test_the_large_models_have_their_published_size(load, name, published):
    ours = load("with_axonal")
    assert ours.count_parameters(ours.build(load("workloads").LARGE[name])) == published


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), [("resnet18", 11_181_642), ("mobilenet", 823_722)])
def test_the_image_models_are_of_one_size_in_both_frameworks(load, name, count):
    for framework in load("with_axonal"), load("with_torch"):
        assert (
            framework.count_parameters(framework.build(load("workloads").WORKLOADS[name])) == count
        )


@pytest.mark.slow
def test_the_gpus_comparison_runs_at_tiny_sizes(tmp_path):
    command = [sys.executable, BENCHMARKS / "compare.py", "--device", "gpu", "--quick"]
    large = ["gpt2", "resnet50", "lstm2"]
    result = subprocess.run([*command, "--workloads", *large], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("| axonal ") == result.stdout.count("| torch-best ") == 3


@pytest.mark.slow
def test_the_published_models_benchmark_times_each_chosen_side():
    options = ["one-row", "--turns", "1", "--sides", "int8,torch"]
    printed = subprocess.check_output([sys.executable, BENCHMARKS / "published.py", *options])
    sides = [line.split()[0] for line in printed.decode().splitlines() if " ms " in line]
    assert sides == ["axonal", "torch"]
