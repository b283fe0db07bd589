"""The optimizer of the ready-made models."""

import optax

_WARMUP_STEPS = 50


def averaged_adamw(learning_rate: float, weight_decay: float) -> optax.GradientTransformation:
    """Schedule-free AdamW, whose weights are a running average of its steps.

    So they are as good at any epoch as after a decay of the learning rate, and early stopping need
    not know the length of the run. See Defazio et al., 2024: <https://arxiv.org/abs/2405.15682>.
    """
    return optax.contrib.schedule_free_adamw(
        learning_rate, _WARMUP_STEPS, b1=0.95, weight_decay=weight_decay
    )
