"""Training: the trainer, losses, metrics and handlers."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from axonal.core import guidance as _guidance
from axonal.train.checkpoints.reading import checkpoint_weights
from axonal.train.custom_trainer import CustomTrainer
from axonal.train.events.event import Event
from axonal.train.events.handler import Handler, on
from axonal.train.handlers.boards import LivePlot, TensorBoard
from axonal.train.handlers.checkpoint import Checkpoint
from axonal.train.handlers.logs import CSVLog, JSONLog
from axonal.train.handlers.steering import (
    AverageWeights,
    EarlyStopping,
    ReduceOnPlateau,
    StepLimit,
    TimeLimit,
)
from axonal.train.handlers.validate import Validate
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
from axonal.train.metrics.errors import MASE, R2, RMSE, Perplexity
from axonal.train.metrics.quantiles import Coverage, Width
from axonal.train.objective.joint import JointLoss
from axonal.train.objective.penalties import Penalty
from axonal.train.reports.audit import Audit
from axonal.train.run import History, Run, interrupted_run
from axonal.train.scores import Loss, Metric
from axonal.train.state import TrainState
from axonal.train.step.by_layer import by_layer
from axonal.train.studies.search import interrupted_study, search
from axonal.train.studies.study import Study
from axonal.train.totals import Moments
from axonal.train.trainer import Trainer
from axonal.train.tuning.plan_tuner import tune
from axonal.train.tuning.rate_finder import RateSweep, find_learning_rate
from axonal.train.user_scores import row_wise

__all__ = [
    "CTC",
    "F1",
    "MAE",
    "MASE",
    "MSE",
    "R2",
    "RMSE",
    "Accuracy",
    "Audit",
    "AverageWeights",
    "BinaryCrossEntropy",
    "BinaryDiceLoss",
    "BinaryFocal",
    "CSVLog",
    "CategoricalHinge",
    "Checkpoint",
    "ConfusionMatrix",
    "Cosine",
    "Coverage",
    "CrossEntropy",
    "CustomTrainer",
    "Dice",
    "DiceLoss",
    "EarlyStopping",
    "Event",
    "Focal",
    "Handler",
    "Hinge",
    "History",
    "Huber",
    "IoU",
    "JSONLog",
    "JointLoss",
    "KLDivergence",
    "LivePlot",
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
    "RateSweep",
    "Recall",
    "ReduceOnPlateau",
    "RocAuc",
    "Run",
    "SoftMargin",
    "Specificity",
    "StepLimit",
    "Study",
    "TensorBoard",
    "TimeLimit",
    "TopKAccuracy",
    "TrainState",
    "Trainer",
    "Validate",
    "Width",
    "by_layer",
    "checkpoint_weights",
    "find_learning_rate",
    "interrupted_run",
    "interrupted_study",
    "on",
    "row_wise",
    "search",
    "tune",
]

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        _guidance.missing(__name__, name)
