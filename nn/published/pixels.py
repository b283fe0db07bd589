"""How a published model wants its images: resized, cropped and normalised."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from axonal.codecs.image import ImageCodec
from axonal.nn.layers.scaling import ScalePixels
from axonal.nn.node import Input, Node
from axonal.nn.published.config import Config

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
    """From transformers' `preprocessor_config.json`: ViT's, or ConvNeXt's, which a ResNet has."""
    crops = model_type == "resnet"
    for key, suffix in _CLASSES.items():
        ends = ("", "Fast", "Pil")
        known = {f"{k}{suffix}{end}": k != "ViT" for k in ("ViT", "ConvNext") for end in ends}
        crops = config.choice(key, "", known) if config.raw(key) else crops
    config.require(do_resize=True, do_center_crop=False, do_pad=False)
    config.ignore("do_convert_rgb default_to_square data_format processor_class")
    size = _size(config, crops)
    resize = int(size[0] / _crop_fraction(config)) if crops else size
    factor = config.get("rescale_factor", 1 / 255)
    factor = factor if config.get("do_rescale", True) else 1
    mean, std = (_by_channel(config, key, channels) for key in ("image_mean", "image_std"))
    if not config.get("do_normalize", True):
        mean, std = (0.0,) * len(mean), (1.0,) * len(mean)
    resample = config.choice("resample", 3 if crops else 2, _FILTERS)
    resize = resize if size[0] <= _LARGEST_CROPPED else size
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


def _size(config: Config, crops: bool) -> tuple[int, int]:
    match config.raw("size") or (384 if crops else 224), crops:
        case (int(side), _) | ({"shortest_edge": int(side)}, True):
            return side, side
        case {"height": int(height), "width": int(width)}, False:
            return height, width
    config.refuse("size", f"Give {'a shortest_edge' if crops else 'a height and a width'}.")


def _crop_fraction(config: Config) -> float:
    if not 0 < (fraction := config.get("crop_pct", 0.875)) <= 1:
        config.refuse("crop_pct", "It must be above 0 and at most 1.")
    return fraction
