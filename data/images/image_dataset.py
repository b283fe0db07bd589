"""Datasets of image files, which are decoded on several threads as their batches are read."""

import os
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from axonal.codecs.encoding import (
    IMAGE,
    Encoding,
    as_encoding,
    at_size,
    of_images,
)
from axonal.core.errors import ConfigError, DataError, unknown
from axonal.core.options import pair, whole
from axonal.data.batch import Array, Batch
from axonal.data.dataset import Batches, Batching, Dataset, Share
from axonal.data.images import image_files
from axonal.data.images.decoding import Decoder
from axonal.data.sources.indexed import Indexed
from axonal.data.splits import expand
from axonal.data.tables import Columns
from axonal.identity.digests import bytes_digest, digest

_LONGEST_TASK = 8  # Images. Longer tasks cost less to hand out, and take longer to cancel.
_KEPT_BYTES = 256 << 20
_OF_TARGETS = ("target", "vocabularies", "sizes", "labels", "columns")


def from_images(
    source: Any,
    size: int | Sequence[int] | None = None,
    *,
    resize: int | Sequence[int] | None = None,
    resample: str | None = None,
    channels: int | None = None,
    encoding: Mapping[str, Any] | None = None,
    column: str | None = None,
    target: Columns | None = None,
    weight: str | None = None,
    missing: str = "raise",
    root: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    quiet: bool = False,
    **options: Any,
) -> Dataset:
    """A dataset of image files, as uint8 `(batch, height, width, channels)` from 0 to 255.

    Each is turned upright and resized, and its middle is cut out. This needs the `images` extra.

    Args:
        source: A folder with a folder for each class; a table with a column of paths; or, without
            targets, a folder of images, a glob or a list of paths.
        size: One number for a square, or `(height, width)`. With `encoding`, by default its own;
            another size scales its resizing alike.
        resize: The length of the shorter side before the cut, or `(height, width)` to stretch
            to. By default `size`, as it was given.
        resample: "bilinear", the default, "bicubic", "lanczos" or "nearest".
        channels: 3 for colour, the default, or 1 for grey.
        encoding: That of a pretrained model's weights, a run or another dataset, to resize as it
            says and to number the classes as it does, if it has any.
        column: A table's column of paths. By default the encoding's, or "path".
        target: A table's targets, as for `from_table`.
        weight: A table's column of sample weights.
        missing: "drop" leaves out a table's rows that lack a target or a weight.
        root: Where a table's relative paths start. By default, in the folder of its file.
        threads: How many decode at once. By default, one for each core.
        quiet: Count the files that were left out in the dataset's `report`, with no warning.
        **options: For a table, the options of `read_table`.
    """
    chosen = {"resize": resize, "resample": resample, "channels": channels}
    given = _settled(as_encoding(encoding), size, chosen)
    if image_files.is_table(source):
        column = image_files.path_column(column, given)
        files = image_files.in_table(source, given, column, root, options)
        rows = _table_rows(source, Batch(column, target, weight), given, missing, quiet, options)
    else:
        for_tables = {"column": column, "target": target, "weight": weight, "root": root} | options
        if wrong := [name for name, value in for_tables.items() if value is not None]:
            raise ConfigError(
                f"{wrong[0]}= is not an option for a folder or a list of images.\n"
                "Leave it out, or pass a table with a column of paths."
            )
        files = image_files.find(source, classes=True, quiet=quiet)
        rows = _folder_rows(files.labels, given)
    return of_files(files, rows, threads, again=True)


@dataclass(frozen=True)
class Rows:
    """What is known of some images without opening them.

    Attributes:
        table: The rows that the targets were read from, of which some may have been dropped.
    """

    encoding: Encoding
    y: Any = None
    weight: Any = None
    table: Indexed | None = None


def of_files(files: image_files.Files, rows: Rows, threads: int | None, *, again: bool) -> Dataset:
    """The dataset of files that have been found, and that may be read `again`."""
    decoder, number = Decoder.checked(rows.encoding["images"]), len(files.paths)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    fits = number * decoder.size[0] * decoder.size[1] * decoder.channels <= _KEPT_BYTES
    table = rows.table
    source = Images(
        Batch(np.arange(number), rows.y, rows.weight),
        table.ids if table else range(number),
        counts=table.counts if table else (("skipped_files", files.skipped),) * bool(files.skipped),
        names=rows.encoding,
        column=table.column if table else None,
        paths=files.paths,
        decoder=decoder,
        threads=whole("threads", (cores or 1) if threads is None else threads),
        kept={} if again and fits else None,
    )
    return Dataset(source)


def _settled(given: Encoding | None, size: Any, chosen: Mapping[str, Any]) -> Encoding:
    """An encoding whose `images` hold the checked options."""
    if given is None and size is None:
        raise ConfigError("from_images needs a size, as in from_images(folder, 224), or encoding=.")
    if given is None:
        given = of_images(pair("size", size), size, "bilinear", None)
    elif not given["images"]:
        raise ConfigError(
            "this encoding is a table's, and says nothing of images.\n"
            "Pass that of an image model's weights, or a size in its place."
        )
    elif size is not None:
        given = at_size(given, pair("size", size))
    images = given["images"] | {name: v for name, v in chosen.items() if v is not None}
    return Encoding(given | {"images": images | asdict(Decoder.checked(images))})


def _folder_rows(labels: list[str] | None, given: Encoding) -> Rows:
    if labels is None:
        return Rows(given)
    if given["target"] is None:
        own = of_images((1, 1), 1, "", sorted(set(labels)))
        given = Encoding(given | {key: own[key] for key in _OF_TARGETS})
    if given["labels"] != [given["target"]]:
        raise ConfigError(
            f"the encoding's target is {given['target']!r:.100}, which class folders cannot give.\n"
            "Pass a table of paths and targets, or a list of the paths alone."
        )
    ids = {word: i for i, word in enumerate(given["vocabularies"][given["target"]])}
    if (strange := next((label for label in labels if label not in ids), None)) is not None:
        raise DataError(
            f"a folder is not named after one of the encoding's classes: "
            f"{unknown('class', strange, ids)}\n"
            "Rename it or, to learn new classes, load the model with nn.pretrained(..., classes=n)."
        )
    return Rows(given, np.array([ids[label] for label in labels], np.int32))


def _table_rows(
    source: Any, spec: Batch, given: Encoding, missing: str, quiet: bool, options: Mapping[str, Any]
) -> Rows:
    """The targets and weights, which are read as by `from_table` with the paths as the feature."""
    from axonal.data.table.load import build, request

    column, images = spec.x, given["images"] | {"column": spec.x}
    if spec.y is None and spec.weight is None:
        return Rows(Encoding(given | {"images": images}))
    trained = None if given["target"] is None else Encoding(_as_table(given, column, spec.y))
    asked = request.Request.checked(spec, trained, missing, None, "keep", quiet)
    read = build.rows(image_files.opened(source, given, column, options), asked, False, chosen=True)
    encoding = read.encoding
    assert encoding
    rest = {
        key: {name: value for name, value in encoding[key].items() if name != column}
        for key in ("vocabularies", "sizes", "columns")
    }
    rest["dtypes"] = {name: dtype for name, dtype in encoding["dtypes"].items() if name != "x"}
    own = {"features": IMAGE, "images": images}
    return Rows(Encoding(encoding | rest | own), read.arrays.y, read.arrays.weight, read)


def _as_table(encoding: Encoding, column: str, target: Any) -> dict[str, Any]:
    """An encoding of images as that of their table. Its only label takes the name of `target`."""
    table: dict[str, Any] = encoding | {"images": None}
    if isinstance(target, str) and encoding["labels"] == [old := encoding["target"]]:
        table |= {key: {target: encoding[key][old]} for key in ("vocabularies", "sizes", "columns")}
        table |= {"target": target, "labels": [target]}
    table["vocabularies"] = table["vocabularies"] | {column: []}
    table["sizes"] = table["sizes"] | {column: 1}
    return table | {"features": column}


@dataclass(frozen=True, eq=False, kw_only=True)
class Images(Indexed):
    """Examples whose `arrays` hold, in place of each input, its position among `paths`.

    Attributes:
        kept: The pixels that have been decoded, by position, if all fit in memory.
    """

    paths: Sequence[str] = field(repr=False)
    decoder: Decoder
    threads: int
    kept: dict[int, Array] | None = field(repr=False)

    def keys(self) -> Any:
        return super().keys().append_column("path", [[shown(self.paths[i]) for i in self.ids]])

    def checksum(self) -> str:
        files = [_file_digest(self.paths[id]) for id in expand(self.ids)]  # Their folder may move.
        return digest(super().checksum(), files, asdict(self.decoder))

    def signature(self, batching: Batching) -> dict[str, Any]:
        return {"image_shape": [*self.decoder.size, self.decoder.channels]}

    def resident(self, batching: Batching) -> None:
        return None

    def batches(self, batching: Batching, epoch: int, start: int, share: Share) -> Batches:
        pool = ThreadPoolExecutor(self.threads, "axonal-images")
        waiting: deque[tuple[Batch, list[Future[None]]]] = deque()
        try:
            for batch in super().batches(batching, epoch, start, share):
                waiting.append(self._begun(pool, batch))
                # Later batches keep the threads busy while the first is finished and used.
                if (len(waiting) - 1) * batching.size >= max(2 * self.threads, batching.size):
                    yield _finished(*waiting.popleft())
            while waiting:
                yield _finished(*waiting.popleft())
        finally:
            pool.shutdown(cancel_futures=True)

    def _begun(self, pool: ThreadPoolExecutor, batch: Batch) -> tuple[Batch, list[Future[None]]]:
        """A batch of pixels, and the tasks that fill it."""
        pixels = np.empty((len(batch.x), *self.decoder.size, self.decoder.channels), np.uint8)

        ids, lacking = batch.x.tolist(), []
        for row, id in enumerate(ids):
            if self.kept and id in self.kept:
                pixels[row] = self.kept[id]
            else:
                lacking.append(row)

        def fill(rows: list[int]) -> None:
            for row in rows:
                pixels[row] = image = self.decoder(self.paths[ids[row]])
                if self.kept is not None:
                    self.kept[ids[row]] = image

        step = min(_LONGEST_TASK, max(1, len(lacking) // (2 * self.threads)))
        tasks = [pool.submit(fill, lacking[i : i + step]) for i in range(0, len(lacking), step)]
        return batch._replace(x=pixels), tasks


def shown(path: str) -> str:
    """A path as valid text, which a file's name need not be."""
    return path.encode(errors="backslashreplace").decode()


def _file_digest(path: str) -> str | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return bytes_digest([file.readall()])
    except OSError:  # A missing file is reported when it is decoded.
        return None


def _finished(batch: Batch, tasks: list[Future[None]]) -> Batch:
    for task in tasks:
        task.result()
    return batch
