"""Datasets of chats."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from axonal.codecs import chat
from axonal.core.errors import ConfigError, DataError
from axonal.data.dataset import Dataset
from axonal.data.texts import cells, examples, language


def from_chats(
    source: Any,
    *,
    encoding: Mapping[str, Any] | None,
    column: str = "messages",
    max_length: int | None = None,
    missing: str = "raise",
    quiet: bool = False,
    **options: Any,
) -> Dataset:
    """A dataset of chats, written out by the model's own template. This needs the `text` extra.

    The target at each token is the next one. Only the assistant's turns count in the loss, each
    with the token that ends it, unless the message has `"weight": 0`.

    Args:
        source: A list of chats, or a table such as a JSON Lines file with a column of them. A chat
            is a list of messages like `{"role": "user", "content": "Hello"}`.
        encoding: That of a chat model's weights.
        column: A table's column of chats.
        max_length: The tokens after which a chat is cut. By default, the model's trained length.
            For a model that was loaded with `packed=True`, it is also the length of a row.
        missing: "drop" leaves out a table's rows that lack a chat.
        quiet: Count what was cut or left out in the dataset's `report`, with no warning.
        **options: For a table, the options of `read_table`.
    """
    schema, text = examples.text_schema(encoding, "from_chats")
    template = chat.ChatTemplate(text.required_tokenizer)
    longest = examples.checked_length(max_length, text)
    first = source[0] if isinstance(source, list | tuple) and source else None
    if isinstance(first, Mapping) and "role" in first:
        raise ConfigError("this is one chat, and from_chats takes a list of them. Pass [chat].")
    if isinstance(first, list | tuple):
        table = cells.Cells({column: list(source)})
    else:
        table = cells.read(cells.opened(source, schema, options), [column])
    passages = []
    for row in table.complete_rows(missing):
        messages = chat.checked(table.columns[column][row], where := table.where(row, column))
        try:
            passages.append(language.Passage(row, *template.example(messages)))
        except DataError as error:
            raise DataError(f"{where}: {error}") from None
    made = language.next_tokens(passages, longest)
    made = language.for_model(text, made, max_length)
    rows = examples.SourceRows(len(table.columns[column]))
    read = replace(schema.narrowed(None, None), text=replace(text, column=column))
    return examples.dataset(made, rows, read, quiet=quiet)
