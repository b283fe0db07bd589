"""Datasets from tables in files and from dataframes."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from axonal.codecs.encoding import schema_of
from axonal.core.errors import ConfigError
from axonal.data.batch import Batch
from axonal.data.dataset import Dataset

Columns: TypeAlias = str | Sequence[str] | Mapping[str, str | Sequence[str]]


def read_table(
    source: Any,
    names: Sequence[str] | None = None,
    *,
    columns: Sequence[str] | None = None,
    **options: Any,
) -> Any:
    """Read files or a dataframe into a `pyarrow.Table` of numbers, dates, bools and text.

    Args:
        source: A CSV, TSV, JSON Lines, xlsx, Parquet or Feather file; a folder, zip, glob or list
            of them; or a pandas, Polars or Arrow table.
        names: The column names, for files without a header.
        columns: The columns to read; by default all.
        **options: Each of these is detected where the data allows only one reading.

            - `types`: "number", "text", "date" or, for a feature of free text, "words", by column.
            - `file_column`: a column to add, with each row's file name less its extension.
            - `delimiter`, `decimal`, `charset`: as in `";"`, `","` and `"cp1251"`.
            - `date_format`: a `strptime` format.
            - `skip`, `skip_footer`: the lines above the header, and the rows below the data.
            - `quotes`: False if quotes are plain text, as in many TSV files.
            - `sheet`: the name of a workbook's sheet.
            - `missing_values`: further texts that stand for no value.
    """
    from axonal.data.table.load import build
    from axonal.data.table.read import fragments, sources

    reading = fragments.ReadOptions.checked({**options, "names": names}, ["columns"])
    return build.table(sources.opened(source, reading), columns)


def from_table(
    source: Any,
    features: Columns | None = None,
    target: Columns | None = None,
    *,
    weight: str | None = None,
    exclude: str | Sequence[str] = (),
    encoding: Mapping[str, Any] | None = None,
    missing: str = "raise",
    fill: Mapping[str, float] | None = None,
    unseen: str = "warn",
    quiet: bool = False,
    stream: bool | None = None,
    **options: Any,
) -> Dataset:
    """A dataset with one example for each row of a table.

    Args:
        source: As for `read_table`.
        features: A list of columns, which gives `(batch, columns)`; one name, which gives
            `(batch,)`; or a dict of either for several inputs. Numbers come as floats, and text
            as int32 ids. By default, the features of `encoding`, or else all other columns but
            ids: with text or dates among them, the inputs `numbers` and `dates`, and one for each
            column of text.
        target: The same for the targets. Whole numbers stay integers.
        weight: A column of sample weights.
        exclude: Columns to leave out of the default features.
        encoding: Another dataset's `encoding`, to read these rows as it read its own.
        missing: For missing and non-finite values: "raise", "drop" the row, or "fill" features
            with their training mean and drop the rows that lack a target.
        fill: Fill values to use in place of the mean, by column.
        unseen: "keep" silences the warning that much of a feature's text is not in the encoding.
        quiet: Count what was filled or left out in the dataset's `report`, with no warning.
        stream: Whether to keep the numbers in a temporary file rather than in memory. By default,
            for files of over 256 MB, on disk or unpacked.
        **options: The options of `read_table`.

    Examples:
        >>> rows = {"area": [50.0, 80.0], "city": ["Oslo", "Bergen"]}
        >>> table = data.from_table(rows, features=["area"], target="city")
        >>> (batch,) = table.batch(2)
        >>> batch.x.tolist(), table.encoding.decode(batch.y).tolist()
        ([[50.0], [80.0]], ['Oslo', 'Bergen'])
    """
    from axonal.data.table.load import build, default_features, request
    from axonal.data.table.read import fragments, sources

    trained = schema_of(encoding)
    parameters = inspect.signature(from_table).parameters
    reading = request.as_trained(fragments.ReadOptions.checked(options, parameters), trained)
    table = sources.opened(source, reading)
    chosen = features is not None or trained is not None
    if not chosen:
        features = default_features.other_columns(table, Batch(None, target, weight), exclude)
    elif exclude:
        raise ConfigError(
            "exclude= applies to the default features, not to features= or encoding=."
        )
    spec = Batch(features, target, weight)
    asked = request.TableRequest.checked(spec, trained, missing, fill, unseen, quiet)
    return Dataset(build.rows(table, asked, stream, chosen=chosen))
