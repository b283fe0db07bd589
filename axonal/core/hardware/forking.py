"""Refusing to compute in a forked child, where JAX would hang: its threads were not copied."""

import os

import jax

from axonal.core.errors import DeviceError

_started_before_fork = False
_is_forked_child = False


def refuse_in_forked_child() -> None:
    """Raise if this process was forked from one in which JAX had started."""
    if _is_forked_child:
        raise DeviceError(
            "this process was forked from one that had already used JAX, so JAX would hang here.\n"
            "Start workers with multiprocessing.get_context('spawn'), or load the model in each "
            "worker\nafter the fork. With gunicorn, leave out --preload."
        )


def _jax_has_started() -> bool:
    # JAX has no public way to ask, but it refuses to change this setting once it has started.
    count = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", abs(count) + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False


def _before_fork() -> None:
    global _started_before_fork
    _started_before_fork = _started_before_fork or _jax_has_started()


def _after_fork_in_child() -> None:
    global _is_forked_child
    _is_forked_child = _started_before_fork


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
