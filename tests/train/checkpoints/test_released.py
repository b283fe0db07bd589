"""The description in formats 1 to 3 is compared by value, with defaults filled in."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from axonal import nn
from axonal.train.checkpoints.released import LayerUse, differing

RELEASED = next(Path(__file__).parents[2].glob("released/e1c7ef2/with_plan/*/*/checkpoint.json"))
SAVED = json.loads(RELEASED.read_text())["description"]
AWKWARD = "a, b=(1); c of 'd'"


@dataclasses.dataclass(frozen=True)
class Plan(nn.Plan):
    lanes: int = 1


@dataclasses.dataclass(frozen=True, init=False)
class Precision(nn.Precision):
    lanes: str

    def __init__(self, *dtypes, lanes="highest", pinned=(), tensorfloat32=False, widened=()):
        super().__init__(*dtypes, pinned=pinned, tensorfloat32=tensorfloat32, widened=widened)
        object.__setattr__(self, "lanes", lanes)


class Dense(nn.Dense):
    groups: tuple = dataclasses.field(default_factory=tuple)


def grown(name, **changes):
    """A released fact, as a later release that has added an option to its class would have it."""
    if name == "plan":
        options = {"tile": 2, "unroll": 2, "remat": True} | changes
        return Plan(["conv_0", "transformer_block_0", "lstm_*"], **options)
    if name == "precision":
        return Precision(*["float32"] * 4, **changes)
    layer = Dense(**{"units": 4, "bias_init": np.full(4, 0.1), "name": AWKWARD} | changes)
    return [LayerUse(layer, (source,)) for source in ("conv_0", "lambda_0")]


@pytest.mark.parametrize(
    ("name", "change", "before", "after"),
    [
        ("plan", {"lanes": 2}, "Plan(lanes=1)", "Plan(lanes=2)"),
        ("plan", {"tile": None}, "Plan(tile=2)", "Plan(tile=None)"),
        (
            "precision",
            {"lanes": "x"},
            "Precision(lanes='highest')",
            "Precision(lanes='x')",
        ),
        (f"layer {AWKWARD}", {"groups": (2,)}, "Dense(groups=())", "Dense(groups=(2,))"),
        (f"layer {AWKWARD}", {"use_bias": False}, "Dense(use_bias=True)", "Dense(use_bias=False)"),
    ],
)
def test_a_new_option_matters_only_where_it_leaves_its_default(name, change, before, after):
    saved, suffix = {name: SAVED[name]}, " of conv_0" * name.startswith("layer")
    assert differing(saved, {name: grown(name)}) == []
    changed = {name: grown(name, **change)}
    assert differing(saved, changed) == [(name, before + suffix, after + suffix)]


def described(layer, *sources):
    return {"layer": [LayerUse(layer, sources)]}


def test_equal_values_are_equal_however_they_are_written():
    saved = {"layer": "Dropout(name=None, rate=0) of x"}
    assert differing(saved, described(nn.Dropout(0.0), "x")) == []
    assert differing(saved, described(nn.Dropout(0.1), "x"))
    assert differing(saved, described(nn.Dropout(0), "y"))
    assert differing(saved, described(nn.SpatialDropout(0), "x"))
    assert differing(saved, {"layer": 2 * described(nn.Dropout(0), "x")["layer"]})


def test_a_changed_default_is_a_difference():
    def kind(default):
        class Scale(nn.Layer):
            factor: float = default

        return Scale

    saved = {"layer": "Scale(name=None, factor=1.0) of x"}
    assert differing(saved, described(kind(2.0)(), "x")) == [
        ("layer", "Scale(factor=1.0) of x", "Scale(factor=2.0) of x")
    ]


def test_a_released_checkpoint_of_a_class_with_its_own_repr_still_fits():
    class Scale(nn.Layer):
        factor: float

        def __repr__(self):
            return f"<times {self.factor}>"

    assert differing({"layer": "<times 2.0> of x"}, described(Scale(2.0), "x")) == []
    assert differing({"layer": "<times 2.0> of x"}, described(Scale(3.0), "x"))
