"""Reading a LoRA adapter that PEFT saved."""

import collections
import dataclasses
import math
import re
from pathlib import Path
from typing import Any, Self

import numpy as np

from axonal.codecs.published import Published
from axonal.codecs.text import Task
from axonal.core.errors import CheckpointError, ConfigError, ShapeError, listing
from axonal.nn.host_arrays import HostArray
from axonal.nn.model import Model
from axonal.nn.published import hub
from axonal.nn.published.config import Config
from axonal.nn.published.family import HEAD, Blueprint
from axonal.nn.saving import shards
from axonal.nn.saving.foreign import import_weights
from axonal.nn.transforms.lora import add_lora
from axonal.nn.weights import Weights

TENSORS, PREFIX = "adapter_model.safetensors", "base_model.model."
DOWN, UP = ".lora_A.weight", ".lora_B.weight"
TUNED_CONFIG = "tuned_config.json"
"""The `config.json` of the tuned model, with its labels, for which PEFT's files have no place."""

TASK_TYPES: dict[str, Task] = {"SEQ_CLS": "classification", "TOKEN_CLS": "tagging"}
_LAST_LAYER = re.compile(r"(classifier(\.out_proj|\.1)?|score)\.weight")
# Any other start, such as PiSSA's, has changed the base too.
_PLAIN_STARTS = (None, True, "gaussian", "eva", "orthogonal")
# The tensors show which layers were chosen and their ranks. The rest acts in training alone.
_IGNORED = """
    auto_mapping peft_version inference_mode r rank_pattern target_modules exclude_modules
    layers_to_transform layers_pattern modules_to_save fan_in_fan_out lora_dropout bias eva_config
    megatron_core qalora_group_size ensure_weight_tying
"""


class Adapter(hub.Repository):
    """An adapter's files, and the base model's where it has none of a name."""

    def __init__(self, own: hub.Repository, config: Config) -> None:
        super().__init__(own.address, own.revision)
        self._config = config
        config.require(peft_type="LORA")
        if config.raw("init_lora_weights") not in _PLAIN_STARTS:
            config.refuse("init_lora_weights", "Save the result of PEFT's merge_and_unload().")
        config.ignore(f"{_IGNORED} task_type lora_alpha alpha_pattern use_rslora")
        name, revision = config.get("base_model_name_or_path", ""), config.raw("revision")
        config.refuse_unread()
        if own.file(hub.CONFIG, optional=True) and own.has_weights():
            self.base = own
        elif name:
            self.base = hub.Repository(name, revision)
        else:
            config.refuse("base_model_name_or_path", "Give it the name or the folder of the base.")
        if (path := own.file(TENSORS)) is None:
            raise CheckpointError(f"{own.name} has no {TENSORS}, and a pickle could run code.")
        self._tensors = {key.removeprefix(PREFIX): x for key, x in shards.Shards(path).items()}

    @classmethod
    def of(cls, source: hub.Repository) -> Self | None:
        """The adapter that a source holds, if any."""
        if (settings := source.json(hub.ADAPTER)) is None:
            return None
        # PEFT writes each of its many variants, as false where it is not used.
        used = {key: value for key, value in settings.items() if value is not False}
        return cls(source, Config(used, f"the {hub.ADAPTER} of {source.name}"))

    def file(self, name: str, *, optional: bool = False) -> Path | None:
        return super().file(name, optional=True) or self.base.file(name, optional=optional)

    def with_its_head(self, base: Published) -> Published:
        """The base model with room for the adapter's own classifier, if that is not the base's."""
        last = [x for name, x in self._tensors.items() if _LAST_LAYER.fullmatch(name)]
        if not last or base.classes or base.task:
            return base
        task = TASK_TYPES.get(self._config.get("task_type", ""), "classification")
        kind = "ForTokenClass" if task == "tagging" else "For(Sequence|Image)Class"
        is_alike = re.search(kind, str(base.config.get("architectures")))
        if is_alike and len(base.config.get("id2label") or "01") == len(last[0]):
            return base
        return dataclasses.replace(base, classes=len(last[0]), task=task)

    def labels(self, base: Published) -> Config:
        """The settings that name the classes. A new head has the base's only in number."""
        is_tuned = base.classes or self.file(TUNED_CONFIG, optional=True)
        return self.settings(TUNED_CONFIG) if is_tuned else self.base.settings(hub.CONFIG)

    def applied(
        self, model: Model, weights: Weights, blueprint: Blueprint, *, with_head: bool
    ) -> tuple[Model, Weights]:
        """The model with the adapters, and with the layers that were trained in full."""
        whole = {n: x for n, x in self._tensors.items() if not n.endswith((DOWN, UP))}
        if not with_head:
            whole = {n: x for n, x in whole.items() if not _is_of_head(blueprint, n)}
        try:
            weights = _with_whole_layers(model, weights, blueprint, whole) if whole else weights
            return self._with_adapters(model, weights, blueprint)
        except (ConfigError, ShapeError, LookupError) as error:
            raise CheckpointError(
                f"the adapter {self.name} does not fit {self.base.name}: {error}"
            ) from None

    def _with_adapters(
        self, model: Model, weights: Weights, blueprint: Blueprint
    ) -> tuple[Model, Weights]:
        layers = {name.replace("/", "."): name for name in model.graph.params}
        kernels: dict[str, HostArray] = {}
        alike = collections.defaultdict(list)
        for module in (name.removesuffix(DOWN) for name in self._tensors if name.endswith(DOWN)):
            down, up = self._tensors[module + DOWN], self._tensors[module + UP]
            # A fused module, as GPT-2 has, is several layers here, which share its `down`.
            parts = [name.rpartition(".")[0] for name in blueprint.rename(f"{module}.weight")]
            if not all(part in layers for part in parts):
                raise ConfigError(f"no layer is its {module!r}.")
            for part, rows in zip(parts, np.split(up, len(parts)) if parts else (), strict=True):
                kernels |= {f"{part}.lora.down.kernel": down.T, f"{part}.lora.up.kernel": rows.T}
                alike[len(down), self._alpha(module, len(down))].append(layers[part])
        for (rank, alpha), names in alike.items():
            model, weights = add_lora(model, weights, names, rank, alpha)
        return model, import_weights(kernels, model, weights=weights)[0]

    def _alpha(self, module: str, rank: int) -> float:
        """The alpha that gives a module's factor, when it is divided by the rank."""
        patterns: dict[str, Any] = self._config.get("alpha_pattern", {})
        own = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = float(next(own, self._config.get("lora_alpha", 8.0)))
        return alpha * math.sqrt(rank) if self._config.get("use_rslora", False) else alpha


def _is_of_head(blueprint: Blueprint, tensor: str) -> bool:
    return all(name.startswith(f"{HEAD}.") for name in blueprint.rename(tensor))


def _with_whole_layers(
    model: Model, weights: Weights, blueprint: Blueprint, tensors: dict[str, HostArray]
) -> Weights:
    def rename(tensor: str) -> Any:  # PEFT keeps the bias of an adapted layer under this name.
        return blueprint.rename(tensor.replace(".base_layer.", "."))

    weights, report = import_weights(tensors, model, rename=rename, weights=weights)
    if unexpected := [tensor for tensor in report.unused if rename(tensor)]:
        raise ConfigError(f"no layer takes {listing(map(repr, unexpected), 4)}.")
    has_head = any(name.startswith(HEAD) for name in report.matched)
    if has_head and (lacking := [name for name in report.missing if name.startswith(HEAD)]):
        raise ConfigError(f"it has a head, but not its {listing(lacking)}.")
    return weights
