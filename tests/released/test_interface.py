"""A call that worked in a release still works, and still means the same."""

import json
from pathlib import Path

import interface
import pytest

from axonal import cli, nn, train

RELEASES = sorted(Path(__file__).parent.glob("*/interface.json"))


def breaks(old, new):
    """Why some call with the old parameters would fail or mean something else now, if one would."""
    # A parameter that was required may gain a default.
    new = [name if (name := p.partition("=")[0]) in old else p for p in new]
    by_position = [[p for p in each if not p.startswith(("keyword ", "**"))] for each in (old, new)]
    if by_position[1][: len(by_position[0])] != by_position[0]:
        return "its positional parameters changed"
    if lost := [p for p in old if p not in new and p.removeprefix("keyword ") not in new]:
        return f"it lost {lost}"
    added = [p for p in new if p not in old and f"keyword {p}" not in old]
    if required := [p for p in added if "=" not in p and not p.startswith("*")]:
        return f"it now requires {required}"
    return None


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        (["a", "b=1", "keyword c=2"], True),
        (["a", "b=1", "d=0", "keyword e=0", "keyword c=2"], True),
        (["a", "b=1", "c=2"], True),
        (["a=None", "b=1", "keyword c=2"], True),
        (["a", "b=2", "keyword c=2"], False),
        (["a", "d=0", "b=1", "keyword c=2"], False),
        (["a", "keyword b=1", "keyword c=2"], False),
        (["a", "b=1", "keyword c=3"], False),
        (["a", "b=1", "keyword c=2", "keyword d"], False),
    ],
)
def test_only_optional_additions_count_as_compatible(new, compatible):
    assert (breaks(["a", "b=1", "keyword c=2"], new) is None) == compatible


@pytest.mark.parametrize("path", RELEASES, ids=lambda path: path.parent.name)
def test_every_released_name_keeps_its_parameters_and_defaults(path):
    released, current = json.loads(path.read_text()), interface.describe()
    assert [name for name in released if name not in current] == []
    reasons = {
        name: breaks(old, current[name] or []) for name, old in released.items() if old is not None
    }
    assert {name: reason for name, reason in reasons.items() if reason} == {}


def test_the_module_paths_that_were_documented_still_import():
    from axonal.nn.layer import Layer
    from axonal.nn.scope import Scope
    from axonal.train.events import Event, Handler
    from axonal.train.scores import Loss

    assert (Layer, Scope) == (nn.Layer, nn.Scope)
    assert (Event, Handler, Loss) == (train.Event, train.Handler, train.Loss)


@pytest.mark.parametrize(
    ("command", "flags"),
    [([], ["--version", "doctor", "summary"]), (["doctor"], ["--json", "--timeout"])],
)
def test_the_command_line_keeps_its_flags(command, flags, capsys):
    with pytest.raises(SystemExit):
        cli.main([*command, "--help"])
    printed = capsys.readouterr().out
    assert [flag for flag in flags if flag not in printed] == []
