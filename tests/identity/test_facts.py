"""Facts are compared by value, also after they have been saved and their classes have grown."""

import dataclasses
import json

import numpy as np
import pytest

from axonal import nn
from axonal.identity.differences import differences, table
from axonal.identity.facts import describe, from_json, to_json
from axonal.nn.graph.description import describe_graph


def changes(old, new):
    saved = from_json(json.loads(json.dumps(to_json({"part": describe(old)}))))
    return [row[1:] for row in differences(saved, {"part": describe(new)})]


def plan_class(**options):
    fields = [(name, int, default) for name, default in options.items()]
    kind = dataclasses.make_dataclass("Plan", fields, frozen=True)
    kind.__module__ = "axonal.later_release"
    return kind


def test_a_new_option_matters_only_where_it_leaves_its_default():
    old, grown = plan_class(tile=2), plan_class(tile=2, lanes=1)
    assert changes(old(), grown()) == changes([old(4)], [grown(4)]) == []
    assert changes(old(), grown(lanes=2)) == [("Plan(lanes=1)", "Plan(lanes=2)")]
    assert changes([old()], [grown(lanes=2)]) == [("[Plan()]", "[Plan(lanes=2)]")]


def test_a_changed_default_is_a_difference():
    assert changes(plan_class(tile=2)(), plan_class(tile=4)()) == [("Plan(tile=2)", "Plan(tile=4)")]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (0.0, -0.0),
        (1, True),
        (10, 1.0),
        ("1", 1),
        (np.zeros(4, np.float32), np.zeros(4, np.int32)),
        (np.zeros((2, 2)), np.zeros(4)),
        (np.eye(2000), np.eye(2000) * (np.arange(2000) < 1999)),
        ({"a": 1, "b": 2}, {"a": 2, "b": 1}),
        (slice(1, None), slice(None, 1)),
    ],
)
def test_values_that_look_alike_differ(first, second):
    assert changes(first, first) == []
    assert changes(first, second)


def test_an_array_counts_by_its_values_and_not_by_its_layout():
    array = np.arange(6.0).reshape(2, 3)
    assert changes(array, np.asfortranarray(array)) == changes(array, array.astype(">f8")) == []


def test_graphs_of_the_same_layers_differ_by_their_wiring():
    def graphs():
        x, shared = nn.Input("x", (None, 4)), nn.Dense(4, name="a")
        left, right = x >> nn.Split(2)
        once = x >> shared
        twice = once >> shared
        yield from (left, right, {"y": left}, {"y": left, "z": right}, {"y": right, "z": left})
        yield from (twice, twice + once, twice * once, twice + x)
        same_name = x >> nn.Dense(4, name="x")
        yield from (same_name * x, same_name * same_name)

    described = [repr(to_json(describe_graph(nn.Model(g).graph))) for g in graphs()]
    assert len(set(described)) == len(described)


def test_a_table_shows_where_long_texts_begin_to_differ_and_no_escape():
    names = [f"layer_{n}" for n in range(20)]
    rows = differences({"a\x1b": describe([*names, "x"])}, {"a\x1b": describe([*names, "y"])})
    row = table(rows, "old", "new").splitlines()[1]
    assert row == "  a\\x1b            ...'layer_19', 'x']  ...'layer_19', 'y']"
