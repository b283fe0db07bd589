"""A model's LoRA adapters in PEFT's format."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from axonal.codecs.published import Published
from axonal.codecs.text import Task
from axonal.core.errors import CheckpointError, ConfigError
from axonal.nn.graph.graph import Graph
from axonal.nn.host_arrays import HostArray
from axonal.nn.published import hub
from axonal.nn.published.adapter_reading import DOWN, PREFIX, TASK_TYPES, UP
from axonal.nn.published.family import HEAD, Blueprint
from axonal.nn.published.tensor_names import Tensor, by_published_name, variables_of
from axonal.nn.storage import storage_of
from axonal.nn.transforms.quantization import as_float
from axonal.nn.weights import Weights

_MERGE = "Save the whole model: nn.save_pretrained(folder, *nn.merge_lora(model, weights))."
_OF_MODULES = ".weight", ".bias", ".running_mean", ".running_var"
_HALF = ml_dtypes.bfloat16, np.float16


def contents(
    base: Graph,
    weights: Weights,
    factors: Mapping[str, float],
    blueprint: Blueprint,
    published: Published,
) -> tuple[dict[str, Any], dict[str, HostArray]]:
    """The settings and the tensors of an adapter, with the layers that were trained in full.

    Args:
        base: The graph without its adapters.
        factors: Each adapter's `alpha / rank`, by the name of its layer.
    """
    tensors = by_published_name(blueprint.for_adapters(), variables_of(as_float(base)))
    arrays: dict[str, HostArray] = {}
    ranks, alphas, in_out = {}, {}, False
    for name, tensor in tensors.items():
        layers = [layer for layer, variable in tensor.variables if variable == "kernel"]
        if any(layer in factors for layer in layers):
            module = name.removesuffix(".weight")
            down, up, factor = _joined(layers, base, weights, factors)
            arrays |= {module + DOWN: down, module + UP: up}
            ranks[module], alphas[module] = len(down), factor * len(down)
            in_out |= not tensor.is_transposed
    changed = _changed_layers(base, weights, blueprint, published)
    changed |= base.matching(HEAD) if blueprint.task in TASK_TYPES.values() else set()
    whole = {n: t for n, t in tensors.items() if any(layer in changed for layer, _ in t.variables)}
    for name, tensor in whole.items():
        _check_whole(name, tensor, ranks, published.name)
        arrays[name] = tensor.array(weights)
    (rank, _), (alpha, _) = (Counter(each.values()).most_common(1)[0] for each in (ranks, alphas))
    settings = {
        "peft_type": "LORA",
        "task_type": _task_type(blueprint.task, base),
        "base_model_name_or_path": published.name,
        "revision": published.revision,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "rank_pattern": {module: own for module, own in ranks.items() if own != rank},
        "alpha_pattern": {module: own for module, own in alphas.items() if own != alpha},
        "target_modules": list(ranks),
        "fan_in_fan_out": in_out,
        # PEFT takes a classifier whole, also one of several layers.
        "modules_to_save": sorted({_outermost_head(_module(name)) for name in whole}) or None,
    }
    return settings, {PREFIX + name: array for name, array in arrays.items()}


def _task_type(task: Task, graph: Graph) -> str | None:
    if "image" in graph.inputs:
        return None
    if task == "generation":
        return "SEQ_2_SEQ_LM" if "decoder_ids" in graph.inputs else "CAUSAL_LM"
    known = {its_task: name for name, its_task in TASK_TYPES.items()}
    return (known | {"states": "FEATURE_EXTRACTION"}).get(task)


def _joined(
    layers: list[str], base: Graph, weights: Weights, factors: Mapping[str, float]
) -> tuple[HostArray, HostArray, float]:
    """One adapter for the layers of a module: its `down`, its `up` and its factor.

    Those of a fused module's layers lie side by side, each with its own rows of the result.
    """
    import scipy.linalg  # It is slow to import.

    factor = next(float(factors[layer]) for layer in layers if layer in factors)
    downs, ups = [], []
    for layer in layers:
        if layer in factors:
            down, up = (weights.params[f"{layer}/lora/{end}"]["kernel"] for end in ("down", "up"))
            downs.append(np.asarray(down, np.float32).T)
            ups.append(np.asarray(up, np.float32).T * np.float32(factors[layer] / factor))
        else:
            kernel = {**base.state.get(layer, {}), **base.params.get(layer, {})}["kernel"]
            ups.append(np.zeros((kernel.shape[-1], 0), np.float32))
    return np.ascontiguousarray(np.concatenate(downs)), scipy.linalg.block_diag(*ups), factor


def _changed_layers(
    graph: Graph, weights: Weights, blueprint: Blueprint, published: Published
) -> set[str]:
    """The layers that are not those of the base model. One in int8 cannot have trained."""
    try:
        stored = hub.Repository(published.name, published.revision).tensors()
    except CheckpointError as error:
        raise CheckpointError(f"an adapter needs its base model, but {error}\n{_MERGE}") from None
    originals = {_canonical(name, blueprint): name for name in stored}
    packed = {name for layer, name in graph.names.items() if storage_of(layer) != "float"}
    changed = set[str]()
    for name, tensor in by_published_name(blueprint, variables_of(as_float(graph))).items():
        layers = {layer for layer, _ in tensor.variables}
        original = originals.get(_canonical(name, blueprint))
        if not (
            layers & packed or (original and _is_cast(tensor.array(weights), stored[original]))
        ):
            changed |= layers
    return changed


def _check_whole(name: str, tensor: Tensor, adapted: Collection[str], base: str) -> None:
    """PEFT cannot hold a whole layer beside its adapter, nor a table that may be tied."""
    layer, variable = tensor.variables[0]
    if _module(name) in adapted or variable == "embedding" or not name.endswith(_OF_MODULES):
        raise ConfigError(
            f"layer {layer!r} is not that of {base}, and an adapter cannot hold it.\n{_MERGE}"
        )


def _is_cast(ours: HostArray, original: HostArray) -> bool:
    """Whether an array is the original, or that as some policy has rounded it."""
    with np.errstate(over="ignore"):
        rounded = (original.astype(dtype).astype(ours.dtype) for dtype in (ours.dtype, *_HALF))
        return any(np.array_equal(ours, each) for each in rounded)


def _canonical(tensor: str, blueprint: Blueprint) -> str:
    """A tensor's name without the prefix, and without the older words for a norm's."""
    bare = tensor.removeprefix(blueprint.prefix)
    return bare.replace(".gamma", ".weight").replace(".beta", ".bias")


def _module(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def _outermost_head(module: str) -> str:
    return "classifier" if module.startswith("classifier.") else module
