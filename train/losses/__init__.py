"""The built-in losses. Each gives one value per example or position."""

from collections.abc import Callable
from typing import Any

from axonal.core.errors import ConfigError, lookup
from axonal.train.losses.classification import (
    BinaryCrossEntropy,
    BinaryFocal,
    CrossEntropy,
    Focal,
    KLDivergence,
)
from axonal.train.losses.ctc import CTC
from axonal.train.losses.margins import CategoricalHinge, Hinge, MarginRanking, SoftMargin
from axonal.train.losses.overlap import BinaryDiceLoss, DiceLoss
from axonal.train.losses.regression import MAE, MSE, Cosine, Huber, LogCosh, Poisson, Quantile
from axonal.train.scores import Loss, Metric
from axonal.train.user_scores import FunctionLoss

LossLike = str | Loss | Callable[[Any, Any], Any]

NAMED: dict[str, Loss] = {
    loss.label: loss
    for loss in (
        *(MSE(), MAE(), CrossEntropy(), BinaryCrossEntropy(), Huber(), LogCosh(), Quantile()),
        *(Poisson(), Cosine(), KLDivergence(), Focal(), BinaryFocal(), CTC()),
        *(Hinge(), CategoricalHinge(), SoftMargin(), MarginRanking()),
        *(DiceLoss(), BinaryDiceLoss()),
    )
}


def resolve(loss: LossLike) -> Loss:
    """The loss that a name, an object or a function stands for."""
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, type):
        raise ConfigError(f"{loss.__name__} is a class. Write {loss.__name__}(), with parentheses.")
    if isinstance(loss, Metric):
        raise ConfigError(f"{loss.label!r} is a metric, not a loss. Pass it in metrics=[...].")
    if isinstance(loss, list | tuple):
        raise ConfigError("several losses go in a dict by output name, not in a list.")
    return FunctionLoss(loss) if callable(loss) else lookup("loss", loss, NAMED)
