"""`from_texts`: a table's texts as examples for whatever task the model has."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from axonal.codecs.text import IDS, TextCodec
from axonal.core.errors import ConfigError, DataError
from axonal.data.batch import Batch
from axonal.data.dataset import Dataset
from axonal.data.tables import Columns
from axonal.data.texts import cells, examples, language, tagged, targets
from axonal.data.texts.examples import Examples, SourceRows


def from_texts(
    source: Any,
    column: str | Sequence[str] | None = None,
    target: Columns | None = None,
    *,
    encoding: Mapping[str, Any] | None,
    max_length: int | None = None,
    weight: str | None = None,
    missing: str = "raise",
    quiet: bool = False,
    **options: Any,
) -> Dataset:
    """A dataset of texts, as a pretrained model's ids and masks. This needs the `text` extra.

    After `shuffle`, each batch is made of texts of similar length.

    Args:
        source: A table, as for `read_table`. For a language model, also `.txt` or `.md` files, or
            a folder or a glob of them.
        column: The column of texts, or two for a pair. By default the encoding's, or "text". For
            tagging, each row has a list of words.
        target: Columns of classes or numbers, as for `from_table`, or one with a list of labels
            in each row. For tagging, the lists of the words' tags. For a language model, the text
            to write right after `column`; without one, it learns the texts themselves, in windows.
        encoding: That of the weights from `nn.pretrained`, or of a run.
        max_length: The tokens after which a text is cut, by default the model's longest. A window
            has so many tokens, by default 512.
        weight: A column of sample weights.
        missing: "drop" leaves out the rows that lack a value, or have a blank cell in a CSV file.
        quiet: Count what was cut or left out in the dataset's `report`, with no warning.
        **options: The options of `read_table`.
    """
    schema, text = examples.text_schema(encoding, "from_texts")
    longest = examples.checked_length(max_length, text)
    files = cells.plain_text_files(source) if text.task == "generation" else []
    if files and not (column or target):
        documents = [cells.plain_text(file, options) for file in files]
        made = language.for_model(
            text, language.windows(text, documents, range(len(files)), max_length), max_length
        )
        return examples.dataset(
            made, SourceRows(len(files)), schema.narrowed(None, None), quiet=quiet
        )
    _refuse_bare_texts(source)
    columns = cells.checked_columns(column or text.column or "text")
    _check_columns(text, columns, target)
    table = cells.opened(source, schema, options)
    if not column:
        cells.require_column(table, columns[0])
    targets.refuse_among(table, target, columns)
    reads_target = text.task in ("generation", "tagging") and isinstance(target, str)
    wanted = [*columns, str(target)] if reads_target else columns
    values = cells.read(table, wanted, () if missing == "drop" else columns)
    _refuse_lists(text, values.columns[columns[0]], reads_target)
    spec, total = (
        Batch(None, None if reads_target else target, weight),
        len(values.columns[columns[0]]),
    )
    read, rows, complete = targets.read(table, spec, schema, total, missing)
    usable = [row for row in values.complete_rows(missing) if row in complete]
    is_writer = text.task == "generation"
    codec = replace(text, column=columns if columns[1:] else columns[0])
    codec = codec if is_writer and text.start_id is None else replace(codec, max_length=longest)
    if is_writer:
        made = _for_writer(text, values, usable, max_length)
        read = replace(read, target=str(target) if reads_target else None)
    elif reads_target:
        pair = columns[0], str(target)
        made, tags = tagged.examples(codec, values, pair, usable, schema.classes)
        read = replace(read, target=pair[1]).with_codecs({pair[1]: tags})
    else:
        made = _for_reader(codec, values, usable)
    if text.packs and weight:
        raise ConfigError("a packed row has several texts, and so no weight=.")
    read = replace(read, text=codec, published=schema.published)
    return examples.dataset(made, rows, read, quiet=quiet).recoded(schema)


def _refuse_bare_texts(source: object) -> None:
    first = source[0] if isinstance(source, list | tuple) and source else None
    if isinstance(first, str) and not (os.path.exists(first) or "*" in first):
        raise DataError(
            f"a list of strings names files here, and there is no file {first!r:.60}.\n"
            "Pass texts as a table: {'text': texts, 'label': labels}."
        )


def _check_columns(text: TextCodec, columns: list[str], target: object) -> None:
    if text.task == "similarity" and not columns[1:]:
        raise ConfigError("a similarity is that of two texts. Name both, as in column=('a', 'b').")
    if columns[1:] and text.task in ("generation", "tagging", "embedding"):
        fix = "For pairs, load it with task='similarity'." * (text.task == "embedding")
        raise ConfigError(f"a model for {text.task} reads one column, got {columns}. {fix}".strip())
    if text.task in ("generation", "tagging") and not isinstance(target, str | None):
        raise ConfigError(f"the target for {text.task} is one column's name, got {target!r:.60}.")
    if text.task == "masked_ids" and target is not None:
        raise ConfigError(
            "this model fills in masked words, and has no head for a target.\n"
            "Give it one with nn.pretrained(..., classes=n)."
        )


def _refuse_lists(text: TextCodec, values: list[Any], reads_target: bool) -> None:
    if not isinstance(next((value for value in values if value is not None), None), list):
        return
    if text.task == "generation":
        raise DataError("this column holds lists, and not texts. For chats, use data.from_chats.")
    if not reads_target:
        raise DataError(
            "this column holds lists, and not texts. To tag words, load the model with\n"
            "nn.pretrained(..., classes=n, task='tagging'), and name the target."
        )


def _for_writer(
    text: TextCodec, values: cells.Cells, rows: list[int], max_length: int | None
) -> Examples:
    prompts, *answers = (values.strings(column, rows) for column in values.columns)
    if answers:
        pairs = list(zip(prompts, *answers, strict=True))
        made = language.completions(text, pairs, rows, max_length or text.max_length)
    else:
        made = language.windows(text, prompts, rows, max_length)
    return language.for_model(text, made, max_length)


def _for_reader(text: TextCodec, values: cells.Cells, rows: list[int]) -> Examples:
    column = next(iter(values.columns))
    axes, cut = text.encode(values.texts(list(values.columns), rows))
    for row, ids in zip(rows, axes[0].inputs[IDS], strict=True):
        if not len(ids):
            raise DataError(f"{values.where(row, column)} has no tokens. Leave that row out.")
    return Examples(axes, rows, None, [rows[number] for number in cut], text.max_length)
