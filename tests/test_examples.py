"""Runs every script in examples/ in its quick mode, as a user would, and checks what it gives."""

import ast
import csv
import json
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest

from axonal import Predictor, data, nn

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted(path.stem for path in (ROOT / "examples").glob("*.py"))
CHECKS = {}


def checks(function):
    """Makes a function the check of the script of the same name."""
    CHECKS[function.__name__] = function
    return function


def numbers(output, start):
    """The numbers that follow `start` on its line."""
    line = re.search(re.escape(start) + "(.*)", output)
    assert line, output
    return [float(n) for n in re.findall(r"\d+(?:\.\d+)?(?:e[-+]\d+)?", line[1])]


def samples(path):
    """A sheet's pictures, as `(count, 28, 28)` amounts of ink."""
    ink = 1 - matplotlib.image.imread(path)[::2, ::2, 0]
    return ink.reshape(6, 28, 12, 28).swapaxes(1, 2).reshape(-1, 28, 28)


def assert_like_clothes(pictures):
    """They differ from each other, and have ink in the middle and blank corners."""
    assert pictures.std(0).mean() > 0.03
    assert pictures[:, 12:20, 10:18].mean() > 0.3 > 3 * pictures[:, :2, :2].mean()


@checks
def forecast(run, out):
    output = run("--lstm")
    assert numbers(output, "same as today") == [3.74]
    for name in ("dense", "lstm"):
        # Two epochs do not beat that baseline, but do beat the year's mean, with its 6.3 degrees.
        assert numbers(output, f"\n  {name} ")[0] < 6
        assert nn.load(out / f"forecast-{name}.safetensors")[0].summary().total_params > 1000
    assert matplotlib.image.imread(out / "forecast.png").std() > 0


@checks
def stocks(run, out):
    output = run()
    assert "The model is no better than repeating the last value." in output
    mase, naive, coverage, *_ = numbers(output, "\nAll ")
    assert mase == pytest.approx(naive, rel=0.1)
    assert 65 < coverage < 95
    assert Predictor.load(out / "stocks.safetensors").encoding["windows"]["group"] == "symbol"


@checks
def finetune_resnet(run, out):
    import onnxruntime
    from PIL import Image

    for number in range(85):
        name = ("across", "down")[number % 2]
        stripes = np.tile(np.arange(80) // (4 + number / 16) % 2 * 255, (80, 1)).astype(np.uint8)
        (folder := out / "photos" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(stripes if name == "down" else stripes.T).save(folder / f"{number}.png")
    assert numbers(run(out / "photos"), "Accuracy on") == [21, 100]
    predictor = Predictor.load(out / "resnet.safetensors")
    photos = data.from_images(out / "photos", encoding=predictor.encoding)
    pixels = next(iter(photos.batch(85))).x.astype(np.float32)
    session = onnxruntime.InferenceSession(out / "resnet.onnx")
    labels, down = session.run(["label", "label_down"], {"image": pixels})
    assert list(labels) == ["across"] * 43 + ["down"] * 42
    np.testing.assert_allclose(down, predictor.predict(out / "photos")["label_down"], atol=1e-4)


@checks
def fractal_noise(run, out):
    assert numbers(run(), "\ncompiled ")[1] < 1e-5
    assert matplotlib.image.imread(out / "fractal_noise.png")[..., :3].std((0, 1)).min() > 0.05


@checks
def precision(run, out):
    output = run()
    assert "acc_grads.dense_0.kernel  float64  float32" in output
    assert numbers(output, "Loss after the fix:")[0] < 1e-20
    assert "a float32 detour" in output
    assert output.count("The step follows the policy.") == 1
    assert "mixed_float16: not safe from 'dense_0'" in output
    assert "mixed_float16 (pinned: dense_0): safe" in output


@checks
def penguins(run, out):
    rows, accuracy = numbers(run(), "Accuracy on")
    assert rows > 100
    assert accuracy >= 95
    # Another order of columns, missing values, and an island that training never saw.
    (out / "rows.csv").write_text(
        "sex,island,bill_length_mm,bill_depth_mm,flipper_length_mm,body_mass_g\n"
        "male,Biscoe,49,15.5,221,5500\nNA,Dream,51,19,NA,3700\nfemale,Anvers,36,18,186,\n"
    )
    told = ("Filled 3 missing values", "'Anvers'")
    species = run("--predict", out / "rows.csv", warns=told).split()
    assert species == ["Gentoo", "Chinstrap", "Adelie"]


@checks
def char_transformer(run, out):
    output = run()
    loss, bigram = numbers(output, "Held-out loss in nats")
    # A loss near 0 would mean that the model sees the character it must predict.
    assert 1 < loss < bigram < 3
    written = [ast.literal_eval(line) for line in output.splitlines()[-6:]]
    assert [(len(text), text[16]) for text in written] == [(65, "|")] * 6
    assert sum(len(text[17:].split()) for text in written) > 25


def docstrings(package):
    """The distinct first lines, of five words or more, of a standard package's functions."""
    lines = set()
    for file in Path(sysconfig.get_path("stdlib"), package).glob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                lines.add((ast.get_docstring(node) or "").partition("\n")[0])
    return sorted(line for line in lines if len(line.split()) >= 5)


@checks
def text_classifier(run, out):
    rows = [(text, name) for name in ("asyncio", "email") for text in docstrings(name)[::2]]
    out.mkdir()
    with (out / "texts.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    output = run(out / "texts.csv", out / "model.safetensors", quick=False)
    assert numbers(output.rpartition("epoch 3/")[2], "val_accuracy")[0] > 0.8
    texts = ["Parse the headers of a message.", "Cancel the task and stop the event loop."]
    labels = Predictor.load(out / "model.safetensors").predict(texts)["label"]
    assert labels.to_pylist() == ["email", "asyncio"]


@checks
def chat_lora(run, out):
    def chat(a, b):
        turns = {"user": f"What is {a} plus {b}?", "assistant": f"Arr, that be {a + b}."}
        return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}

    out.mkdir()
    chats = (json.dumps(chat(a, b)) for a in range(1, 6) for b in range(1, 5))
    (out / "chats.jsonl").write_text("\n".join(chats))
    output = run(out / "chats.jsonl", out / "adapter", "What is 2 plus 6?", quick=False)
    assert output.splitlines()[-1].startswith("Arr, that be ")
    assert (out / "adapter" / "adapter_model.safetensors").stat().st_size < 2e6


@checks
def vae(run, out):
    error, baseline = numbers(run(), "Held-out error per pixel")
    assert error < 0.8 * baseline
    assert_like_clothes(samples(out / "vae.png"))


@checks
def gan(run, out):
    run()
    assert_like_clothes(samples(out / "gan.png"))


@checks
def fashion_mnist(run, out):
    first = run()
    assert numbers(first, "Accuracy on")[1] > 50
    assert numbers(first, "in int8:")[0] == pytest.approx(numbers(first, "Accuracy on")[1], abs=1)
    resumed = run()
    assert "epoch 1/" in first
    assert "epoch 1/" not in resumed
    assert numbers(resumed, "Accuracy on") == numbers(first, "Accuracy on")


def test_every_example_has_a_check_and_a_row_in_the_manual():
    assert sorted(CHECKS) == SCRIPTS
    rows = re.findall(r"^\|.*examples/(\w+)\.py", (ROOT / "docs/examples.md").read_text(), re.M)
    assert sorted(set(rows)) == SCRIPTS


def launch(script, folder, *arguments, quick=True):
    command = [sys.executable, ROOT / "examples" / f"{script}.py", *["--quick"] * quick, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_the_quick_mode_gives_a_real_result(script, tmp_path):
    def run(*arguments, warns=(), quick=True):
        done = launch(script, tmp_path, *arguments, quick=quick)
        if "apt install dataset-fashion-mnist" in done.stderr:
            pytest.skip("needs Debian's dataset-fashion-mnist")
        assert done.returncode == 0, done.stderr
        assert done.stderr.count("AxonalWarning") == bool(warns), done.stderr
        assert all(part in done.stderr for part in warns), done.stderr
        return done.stdout

    CHECKS[script](run, tmp_path / "out")
    assert {path.name for path in tmp_path.iterdir()} <= {"out"}


@pytest.mark.slow
@pytest.mark.parametrize("script", ["fashion_mnist", "gan", "vae"])
def test_a_missing_data_folder_is_reported_with_its_fix(script, tmp_path):
    done = launch(script, tmp_path, "absent")
    assert done.returncode == 2
    assert "no folder absent. Name one, or `apt install dataset-fashion-mnist`" in done.stderr
