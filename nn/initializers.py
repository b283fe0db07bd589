"""Initial values of parameters.

The named initialisers draw with NumPy: that compiles nothing, so a model starts at once, and it
gives the same weights on every backend.
"""

import dataclasses
import hashlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from axonal.core.errors import ConfigError, ShapeError, brief, lookup
from axonal.nn.host_arrays import HostArray

Init = str | float | HostArray | Callable[..., Any]
"""An initialiser's name, a constant, an array, or a JAX `(key, shape, dtype)` function."""

_Dims = tuple[int, ...]
_Draw = Callable[[np.random.Generator, _Dims], HostArray]

# The standard deviation of a unit normal cut at two standard deviations.
_TRUNCATED_STD = 0.87962566103423978


def _truncated_normal(rng: np.random.Generator, shape: _Dims) -> HostArray:
    values = rng.standard_normal(math.prod(shape), np.float32)
    while (outside := np.flatnonzero(np.abs(values) > 2)).size:
        values[outside] = rng.standard_normal(outside.size, np.float32)
    return values.reshape(shape)


def _uniform(rng: np.random.Generator, shape: _Dims) -> HostArray:
    return 2 * rng.random(shape, np.float32) - 1


def _variance_scaling(
    rng: np.random.Generator, shape: _Dims, *, gain: float, fan: Literal["in", "avg"], uniform: bool
) -> HostArray:
    fan_in, fan_out = math.prod(shape[:-1] or shape), math.prod(shape[:-2] + shape[-1:])
    variance = gain / ((fan_in + fan_out) / 2 if fan == "avg" else fan_in)
    if uniform:
        return np.asarray(_uniform(rng, shape) * math.sqrt(3 * variance))
    return np.asarray(_truncated_normal(rng, shape) * (math.sqrt(variance) / _TRUNCATED_STD))


def _orthogonal(rng: np.random.Generator, shape: _Dims) -> HostArray:
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q = q * np.sign(np.diag(r))
    return np.reshape(q if rows >= columns else q.T, shape)


_NAMED: dict[str, _Draw] = {
    "zeros": lambda rng, shape: np.zeros(shape, np.float32),
    "ones": lambda rng, shape: np.ones(shape, np.float32),
    "identity": lambda rng, shape: np.eye(math.prod(shape[:-1]), shape[-1]).reshape(shape),
    "normal": lambda rng, shape: 0.05 * rng.standard_normal(shape, np.float32),
    "truncated_normal": lambda rng, shape: 0.05 * _truncated_normal(rng, shape),
    "uniform": lambda rng, shape: 0.05 * _uniform(rng, shape),
    "glorot_uniform": partial(_variance_scaling, gain=1.0, fan="avg", uniform=True),
    "glorot_normal": partial(_variance_scaling, gain=1.0, fan="avg", uniform=False),
    "he_uniform": partial(_variance_scaling, gain=2.0, fan="in", uniform=True),
    "he_normal": partial(_variance_scaling, gain=2.0, fan="in", uniform=False),
    "lecun_uniform": partial(_variance_scaling, gain=1.0, fan="in", uniform=True),
    "lecun_normal": partial(_variance_scaling, gain=1.0, fan="in", uniform=False),
    "orthogonal": _orthogonal,
}


class Unsaved:
    """Stands, in a loaded model, for an initialiser function that its file could not hold."""

    def __call__(self, *arguments: Any) -> Any:
        raise ConfigError(
            "this model was loaded from a file, without an initialiser that was not registered, "
            "so it cannot draw new weights.\n"
            "Start from the loaded ones, with init(reuse=weights) or fit(weights=weights); or "
            "pass the initialiser to nn.register before saving."
        )


class JointInitializer:
    """Variables that one function of a key initialises together, as a Flax module's `init` does."""

    def __init__(self, function: Callable[[jax.Array], dict[str, Any]]) -> None:
        self._function = function
        self._pending: dict[tuple[int, str], dict[str, Any]] = {}

    def draw(self, seed: int, path: str, name: str) -> HostArray:
        """One variable's values. The others are kept until asked for, so it runs once."""
        layer = path.removesuffix(name)
        drawn = self._pending.get((seed, layer), {})
        if name not in drawn:
            with jax.enable_x64(False):
                drawn = jax.jit(self._function)(_key(_digest(seed, layer)))
            self._pending = {(seed, layer): drawn}
        return np.asarray(drawn.pop(name))


@dataclasses.dataclass(frozen=True)
class Part:
    """The initialiser of one variable of a `JointInitializer`."""

    joint: JointInitializer
    name: str


def check(init: Init | Part, shape: _Dims) -> None:
    """Raise unless `init` can give values of this shape."""
    if isinstance(init, Unsaved | Part):
        return
    if isinstance(init, str):
        lookup("initialiser", init, _NAMED)
    elif callable(init):
        try:
            actual = jax.eval_shape(lambda: init(jax.random.key(0), shape, jnp.float32)).shape
        except Exception as error:
            raise ConfigError(
                f"the initialiser failed for shape {shape} ({brief(error)}). It is called as "
                "init(key, shape, dtype), like jax.nn.initializers.he_normal()."
            ) from None
        if actual != shape:
            raise ShapeError(f"the initialiser gives shape {actual}, but {shape} is needed.")
    elif np.asarray(init).dtype.kind not in "biuf":
        raise ConfigError(f"an initialiser is a name, a number, an array or a function: {init!r}.")
    elif np.shape(init) not in ((), shape):
        raise ShapeError(f"the initial values have shape {np.shape(init)}, but {shape} is needed.")


def draw(init: Init | Part, shape: _Dims, seed: int, name: str) -> HostArray:
    """Initial values that depend only on the seed and the name. Random ones are float32."""
    if isinstance(init, Part):
        return init.joint.draw(seed, name, init.name)
    digest = _digest(seed, name)
    if isinstance(init, str):
        rng = np.random.default_rng(int.from_bytes(digest, "little"))
        return np.asarray(_NAMED[init](rng, shape), np.float32)
    if callable(init):
        with jax.enable_x64(False), jax.ensure_compile_time_eval():
            return np.asarray(init(_key(digest), shape, jnp.float32))
    return np.broadcast_to(np.asarray(init), shape)


def _digest(seed: int, name: str) -> bytes:
    return hashlib.sha256(f"{seed}:{name}".encode()).digest()


def _key(digest: bytes) -> jax.Array:
    words = jnp.asarray(np.frombuffer(digest[:8], "<u4"))
    key: jax.Array = jax.random.wrap_key_data(words, impl="threefry2x32")
    return key
