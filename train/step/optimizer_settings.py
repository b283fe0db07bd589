"""An optimizer's settings by name. Optax keeps them only in the closures of its functions."""

import contextlib
import functools
import types
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.extend.core import JaxprEqn

from axonal.identity.code import closure_of, is_users
from axonal.identity.digests import digest
from axonal.identity.facts import Fact, Facts, describe
from axonal.identity.literals import literal_text

# Optax's names for a learning rate, and for the transformations that apply one.
_RATE_VARIABLES = ("learning_rate", "step_size", "step_size_fn")
_RATE_STEPS = ("scale", "scale_by_schedule")
_CODE = "optimizer's code"
_SELECTORS = ("mask", "param_labels")
_PLUMBING = ("chain", "init_empty_state", "with_extra_args_support", *_RATE_STEPS)


def describe_optimizer(
    optimizer: optax.GradientTransformation, params: object
) -> tuple[Facts, Facts]:
    """The facts of an optimizer apart from its learning rate, and those of the rate.

    A mask counts by what it selects among `params`, which may be abstract. The user's other
    functions count as the rate, since nothing says which of their numbers it is.
    """
    walk = _ClosureWalk(params)
    walk.visit((optimizer.init, optimizer.update), walk.settings)
    rate = walk.rate.facts() | ({_CODE: describe(walk.code)} if walk.code else {})
    return walk.settings.facts(), rate


def is_constant(rate: Facts) -> bool:
    """Whether these facts of a learning rate are those of a plain number."""
    return _CODE not in rate and rate["learning rate kind"].text == "plain"


def applies_rate(equation: JaxprEqn) -> bool:
    """Whether an operation of a trace belongs to Optax's learning rate or its schedule."""
    traceback = equation.source_info.traceback
    frames: list[Any] = traceback.frames if traceback else []
    return any(
        "optax" in frame.file_name and frame.function_name.partition(".")[0] in _RATE_STEPS
        for frame in frames
    )


class _Transformations:
    """Some of an optimizer's transformations, and their settings."""

    def __init__(self, title: str) -> None:
        self._title = title
        self.steps: dict[str, None] = {}
        self._settings: Facts = {}
        self._counts = Counter[str]()

    def add(self, step: str, name: str, text: str) -> None:
        label = f"{self._title} {name}".strip()
        self._counts[label] += 1
        label += f" ({self._counts[label]})" * (self._counts[label] > 1)
        # A setting that another version of Optax lacks, or keeps elsewhere, is not compared.
        self._settings[label] = Fact(text, valid_for=step)

    def facts(self) -> Facts:
        steps = Fact(", ".join(self.steps) or "plain", valid_for=f"optax {optax.__version__}")
        return {f"{self._title} kind": steps, **self._settings}


class _ClosureWalk:
    """Goes through the closures of Optax's functions."""

    def __init__(self, params: object) -> None:
        self._params = params
        self.settings = _Transformations("optimizer")
        self.rate = _Transformations("learning rate")
        self.code: list[object] = []
        self._seen: dict[int, object] = {}

    def visit(self, value: Any, group: _Transformations, step: str = "", name: str = "") -> None:
        """`step` is the transformation that holds the value, and `name` its variable there."""
        if name in _RATE_VARIABLES and group is not self.rate:
            # Optax's `scale` holds the rate with the sign of a descent.
            value = -value if name == "step_size" and isinstance(value, float) else value
            group, name = self.rate, ""
        if (text := literal_text(value)) is not None:
            group.add(step, name, text)
        elif isinstance(value, dict):
            for key, item in value.items():
                self.visit(item, group, step, str(key))
        elif isinstance(value, tuple | list):
            for item in value:
                self.visit(item, group, step, name)
        elif isinstance(value, functools.partial):
            self.visit((value.func, value.args, value.keywords), group, step, name)
        elif isinstance(value, type):  # A dtype, such as `jnp.bfloat16`.
            group.add(step, name, value.__name__)
        elif callable(value) and name in _SELECTORS and (chosen := self._selection(value)):
            group.add(step, name, chosen)
        elif callable(value):
            self._visit_function(value, group)

    def _selection(self, selector: Callable[[object], object]) -> str | None:
        """A digest of the mask or the labels that a function gives the parameters."""
        results: list[object] = []
        # One within another transformation may expect other arguments, and then counts as code.
        with contextlib.suppress(Exception):
            jax.eval_shape(lambda params: results.append(selector(params)), self._params)
            return digest(list(map(literal_text, jax.tree.leaves(results))))
        return None

    def _visit_function(self, function: Any, group: _Transformations) -> None:
        if isinstance(function, types.MethodType) and not is_users(type(function.__self__)):
            step, variables = type(function.__self__).__name__, vars(function.__self__)
            variables = variables if self._is_new(function.__self__) else {}
        elif isinstance(function, types.FunctionType) and not is_users(function):
            step = function.__qualname__.partition(".")[0]
            # `init` and `update` share their variables, which count once.
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            new = [name for name, cell in cells if self._is_new(cell)]
            variables = {name: v for name, v in closure_of(function).items() if name in new}
        else:
            self.code.append(function)
            return
        if step not in _PLUMBING:
            group.steps[step] = None
        self.visit(variables, group, step)

    def _is_new(self, holder: object) -> bool:
        is_new = id(holder) not in self._seen
        self._seen[id(holder)] = holder
        return is_new
