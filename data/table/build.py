"""From a table to its rows or windows as a source of examples."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from axonal.data.batch import Array, Batch, count, take
from axonal.data.encoding import Encoding
from axonal.data.indexed import Indexed
from axonal.data.splits import Ids
from axonal.data.table import files
from axonal.data.table.encoder import Encoder, fit
from axonal.data.table.fragments import Fragment, Options, fold
from axonal.data.table.load import Loader, listed, named, refuse_missing, selection
from axonal.data.table.survey import typed
from axonal.data.windowing import Window, Windows, covered
from axonal.errors import ConfigError, DataError, listing, lookup, unknown

STREAM_BYTES = 256 << 20


@dataclass(frozen=True)
class Request:
    """The columns that a user asked for, and what to do where values are missing."""

    spec: Batch
    encoding: Encoding | None
    missing: str
    fills: dict[str, float] | None

    @classmethod
    def checked(cls, spec: Batch, encoding: Any, missing: str, fill: Any) -> "Request":
        lookup("choice for missing", missing, dict.fromkeys(("raise", "drop", "fill")))
        encoding = None if encoding is None else Encoding(encoding)
        features = encoding["features"] if encoding and spec.x is None else spec.x
        spec = Batch(
            selection(features, "features"),
            None if spec.y is None else selection(spec.y, "target"),
            None if spec.weight is None else selection(spec.weight, "weight"),
        )
        for option, asked in (("features", spec.x), ("target", spec.y)):
            if encoding and asked is not None and asked != encoding[option]:
                raise ConfigError(
                    f"{option}={asked!r:.200} differs from the encoding's "
                    f"{encoding[option]!r:.200}.\nPass the same columns in the same order."
                )
        if fill is not None:
            if missing != "fill" or encoding or not isinstance(fill, Mapping):
                raise ConfigError('fill takes a dict by column, missing="fill" and no encoding.')
            for name, value in fill.items():
                if name not in named(Batch(spec.x)):
                    raise ConfigError(f"fill: {unknown('feature', name, named(Batch(spec.x)))}")
                if not (isinstance(value, Real) and math.isfinite(value)):
                    raise ConfigError(f"the fill of {name!r} must be a number, got {value!r}.")
        if encoding and missing == "fill" and not encoding["fills"]:
            raise ConfigError('this encoding has no fill values: fit it with missing="fill".')
        return cls(spec, encoding, missing, dict(fill or {}) if missing == "fill" else None)

    @property
    def filled(self) -> list[str]:
        """The features whose missing values are filled."""
        if self.encoding and self.missing != "drop":
            return list(self.encoding["fills"])
        return named(Batch(self.spec.x)) if self.missing == "fill" else []

    @property
    def kinds(self) -> dict[str, str]:
        """The kinds of columns that the encoding has settled."""
        text = self.encoding["vocabularies"] if self.encoding else None
        names = named(self.spec) if text is not None else []
        return {name: "text" if name in (text or ()) else "number" for name in names}

    def loader(self) -> Loader:
        targets = named(self.spec._replace(x=None))
        if self.missing == "raise":
            return Loader(self.spec, frozenset(self.filled) - set(targets))
        return Loader(self.spec, frozenset(named(self.spec)))

    def encoder(self, loader: Loader, raw: Batch, used: Ids, order: Array | None = None) -> Encoder:
        for name, kind in self.kinds.items():
            if (kind == "text") != (name in loader.words):
                raise ConfigError(f"types contradicts the encoding, where {name!r} is {kind}.")
        encoding = self.encoding or fit(loader, raw, used, self.fills)
        return Encoder(loader, raw, encoding, self.fills, bool(self.encoding), used, order)


def table(source: Any, columns: Any, options: Options) -> Any:
    """A source as one Arrow table."""
    wanted = None if columns is None else listed(selection(columns, "columns"))
    fragments = typed(source, wanted, options, {}, strict=False)
    whole = pa.concat_tables([pa.table(c.columns) for c in fragments], promote_options="permissive")
    marked = [
        f.with_metadata(files.TEXT_MARK) if f.type == pa.string() else f for f in whole.schema
    ]
    return pa.table(whole.combine_chunks().columns, schema=pa.schema(marked))


def rows(source: Any, request: Request, options: Options, stream: bool | None) -> Indexed:
    """One example for each row."""
    if both := set(named(Batch(request.spec.x))) & set(named(Batch(None, request.spec.y))):
        raise ConfigError(
            f"the target {listing(map(repr, sorted(both)))} is also a feature, so the model "
            "would be handed the answer.\nTake it out of features, or copy it under another name."
        )
    if stream is None:
        stream = sum(path.stat().st_size for path in files.paths(source) or ()) > STREAM_BYTES
    loader = request.loader()
    fragments = typed(source, named(request.spec), options, request.kinds, stream=stream)
    raw, lacking = loader.load(fragments, stream)
    ids: Ids = range(count(raw))
    filled = request.filled
    if lost := {name: at for name, at in lacking.items() if name not in filled}:
        ids = np.flatnonzero(~_marked(count(raw), lost, list(lost)))
        if not len(ids):
            raise DataError(f"every row lacks a value in {listing(map(repr, lost))}; none is left.")
    encoder = request.encoder(loader, raw, ids)
    report = _Report(encoder, filled)
    report.add("dropped_rows", count(raw) - len(ids), "rows that lack a value in", list(lost))
    return Indexed(encoder.arrays(), ids, origin=encoder, counts=report.told())


def other_columns(source: Any, options: Options, taken: list[str]) -> list[str]:
    """The names of a source's columns, less those in `taken`."""
    first = next(files.fragments(source, None, options, preview=True), None)
    if first is None:
        raise DataError(f"{source!s:.200} has no rows. Check the export that made it.")
    return [name for name in first.columns if fold(name) not in map(fold, taken)]


def windows(
    source: Any,
    request: Request,
    options: Options,
    window: Window,
    stride: int,
    keys: tuple[str | None, str | None],
    duplicates: str,
) -> Windows:
    """The windows of each group, in order of time. `keys` are the time and group columns."""
    time, group = keys
    loader = request.loader()
    raw, lacking, times, groups, titles = _series(source, request, options, loader, time, group)
    total = count(raw)
    order = np.flatnonzero(groups >= 0)
    unplaced = total - len(order)
    order = order[np.lexsort((times[order], groups[order]))]
    repeats = (np.diff(groups[order]) == 0) & (times[order[1:]] == times[order[:-1]])
    if time and duplicates == "raise" and repeats.any():
        first, second = order[repeats.argmax() :][:2]
        raise DataError(
            f"{loader.where(second, time)}: the time {_shown(times[second])} is repeated"
            f"{f' for {titles[groups[second]]!r:.40}' if group else ''}; "
            f"{repeats.sum():,} rows repeat one.\nIt first stands at {loader.where(first, time)}.\n"
            'Keep one of each with duplicates="first" or duplicates="last"'
            + ("." if group else ", or tell series apart with group=.")
        )
    order = np.delete(order, np.flatnonzero(repeats) + (duplicates == "first"))
    sizes = np.bincount(groups[order], minlength=len(titles))
    position = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    fits = position + window.span <= np.repeat(sizes, sizes)
    ids = np.flatnonzero(fits & (position % stride == 0))
    if not len(ids):
        raise DataError(
            f"the longest series has {sizes.max(initial=0)} rows, but a window of {window.length} "
            f"with horizon {window.horizon} takes {window.span}.\nUse a shorter window."
        )
    # A window over a gap is left out: closing the gap would join rows that are not neighbours.
    inputs = [name for name in named(Batch(request.spec.x)) if name not in request.filled]
    gaps = np.cumsum(np.r_[0, _marked(total, lacking, inputs)[order]])
    whole = gaps[ids + window.length] == gaps[ids]
    no_target = _marked(total, lacking, named(request.spec._replace(x=None)))[order]
    for ahead in np.atleast_1d(window.ahead):
        whole &= ~no_target[ids + ahead]
    if not whole.any():
        raise DataError(f"every window lacks a value in {listing(map(repr, lacking))}.")
    ids = ids[whole]
    raw = take(raw, order)
    encoder = request.encoder(loader, raw, covered(ids, window.span), order)
    report = _Report(encoder, request.filled)
    report.add("dropped_rows", unplaced, "rows that lack a value in", [k for k in keys if k])
    report.add("repeated_rows", int(repeats.sum()), "rows that repeat a value in", [time])
    report.add("dropped_windows", int((~whole).sum()), "windows that lack a value in", [*lacking])
    short = [titles[i] for i in np.flatnonzero(sizes < window.span)]
    report.add("short_groups", len(short), f"groups of fewer than {window.span} rows:", short)
    inputs_by_name = request.spec.x if isinstance(request.spec.x, dict) else {}
    constant = tuple(name for name, names in inputs_by_name.items() if listed(names) == [group])
    return Windows(
        encoder.arrays(),
        ids,
        gather=replace(window, constant=constant),
        origin=encoder,
        counts=report.told(),
        stride=stride,
        times=times[order] if time else position,
    )


def _series(
    source: Any,
    request: Request,
    options: Options,
    loader: Loader,
    time: str | None,
    group: str | None,
) -> tuple[Batch, dict[str, Array], Array, Array, list[str]]:
    """Load a table, each row's time and group number (-1 if it lacks either), and the groups."""
    kinds = {**request.kinds, **{k: v for k, v in ((time, "time"), (group, "text")) if k}}
    keys: dict[str, list[Any]] = {key: [] for key in (time, group) if key}

    def noting_keys() -> Iterator[Fragment]:
        for fragment in typed(
            source, list(dict.fromkeys([*keys, *named(request.spec)])), options, kinds
        ):
            for key, parts in keys.items():
                parts.append(fragment.columns[key])
                if request.missing == "raise" and (gaps := np.flatnonzero(_null(parts[-1]))).size:
                    refuse_missing(fragment, key, gaps)
            yield fragment

    raw, lacking = loader.load(noting_keys(), on_disk=False)
    times, groups, titles = np.arange(count(raw)), np.zeros(count(raw), int), [""]
    if group:
        column = pa.concat_arrays(keys[group])
        names = column.unique().drop_null().sort()
        groups, titles = pa.compute.index_in(column, names).fill_null(-1), names.to_pylist()
    if time:
        column = pa.concat_arrays(keys[time])
        if column.type == pa.string() or pa.types.is_nested(column.type):
            raise ConfigError(f"the time column {time!r} must hold dates or numbers.")
        groups = np.where(_null(column), -1, groups)
        times = column.fill_null(pa.scalar(0).cast(column.type)).to_numpy(zero_copy_only=False)
    return raw, lacking, times, np.asarray(groups), titles


def _null(array: Any) -> Any:
    return array.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)


def _shown(time: Any) -> str:
    return str(np.datetime_as_string(time, "auto") if isinstance(time, np.datetime64) else time)


def _marked(total: int, lacking: dict[str, Array], names: list[str]) -> Array:
    """A mask of the rows that lack a value in any of the named columns."""
    mask = np.zeros(total, bool)
    for name in names:
        mask[lacking.get(name, [])] = True
    return mask


class _Report:
    """Counts what reading left out or changed, and tells the user in one warning."""

    def __init__(self, encoder: Encoder, filled: list[str]) -> None:
        gaps = {name: n for name, n in encoder.loader.gaps.items() if name in filled}
        self.counts: dict[str, int] = {}
        self.lines: list[str] = []
        self.add("filled_values", sum(gaps.values()), "missing values in", list(gaps), "Filled")
        for name, words in encoder.loader.words.items():
            forms = Counter(map(_loose, words))
            if alike := sorted((w for w in words if forms[_loose(w)] > 1), key=_loose):
                shown = listing(f"{word!r:.30}" for word in alike)
                self.lines.append(f"Column {name!r} has separate ids for similar values: {shown}.")

    def add(self, key: str, n: int, what: str, names: list[Any], verb: str = "Left out") -> None:
        if n:
            self.counts[key] = n
            self.lines.append(f"{verb} {n:,} {what} {listing(f'{v!r:.30}' for v in names)}.")

    def told(self) -> tuple[tuple[str, int], ...]:
        if self.lines:
            warnings.warn("\n".join(self.lines), stacklevel=4)
        return tuple(self.counts.items())


def _loose(word: str) -> str:
    return fold(word).rstrip(".")
