"""What a user of Keras or PyTorch types first gets a short message with the Axonal way."""

import copy
import re

import numpy as np
import optax
import pytest

import axonal
from axonal import AxonalError, data, nn, train
from axonal.core import advice

X, Y = np.ones((4, 3)), np.array([0.5, 17.0, 2.0, 3.0])
INPUT = nn.Input("x", (None, 3))
MODEL = nn.Model(INPUT >> nn.Dense(1))
TRAINER = train.Trainer(MODEL, "mse")
ROWS = data.from_arrays(X, Y).batch(2)


def unpack_two():
    for _x, _y in ROWS:
        pass


MISTAKES = [
    ("TRAINER.fit(X, Y)", "data.from_arrays(x, y).batch(32)"),
    ("TRAINER.fit(X, Y, epochs=3)", "data.from_arrays(x, y).batch(32)"),
    ("TRAINER.fit(x=X, y=Y)", "data.from_arrays(x, y).batch(32)"),
    ("TRAINER.fit(ROWS, batch_size=2, verbose=0)", "progress=False"),
    ("TRAINER.fit(ROWS, validation_data=ROWS)", "validation="),
    ("TRAINER.fit(ROWS, validation_split=0.2)", "split(0.8)"),
    ("TRAINER.fit(ROWS, callbacks=[])", "handlers="),
    ("TRAINER.fit(ROWS, epoch=2)", "Did you mean 'epochs'"),
    ("TRAINER.evaluate(ROWS)", "trainer.evaluate(run.weights"),
    ("TRAINER.predict(X)", "model.predict(run.weights, x)"),
    ("MODEL.fit(X, Y)", "train.Trainer(model"),
    ("MODEL.compile()", "train.Trainer(model"),
    ("MODEL.save('m')", "nn.save(path, model, weights)"),
    ("MODEL.predict(X)", "model.predict(run.weights, x)"),
    ("MODEL.parameters()", "model.init()"),
    ("MODEL.apply(X)", "model.apply(weights, x)"),
    ("MODEL.forward(X)", "model.forward(weights, x)"),
    ("MODEL.predict_proba(X)", "softmax"),
    ("nn.save('m', MODEL)", "nn.save(path, model, run.weights)"),
    ("ROWS.take(1)", "next(iter(dataset))"),
    ("TRAINER.fit(ROWS, progress=False).history.history", 'run.history["loss"]'),
    ("TRAINER.fit(ROWS, 1, ROWS)", "validation="),
    ("TRAINER.fit(ROWS, initial_epoch=3)", "state=run.state"),
    ("train.ReduceOnPlateau(min_lr=1e-5)", "divided by the optimizer's rate"),
    ("nn.Dense(3, 'relu')", ">> nn.ReLU()"),
    ("nn.Dense(3, 8)", "input is inferred"),
    ("unpack_two()", "for x, y, weight in"),
    ("nn.Dense(4, activation='relu')", ">> nn.ReLU()"),
    ("nn.Conv(4, 3, input_shape=(8, 8, 1))", "nn.Input("),
    ("nn.Conv(4, 3, strides=2)", "Did you mean 'stride'"),
    ("nn.Dense()", "units"),
    ("train.Trainer(MODEL, 'mse', learning_rate=0.1)", "optax.adam(1e-3)"),
    ("train.EarlyStopping(restore_best_weights=True)", "restore_best="),
    ("data.from_arrays(X, Y, batch_size=2)", ".batch(32)"),
    ("nn.Sequential", ">>"),
    ("nn.Linear", "nn.Dense(units)"),
    ("nn.Conv2D", "nn.Conv("),
    ("nn.Conv2d", "nn.Conv("),
    ("train.Adam", "optax.adam"),
    ("data.DataLoader", "from_arrays"),
    ("nn.Input((4,))", 'nn.Input("x", (None, 4))'),
    ("nn.Input(shape=(4,))", 'nn.Input("x", (None, 4))'),
    ("nn.Model([nn.Dense(1)])", ">> nn.Dense"),
    ("nn.Model(INPUT, INPUT >> nn.Dense(1))", "finds the inputs itself"),
    ("nn.Model(inputs=INPUT, outputs=INPUT >> nn.Dense(1))", "finds the inputs itself"),
    ("train.Trainer(MODEL, 'sparse_categorical_crossentropy')", "Did you mean 'cross_entropy'"),
    ("train.Trainer(MODEL, 'mean_squared_error')", "Did you mean 'mse'"),
    ("train.Trainer(MODEL, 'mse', metrics=['acc'])", "Did you mean 'accuracy'"),
    ("train.Trainer(MODEL, 'mse', metrics=['auc'])", "Did you mean 'roc_auc'"),
    ("train.Trainer(MODEL, 'mse', metrics=['accuracy']).fit(ROWS)", "For a regression, use"),
]


@pytest.mark.parametrize(("code", "tip"), MISTAKES)
def test_a_first_mistake_names_the_axonal_way(code, tip):
    with pytest.raises(AxonalError, match=re.escape(tip)) as caught:
        eval(code)
    assert len(str(caught.value).splitlines()) <= 4


def test_the_errors_are_still_the_ones_that_python_expects():
    assert not hasattr(MODEL, "fit")
    assert not hasattr(nn, "Sequential")
    assert copy.deepcopy(TRAINER).loss == "mse"
    with pytest.raises(TypeError):
        nn.Dense(4, activation="relu")
    with pytest.raises(ValueError, match="three parts"):
        unpack_two()
    assert [len([*batch]) for batch in ROWS] == [3, 3]


def test_a_type_error_from_within_a_call_is_left_alone():
    def broken(event):
        raise TypeError("mine")

    with pytest.raises(TypeError, match=r"^mine$"):
        TRAINER.fit(ROWS, handlers=[broken], progress=False)


def test_all_advice_names_things_that_exist():
    tables = [*advice.ATTRIBUTES.values(), advice.KEYWORDS, advice.CALLS]
    owners = {"nn": nn, "train": train, "data": data, "optax": optax}
    owners |= {"model": MODEL, "trainer": TRAINER, "dataset": ROWS}
    text = " ".join(tip for table in tables for tip in table.values())
    named = re.findall(rf"\b({'|'.join(owners)})\.(\w+)", text)
    assert len(named) > 40
    assert [pair for pair in named if not hasattr(owners[pair[0]], pair[1])] == []
    scores = {*axonal.train.metrics.NAMED, *axonal.train.losses.NAMED}
    assert set(advice.NAMES) - scores == {"ids", "mask", "types"}  # A pretrained BERT's inputs.
