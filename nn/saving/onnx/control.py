"""Rules for calls, loops and branches."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from axonal.nn.saving.onnx.builder import Subgraph, Value
from axonal.nn.saving.onnx.movement import flip
from axonal.nn.saving.onnx.translator import Rule, Translator

_CALLS = "jit pjit closed_call custom_jvp_call custom_vjp_call checkpoint remat2"


def _call(t: Translator, equation: JaxprEqn, *inputs: Value) -> list[Value]:
    return t.inline(equation.params.get("jaxpr") or equation.params["call_jaxpr"], inputs)


def _expanded(t: Translator, equation: JaxprEqn, *inputs: Value) -> list[Value]:
    """Newer JAX has composite primitives, each of which can write itself in plain ones."""
    composite = equation.params["_prim"]
    arguments = jax.tree.unflatten(composite.in_tree, inputs)
    return jax.tree.leaves(t.call(composite.expand, *arguments), lambda x: isinstance(x, Value))


def _loop_body(t: Translator, carried: Sequence[Value]) -> Subgraph:
    """A body whose inputs are the step's number, the condition, and what is carried."""
    forms = [((), np.dtype(np.int64)), ((), np.dtype(bool)), *((x.shape, x.dtype) for x in carried)]
    return Subgraph([Value(t.fresh("carried"), *form) for form in forms])


def _add_outputs(t: Translator, values: Sequence[Value]) -> None:
    for value in values:
        t.output(t.fresh("result"), value)


def _scan(t: Translator, equation: JaxprEqn, *inputs: Value) -> list[str]:
    program, length, reverse = (equation.params[key] for key in ("jaxpr", "length", "reverse"))

    def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.ndim for a, b in zip(outer, inner, strict=True))

    # The values that are scanned over come last, and have one more axis outside the loop.
    unscanned = count_unstacked(equation.invars, program.in_avals)
    carries = count_unstacked(equation.outvars, program.out_avals)
    shared, carried = inputs[: unscanned - carries], inputs[unscanned - carries : unscanned]
    count = t.op("Squeeze", t.sizes([length]))
    with t.inside(_loop_body(t, carried)) as body:
        step, condition, *state = body.inputs
        index = t.op("Sub", np.array(-1, np.int64), step) if reverse else step
        rows = [Value(t.op("Gather", x, index), x.shape[1:], x.dtype) for x in inputs[unscanned:]]
        _add_outputs(t, [condition, *t.inline(program, [*shared, *state, *rows])])
    results = t.ops("Loop", len(equation.outvars), count, np.array(True), *carried, body=body)
    return [*results[:carries], *(flip(t, y, [0] * reverse) for y in results[carries:])]


def _while(t: Translator, equation: JaxprEqn, *inputs: Value) -> list[str]:
    params = equation.params
    cond_end = params["cond_nconsts"]
    body_end = cond_end + params["body_nconsts"]
    carried = inputs[body_end:]

    def condition(state: Sequence[Value]) -> Value:
        return t.inline(params["cond_jaxpr"], [*inputs[:cond_end], *state])[0]

    with t.inside(_loop_body(t, carried)) as body:
        state = t.inline(params["body_jaxpr"], [*inputs[cond_end:body_end], *body.inputs[2:]])
        _add_outputs(t, [condition(state), *state])
    return t.ops("Loop", len(carried), None, condition(carried), *carried, body=body)


def _cond(t: Translator, equation: JaxprEqn, index: Value, *inputs: Value) -> list[Value]:
    branches = equation.params["branches"]

    def from_branch(number: int) -> list[Value]:
        if number == len(branches) - 1:
            return t.inline(branches[number], inputs)
        with t.inside(Subgraph()) as chosen:
            _add_outputs(t, t.inline(branches[number], inputs))
        with t.inside(Subgraph()) as later:
            _add_outputs(t, from_branch(number + 1))
        test = t.op("LessOrEqual", index, np.array(number, index.dtype))
        names = t.ops("If", len(chosen.outputs), test, then_branch=chosen, else_branch=later)
        return [Value(n, v.shape, v.dtype) for n, v in zip(names, chosen.outputs, strict=True)]

    return from_branch(0)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_CALLS.split(), _call),
    "call_hi_primitive": _expanded,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
}
