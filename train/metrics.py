"""The built-in metrics. Each is exact over an epoch, not a mean of batch means."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax import Array

from axonal.errors import ConfigError, lookup
from axonal.nn.layers.activations import Sigmoid, Softmax
from axonal.train import losses, targets
from axonal.train.scores import FunctionMetric, Loss, LossMetric, Metric, Task
from axonal.train.targets import Dims, Target

MetricLike = str | Metric | Loss | Callable[[Any, Any], Any]


class Accuracy(Metric):
    """The share of right answers: the top class, or a yes-or-no for each logit."""

    task: Task = dataclasses.field(default="classes", kw_only=True, repr=False)

    mixes_rows = False
    undoes = (Softmax, Sigmoid)

    def for_task(self, task: Task) -> Metric:
        return dataclasses.replace(self, task=task)

    def _binary(self, prediction: Dims) -> bool:
        return self.task == "binary" or len(prediction) == 1 or prediction[-1] == 1

    def target(self, prediction: Dims, given: Dims) -> Target:
        if self._binary(prediction):
            return targets.like_prediction(prediction, given, low=0, high=1)
        return targets.classes(prediction, given)

    def __call__(self, prediction: Array, target: Array) -> Array:
        if self._binary(prediction.shape):
            return (prediction > (0.5 if self.task == "values" else 0)) == (target > 0.5)
        labels = target if target.ndim < prediction.ndim else target.argmax(-1)
        return prediction.argmax(-1) == labels


NAMED: dict[str, Metric] = {metric.label: metric for metric in (Accuracy(),)}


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
