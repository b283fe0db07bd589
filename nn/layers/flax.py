"""A Flax module, linen or nnx, as a layer. Both libraries are imported on use."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from axonal.nn.initializers import JointInitializer, Part
from axonal.nn.layer import Axis, Layer
from axonal.nn.precision import cast_floats, is_float
from axonal.nn.scope import Scope

# The usual names of a module's mode, and the value of each in training.
_MODES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


class FlaxLayer(Layer):
    """Any linen or nnx module as a layer, with its state and randomness.

    Its variables are named by their paths, such as `Dense_0.kernel`. A linen module is initialised
    from the seed; an nnx module starts from the values that it holds, and is never changed.
    The policy overrides `dtype` and `param_dtype` throughout the module. An argument or attribute
    named `train`, `training`, `is_training`, `deterministic` or `use_running_average` is set for
    each pass. To save the model, pass the module to `register`.

    Attributes:
        module: A module that maps arrays to an array, or a tuple of arrays.
        method: The method to call.
        mixes: The axes along which the module mixes values; `None` for any. Masks on the other
            axes pass through.
        vocabulary: If the first input holds ids, their number, so that their range is checked.
    """

    module: Any
    method: str = "__call__"
    mixes: tuple[Axis, ...] | None = None
    vocabulary: int | None = None

    @property
    def mixed_axes(self) -> Sequence[Axis] | None:
        return self.mixes

    def check(self) -> None:
        from flax import linen, nnx

        known = isinstance(self.module, linen.Module | nnx.Module)
        self.require("module", known, "an instance of flax.linen.Module or flax.nnx.Module")
        self.require("method", hasattr(type(self.module), self.method), "a method of the module")
        self.require("mixes", isinstance(self.mixes, tuple | None), "a tuple of axes")
        self.require_positive("vocabulary")

    def forward(self, scope: Scope, first: Array, *rest: Array) -> Any:
        from flax import linen

        if self.vocabulary:
            first = scope.index(first, self.vocabulary)
        run = _run_linen if isinstance(self.module, linen.Module) else _run_nnx
        return cast_floats(run(self.module, self.method, scope, (first, *rest)), scope.dtype)


def _dotted_path(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator=".")


def _mode_arguments(function: Callable[..., Any], training: bool) -> dict[str, bool]:
    """Those of `_MODES` that a function takes, with their values in this mode."""
    parameters = inspect.signature(function).parameters
    return {name: training == value for name, value in _MODES.items() if name in parameters}


def _set_dtypes(module: Any, dtype: DTypeLike) -> None:
    # Cells make their carry in `param_dtype`. Elsewhere it only reaches initialisers, which linen
    # traces on every call and some of which fail in half precision.
    stored = dtype if hasattr(module, "initialize_carry") else jnp.float32
    for name, value in (("dtype", dtype), ("param_dtype", stored)):
        if name in vars(module) and ((old := getattr(module, name)) is None or is_float(old)):
            object.__setattr__(module, name, value)


def _call_linen(
    module: Any,
    entry: str,
    method: str,
    training: bool,
    dtype: DTypeLike,
    *arguments: Any,
    **options: Any,
) -> Any:
    """Call a linen module's `init` or `apply` in a mode and a dtype."""
    from flax import linen

    attributes = {name: training == _MODES[name] for name in _MODES.keys() & vars(module).keys()}
    modes = _mode_arguments(getattr(module, method), training)
    options |= {name: value for name, value in modes.items() if name not in attributes}

    # Modules are bound as copies, so setting their attributes leaves the user's own alone.
    def adjust(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        inner = context.module
        # A cell makes its carry before any method of it is intercepted, so its parent sets it.
        for candidate in (inner, *vars(inner).values()):
            if isinstance(candidate, linen.Module) and candidate.scope is not None:
                _set_dtypes(candidate, dtype)
        if context.method_name == "__call__":
            passed = inspect.signature(inner.__call__).bind_partial(*args, **kwargs).arguments
            for name, value in _mode_arguments(inner.__call__, training).items():
                if name not in passed and getattr(inner, name, False) is None:
                    kwargs = {**kwargs, name: value}
        return call(*args, **kwargs)

    with linen.intercept_methods(adjust):
        return getattr(module.clone(**attributes), entry)(*arguments, method=method, **options)


def _run_linen(module: Any, method: str, scope: Scope, inputs: Sequence[Array]) -> Any:
    from flax import linen

    # `initial` outlives this trace, so it holds the inputs' shapes and not the inputs.
    specs = [(x.shape, jnp.float32 if is_float(x.dtype) else x.dtype) for x in inputs]

    def initial(key: Array) -> dict[str, Any]:
        zeros = [jnp.zeros(*spec) for spec in specs]
        variables = _call_linen(module, "init", method, True, jnp.float32, key, *zeros)
        # What `sow` collects is a tuple that grows with each call, and so is no state.
        return {
            collection: tree
            for collection, tree in linen.meta.unbox(variables).items()
            if not any(map(_is_tuple, jax.tree.leaves(tree, _is_tuple))) or collection == "params"
        }

    def label(path: Sequence[Any]) -> str:
        return _dotted_path(path[1:] if path[0].key in ("params", "batch_stats") else path)

    joint = JointInitializer(
        lambda key: {label(p): v for p, v in jax.tree.leaves_with_path(initial(key))}
    )

    def read(path: Sequence[Any], spec: Any) -> Array:
        name = label(path)
        if path[0].key == "params":
            return scope.param(name, spec.shape, Part(joint, name))
        return scope.state(name, spec.shape, Part(joint, name), spec.dtype)

    variables = jax.tree.map_with_path(read, jax.eval_shape(initial, jax.random.key(0)))
    rngs = {"params": scope.key(), "dropout": scope.key()} if scope.training else {}
    options = {"rngs": rngs, "mutable": [name for name in variables if name != "params"]}
    outputs, updates = _call_linen(
        module, "apply", method, scope.training, scope.dtype, variables, *inputs, **options
    )
    for path, value in jax.tree.leaves_with_path(updates):
        scope.update(label(path), value)
    return outputs


def _is_tuple(value: Any) -> bool:
    return isinstance(value, tuple)


def _run_nnx(module: Any, method: str, scope: Scope, inputs: Sequence[Array]) -> Any:
    from flax import nnx

    def key() -> Array:
        # An nnx module always holds keys. Inference is repeatable, so there they are fixed.
        return scope.key() if scope.training else jax.random.key(0)

    def new_key(old: Array) -> Array:
        return jax.random.split(key(), old.shape) if old.shape else key()

    def read(trained: bool, path: Sequence[Any], value: Any) -> Array:
        name, init = _dotted_path(path).removesuffix(".value"), np.asarray(value)
        init = init.astype(np.float32) if init.dtype.kind == "V" else init  # bfloat16
        if trained:
            return scope.param(name, init.shape, init)
        return scope.state(name, init.shape, init, jnp.result_type(value))

    filters = nnx.Param, nnx.RngKey, nnx.RngCount, ...
    graphdef, *parts = nnx.split(module, *filters)
    params, keys, counts, state = parts
    clone = nnx.merge(
        graphdef,
        jax.tree.map_with_path(functools.partial(read, True), params),
        jax.tree.map_with_path(functools.partial(read, False), state),
        jax.tree.map(new_key, keys),
        jax.tree.map(jnp.zeros_like, counts),
    )
    for _, inner in nnx.iter_graph(clone):
        if isinstance(inner, nnx.Module):
            _set_dtypes(inner, scope.dtype)
            for name, value in _MODES.items():
                if isinstance(vars(inner).get(name, ""), bool | None):
                    setattr(inner, name, scope.training == value)
            if getattr(inner, "attention_fn", None) is nnx.dot_product_attention:
                inner.attention_fn = _attention  # type: ignore[attr-defined]
    call = getattr(clone, method)
    options: dict[str, Any] = _mode_arguments(call, scope.training)
    if "rngs" in inspect.signature(call).parameters:
        options["rngs"] = nnx.Rngs(key())
    outputs = call(*inputs, **options)
    for path, value in jax.tree.leaves_with_path(nnx.split(clone, *filters)[-1]):
        if (name := _dotted_path(path).removesuffix(".value")) in scope.facts.state:
            scope.update(name, value)
    return outputs


def _attention(query: Array, key: Array, value: Array, **options: Any) -> Any:
    """nnx's attention, off the path of it that computes a float64 softmax in float32."""
    from flax import nnx

    if query.dtype != jnp.float64:
        return nnx.dot_product_attention(query, key, value, **options)
    key, value = (jnp.repeat(x, query.shape[-2] // x.shape[-2], -2) for x in (key, value))
    weights = nnx.nn.attention.dot_product_attention_weights(query, key, **options)
    return jnp.einsum("...hqk,...khd->...qhd", weights, value)
