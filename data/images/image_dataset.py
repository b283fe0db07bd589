"""Datasets of image files, which are decoded on several threads as their batches are read."""

import os
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from axonal.codecs.category import CategoryCodec
from axonal.codecs.encoding import schema_of
from axonal.codecs.image import ImageCodec
from axonal.codecs.schema import IMAGE, Schema
from axonal.core.errors import ConfigError, DataError, unknown
from axonal.core.extras import require
from axonal.core.options import pair, whole
from axonal.data.batch import Array, Batch
from axonal.data.dataset import Dataset
from axonal.data.images import image_files
from axonal.data.source import Batches, Batching, Share, Splitting
from axonal.data.sources import labels
from axonal.data.sources.indexed import Indexed
from axonal.data.splits import Ids, expand
from axonal.data.tables import Columns
from axonal.identity.digests import bytes_digest, digest

_LONGEST_TASK = 8  # Images. Longer tasks cost less to hand out, and take longer to cancel.
_KEPT_BYTES = 256 << 20


def from_images(
    source: Any,
    size: int | Sequence[int] | None = None,
    *,
    resize: int | Sequence[int] | None = None,
    resample: str | None = None,
    channels: int | None = None,
    bits: int | None = None,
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
        bits: How many bits the camera uses in grey files of 16, if they do not declare it.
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
    image_options = {"resize": resize, "resample": resample, "channels": channels, "bits": bits}
    schema = _with_image_options(schema_of(encoding), size, image_options)
    if image_files.is_table(source):
        column = image_files.path_column(column, schema)
        files = image_files.in_table(source, schema, column, root, options)
        rows = _table_rows(source, Batch(column, target, weight), schema, missing, quiet, options)
    else:
        for_tables = {"column": column, "target": target, "weight": weight, "root": root} | options
        if wrong := [name for name, value in for_tables.items() if value is not None]:
            raise ConfigError(
                f"{wrong[0]}= is not an option for a folder or a list of images.\n"
                "Leave it out, or pass a table with a column of paths."
            )
        files = image_files.find(source, classes=True, quiet=quiet)
        rows = _folder_rows(files.labels, schema)
    return of_files(files, rows, threads, reread=True)


@dataclass(frozen=True)
class ImageRows:
    """What is known of some images without opening them.

    Attributes:
        table: The rows that the targets were read from, of which some may have been dropped.
    """

    schema: Schema
    y: Any = None
    weight: Any = None
    table: Indexed | None = None


def of_files(
    files: image_files.ImageFiles, rows: ImageRows, threads: int | None, *, reread: bool
) -> Dataset:
    """The dataset of these files. If they will be `reread`, their pixels are cached if they fit."""
    require("PIL.Image", "images")
    codec, number = rows.schema.images, len(files.paths)
    assert codec
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    fits = number * codec.size[0] * codec.size[1] * codec.channels <= _KEPT_BYTES
    table = rows.table
    source = Images(
        Batch(np.arange(number), rows.y, rows.weight),
        table.ids if table else range(number),
        counts=table.counts if table else (("skipped_files", files.skipped),) * bool(files.skipped),
        names=rows.schema,
        column=table.column if table else None,
        paths=files.paths,
        codec=codec,
        threads=whole("threads", (cores or 1) if threads is None else threads),
        cache={} if reread and fits else None,
    )
    return Dataset(source)


def _with_image_options(schema: Schema | None, size: Any, chosen: Mapping[str, Any]) -> Schema:
    """A schema whose `images` hold the checked options."""
    if schema and schema.published and not (schema.images or schema.text):
        schema = None  # That of a model which does not say how to resize.
    if schema is None and size is None:
        raise ConfigError("from_images needs a size, as in from_images(folder, 224), or encoding=.")
    schema = schema or Schema(IMAGE, images=ImageCodec.checked(size, size))
    if schema.images is None:
        raise ConfigError(
            "this encoding says nothing of images.\n"
            "Pass that of an image model's weights, or a size in its place."
        )
    codec = schema.images if size is None else schema.images.at_size(pair("size", size))
    options = codec.save() | {name: value for name, value in chosen.items() if value is not None}
    return replace(schema, images=ImageCodec.checked(**options))


def _folder_rows(folders: list[str] | None, schema: Schema) -> ImageRows:
    if folders is None:
        return ImageRows(schema)
    if schema.target is None:
        schema = schema.with_classes(sorted(set(folders)))
    if (classes := schema.classes) is None:
        raise ConfigError(
            f"the encoding's target is {schema.target!r:.100}, which class folders cannot give.\n"
            "Pass a table of paths and targets, or a list of the paths alone."
        )
    if (unseen := next((name for name in folders if name not in classes.ids), None)) is not None:
        raise DataError(
            f"a folder is not named after one of the encoding's classes: "
            f"{unknown('class', unseen, classes.words)}\n"
            "Rename it or, to learn new classes, load the model with nn.pretrained(..., classes=n)."
        )
    return ImageRows(schema, np.array([classes.ids[name] for name in folders], np.int32))


def _table_rows(
    source: Any, spec: Batch, known: Schema, missing: str, quiet: bool, options: Mapping[str, Any]
) -> ImageRows:
    """The targets and weights, which are read as by `from_table` with the paths as the feature."""
    from axonal.data.table.load import build, request

    assert known.images
    column, images = spec.x, replace(known.images, column=spec.x)
    if spec.y is None and spec.weight is None:
        return ImageRows(replace(known, images=images))
    trained = None if known.target is None else _as_table(known, column, spec.y)
    asked = request.TableRequest.checked(spec, trained, missing, None, "keep", quiet)
    read = build.rows(image_files.opened(source, known, column, options), asked, False, chosen=True)
    assert read.schema
    dtypes = {label: dtype for label, dtype in read.schema.dtypes.items() if label != "x"}
    schema = replace(read.schema.narrowed(IMAGE, read.schema.target), dtypes=dtypes, images=images)
    return ImageRows(schema, read.arrays.y, read.arrays.weight, read)


def _as_table(schema: Schema, column: str, target: Any) -> Schema:
    """A schema of images as that of their table. Its only label takes the name of `target`."""
    if isinstance(target, str) and (classes := schema.classes):
        schema = schema.narrowed(IMAGE, target).with_codecs({target: classes})
    return replace(schema, features=column, images=None).with_codecs({column: CategoryCodec([])})


@dataclass(frozen=True, eq=False, kw_only=True)
class Images(Indexed):
    """Examples whose `arrays` hold, in place of each input, its position among `paths`.

    Attributes:
        cache: The pixels that have been decoded, by position, if all fit in memory.
    """

    paths: Sequence[str] = field(repr=False)
    codec: ImageCodec
    threads: int
    cache: dict[int, Array] | None = field(repr=False)

    def recoded(self, trained: Schema) -> Self:
        assert self.names
        names, y = labels.recoded(self.names, self.arrays.y, trained)
        arrays = self.arrays._replace(y=y)
        return self if names is self.names else replace(self, arrays=arrays, names=names)

    def divide(self, cut: Splitting) -> tuple[Ids, Ids]:
        # Class folders always come sorted by class, and in no order that means anything.
        in_folders = self.column is None and self.arrays.y is not None
        if in_folders and cut.fraction and cut.seed is None and cut.stratify is None:
            cut = replace(cut, stratify=True)
        return super().divide(cut)

    def keys(self) -> Any:
        return super().keys().append_column("path", [[printable(self.paths[i]) for i in self.ids]])

    def checksum(self) -> str:
        files = [_file_digest(self.paths[id]) for id in expand(self.ids)]  # Their folder may move.
        options = {name: value for name, value in self.codec.save().items() if name != "column"}
        return digest(super().checksum(), files, options)

    def signature(self, batching: Batching) -> dict[str, Any]:
        return {"image_shape": [*self.codec.size, self.codec.channels]}

    def resident(self, batching: Batching) -> None:
        return None

    def batches(self, batching: Batching, epoch: int, start: int, share: Share) -> Batches:
        pool = ThreadPoolExecutor(self.threads, "axonal-images")
        waiting: deque[tuple[Batch, list[Future[None]]]] = deque()
        try:
            for batch in super().batches(batching, epoch, start, share):
                waiting.append(self._start_decoding(pool, batch))
                # Later batches keep the threads busy while the first is finished and used.
                if (len(waiting) - 1) * batching.size >= max(2 * self.threads, batching.size):
                    yield _wait_for(*waiting.popleft())
            while waiting:
                yield _wait_for(*waiting.popleft())
        finally:
            pool.shutdown(cancel_futures=True)

    def _start_decoding(
        self, pool: ThreadPoolExecutor, batch: Batch
    ) -> tuple[Batch, list[Future[None]]]:
        """A batch of pixels, and the tasks that fill it."""
        pixels = np.empty((len(batch.x), *self.codec.size, self.codec.channels), np.uint8)

        ids, uncached = batch.x.tolist(), []
        for row, id in enumerate(ids):
            if self.cache and id in self.cache:
                pixels[row] = self.cache[id]
            else:
                uncached.append(row)

        def fill(rows: list[int]) -> None:
            for row in rows:
                pixels[row] = image = self.codec.encode(self.paths[ids[row]])
                if self.cache is not None:
                    self.cache[ids[row]] = image

        step = min(_LONGEST_TASK, max(1, len(uncached) // (2 * self.threads)))
        tasks = [pool.submit(fill, uncached[i : i + step]) for i in range(0, len(uncached), step)]
        return batch._replace(x=pixels), tasks


def printable(path: str) -> str:
    """A path as valid text, which a file's name need not be."""
    return path.encode(errors="backslashreplace").decode()


def _file_digest(path: str) -> str | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return bytes_digest([file.readall()])
    except OSError:  # A missing file is reported when it is decoded.
        return None


def _wait_for(batch: Batch, tasks: list[Future[None]]) -> Batch:
    for task in tasks:
        task.result()
    return batch
