"""Where a pretrained model came from, which is what it takes to write it back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from axonal.codecs.text import Task


@dataclass(frozen=True)
class Published:
    """The source of a model, and the options that it was loaded with.

    Attributes:
        name: On the hub, or the absolute path of a folder.
        config: Its `config.json`.
        processor: Its `preprocessor_config.json`, if it has one.
        outer_tensors: The names of its tensors outside the blocks, which show what heads it has.
        classes: The size of a new head.
        task: The task that was asked for, in place of the published one.
        problem_type: What the latest training's loss made of the head, in `transformers`' words.
    """

    name: str
    revision: str | None
    config: Mapping[str, Any]
    processor: Mapping[str, Any] | None = None
    outer_tensors: Sequence[str] = ()
    classes: int | None = None
    task: Task | None = None
    problem_type: str | None = None
