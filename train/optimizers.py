"""Optimizers by name."""

import optax

from axonal.errors import ConfigError, lookup

# The default learning rate of each name, as in Keras and PyTorch.
_RATES = dict.fromkeys(
    ("adam", "adamw", "adamax", "adabelief", "nadam", "radam", "lamb", "rmsprop", "yogi"), 1e-3
) | {"sgd": 1e-2, "adagrad": 1e-2, "adadelta": 1.0, "adafactor": 1e-2, "lion": 1e-4}


def resolve(optimizer: str | optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """The transformation that a name stands for, able to take the loss as extra arguments."""
    if isinstance(optimizer, str):
        rate = lookup("optimizer", optimizer, _RATES)
        optimizer = getattr(optax, optimizer)(rate)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        name = getattr(optimizer, "__name__", None)
        fix = f"Call it: optax.{name}(1e-3)." if name else "For example, optax.adam(1e-3)."
        raise ConfigError(
            f"optimizer is a name or an Optax transformation, not {optimizer!r}. {fix}"
        )
    if not isinstance(optimizer, optax.GradientTransformation):
        # optax.MultiSteps is a class whose update takes any extra arguments.
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optimizer)
