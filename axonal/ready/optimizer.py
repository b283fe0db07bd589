"""The optimizer of the ready-made models."""

import jax
import optax

_WARMUP_STEPS = 50


def averaged_adamw(learning_rate: float, weight_decay: float) -> optax.GradientTransformation:
    """Schedule-free AdamW, whose weights are a running average of its steps.

    So they are as good at any epoch as after a decay of the learning rate, and early stopping need
    not know the length of the run. See Defazio et al., 2024: <https://arxiv.org/abs/2405.15682>.
    """
    rates = optax.warmup_constant_schedule(0, learning_rate, _WARMUP_STEPS)
    steps = optax.chain(
        optax.scale_by_rms(0.999, eps_in_sqrt=False, bias_correction=True),
        optax.add_decayed_weights(weight_decay, _is_no_bias),
        optax.scale_by_learning_rate(rates),
    )
    return optax.contrib.schedule_free(steps, rates, b1=0.95)


def _is_no_bias(params: optax.Params) -> optax.Params:
    """A bias that decayed would pull a quantile, or a rare class's probability, to the middle."""
    return jax.tree.map(lambda param: param.ndim > 1, params)
