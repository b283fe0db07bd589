"""How a published model wants its images: resized, cropped and normalised."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from axonal.codecs.image import ImageCodec
from axonal.nn.layers.scaling import ScalePixels
from axonal.nn.node import Input, Node
from axonal.nn.published.config import Config

PROCESSORS = {"vit": "ViT", "resnet": "ConvNext", "dinov2": "Bit"}  # Each family's usual one.
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.
_CLASSES = {"feature_extractor_type": "FeatureExtractor", "image_processor_type": "ImageProcessor"}
_LARGEST_CROPPED = 383  # Above this size, ConvNeXt's processor stretches an image.


class Pixels(NamedTuple):
    """How an image is resized, and the `mean` and `std` of its channels, from 0 to 255."""

    codec: ImageCodec
    mean: tuple[float, ...]
    std: tuple[float, ...]


def image_input(pixels: Pixels | None, shape: Sequence[int | str]) -> Node:
    """The normalised images, from an input of this shape."""
    image = Input("image", (None, *shape))
    return image >> ScalePixels(pixels.mean, pixels.std, name="pixels") if pixels else image


def from_timm(config: Config) -> Pixels | None:
    """From a `pretrained_cfg`. The rest of that is about the source and other tests."""
    config.ignore(
        "tag custom_load test_input_size test_crop_pct fixed_input_size min_input_size num_classes "
        "pool_size first_conv classifier origin_url paper_ids paper_name license description url "
        "file hf_hub_id hf_hub_filename source architecture label_offset notes"
    )
    if config.raw("input_size") is None:
        return None
    size = config.get("input_size", (3, 224, 224))
    if len(size) != 3 or size[1] != size[2]:
        config.refuse("input_size", "It must be square.")
    config.require(crop_mode="center")
    resample = config.choice("interpolation", "bicubic", {f: f for f in _FILTERS.values()})
    return Pixels(
        ImageCodec(size[1:], math.floor(size[1] / _crop_fraction(config)), resample),
        tuple(255 * mean for mean in config.get("mean", (0.485, 0.456, 0.406))),
        tuple(255 * std for std in config.get("std", (0.229, 0.224, 0.225))),
    )


def from_processor(config: Config, model_type: str, channels: int) -> Pixels:
    """From transformers' `preprocessor_config.json`."""
    kind = PROCESSORS[model_type]
    for key, suffix in _CLASSES.items():
        ends = ("", "Fast", "Pil")
        known = {f"{name}{suffix}{end}": name for name in PROCESSORS.values() for end in ends}
        kind = config.choice(key, "", known) if config.raw(key) else kind
    config.require(do_resize=True, do_center_crop=kind == "Bit", do_pad=False)
    config.ignore("do_convert_rgb default_to_square data_format processor_class")
    size, resize = _sizes(config, kind)
    factor = config.get("rescale_factor", 1 / 255)
    factor = factor if config.get("do_rescale", True) else 1
    mean, std = (_by_channel(config, key, channels) for key in ("image_mean", "image_std"))
    if not config.get("do_normalize", True):
        mean, std = (0.0,) * len(mean), (1.0,) * len(mean)
    resample = config.choice("resample", 2 if kind == "ViT" else 3, _FILTERS)
    return Pixels(
        ImageCodec(size, resize, resample, "down", channels),
        tuple(value / factor for value in mean),
        tuple(value / factor for value in std),
    )


def _by_channel(config: Config, key: str, channels: int) -> tuple[float, ...]:
    """A setting that is one number for all channels, or a list with one for each."""
    if not isinstance(config.raw(key), list):
        return (config.get(key, 0.5),) * channels
    if len(values := config.get(key, (0.5,))) != channels:
        config.refuse(key, f"The model's num_channels is {channels}.")
    return values


def _sizes(config: Config, kind: str) -> tuple[tuple[int, int], int | tuple[int, int]]:
    """An image's final size, and the size or the shorter side to which it is resized first."""
    if kind == "ViT":
        size = _height_and_width(config, "size")
        return size, size
    if kind == "Bit":
        crop, side = _height_and_width(config, "crop_size"), _shorter_side(config, 224)
        if max(crop) > side:
            config.refuse("crop_size", f"It must fit in the resized image, of {side} pixels.")
        return crop, side
    side, fraction = _shorter_side(config, 384), _crop_fraction(config)
    return (side, side), int(side / fraction) if side <= _LARGEST_CROPPED else (side, side)


def _height_and_width(config: Config, key: str) -> tuple[int, int]:
    match config.raw(key) or 224:
        case int(side):
            return side, side
        case {"height": int(height), "width": int(width)}:
            return height, width
    config.refuse(key, "Give a height and a width.")


def _shorter_side(config: Config, default: int) -> int:
    match config.raw("size") or default:
        case int(side) | {"shortest_edge": int(side)}:
            return side
    config.refuse("size", "Give a shortest_edge.")


def _crop_fraction(config: Config) -> float:
    if not 0 < (fraction := config.get("crop_pct", 0.875)) <= 1:
        config.refuse("crop_pct", "It must be above 0 and at most 1.")
    return fraction
