"""Comparing a run with a checkpoint of formats 1 to 3, by as much as those have recorded.

They describe a layer, a plan or a policy as the text of a call, such as
`Dense(units=4, use_bias=True)`. An option that the text leaves out counts as having its default.
The user's functions appear by the names and numbers that they use, and only for the loss.
"""

import ast
import dataclasses
import functools
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from axonal.data import Dataset
from axonal.data.dataset import pipeline
from axonal.data.released_checksums import released_checksum
from axonal.identity.differences import ABSENT, Difference
from axonal.identity.facts import default_options
from axonal.nn.layer import Layer, show_option
from axonal.nn.storage import storage_of
from axonal.train.checkpoints.store import Manifest
from axonal.train.objective.objective import Objective
from axonal.train.step.program import Program
from axonal.train.step.supervised import Supervised

Description = dict[str, object]
"""Values by name: each a literal, a dataclass such as a `Plan`, or a list of `LayerUse`s."""

_SETTINGS = int, float, str, np.generic, np.ndarray, jax.Array
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|.""", re.DOTALL)


class LayerUse(NamedTuple):
    """One call of a layer, with the names of the layers and inputs that feed it."""

    layer: Layer
    sources: tuple[str, ...]


class _CallText(NamedTuple):
    """An object as text: its class, each option, and what follows the closing bracket."""

    kind: str
    options: dict[str, str]
    suffix: str

    def __str__(self) -> str:
        options = ", ".join(f"{name}={text}" for name, text in self.options.items())
        return f"{self.kind}({options}){self.suffix}"


def differences(
    manifest: Manifest, program: Program, training: Dataset, validation: Dataset | None
) -> list[Difference]:
    """How the run of a checkpoint differs from this one."""
    batching = {f"data {name}": value for name, value in pipeline(training).signature().items()}
    rows = differing(manifest["description"], _description(program) | batching)
    # Format 1 has no purpose. Later ones leave out what they could not know, such as a loader's.
    saved, ours = manifest.get("purpose", {}), _purpose(program, training, validation)
    in_both = [name for name in ours if name in saved]
    return rows + differing({n: saved[n] for n in in_both}, {n: ours[n] for n in in_both})


def differing(saved: Mapping[str, str], ours: Description) -> list[Difference]:
    """Each value that differs, with the part of it that does on either side."""
    rows = []
    for name in {**saved, **ours}:
        if name not in saved or name not in ours:
            rows.append(Difference(name, saved.get(name, ABSENT), _text(ours.get(name, ABSENT))))
        elif sides := _contrast(saved[name], ours[name]):
            rows.append(Difference(name, *sides))
    return rows


def _description(program: Program) -> Description:
    common: Description = {"precision": program.precision, "logs": list(program.log_names)}
    if not isinstance(program, Supervised):
        return {"step": "custom", **common}
    graph, step = program.model.graph, program.definition
    layers: dict[str, list[LayerUse]] = {}
    for call in graph.calls:
        use = LayerUse(call.layer, tuple(map(graph.source, call.inputs)))
        layers.setdefault(f"layer {graph.name(call)}", []).append(use)
    return {
        **{f"input {name}": node.shape for name, node in graph.inputs.items()},
        **layers,
        **common,
        **({"plan": program.plan} if program.plan else {}),
        "accumulate": step.accumulate,
        "frozen": program.frozen.names(graph),
        **({"inference": sorted(step.inference)} if step.inference else {}),
    }


def _purpose(program: Program, training: Dataset, validation: Dataset | None) -> Description:
    losses = _losses(program.objective) if isinstance(program, Supervised) else {}
    known = {
        "data": released_checksum(training),
        "validation data": validation and released_checksum(validation),
        **{f"function for the {name}": _functions(loss) for name, loss in losses.items()},
    }
    return {name: value for name, value in known.items() if value} | losses


def _losses(objective: Objective) -> Description:
    parts: Description = {}
    for head in objective.heads:
        of = f" of {head.name!r}" if head.name else ""
        given = head.class_weight if isinstance(head.class_weight, Mapping) else {}
        weights = {int(label): float(w) for label, w in given.items()}
        parts |= {f"loss{of}": head.loss, f"class_weight{of}": dict(sorted(weights.items()))}
    parts |= {f"loss of {j.name!r}" if j.name else "loss": j.loss for j in objective.joints}
    penalties = [(layer, name, p.l1, p.l2) for p, layer, name in objective.penalties]
    return parts | {"loss_weights": objective.factors, "penalties": penalties or None}


def _functions(fact: object) -> str:
    """The functions among a fact's options, each with the names and the numbers that it uses."""
    options = [getattr(value, f.name) for value, _ in _objects(fact) for f in _fields(value)]
    return "; ".join(map(_function_text, filter(callable, options)))


def _function_text(function: object) -> str:
    """A function with the names and the numbers that it uses."""
    if isinstance(function, functools.partial):
        given = _settings([*function.args, *function.keywords.values()])
        return f"{_function_text(function.func)} with {given}"
    if not inspect.isfunction(plain := inspect.unwrap(function)):  # type: ignore[arg-type]
        return f"{_show(function)}{_settings(getattr(function, '__dict__', {}).values())}"
    seen, code = inspect.getclosurevars(plain), plain.__code__
    bound = {**seen.globals, **seen.nonlocals, **(plain.__kwdefaults__ or {})}
    # Which integers are among a function's constants depends on the version of Python.
    floats = [constant for constant in code.co_consts if isinstance(constant, float)]
    used = _settings([*map(bound.get, sorted(bound)), *(plain.__defaults__ or ()), *floats])
    return f"{plain.__name__}({', '.join([*sorted(code.co_names), *map(str, used)])})"


def _settings(values: Iterable[object]) -> list[object]:
    """The numbers, words and short arrays among some values."""
    arrays = (np.asarray(v) for v in values if isinstance(v, _SETTINGS) and np.size(v) <= 64)
    return [array.tolist() for array in arrays]


def _objects(fact: object) -> list[tuple[object, str]]:
    """The dataclasses in a fact, each with the text that follows it."""
    if isinstance(fact, list) and all(isinstance(use, LayerUse) for use in fact):
        return [(use.layer, f" of {', '.join(use.sources)}") for use in fact]
    return [(fact, "")] if dataclasses.is_dataclass(fact) else []


def _text(fact: object) -> str:
    calls = [_call(value, suffix) for value, suffix in _objects(fact)]
    return _without_addresses("; ".join(map(str, calls)) if calls else str(fact))


def _call(value: object, suffix: str) -> _CallText:
    options = {field.name: _show(getattr(value, field.name)) for field in _fields(value)}
    return _CallText(type(value).__name__, options, suffix)


def _fields(value: object) -> tuple[dataclasses.Field[object], ...]:
    assert dataclasses.is_dataclass(value)
    return dataclasses.fields(value)


def _defaults(value: object) -> dict[str, str]:
    defaults = default_options(type(value))
    return {f.name: _show(defaults[f.name]) for f in _fields(value) if f.name in defaults}


def _show(option: object) -> str:
    return _without_addresses(show_option(option.name if isinstance(option, np.dtype) else option))


def _without_addresses(text: str) -> str:
    return re.sub(r" at 0x\w+", "", text)


def _contrast(saved: str, fact: object) -> tuple[str, str] | None:
    """What differs between a saved fact and ours, if anything does."""
    objects, ours = _objects(fact), _text(fact)
    # The first release wrote `repr`, which a user's own class may have defined in any way.
    as_repr = _without_addresses("; ".join(f"{value!r}{suffix}" for value, suffix in objects))
    if saved == ours or (objects and saved == as_repr):
        return None
    before = list(_parse(saved))
    if not objects or len(before) != len(objects):
        return saved, ours
    for old, (value, suffix) in zip(before, objects, strict=True):
        new, options = _call(value, suffix), _defaults(value) | old.options
        # A quantized layer was wrapped, and the wrapper's text has only its title.
        is_int8 = isinstance(value, Layer) and storage_of(value) == "int8"
        wrapped = old.kind, old.options.get("layer"), old.suffix
        if is_int8 and wrapped == ("Int8", show_option(value), suffix):
            continue
        if old.kind != new.kind:
            return saved, ours
        sides = options, new.options
        changed = [k for k in new.options | options if not _same(*(s.get(k) for s in sides))]
        if changed or old.suffix != new.suffix:
            theirs, own = ({k: side[k] for k in changed if k in side} for side in sides)
            return str(old._replace(options=theirs)), str(new._replace(options=own))
    return None


def _same(first: str | None, second: str | None) -> bool:
    """Whether two options are equal: as values where both are literals, and otherwise as text."""
    if first is None or second is None or first == second:
        return first == second
    try:
        return bool(ast.literal_eval(first) == ast.literal_eval(second))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return False


def _parse(text: str) -> Iterator[_CallText]:
    """The calls in a fact's text, up to the first thing that is not one."""
    while opening := re.match(r"(\w+)\(", text):
        parts, depth = [""], 0
        for token in _TOKEN.finditer(text, opening.end()):
            depth += (token[0] in "([{") - (token[0] in ")]}")
            if depth < 0:
                break
            if depth == 0 and token[0] == ",":
                parts.append("")
            else:
                parts[-1] += token[0]
        else:
            return
        pairs = (part.strip().partition("=") for part in parts if part)
        suffix, *rest = re.split(r"; (?=\w+\()", text[token.end() :], maxsplit=1)
        yield _CallText(opening[1], {name: value for name, _, value in pairs}, suffix)
        text = "".join(rest)
