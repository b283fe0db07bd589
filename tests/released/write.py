"""Write the files that pin a release: `python write.py FOLDER`, with that release installed.

A folder is written once. Later code must open it as it is.
"""

import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import programs

from axonal import data, nn, train


def write_json(path, value):
    lines = (f" {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_runs(folder):
    pause = train.on("step", lambda e: e.stop_run(resumable=True), every_steps=programs.PAUSED_AT)
    for name in programs.RUNS:
        programs.fit(name, folder / name, pause)
        # No run reads these back, and TensorBoard's are named by the time.
        shutil.rmtree(folder / name / "board", ignore_errors=True)
        (folder / name / "curves.png").unlink(missing_ok=True)
        *earlier, latest = sorted((folder / name / "checkpoints").iterdir())
        best = json.loads((latest / "checkpoint.json").read_text())["best"]
        for checkpoint in *earlier, latest:
            if checkpoint.name not in (best, latest.name):
                shutil.rmtree(checkpoint)
        with tempfile.TemporaryDirectory() as scratch:
            unbroken = programs.fit(name, Path(scratch))
        write_json(folder / name / "outcome.json", programs.outcome(unbroken))


def write_model(folder):
    sys.path.append(str(Path(__file__).parents[1] / "nn" / "layers"))
    from contract import VECTOR, Row
    from harness import disturbed
    from test_contract import ROWS

    module, function = programs.register()
    rows = [row for row in ROWS if row.saves and not isinstance(row.layer, nn.FlaxLayer)]
    rows += [Row(layer, [VECTOR], None) for layer in (nn.FlaxLayer(module), nn.Lambda(function))]
    rows += [Row(nn.Tanh(), [VECTOR], None, wire=lambda layer, x: layer(1 - x))]
    outputs, ranges = {}, {}
    for number, row in enumerate(rows):
        outputs |= row.outputs(prefix=f"row{number}_")
        ranges |= {f"row{number}_{name[1:]}": limits for name, limits in row.ranges.items()}
    model = nn.Model(outputs)
    weights, inputs = disturbed(model.init()), model.sample_inputs(2, ranges=ranges)
    nn.save(folder / "every_layer.safetensors", model, weights, {"note": "every layer"})
    np.savez_compressed(folder / "every_layer.npz", **inputs, **model.predict(weights, inputs))


def write_encodings(folder):
    with tempfile.TemporaryDirectory() as scratch:
        (rows := Path(scratch, "rows.csv")).write_text(programs.ROWS)
        table = data.from_table(rows, **programs.TABLE, missing="fill")
        windows = data.windows(rows, features=["price"], target="price", **programs.WINDOWS)
    write_json(folder / "table_encoding.json", table.encoding)
    write_json(folder / "windows_encoding.json", windows.encoding)


def write_manual(folder):
    """Keep the code of each page that has any."""
    folder.mkdir()
    root = Path(__file__).parents[2]
    for page in [*root.glob("*.md"), *root.glob("docs/*.md")]:
        if blocks := re.findall(r"^```python\n.*?^```$", page.read_text("utf-8"), re.M | re.S):
            (folder / page.name).write_text("\n\n".join(blocks) + "\n", "utf-8")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir()
    write_manual(folder / "manual")
    write_encodings(folder)
    write_model(folder)
    write_runs(folder)
