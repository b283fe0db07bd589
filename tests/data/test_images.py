"""Image files become the pixels that Pillow and transformers give."""

import json
import threading

import numpy as np
import pytest
from PIL import Image

from axonal import AxonalWarning, ConfigError, DataError, data
from axonal.codecs.image import ImageCodec
from axonal.codecs.schema import Schema
from axonal.data.dataset import pipeline

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def read(source, size=(6, 8), **options):
    return next(iter(data.from_images(source, size, **options).batch(100)))


@pytest.fixture
def folder(tmp_path):
    """Image `i` has the value `i` everywhere."""
    for i in range(10):
        path = tmp_path / "pets" / ("cat", "dog/deep")[i >= 4] / f"{i}.PNG"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (9 + i, 7), i).save(path)
    return tmp_path / "pets"


def test_class_folders_give_uint8_and_sorted_labels(folder):
    for junk in ("cat/._0.PNG", "cat/Thumbs.db", "README.md"):
        (folder / junk).write_text("x")
    assert len(read(str(folder / "**/[0-5].PNG")).x) == 6
    (folder / "dog/deep/back").symlink_to(folder / "dog")
    batch = read(folder, 4)
    assert (batch.x.shape, batch.x.dtype) == ((10, 4, 4, 3), np.uint8)
    assert batch.x[:, 0, 0, 0].tolist() == list(range(10))
    assert batch.y.tolist() == [0] * 4 + [1] * 6
    assert read(folder / "cat").y is None


def test_what_is_left_out_is_told(folder):
    (folder / "cat/0.xml").write_text("x")
    Image.new("L", (2, 2)).save(folder / "loose.png")
    with pytest.warns(AxonalWarning, match=r"2 files.*0\.xml.*loose\.png"):
        assert data.from_images(folder, 4).examples == 10
    assert data.from_images(folder, 4, quiet=True).report == {"skipped_files": 2}


@pytest.mark.parametrize(
    "parts", [["train"], ["train", "test"], ["seg_train", "seg_test", "extra"]]
)
def test_the_parts_of_a_split_are_no_classes(tmp_path, parts):
    for part in parts:
        (tmp_path / part / "cat").mkdir(parents=True)
        Image.new("L", (2, 2)).save(tmp_path / part / "cat/0.png")
    with pytest.raises(DataError, match="parts of a split"):
        data.from_images(tmp_path, 4)


def test_any_folder_may_be_a_class_and_an_image_needs_no_extension(tmp_path):
    names = ["bullet train", "license", "readme", "test tube"]
    for name in names:
        (tmp_path / name).mkdir()
        for file in ("a.png", "b", "c.1", "d.png"):
            Image.new("L", (2, 2)).save(tmp_path / name / file, "PNG")
    (tmp_path / "LICENSE").write_text("MIT")
    images = data.from_images(tmp_path, 4)
    assert (images.examples, images.encoding["vocabularies"]["label"]) == (16, names)
    assert data.from_images(tmp_path / "license/b", 4).examples == 1
    first, rest = (np.bincount(next(iter(part.batch(16))).y) for part in images.split(0.75))
    assert (first.tolist(), rest.tolist()) == ([3] * 4, [1] * 4)


def grey(path, **options):
    return next(iter(data.from_images(path, (2, 3), channels=1, **options).batch(1))).x[0, ..., 0]


def test_deep_pixels_are_read_by_their_declared_depth(tmp_path):
    shades, path = np.array([[0, 51, 102], [153, 204, 255]], np.uint16), tmp_path / "t.tif"
    Image.fromarray(shades << 4).save(path, tiffinfo={281: 4095})
    np.testing.assert_array_equal(grey(path), shades)
    Image.fromarray(shades << 8).save(path, tiffinfo={262: 0})
    np.testing.assert_array_equal(grey(path), 255 - shades)
    Image.fromarray(shades << 2).save(path := tmp_path / "t.png")
    with pytest.raises(DataError, match=r"(?s)no pixel above 1020.*bits=12"):
        grey(path)
    np.testing.assert_array_equal(grey(path, bits=10), shades)
    np.testing.assert_array_equal(grey(path, bits=16), shades >> 6)
    with pytest.raises(DataError, match="does not fit in 9 bits"):
        grey(path, bits=9)
    assert data.Encoding(data.from_images(path, 2, bits=10).encoding)["images"]["bits"] == 10


def test_a_tiff_stack_is_refused_and_one_with_a_preview_is_read(tmp_path):
    image, path = Image.new("L", (3, 2), 7), tmp_path / "t.tif"
    image.save(path, save_all=True, append_images=[image])
    with pytest.raises(DataError, match="a stack of 2"):
        grey(path)
    image.save(path, save_all=True, append_images=[Image.new("L", (1, 1))])
    assert (grey(path) == 7).all()


def test_an_uncompressed_tiff_is_turned_upright(tmp_path):
    upright = np.arange(6, dtype=np.uint8).reshape(2, 3)
    Image.fromarray(np.rot90(upright)).save(tmp_path / "t.tif", tiffinfo={274: 6})
    np.testing.assert_array_equal(grey(tmp_path / "t.tif"), upright)


def test_any_batch_comes_again_whatever_the_threads_and_none_is_left_running(folder):
    def batches(threads, *where):
        dataset = data.from_images(folder, 2, threads=threads).shuffle(3).batch(3)
        return [(b.x[:, 0, 0, 0].tolist(), b.y.tolist()) for b in dataset.batches(*where)]

    epoch = batches(1, 1)
    assert sorted(i for ids, _ in epoch for i in ids) == list(range(10))
    assert all(y == [int(i >= 4) for i in ids] for ids, y in epoch)
    assert batches(4, 1, 2) == epoch[2:] != batches(4, 0, 2)
    assert batches(2, 1, 0, (1, 2)) == [(ids[2:], y[2:]) for ids, y in epoch]
    next(started := data.from_images(folder, 2).batch(1).batches())
    started.close()
    assert not [t for t in threading.enumerate() if t.name.startswith("axonal-images")]


def test_pixels_that_fit_in_memory_are_decoded_once(folder, monkeypatch):
    small = data.from_images(folder, 2).batch(10)
    monkeypatch.setattr("axonal.data.images.image_dataset._KEPT_BYTES", 100)
    large = data.from_images(folder, 2).batch(10)
    for dataset in small, large:
        next(iter(dataset)).x[:] = 99
    (folder / "cat/0.PNG").unlink()
    assert next(iter(small)).x[:, 0, 0, 0].tolist() == list(range(10))
    with pytest.raises(DataError, match=r"0\.PNG"):
        next(iter(large))


def test_parts_keep_their_files_and_the_checksum_survives_a_move(folder):
    images = data.from_images(folder, 2)
    for part in (*images.shuffle().split(0.5, stratify=True), *images.folds(2)[0]):
        batch, paths = next(iter(part.shuffle(None).batch(10))), part.keys()["path"].to_pylist()
        assert batch.x[:, 0, 0, 0].tolist() == [int(path[-5]) for path in paths]
    before, moved = pipeline(images).source.checksum(), folder.rename(folder.with_name("moved"))
    assert pipeline(data.from_images(moved, 2)).source.checksum() == before
    Image.fromarray(PIXELS).save(moved / "cat/0.PNG")
    assert pipeline(data.from_images(moved, 2)).source.checksum() != before


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(3, PIXELS[::-1, ::-1]), (6, np.rot90(PIXELS)), (8, np.rot90(PIXELS, -1))],
)
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_exif_turns_an_image_upright(tmp_path, orientation, stored, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).save(tmp_path / f"a.{suffix}", exif=exif)
    np.testing.assert_array_equal(read(tmp_path).x[0], PIXELS)


def test_every_mode_gives_the_colour_that_a_viewer_shows(tmp_path):
    palette = Image.new("P", (8, 6), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    deep = Image.fromarray(np.full((6, 8), 100 * 257, np.uint16))
    cases = [
        (Image.new("1", (8, 6), 1), "png", {}, [255] * 3),
        (Image.new("LA", (8, 6), (0, 51)), "png", {}, [204] * 3),
        (Image.new("RGBA", (8, 6), (255, 0, 0, 51)), "png", {}, [255, 204, 204]),
        (Image.new("CMYK", (8, 6), (255, 0, 0, 0)), "jpg", {}, [0, 255, 255]),
        (palette, "gif", {}, [10, 20, 30]),
        (palette, "png", {"transparency": 1}, [255] * 3),
        (deep, "png", {}, [100] * 3),
        (deep, "pgm", {}, [100] * 3),
        (Image.new("RGB", (8, 6), (1, 2, 3)), "jpg", {"format": "png"}, [1, 2, 3]),
    ]
    for number, (image, suffix, options, _) in enumerate(cases):
        image.save(tmp_path / f"{number}.{suffix}", **options)
    assert read(tmp_path).x[:, 0, 0].tolist() == [colour for *_, colour in cases]
    assert read(tmp_path, channels=1).x[4, 0, 0].tolist() == [18]


def test_a_long_strip_is_cut_without_being_resized_whole(tmp_path):
    strip = np.zeros((1, 500_001), np.uint8)
    strip[0, 249_990:250_010] = 9
    Image.fromarray(strip).save(tmp_path / "strip.png")
    assert (read(tmp_path, 224).x == 9).all()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_file_that_cannot_be_read_is_named(tmp_path, monkeypatch):
    Image.fromarray(PIXELS).resize((80, 60)).save(path := tmp_path / "a.jpg")
    whole = path.read_bytes()
    for content in (whole[:-200], b"", b"<html>404</html>"):
        path.write_bytes(content)
        with pytest.raises(DataError, match=r"cannot read the image .*a\.jpg"):
            read(tmp_path)
    Image.new("F", (2, 2)).save(path, "tiff")
    with pytest.raises(DataError, match=r"a\.jpg has pixels of 32 bits"):
        read(tmp_path)
    path.write_bytes(whole)
    for most in (100, 4000):
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", most)
        with pytest.raises(DataError, match=r"a\.jpg is too large"):
            read(tmp_path)


def test_a_table_gives_targets_and_weights_and_is_read_alike_later(folder):
    (table := folder / "t.csv").write_text("file;kg;w\ncat/1.PNG;1,5;2\ndog\\deep\\5.PNG;2.000;1\n")
    first = data.from_images(table, 2, column="file", target="kg", weight="w")
    batch = next(iter(first.batch(2)))
    assert batch.x[:, 0, 0, 0].tolist() == [1, 5]
    assert (batch.y.tolist(), batch.weight.tolist()) == ([1.5, 2000], [2, 1])
    table.write_text("kg;file\n3.000;cat/2.PNG\n")
    saved = json.loads(json.dumps(first.encoding))
    assert read(table, None, target="kg", encoding=saved).y.tolist() == [3000]
    assert "PNG" not in json.dumps(saved)
    table.write_text("path,kind\ncat/1.PNG,\ncat/2.PNG,b\ncat/3.PNG,a\n")
    batch = read(table, 1, target="kind", missing="drop", quiet=True)
    assert (batch.x[:, 0, 0, 0].tolist(), batch.y.tolist()) == ([2, 3], [1, 0])


def test_an_encodings_classes_keep_their_ids(folder):
    published = data.Encoding(
        Schema("image", images=ImageCodec((2, 2), 3, "bicubic")).with_classes(
            ["dog", "fox", "cat", "dog"]
        )
    )
    assert published["vocabularies"]["label"][3] == "dog (3)"
    assert read(folder, None, encoding=published).y.tolist() == [2] * 4 + [0] * 6
    rows = {"path": ["cat/0.PNG"], "kind": ["cat"]}
    assert read(rows, None, encoding=published, target="kind", root=folder).y.tolist() == [2]
    larger = data.from_images(folder, 4, encoding=published)
    assert larger.encoding["images"]["resize"] == 6
    for crop, resize in ((data.random_crop(2), 6), (data.random_resized_crop(2), 3)):
        images = larger.augment(crop).encoding["images"]
        assert (images["size"], images["resize"]) == ([2, 2], resize)
    (folder / "cat").rename(folder / "cats")
    with pytest.raises(DataError, match=r"'cats'. Did you mean 'cat'(?s:.*)classes=n"):
        read(folder, None, encoding=published)
    with pytest.raises(ConfigError, match="from_images"):
        data.from_table(rows, encoding=published)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": None}, ConfigError, "needs a size"),
        ({"size": (4, 4, 3)}, ConfigError, r"\(height, width\)"),
        ({"resize": 3}, ConfigError, "too small"),
        ({"resample": "cubic"}, ConfigError, "bicubic"),
        ({"channels": 4}, ConfigError, "1 for grey"),
        ({"threads": 0}, ConfigError, "threads"),
        ({"target": "label"}, ConfigError, "target= is not an option"),
        ({"encoding": data.Encoding(Schema("a", "b"))}, ConfigError, "says nothing of images"),
        ({"source": "absent"}, DataError, "no file or folder absent"),
        ({"source": []}, DataError, "no images"),
        ({"source": PIXELS}, DataError, "as arrays"),
        ({"source": {"path": ["absent.png"]}}, DataError, r"absent\.png.*row 0(?s:.*)root="),
    ],
)
def test_a_mistake_names_its_cause(folder, options, error, message):
    with pytest.raises(error, match=message):
        data.from_images(**{"source": folder, "size": 4} | options)


@pytest.mark.slow
def test_resizing_equals_that_of_timm_and_transformers(tmp_path):
    import transformers

    random = np.random.default_rng(0)
    shapes = [(50, 50), (20, 31), *((60, 70 + i) for i in range(8)), (93, 41)]
    images = [Image.fromarray(random.integers(0, 256, (*shape, 3), np.uint8)) for shape in shapes]
    for number, image in enumerate(images):
        image.save(tmp_path / f"{number:02}.png")

    def ours(*arguments, **options):
        form = data.Encoding(Schema("image", images=ImageCodec(*arguments, **options)))
        return read(tmp_path, None, encoding=form).x.transpose(0, 3, 1, 2)

    def as_in_timm(image):
        """torchvision's `Resize(35)` and `CenterCrop(32)`, which need a matching PyTorch build."""
        whole = np.asarray(image.resize([int(35 * n / min(image.size)) for n in image.size], 3))
        top, left = (round((n - 32) / 2.0) for n in whole.shape[:2])
        return whole[top : top + 32, left : left + 32].transpose(2, 0, 1)

    np.testing.assert_array_equal(ours((32, 32), 35, "bicubic"), [*map(as_in_timm, images)])
    plain = {"do_rescale": False, "do_normalize": False}
    theirs = transformers.ViTImageProcessorPil(size={"height": 24, "width": 32}, **plain)
    np.testing.assert_array_equal(ours((24, 32), (24, 32), "bilinear"), theirs(images).pixel_values)
    theirs = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}, resample=3, **plain)
    found = ours((32, 32), 36, "bicubic", rounding="down")
    np.testing.assert_array_equal(found, theirs(images).pixel_values)
