"""The schema: which columns make each array of a dataset, and the codec of each."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from axonal.codecs.category import CategoryCodec
from axonal.codecs.column import ColumnCodec
from axonal.codecs.image import ImageCodec
from axonal.codecs.number import NumberCodec
from axonal.codecs.published import Published
from axonal.codecs.text import TextCodec
from axonal.codecs.window import WindowCodec

Selection: TypeAlias = str | list[str] | Mapping[str, str | list[str]] | None
"""One column, a list of them, or a dict of either for several arrays."""

IMAGE, LABEL = "image", "label"
"""The names of the input and the target of images, where no column gives one."""
SCORE = "score"
"""The name of a text model's only output, where no column gives one."""


@dataclasses.dataclass(frozen=True)
class Schema:
    """The typed form of an encoding, which is all that the rest of Axonal reads.

    Attributes:
        codecs: By column. One that has none holds plain numbers.
        dtypes: The dtype of each array, by a label such as `x['price']`.
        missing_values: The user's words for no value.
        file_options: The given options of `read_table` that describe a kind of file.
        mapped: Whether the arrays then went through `map`, and so may mean anything.
    """

    features: Selection = None
    target: Selection = None
    codecs: Mapping[str, ColumnCodec] = dataclasses.field(default_factory=dict)
    dtypes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    missing_values: Sequence[str] = ()
    file_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    windows: WindowCodec | None = None
    images: ImageCodec | None = None
    mapped: bool = False
    text: TextCodec | None = None
    published: Published | None = None

    @property
    def inputs(self) -> dict[str | None, list[str]]:
        """The columns of each input by its name, which is None for an only one."""
        return columns_by_array(self.features)

    @property
    def targets(self) -> dict[str | None, list[str]]:
        """The same for the targets."""
        return columns_by_array(self.target)

    @property
    def categories(self) -> dict[str, CategoryCodec]:
        """The codecs of the columns of text."""
        return {name: c for name, c in self.codecs.items() if isinstance(c, CategoryCodec)}

    @property
    def classes(self) -> CategoryCodec | None:
        """The codec of the target, if that is one column of labels."""
        return self.categories.get(self.target) if isinstance(self.target, str) else None

    @property
    def filled_columns(self) -> frozenset[str]:
        """The columns in which a missing value gets a substitute."""
        return frozenset(name for name, codec in self.codecs.items() if codec.fills_gaps)

    def codec(self, column: str) -> ColumnCodec:
        """The codec of any column."""
        return self.codecs.get(column) or NumberCodec()

    def has_column_axis(self, name: str | None) -> bool:
        """Whether an input was chosen by a list, which gives it a last axis even for one column."""
        features = self.features
        return not isinstance(
            features.get(name or "") if isinstance(features, Mapping) else features, str
        )

    def target_of(self, output: str | None) -> list[str]:
        """The columns that an output is trained on. An only target may have any name."""
        targets = self.targets
        return next(iter(targets.values())) if len(targets) == 1 else targets.get(output, [])

    def with_codecs(self, codecs: Mapping[str, ColumnCodec]) -> "Schema":
        """The same with these codecs added or replaced."""
        return dataclasses.replace(self, codecs={**self.codecs, **codecs})

    def with_classes(self, names: Sequence[str]) -> "Schema":
        """The same with a target of classes."""
        classes = CategoryCodec(distinct(names), is_label=True)
        return dataclasses.replace(self, target=LABEL).with_codecs({LABEL: classes})

    def narrowed(self, features: Selection, target: Selection) -> "Schema":
        """The same for other columns. The codecs of those that are no longer among them go."""

        def columns(*selections: Selection) -> set[str]:
            return {c for s in selections for names in columns_by_array(s).values() for c in names}

        gone = columns(self.features, self.target) - columns(features, target)
        codecs = {name: codec for name, codec in self.codecs.items() if name not in gone}
        return dataclasses.replace(self, features=features, target=target, codecs=codecs)


def columns_by_array(selection: Selection) -> dict[str | None, list[str]]:
    """The columns of each array of a selection by its name, which is None for an only one."""
    parts: Mapping[Any, Any] = selection if isinstance(selection, Mapping) else {None: selection}
    return {key: [part] if isinstance(part, str) else part for key, part in parts.items() if part}


def distinct(names: Sequence[str]) -> list[str]:
    """The names, where a repeated one gets its position, as in `crane (517)`."""
    first = {name: id for id, name in reversed(list(enumerate(names)))}
    return [name if first[name] == id else f"{name} ({id})" for id, name in enumerate(names)]
