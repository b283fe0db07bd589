"""One measurement in a process of its own. `compare.py` starts it, with a job as JSON."""

import contextlib
import dataclasses
import importlib
import json
import re
import resource
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from workloads import PREDICT_ROWS, named

MOST_EPOCHS = 6
BUDGET_SECONDS, PREDICT_SECONDS = 2.5, 1.5


class Enough(BaseException):
    """Ends training from a callback, in the same way in every framework."""


def train(job, folder):
    """Time every epoch after the first, up to the last that fits the budget, and at least one."""
    workload = dataclasses.replace(named(job["workload"], job["quick"]), steps=job["steps"])
    x, y = (np.load(folder / f"{job['workload']}-{name}.npy") for name in "xy")
    framework = importlib.import_module(f"with_{job['framework']}")
    ends, losses = [], []

    def epoch_end(loss):
        ends.append(time.monotonic())
        losses.append(float(loss))
        timed = len(ends) - 1
        if timed and (job["quick"] or (ends[-1] - ends[0]) * (timed + 1) / timed > BUDGET_SECONDS):
            raise Enough

    if job["on_gpu"] and job["framework"] == "torch" and not framework.torch.cuda.is_available():
        sys.exit("This PyTorch finds no GPU. Install its build for CUDA.")
    model = framework.build(workload)
    with contextlib.suppress(Enough):
        framework.fit(model, workload, x, y, MOST_EPOCHS, epoch_end, **job["options"])
    result = {
        "step": statistics.median(np.diff(ends)) / workload.steps,
        "start": ends[0] - job["started"],
        "memory": framework.gpu_memory() if job["on_gpu"] else peak_memory(),
        "losses": losses,
        "parameters": framework.count_parameters(model),
    }
    if job["suite"] == "gpu":
        return result
    if hasattr(framework, "predictor"):
        rows = np.resize(x, (PREDICT_ROWS, *x.shape[1:]))
        predict = framework.predictor(model, workload, rows, **job["options"])
        result["batch_predict"] = time_calls(predict, 0 if job["quick"] else PREDICT_SECONDS)
    if job["framework"] == "axonal":
        result |= framework.time_predict(model, x[:1])
    return result


def time_calls(call, budget):
    """The median seconds of a warm call, over this many seconds of them."""
    call()
    seconds = []
    while not seconds or sum(seconds) < budget:
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def peak_memory():
    """Peak resident bytes. On Linux, `getrusage` would count the peak of our parent too."""
    status = Path("/proc/self/status")
    if status.exists():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def matrix_peak(job):
    """The most FLOP/s that JAX, or NumPy on a CPU, reaches on a large matrix product."""
    import jax

    place = jax.devices()[0]
    on_gpu = place.platform == "gpu"
    size = 256 if job["quick"] else 8192 if on_gpu else 2048
    host = np.random.default_rng(0).standard_normal((size, size), dtype=np.float32)
    product = jax.jit(lambda x: jax.numpy.matmul(x, x, precision="highest"))

    def peak(dtype):
        x = jax.device_put(host).astype(dtype)
        calls = [lambda: product(x).block_until_ready()]
        calls += [lambda: host @ host] * (dtype == "float32" and not on_gpu)
        return 2 * size**3 / min(time_calls(call, 0) for call in calls for _ in range(3))

    peaks = {"peak_flops": peak("float32")}
    peaks |= {"peak_half_flops": peak("bfloat16")} if job["suite"] == "gpu" else {}
    return peaks | {"gpu": place.device_kind if on_gpu else None}


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    output = Path(job["output"])
    result = train(job, output.parent) if "workload" in job else matrix_peak(job)
    output.write_text(json.dumps(result))
