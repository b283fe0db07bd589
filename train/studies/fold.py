"""A fold's rows, by what a member does with them."""

from typing import NamedTuple

from axonal.codecs import compare
from axonal.codecs.encoding import schema_of
from axonal.data import Dataset
from axonal.data.dataset import set_aside
from axonal.nn import Weights
from axonal.train.preflight import stage
from axonal.train.step.program import Program

_STOPPING_PARTS = 7


class Fold(NamedTuple):
    """One fold of a search.

    Attributes:
        training: The rows to train on.
        watched: The rows to evaluate after each epoch, which early stopping follows.
        held_out: If those came from the training part, the rows that give the member's scores.
        whole: The training part with the watched rows that came from it.
    """

    training: Dataset
    watched: Dataset
    held_out: Dataset | None
    whole: Dataset

    @classmethod
    def of(cls, training: Dataset, validation: Dataset, *, sets_aside: bool) -> "Fold":
        """With `sets_aside`, the validation rows choose nothing, and so give a fair score."""
        if not sets_aside:
            return cls(training, validation, None, training)
        return cls(*set_aside(training, _STOPPING_PARTS), validation, training)

    def for_weights(self, program: Program, weights: Weights) -> "Fold":
        """The same rows, read as the weights that are to train on them expect."""
        whole = stage.for_weights(program, self.whole.batch(1), weights.encoding, trains=True)
        schema, fix = schema_of(whole.encoding), compare.FOR_WEIGHTS
        training = compare.conformed(self.training, schema, "this data", fix, trains=True)
        return self._replace(training=training, whole=whole)
