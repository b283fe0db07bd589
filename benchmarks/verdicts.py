"""Turn the runs of `compare.py` into Markdown tables, and judge them against the targets.

`python benchmarks/verdicts.py FILE` prints the report again from a file written with `--json`.
"""

import json
import math
import sys
from pathlib import Path
from statistics import median

from workloads import PREDICT_ROWS, named

KERAS, TORCH = ("keras", "keras-best"), ("torch", "torch-best", "torch-compile")
RIVALS = {
    "the fastest peer": KERAS + TORCH,
    "peers' defaults": ("keras", "torch"),
    "Keras": KERAS,
    "PyTorch": TORCH,
    "a JAX scan": ("jax-scan",),
}
# Axonal's speed relative to the best of these rivals must be at least this.
SPEED_TARGETS = {
    "forecast": {"the fastest peer": 1.4, "peers' defaults": 10, "a JAX scan": 1 / 1.15},
    "mlp": {"the fastest peer": 1.3},
    "cnn": {"the fastest peer": 2.0, "Keras": 4},
    "lstm": {"the fastest peer": 2.0},
    "resnet": {"the fastest peer": 1.3, "Keras": 2},
    "transformer": {"the fastest peer": 1.2},
    "resnet18": {"PyTorch": 1.0},
    "mobilenet": {"PyTorch": 1.0},
}
GPU_TARGETS = {"forecast": 2.0, "mlp": 2.0}  # Against PyTorch; 1 for the others.
# The same for `predict` on a batch.
PREDICT_TARGETS = {"PyTorch": 1.2}
START_LIMITS = {"PyTorch": 1.0, "Keras": 0.5}
MEMORY_LIMIT, PREDICT_LIMIT = 1.25, 3.0
LOSS_TOLERANCE = 0.15  # Frameworks draw different initial weights and shuffle differently.


def by_workload(results):
    """`{workload: {config: runs}}` of the runs that succeeded."""
    grouped = {}
    for run in results["runs"]:
        if "error" not in run:
            grouped.setdefault(run["workload"], {}).setdefault(run["config"], []).append(run)
    return grouped


def typical(runs, key):
    return median(run[key] for run in runs)


def final_losses(configs):
    """Each configuration's loss in the last epoch that all of them ran."""
    last = min(len(run["losses"]) for runs in configs.values() for run in runs) - 1
    return {name: median(run["losses"][last] for run in runs) for name, runs in configs.items()}


def problems(results):
    """Whatever makes the comparison invalid."""
    found = [f"{r['workload']}: {r['config']} failed." for r in results["runs"] if "error" in r]
    for workload, configs in by_workload(results).items():
        counts = {name: runs[0]["parameters"] for name, runs in configs.items()}
        if len(set(counts.values())) > 1:
            found.append(f"{workload}: the parameter counts differ: {counts}.")
        losses = final_losses(configs)
        usual = median(losses.values())
        for name, loss in losses.items():
            first = configs[name][0]["losses"][0]
            if not math.isfinite(loss):
                found.append(f"{workload}: {name} has a loss of {loss}.")
            elif results["quick"]:
                continue  # After so few steps, the loss shows only the initial weights.
            elif loss >= first:
                found.append(f"{workload}: {name} did not learn: {first:.3f}, then {loss:.3f}.")
            elif abs(loss - usual) > LOSS_TOLERANCE * usual:
                found.append(f"{workload}: {name} has a loss of {loss:.3f}, not about {usual:.3f}.")
    return found


def targets(workload, configs, suite):
    """Yield (measure, ratio, ">=" or "<=", bound) for each target whose runs are at hand."""
    if "axonal" not in configs:
        return
    ours = configs["axonal"]

    def against(rivals, key):
        theirs = [typical(configs[name], key) for name in rivals if name in configs]
        return typical(ours, key) / min(theirs) if theirs else None

    if suite == "gpu":
        if ratio := against(TORCH, "step"):
            yield "speed against PyTorch", 1 / ratio, ">=", GPU_TARGETS.get(workload, 1.0)
        return
    for rivals, bound in SPEED_TARGETS.get(workload, {}).items():
        if ratio := against(RIVALS[rivals], "step"):
            yield f"speed against {rivals}", 1 / ratio, ">=", bound
    for rivals, bound in PREDICT_TARGETS.items():
        if ratio := against(RIVALS[rivals], "batch_predict"):
            yield f"predict against {rivals}", 1 / ratio, ">=", bound
    for rivals, bound in START_LIMITS.items() if workload.startswith("forecast") else ():
        if ratio := against(RIVALS[rivals], "start"):
            yield f"time to first epoch against {rivals}", ratio, "<=", bound
    if ratio := against(["keras"], "memory"):
        yield "peak memory against Keras", ratio, "<=", MEMORY_LIMIT
    ratio = median(run["predict"] / run["jitted"] for run in ours)
    yield "one-row predict against a jitted call", ratio, "<=", PREDICT_LIMIT


def table(header, rows):
    cells = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def workload_table(workload, configs, results):
    sizes = named(workload, results["quick"])
    peak = results.get("peak_half_flops" if sizes.sizes else "", results["peak_flops"])
    losses, rows = final_losses(configs), []
    for name, runs in configs.items():
        step, steps = typical(runs, "step"), [run["step"] for run in runs]
        predicts = [run["batch_predict"] for run in runs if "batch_predict" in run]
        rows.append(
            [
                name,
                f"{step * 1e6:,.0f}",
                f"{min(steps) * 1e6:,.0f} to {max(steps) * 1e6:,.0f}",
                f"{step / typical(configs['axonal'], 'step'):.2f}" if "axonal" in configs else "",
                f"{sizes.flops / step / peak:.0%}",
                f"{typical(runs, 'start'):.1f}",
                f"{typical(runs, 'memory') / 2**20:,.0f}",
                f"{runs[0]['parameters']:,}",
                f"{losses[name]:.3f}",
                f"{median(predicts) * 1e6:,.0f}" if predicts else "",
                f"{min(predicts) * 1e6:,.0f} to {max(predicts) * 1e6:,.0f}" if predicts else "",
            ]
        )
    header = "us/step", "range", "x Axonal", "of peak", "first epoch s", "MiB", "parameters", "loss"
    return table([workload, *header, f"predict {PREDICT_ROWS} us", "range"], rows)


def report(results):
    peak = results["peak_flops"]
    machine = results["machine"] + (f"; {results['gpu']}" if results.get("gpu") else "")
    parts, judged = [f"{machine}; matrix product {peak / 1e9:.0f} GFLOP/s."], []
    for workload, configs in by_workload(results).items():
        parts.append(workload_table(workload, configs, results))
        for measure, ratio, sign, bound in targets(workload, configs, results.get("suite")):
            met = ratio >= bound if sign == ">=" else ratio <= bound
            verdict = "met" if met else "MISSED"
            judged.append([workload, measure, f"{ratio:.2f}", f"{sign} {bound:.3g}", verdict])
    if results["quick"]:
        parts.append("A quick run only shows that everything works. Its times mean nothing.")
    elif judged:
        parts.append(table(["workload", "measure", "ratio", "target", "verdict"], judged))
    return "\n\n".join([*parts, *problems(results)])


if __name__ == "__main__":
    print(report(json.loads(Path(sys.argv[1]).read_text())))
