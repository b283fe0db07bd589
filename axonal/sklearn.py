"""scikit-learn estimators. They need the `sklearn` extra.

Each trains a few networks with `train.search`, every one stopped early on a fold of its own, and
answers with their ensemble.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import optax
from numpy.typing import NDArray

from axonal import data, nn, train
from axonal.codecs.date import DateCodec
from axonal.codecs.encoding import schema_of
from axonal.core import frames
from axonal.core.errors import ConfigError, DataError, listing, warn
from axonal.core.extras import require
from axonal.core.hardware.devices import DeviceSpec
from axonal.core.options import number, whole
from axonal.predictor.features import features
from axonal.predictor.predictor import Predictor

base = require("sklearn.base", "sklearn")
checks = require("sklearn.utils.validation", "sklearn")
multiclass = require("sklearn.utils.multiclass", "sklearn")
pa = require("pyarrow", "sklearn")
pc = require("pyarrow.compute", "sklearn")

__all__ = ["Classifier", "Regressor"]

_LEAST_FOLDS = 5
# Every column is a feature, gaps are filled, and new categories are to be expected.
_READING: Mapping[str, Any] = {"unseen": "keep", "quiet": True, "skip_footer": 0}


def _seconds(column: Any) -> Any:
    """Dates and durations as numbers, and any other Arrow column as it is."""
    if pa.types.is_duration(column.type):
        column = column.cast(pa.duration("ms"), safe=False)
    elif pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms", getattr(column.type, "tz", None)), safe=False)
    else:
        return column
    return pc.divide(column.cast(pa.int64()).cast(pa.float64()), 1000)


@contextlib.contextmanager
def _advice_for_frames() -> Iterator[None]:
    """The reader's advice names options that an estimator does not have."""
    try:
        yield
    except DataError as error:
        cause, _, advice = str(error).partition("\n")
        if "=" not in advice:
            raise
        fix = "Make that column one of floats or, if it holds codes, use .astype('category')."
        if "date_format" in advice:
            fix = "Convert it first, as with pandas.to_datetime(column, format=...)."
        raise DataError(f"{cause}\n{fix}") from None


class _Network(base.BaseEstimator):  # type: ignore[misc,name-defined]
    """What the two estimators share."""

    _dates: Mapping[str, DateCodec]
    _quantities: Sequence[str]  # The columns that are no ids, however evenly they rise.

    def __init__(
        self,
        hidden: Sequence[int] | Callable[[nn.Node], nn.Node] = (256,),
        *,
        dropout: float = 0.0,
        learning_rate: float = 3e-3,
        weight_decay: float = 0.1,
        batch_size: int | None = None,
        epochs: int = 300,
        patience: int = 30,
        members: int = 5,
        precision: str | nn.Precision = "float32",
        device: DeviceSpec = None,
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        self.hidden, self.dropout = hidden, dropout
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.batch_size, self.epochs, self.patience = batch_size, epochs, patience
        self.members, self.precision, self.device = members, precision, device
        self.random_state, self.verbose = random_state, verbose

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
                error.add_note("An array holds numbers alone. For text, pass a dataframe.")
                raise
        checks.validate_data(self, X, reset=reset, skip_check_array=True)
        if frames.is_pandas(X):  # Its index is no feature.
            table = X.set_axis(self._names(), axis=1).reset_index(drop=True)
        else:
            columns = map(pa.array, X.T) if isinstance(X, np.ndarray) else pa.table(X).columns
            table = pa.table(list(columns), self._names())
        from axonal.data.table.load.build import with_dates

        with _advice_for_frames():
            arrays, dates = with_dates(table, None if reset else self._dates)
        if reset:
            self._dates = dates
        for name, array in arrays.items():
            if pa.types.is_floating(array.type) and pc.is_inf(array).true_count:
                raise ValueError(f"column {name!r} contains infinity. Replace it, or make it NaN.")
        seconds = {n: _seconds(a) for n, a in arrays.items() if pa.types.is_temporal(a.type)}
        if reset:
            is_plain = isinstance(X, np.ndarray) and X.dtype.kind in "iuf"
            self._quantities = list(arrays if is_plain else seconds)
        if frames.is_pandas(table):
            return table.assign(**{name: array.to_pandas() for name, array in seconds.items()})
        return pa.table({name: seconds.get(name, table[name]) for name in table.column_names})

    def _names(self) -> list[str]:
        numbered = (f"x{i}" for i in range(self.n_features_in_))
        return list(getattr(self, "feature_names_in_", numbered))

    def _train(self, table: Any, y: NDArray[Any], head: Sequence[nn.Layer], loss: str) -> None:
        """Fit `predictor_` to class numbers `(rows,)` or to values `(rows, targets)`."""
        checks.check_consistent_length(np.empty(len(table)), y)
        if len(y) < 2:
            raise ValueError("1 sample is too few: one must train, and another validate.")
        stem, taken = "target", list(map(str.casefold, self._names()))
        while any(stem in name for name in taken):
            stem += "_"
        targets = {stem: y} if y.ndim == 1 else {f"{stem}{i}": v for i, v in enumerate(y.T)}
        if frames.is_pandas(table):
            empty, table = list(table.columns[table.isna().all()]), table.assign(**targets)
        else:
            empty = [n for n in table.column_names if np.all(table[n].is_null(nan_is_null=True))]
            table = pa.table(dict(zip(table.column_names, table.columns, strict=True)) | targets)
        target = stem if y.ndim == 1 else list(targets)
        with _advice_for_frames():
            read = functools.partial(data.from_table, table, None, target, missing="fill")
            # The folds only stop the training, so they may share one encoding.
            types = {name: "number" for name in self._quantities if name not in empty}
            rows = read(encoding=read(exclude=empty, types=types, **_READING).encoding, **_READING)

        members = whole("members", self.members)
        seed = int(checks.check_random_state(self.random_state).randint(2**31))
        folds = rows.folds(min(max(members, _LEAST_FOLDS), len(y)), stratify=y.ndim == 1, seed=seed)
        model = nn.Model(self._body(features(rows)) >> nn.Block(*head), self.precision)
        number("learning_rate", self.learning_rate, 0)
        number("weight_decay", self.weight_decay, 0, includes_low=True)
        optimizer = optax.adamw(self.learning_rate, weight_decay=self.weight_decay)
        trainer = train.Trainer(model, loss, optimizer, device=self.device)
        # About a hundred steps an epoch, within the sizes that suit a table.
        size = int(np.clip(1 << (len(y) // 128).bit_length(), 32, 256))
        study = train.search(
            lambda: trainer,
            {},
            folds[:members],
            epochs=self.epochs,
            batch_size=size if self.batch_size is None else self.batch_size,
            seeds=[seed],
            patience=self.patience,
            stop_on="validation",
            progress=bool(self.verbose),
        )
        for member in study.members:
            if member.error:
                raise member.error
        self.predictor_ = ensemble = study.predictor()
        # scikit-learn expects float64, and a row's answer to depend on no other in any digit.
        wide = ensemble.model.with_precision("float64")
        self._exact = Predictor(wide, wide.cast(ensemble.weights), ensemble.outputs)
        self.n_iter_ = max(len(m.run.history.epochs) for m in study.members if m.run)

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
        for name, codec in schema.categories.items() if schema else ():
            words = data.read_table(rows, columns=[name], types={name: "text"})[0].drop_null()
            if len(words) > 2 and (codec.find(words.unique().to_pylist()) < 0).all():
                warn(
                    f"Column {name!r} has none of the categories that fit saw, such as "
                    f"{listing(map(repr, codec.words), 3)}, so it tells the model nothing."
                )

    def _answers(self, X: Any) -> list[NDArray[Any]]:
        checks.check_is_fitted(self, "predictor_")
        rows = self._table(X, reset=False)
        with _advice_for_frames():
            table = self._exact.predict(rows, **_READING)
        self._tell_of_new_categories(rows)
        names = getattr(table, "column_names", None) or table.columns
        return [np.array(table[name]) for name in names]


class Classifier(base.ClassifierMixin, _Network):  # type: ignore[misc,name-defined]
    """A neural classifier for arrays, and for dataframes with text and missing values.

    Args:
        hidden: The widths of the hidden layers, or a function from the node of the scaled and
            embedded features to the last hidden one.
        dropout: The rate after each of those widths.
        learning_rate: That of AdamW.
        weight_decay: That of AdamW.
        batch_size: By default from 32 to 256, by the number of rows.
        epochs: The most that a network trains.
        patience: A network stops after this many epochs in which it got no better.
        members: The networks in the ensemble. Each leaves out another fold, of at least five.
        precision: The policy, as for `nn.Model`.
        device: As for `train.Trainer`.
        random_state: Decides the folds and the training.
        verbose: Whether to show the progress.

    Attributes:
        predictor_: The ensemble, as an `axonal.Predictor`. Its classes are positions in `classes_`.
        n_iter_: The epochs of the network that trained longest.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Train on features `(rows, columns)` and labels `(rows,)`."""
        y = checks.validate_data(self, y=y)
        multiclass.check_classification_targets(y)
        table = self._table(X, reset=True)
        classes, numbers = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(
                f"y has 1 class, {classes.tolist()[0]!r:.60}, and a classifier needs two."
            )
        self._train(table, numbers, [nn.Dense(len(classes))], "cross_entropy")
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> NDArray[Any]:
        """The probabilities `(rows, classes)`, in the order of `classes_`."""
        return np.stack(self._answers(X)[1:], 1)

    def predict(self, X: Any) -> NDArray[Any]:
        """The likeliest label of each row."""
        numbers = self._answers(X)[0]
        return np.asarray(self.classes_[numbers])


class Regressor(base.RegressorMixin, _Network):  # type: ignore[misc,name-defined]
    """A neural regressor for one target or several, in any units. See `Classifier` for the rest."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        """Train on features `(rows, columns)` and values `(rows,)` or `(rows, targets)`."""
        y = checks.validate_data(self, y=y, multi_output=True, y_numeric=True)
        values = checks.check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        values, table = values.reshape(len(values), -1), self._table(X, reset=True)
        self._train(table, values, [nn.Dense(values.shape[1]), nn.Unstandardize()], "mse")
        self._target_shape = y.shape[1:]
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """The values, in the shape and the units of the training's."""
        values = np.stack(self._answers(X), 1)
        return values.reshape(len(values), *self._target_shape)
