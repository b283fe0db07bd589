"""scikit-learn estimators. They need the `sklearn` extra.

Each trains a few networks with `train.search`, every one stopped early on a fold of its own, and
answers with their ensemble.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from axonal import data, nn, train
from axonal.codecs.category import CategoryCodec
from axonal.codecs.encoding import Encoding, schema_of
from axonal.codecs.number import NumberCodec
from axonal.core import frames
from axonal.core.errors import ConfigError, listing, lookup, warn
from axonal.core.extras import require
from axonal.core.hardware.devices import DeviceSpec
from axonal.core.options import number, whole
from axonal.predictor.features import features
from axonal.predictor.predictor import Predictor
from axonal.ready import table_training
from axonal.ready.estimator_rows import (
    READING,
    Rows,
    advice_for_frames,
    as_table,
    check_target,
    column_names,
    free_name,
)
from axonal.ready.members import Budget
from axonal.ready.optimizer import averaged_adamw

base = require("sklearn.base", "sklearn")
checks = require("sklearn.utils.validation", "sklearn")
multiclass = require("sklearn.utils.multiclass", "sklearn")

__all__ = ["Classifier", "Regressor"]

# On the learning rate and the weight decay. The errors of members that differ cancel better.
_OPTIMIZER_FACTORS = ((0.75, 0.5), (1.25, 2))


@dataclasses.dataclass(eq=False, repr=False)
class _Network(base.BaseEstimator):  # type: ignore[misc,name-defined]
    """What the two estimators share."""

    hidden: Sequence[int] | Callable[[nn.Node], nn.Node] = (256, 128)
    _: dataclasses.KW_ONLY
    dropout: float = 0.1
    learning_rate: float = 2e-2
    weight_decay: float = 0.2
    batch_size: int | None = None
    epochs: int | None = None
    patience: int | None = None
    members: int = 8
    keep: str | Sequence[str] = ()
    precision: str | nn.Precision = "float32"
    device: DeviceSpec = None
    random_state: int | np.random.RandomState | None = 0
    verbose: bool = False

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _table(self, X: Any, *, reset: bool) -> Any:
        """The features as a table with named columns, which keeps a dataframe's types."""
        if not frames.has_columns(X):
            try:
                X = checks.check_array(X, ensure_all_finite="allow-nan", estimator=self)
            except ValueError as error:
                error.add_note(
                    "X is an array of numbers, or a dataframe. For one column or one row of a "
                    "dataframe, pass frame[[name]] or frame.iloc[[row]]."
                )
                raise
        checks.validate_data(self, X, reset=reset, skip_check_array=True)
        if not reset:
            return as_table(X, self._columns)
        table = as_table(X, None)
        self._columns: list[str] = column_names(table)
        return table

    def _rows(self, X: Any, y: NDArray[Any], weights: Any, *, reset: bool) -> Rows:
        table = self._table(X, reset=reset)
        checks.check_consistent_length(np.empty(len(table)), y)
        return Rows.checked(table, y, weights)

    def _train(
        self,
        rows: Rows,
        held_out: Rows | None,
        stopping: table_training.Stopping,
        targets: Sequence[str],
        head: Sequence[nn.Layer],
        loss: train.Loss | str,
    ) -> Predictor:
        """The ensemble, for class numbers `(rows,)` or for values `(rows, targets)`."""
        counted = np.arange(len(rows.y)) if rows.weights is None else np.flatnonzero(rows.weights)
        if len(counted) < 2:
            raise ValueError("1 sample is too few: one must train, and another validate.")
        with advice_for_frames():
            # The folds only stop the training, so they may share one encoding.
            encoding = rows.encoding(targets, self.keep)
            training = rows.dataset(targets, encoding=encoding)
            validation = held_out and held_out.dataset(targets, encoding=encoding)
        stopping = dataclasses.replace(stopping.of_rows(counted), validation=validation)

        model = nn.Model(self._body(features(training)) >> nn.Block(*head), self.precision)
        number("learning_rate", self.learning_rate, 0)
        number("weight_decay", self.weight_decay, 0, includes_low=True)
        factors = _OPTIMIZER_FACTORS if whole("members", self.members) > 1 else [(1, 1)]
        optimizers = (
            averaged_adamw(rate * self.learning_rate, decay * self.weight_decay)
            for rate, decay in factors
        )
        predictor, self.n_iter_ = table_training.trained(
            [train.Trainer(model, loss, optimizer, device=self.device) for optimizer in optimizers],
            training,
            stopping,
            Budget(self.batch_size, self.epochs, self.patience),
            self.members,
            int(checks.check_random_state(self.random_state).randint(2**31)),
            bool(self.verbose),
        )
        return predictor

    def _target_names(self, y: Any, count: int) -> list[str]:
        """The names that `y` has, or else `target`. None of them is a feature's."""
        given = list(y.columns) if frames.has_columns(y) else [getattr(y, "name", None)]
        if len(set(given)) != count or not all(isinstance(name, str) and name for name in given):
            given = ["target"] if count == 1 else [f"target{i}" for i in range(count)]
        return [free_name(str(name), self._columns) for name in given]

    def _keep(self, predictor: Predictor) -> None:
        self.predictor_ = predictor
        # scikit-learn expects float64, and a row's answer to depend on no other in any digit.
        wide = predictor.model.with_precision("float64")
        self._exact = Predictor(wide, wide.cast(predictor.weights), predictor.outputs)

    def _body(self, node: nn.Node) -> nn.Node:
        if callable(self.hidden):
            return self.hidden(node)
        if not isinstance(self.hidden, Iterable):
            raise ConfigError(f"hidden lists the layers' widths, as in ({self.hidden!r:.20},).")
        for units in self.hidden:
            node = node >> nn.Dense(units) >> nn.ReLU()
            node = node >> nn.Dropout(self.dropout) if self.dropout else node
        return node

    def _tell_of_new_categories(self, rows: Any) -> None:
        """A few are to be expected. A column of nothing else has likely been renamed."""
        schema = schema_of(self.predictor_.encoding)
        categories = schema.categories if schema else {}
        for name, codec in ((n, c) for n, c in categories.items() if not c.is_label):
            words = data.read_table(rows, columns=[name], types={name: "text"})[0].drop_null()
            if len(words) > 2 and (codec.find(words.unique().to_pylist()) < 0).all():
                warn(
                    f"Column {name!r} has none of the categories that fit saw, such as "
                    f"{listing(map(repr, codec.words), 3)}, so it tells the model nothing."
                )

    def _answers(self, X: Any) -> list[NDArray[Any]]:
        checks.check_is_fitted(self, "predictor_")
        rows = self._table(X, reset=False)
        with advice_for_frames():
            table = self._exact.predict(rows, **READING)
        self._tell_of_new_categories(rows)
        return [np.array(table[name]) for name in column_names(table)]


def _with_labels(predictor: Predictor, target: str, classes: NDArray[Any]) -> Predictor:
    """A predictor of class numbers, made to answer with the labels."""
    schema = schema_of(predictor.encoding)
    assert schema
    labels = classes.tolist()
    codec: CategoryCodec | NumberCodec
    if all(isinstance(label, bool) for label in labels):
        codec = NumberCodec("bool")
    elif all(isinstance(label, int | float) for label in labels):
        codec = CategoryCodec([str(int(label)) for label in labels], is_label=True, numbered=True)
    else:
        codec = CategoryCodec(list(map(str, labels)), is_label=True)
    schema = dataclasses.replace(schema, dtypes={**schema.dtypes, "y": "int32"})
    encoding = Encoding(schema.with_codecs({target: codec}))
    return dataclasses.replace(predictor, weights=predictor.weights.with_encoding(encoding))


@dataclasses.dataclass(eq=False, repr=False)
class Classifier(base.ClassifierMixin, _Network):  # type: ignore[misc,name-defined]
    """A neural classifier for arrays, and for dataframes with text, dates and missing values.

    Attributes:
        hidden: The widths of the hidden layers, or a function from the node of the embedded
            features to the last hidden one.
        dropout: The rate after each of those widths.
        learning_rate: That of schedule-free AdamW. The members take 0.75 and 1.25 of it in turn.
        weight_decay: The members take half and twice as much in turn.
        batch_size: By default from 64 to 256, by the number of rows.
        epochs: The most that a network trains. By default from 20 to 300, by the number of rows.
        patience: A network stops after this many epochs in which it got no better. By default
            from 4 to 50.
        members: The networks in the ensemble. Each leaves out another fold, of at least five.
        keep: Columns that are features although they look like ids.
        precision: The policy, as for `nn.Model`.
        device: As for `train.Trainer`.
        random_state: Decides the folds and the training.
        verbose: Whether to show the progress.
        class_weight: A factor on the loss by label, or "balanced" for the same weight in all.
        predictor_: The ensemble, as an `axonal.Predictor`. It takes the rows that `fit` took, and
            answers with the labels, under the name that `y` had.
        n_iter_: The epochs of the network that trained longest.
    """

    _: dataclasses.KW_ONLY
    class_weight: Mapping[Any, float] | Literal["balanced"] | None = None

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        time: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train on features `(rows, columns)` and labels `(rows,)`.

        One of `groups`, `time` and `X_val` may choose the rows for early stopping.

        Args:
            X: An array, or a pandas, Polars or Arrow table.
            y: The labels.
            sample_weight: A factor on each row's loss.
            groups: Each row's group, or a column's name. No group both trains and stops a network.
            time: Each row's date or number, or a column's name. The latest fifth of the rows gives
                the number of epochs, and the networks then train on all rows.
            X_val: Other rows to stop on, so that all of `X` trains.
            y_val: Their labels.
            sample_weight_val: Their weights.
        """
        check_target(X, y)
        labels = checks.validate_data(self, y=y)
        multiclass.check_classification_targets(labels)
        classes, numbers = np.unique(labels, return_inverse=True)
        rows = self._rows(X, numbers, sample_weight, reset=True)
        if len(classes) < 2:
            raise ValueError(
                f"y has 1 class, {classes.tolist()[0]!r:.60}, and a classifier needs two."
            )
        stopping, held_out = rows.stopping(groups, time, X_val, y_val), None
        if X_val is not None:
            y_val = checks.column_or_1d(y_val)
            if unknown := sorted(set(y_val.tolist()) - set(classes.tolist()), key=str):
                raise ValueError(f"y_val has labels that y lacks: {listing(map(repr, unknown))}.")
            held_out = self._rows(
                X_val, classes.searchsorted(y_val), sample_weight_val, reset=False
            )
        if self.class_weight is not None:
            factors = self._class_factors(classes, labels, rows.weights)
            rows, held_out = rows.weighted(factors), held_out and held_out.weighted(factors)
        targets, head = self._target_names(y, 1), [nn.Dense(len(classes))]
        predictor = self._train(rows, held_out, stopping, targets, head, "cross_entropy")
        self._keep(_with_labels(predictor, targets[0], classes))
        self.classes_ = classes
        return self

    def _class_factors(self, classes: NDArray[Any], labels: NDArray[Any], weights: Any) -> Any:
        if not isinstance(self.class_weight, Mapping):
            lookup("class_weight", self.class_weight, {"balanced": None})
            totals = np.bincount(classes.searchsorted(labels), weights)
            return 1 / np.where(totals > 0, totals, np.inf)
        factors = dict.fromkeys(classes.tolist(), 1.0)
        for label, factor in self.class_weight.items():
            # A fold of a cross-validation may lack a rare class, and then weighs all the others.
            if label not in factors and not factors.keys() <= self.class_weight.keys():
                known = listing(map(repr, factors))
                raise ValueError(f"class_weight names {label!r}, but y has the classes {known}.")
            number(f"the weight of class {label!r}", factor, 0, includes_low=True)
        return np.array([self.class_weight.get(label, 1.0) for label in factors], np.float64)

    def predict_proba(self, X: Any) -> NDArray[Any]:
        """The probabilities `(rows, classes)`, in the order of `classes_`."""
        return np.stack(self._answers(X)[1:], 1)

    def predict(self, X: Any) -> NDArray[Any]:
        """The likeliest label of each row."""
        numbers = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[numbers])


@dataclasses.dataclass(eq=False, repr=False)
class Regressor(base.RegressorMixin, _Network):  # type: ignore[misc,name-defined]
    """A neural regressor for one target or several, in any units. See `Classifier` for the rest.

    Attributes:
        loss: "squared_error" predicts the mean, "absolute_error" the median, and "quantile" any
            quantile. "poisson" predicts the mean of counts, and is never negative.
        quantile: The level for that loss, between 0 and 1.
    """

    _: dataclasses.KW_ONLY
    loss: Literal["squared_error", "absolute_error", "quantile", "poisson"] = "squared_error"
    quantile: float | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.loss == "poisson"
        return tags

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        time: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train on features `(rows, columns)` and values `(rows,)` or `(rows, targets)`."""
        check_target(X, y)
        checked = checks.validate_data(self, y=y, multi_output=True, y_numeric=True)
        rows = self._rows(X, _as_values(checked), sample_weight, reset=True)
        stopping, held_out = rows.stopping(groups, time, X_val, y_val), None
        if X_val is not None:
            held_out = self._rows(X_val, _as_values(y_val), sample_weight_val, reset=False)
            if held_out.y.shape[1] != rows.y.shape[1]:
                raise ValueError("y_val needs as many columns as y has.")
        if self.loss in ("absolute_error", "quantile"):
            bounds = _far_bounds(rows.y)
            rows, held_out = rows.clipped(*bounds), held_out and held_out.clipped(*bounds)
        targets = self._target_names(y, rows.y.shape[1])
        self._keep(self._train(rows, held_out, stopping, targets, *self._ending(rows)))
        self._target_shape = checked.shape[1:]
        return self

    def _ending(self, rows: Rows) -> tuple[list[nn.Layer], train.Loss]:
        """The last layers, and the loss."""
        units = rows.y.shape[1]
        if (self.loss == "quantile") != (self.quantile is not None):
            raise ConfigError("loss='quantile' and a level, as in quantile=0.9, go together.")
        level = 0.5 if self.quantile is None else number("quantile", self.quantile, 0, 1)
        losses = {
            "squared_error": train.MSE(),
            "absolute_error": train.MAE(),
            "quantile": train.Quantile(level),
            "poisson": train.Poisson(log_input=True),
        }
        loss = lookup("loss", self.loss, losses)
        if self.loss != "poisson":
            return [nn.Dense(units), nn.Unstandardize(robust=self.loss != "squared_error")], loss
        means = np.average(rows.y, 0, rows.weights)
        if (rows.y < 0).any() or not means.all():
            raise ValueError("loss='poisson' needs a y of 0 or more, which is not 0 throughout.")
        return [nn.Dense(units, kernel_init="zeros", bias_init=np.log(means))], loss

    def predict(self, X: Any) -> NDArray[Any]:
        """The values, in the shape and the units of the training's."""
        columns = self._answers(X)
        # A median comes twice: under the target's name, and as a quantile.
        values = np.stack(columns[::2] if self._has_median else columns, 1)
        return values.reshape(len(values), *self._target_shape)

    @property
    def _has_median(self) -> bool:
        return self.predictor_.outputs[0].levels == 0.5


def _as_values(y: Any) -> NDArray[Any]:
    values = checks.check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
    return np.asarray(values.reshape(len(values), -1))


def _far_bounds(y: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Where a target's error starts to drown all others in a float32 sum, which stops training.

    Clipping there moves no quantile within the bounds.
    """
    low, high = np.quantile(y, [0.05, 0.95], 0)
    margin = np.where(low < high, 1e4 * (high - low), np.inf)
    return low - margin, high + margin
