"""The built-in metrics. Each is exact over an epoch, not a mean of batch means."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from axonal.core.errors import ConfigError, lookup
from axonal.train import losses
from axonal.train.metrics.counts import (
    F1,
    ConfusionMatrix,
    Dice,
    IoU,
    Precision,
    Recall,
    Specificity,
)
from axonal.train.metrics.curves import PrAuc, RocAuc
from axonal.train.metrics.decisions import Accuracy, TopKAccuracy
from axonal.train.metrics.errors import MASE, R2, RMSE, LossMetric, Perplexity
from axonal.train.metrics.quantiles import Coverage, Width
from axonal.train.scores import Loss, Metric
from axonal.train.user_scores import FunctionMetric

MetricLike = str | Metric | Loss | Callable[[Any, Any], Any]

_DEFAULTS: list[Metric] = [Accuracy(), RMSE(), R2(), Precision(), Recall(), Specificity(), F1()]
_DEFAULTS += [RocAuc(), PrAuc(), ConfusionMatrix(), Perplexity(), *map(TopKAccuracy, (2, 3, 5, 10))]
_DEFAULTS += [MASE(), Coverage(), Width(), Dice(), IoU()]
NAMED = {metric.label: metric for metric in _DEFAULTS}


def resolve(metric: MetricLike) -> Metric:
    """The metric that a name, an object or a function stands for. Any loss is one too."""
    if isinstance(metric, type):
        name = metric.__name__
        raise ConfigError(f"{name} is a class. Write {name}(), with parentheses.")
    if not callable(metric):
        metric = lookup("metric", metric, NAMED | losses.NAMED)
    if isinstance(metric, Metric):
        return metric
    return LossMetric(metric) if isinstance(metric, Loss) else FunctionMetric(metric)


def by_label(option: object) -> dict[str, Metric]:
    """The metrics of a list, of a dict that names them, or a single one, by their labels."""
    if isinstance(option, Mapping):
        metrics = [dataclasses.replace(resolve(m), name=name) for name, m in option.items()]
    else:
        listed: Sequence[Any] = (
            option if isinstance(option, list | tuple) else [option] * bool(option)
        )
        metrics = [resolve(metric) for metric in listed]
    labelled: dict[str, Metric] = {}
    for metric in metrics:
        if labelled.setdefault(metric.label, metric) is not metric:
            raise ConfigError(f"two metrics are named {metric.label!r}. Pass name= to one.")
    return labelled
