"""What each output of a model means, as its loss and its last layer tell."""

from axonal import nn
from axonal.predictor.outputs import Form, Output
from axonal.train.losses.ctc import CTC
from axonal.train.losses.margins import CategoricalHinge, Hinge, MarginRanking, Signed
from axonal.train.losses.regression import Cosine, Poisson, Quantile
from axonal.train.objective.heads import Head
from axonal.train.objective.objective import Objective
from axonal.train.scores import SIGMOID, SOFTMAX


def meanings(objective: Objective) -> tuple[Output, ...]:
    """The meaning of every output, in the model's order."""
    heads = {head.name: head for head in objective.heads if head.loss}
    names = objective.model.graph.outputs
    return tuple(_meaning(heads[name]) if name in heads else Output(name, "raw") for name in names)


def _meaning(head: Head) -> Output:
    loss, ending, name = head.loss, head.ending, head.name
    assert loss
    if isinstance(loss, CTC | Cosine | MarginRanking):
        return Output(name, "raw")
    if isinstance(loss, Quantile):
        levels = tuple(map(float, loss.q)) if isinstance(loss.q, tuple) else float(loss.q)  # type: ignore[arg-type]
        return Output(name, "quantiles", levels=levels)
    if loss.task == "values" or ending.units:
        logarithm = isinstance(loss, Poisson) and loss.log_input
        return Output(name, "values", "log" if logarithm else "plain")
    # Optax's losses have no task, but say which last layer they would undo.
    task = head.task or {SOFTMAX: "classes", SIGMOID: "binary"}.get(loss.undoes)
    form: Form = "margins" if isinstance(loss, Hinge | CategoricalHinge) else "logits"
    if ending.activation:
        form = "log" if isinstance(ending.activation, nn.LogSoftmax | nn.LogSigmoid) else "plain"
    if task == "classes" and not ending.misaligned:
        return Output(name, "classes", form)
    if task == "binary":
        return Output(name, "signs" if isinstance(loss, Signed) else "binary", form)
    return Output(name, "unknown")
