"""ResNet, as timm and as transformers publish it. Both get the same names."""

from collections.abc import Sequence
from typing import NamedTuple

from axonal.nn.graph.composite import Block, Composite
from axonal.nn.layer import Layer
from axonal.nn.layers.activations import ReLU
from axonal.nn.layers.arithmetic import Add
from axonal.nn.layers.convolution import Conv
from axonal.nn.layers.linear import Dense
from axonal.nn.layers.normalization import BatchNorm
from axonal.nn.layers.pooling import GlobalAveragePool, MaxPool
from axonal.nn.node import Node
from axonal.nn.published.family import Blueprint, Names, Request
from axonal.nn.published.pixels import image_input


class _Shape(NamedTuple):
    """A network's blocks. A bottleneck's inner width is `inner` quarters of its outer one."""

    depths: Sequence[int]
    bottleneck: bool = True
    inner: int = 1
    groups: int = 1


_50, _101 = (3, 4, 6, 3), (3, 4, 23, 3)
_TIMM = {
    "resnet18": _Shape((2, 2, 2, 2), False),
    "resnet26": _Shape((2, 2, 2, 2)),
    "resnet34": _Shape(_50, False),
    "resnet50": _Shape(_50),
    "resnet101": _Shape(_101),
    "resnet152": _Shape((3, 8, 36, 3)),
    "resnet200": _Shape((3, 24, 36, 3)),
    "wide_resnet50_2": _Shape(_50, inner=2),
    "wide_resnet101_2": _Shape(_101, inner=2),
    "resnext50_32x4d": _Shape(_50, inner=2, groups=32),
    "resnext101_32x4d": _Shape(_101, inner=2, groups=32),
    "resnext101_32x8d": _Shape(_101, inner=4, groups=32),
    "resnext101_64x4d": _Shape(_101, inner=4, groups=64),
}
_COUNTER: Names = {r".*num_batches_tracked": ()}
_TIMM_NAMES: Names = {
    **_COUNTER,
    "conv1": "stem.conv",
    "bn1": "stem.norm",
    r"layer(\d+).(\d+).conv(\d)": r"stage\1.block\2.conv\3",
    r"layer(\d+).(\d+).bn(\d)": r"stage\1.block\2.norm\3",
    r"layer(\d+).(\d+).downsample.0": r"stage\1.block\2.conv_shortcut",
    r"layer(\d+).(\d+).downsample.1": r"stage\1.block\2.norm_shortcut",
    "fc": "head",
}
_PARTS = {"convolution": "conv", "normalization": "norm"}
_STEPS = {"layer.0": "1", "layer.1": "2", "layer.2": "3", "shortcut": "_shortcut"}


def from_timm(request: Request) -> Blueprint:
    config = request.config
    shape = config.choice("architecture", "", _TIMM)
    config.only(global_pool="avg")
    config.harmless("num_features label_names label_descriptions")
    widths = [(256 if shape.bottleneck else 64) << stage for stage in range(4)]
    channels = len(request.pixels.mean) if request.pixels else 3
    x = image_input(request.pixels, ("height", "width", channels))
    x = _body(x, shape, 64, widths) >> GlobalAveragePool(name="pool")
    classes = config.get("num_classes", 1000)
    if classes := request.classes or classes:
        x >>= Dense(classes, name="head")
    return Blueprint(x, _TIMM_NAMES)


def from_transformers(request: Request) -> Blueprint:
    config = request.config
    classifies = request.task({"ResNetModel": False, "ResNetForImageClassification": True})
    config.only(hidden_act="relu")
    config.harmless("out_features out_indices stage_names")
    depths, widths = config.get("depths", _50), config.get("hidden_sizes", (256, 512, 1024, 2048))
    if len(depths) != len(widths):
        config.refuse("depths", "It needs an entry for each of hidden_sizes.")
    kinds = {"basic": False, "bottleneck": True}
    x = _body(
        image_input(request.pixels, ("height", "width", config.get("num_channels", 3))),
        _Shape(depths, config.choice("layer_type", "bottleneck", kinds)),
        config.get("embedding_size", 64),
        widths,
        first_stride=1 + config.get("downsample_in_first_stage", False),
        strides_early=config.get("downsample_in_bottleneck", False),
    )
    if classifies or request.classes:
        x = x >> GlobalAveragePool(name="pool") >> request.head()
    names = {f"embedder.embedder.{old}": f"stem.{new}" for old, new in _PARTS.items()}
    names |= {
        rf"encoder.stages.{stage}.layers.(\d+).{step}.{old}": rf"stage{stage + 1}.block\1.{new}{n}"
        for stage in range(len(depths))
        for step, n in _STEPS.items()
        for old, new in _PARTS.items()
    }
    return Blueprint(x, {**_COUNTER, **names, "classifier.1": "head"}, "resnet.")


def _body(
    x: Node,
    shape: _Shape,
    stem: int,
    widths: Sequence[int],
    first_stride: int = 1,
    strides_early: bool = False,
) -> Node:
    pool = MaxPool(3, stride=2, padding=1, name="pool")
    x >>= Block(_normed("", stem, 7, 2), ReLU(name="relu"), pool, name="stem")
    for stage, (depth, width) in enumerate(zip(shape.depths, widths, strict=True), 1):
        strides = [first_stride if stage == 1 else 2] + [1] * (depth - 1)
        blocks = (
            _Residual(width, stride, *shape[1:], strides_early, name=f"block{number}")
            for number, stride in enumerate(strides)
        )
        x >>= Block(*blocks, name=f"stage{stage}")
    return x


class _Residual(Composite):
    width: int
    stride: int
    bottleneck: bool
    inner: int
    groups: int
    strides_early: bool

    def build(self, x: Node) -> Node:
        width, stride, inner = self.width, self.stride, self.width // 4 * self.inner
        steps = [(width, 3, stride, 1), (width, 3, 1, 1)]
        if self.bottleneck:
            first, second = (stride, 1) if self.strides_early else (1, stride)
            steps = [(inner, 1, first, 1), (inner, 3, second, self.groups), (width, 1, 1, 1)]
        y = x
        for number, step in enumerate(steps, 1):
            y >>= _normed(str(number), *step)
            y = y >> ReLU(name=f"relu{number}") if number < len(steps) else y
        if stride > 1 or x.shape[-1] != width:
            x >>= _normed("_shortcut", width, 1, stride)
        return Add(name="sum")(y, x) >> ReLU(name="relu")


def _normed(suffix: str, width: int, size: int, stride: int, groups: int = 1) -> Layer:
    conv = Conv(width, size, stride, size // 2, groups=groups, use_bias=False, name=f"conv{suffix}")
    return conv >> BatchNorm(name=f"norm{suffix}")
