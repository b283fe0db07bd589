"""The examples in the docstrings of public names print what they show."""

import doctest

import numpy as np
import optax
import pytest

import axonal
from axonal import data, nn, train

EXPORTS = [getattr(m, name) for m in (axonal, data, nn, train) for name in m.__all__]
IMPORTED = {"np": np, "optax": optax, "axonal": axonal, "data": data, "nn": nn, "train": train}


@pytest.mark.slow
@pytest.mark.parametrize(
    "export", [each for each in EXPORTS if ">>> " in each.__doc__], ids=lambda each: each.__name__
)
def test_an_example_prints_what_it_shows(export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = IMPORTED | {"__name__": "example"}
    example = doctest.DocTestParser().get_doctest(export.__doc__, names, export.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed
