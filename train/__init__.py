"""Training: the trainer, losses, metrics and handlers."""

from axonal.train.audit import Audit
from axonal.train.events import Event, Handler
from axonal.train.losses import MAE, MSE, BinaryCrossEntropy, CrossEntropy
from axonal.train.metrics import Accuracy
from axonal.train.penalties import Penalty
from axonal.train.run import History, Run
from axonal.train.scores import Loss, Metric
from axonal.train.state import TrainState
from axonal.train.totals import Moments
from axonal.train.trainer import Trainer

__all__ = [
    "MAE",
    "MSE",
    "Accuracy",
    "Audit",
    "BinaryCrossEntropy",
    "CrossEntropy",
    "Event",
    "Handler",
    "History",
    "Loss",
    "Metric",
    "Moments",
    "Penalty",
    "Run",
    "TrainState",
    "Trainer",
]
