"""Training: the trainer, losses, metrics and handlers."""

from axonal.train.audit import Audit
from axonal.train.events import Event, Handler
from axonal.train.functions import row_wise
from axonal.train.losses.classification import (
    BinaryCrossEntropy,
    BinaryFocal,
    CrossEntropy,
    Focal,
    KLDivergence,
)
from axonal.train.losses.ctc import CTC
from axonal.train.losses.margins import CategoricalHinge, Hinge, MarginRanking, SoftMargin
from axonal.train.losses.regression import MAE, MSE, Cosine, Huber, LogCosh, Poisson, Quantile
from axonal.train.metrics.counts import F1, ConfusionMatrix, Precision, Recall, Specificity
from axonal.train.metrics.curves import PrAuc, RocAuc
from axonal.train.metrics.decisions import Accuracy, TopKAccuracy
from axonal.train.metrics.errors import R2, RMSE, Perplexity
from axonal.train.penalties import Penalty
from axonal.train.run import History, Run
from axonal.train.scores import Loss, Metric
from axonal.train.state import TrainState
from axonal.train.totals import Moments
from axonal.train.trainer import Trainer

__all__ = [
    "CTC",
    "F1",
    "MAE",
    "MSE",
    "R2",
    "RMSE",
    "Accuracy",
    "Audit",
    "BinaryCrossEntropy",
    "BinaryFocal",
    "CategoricalHinge",
    "ConfusionMatrix",
    "Cosine",
    "CrossEntropy",
    "Event",
    "Focal",
    "Handler",
    "Hinge",
    "History",
    "Huber",
    "KLDivergence",
    "LogCosh",
    "Loss",
    "MarginRanking",
    "Metric",
    "Moments",
    "Penalty",
    "Perplexity",
    "Poisson",
    "PrAuc",
    "Precision",
    "Quantile",
    "Recall",
    "RocAuc",
    "Run",
    "SoftMargin",
    "Specificity",
    "TopKAccuracy",
    "TrainState",
    "Trainer",
    "row_wise",
]
