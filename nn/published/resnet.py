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
from axonal.nn.published.family import Blueprint, FamilyRequest, Names, image_tasks
from axonal.nn.published.pixels import image_input


class _Architecture(NamedTuple):
    """A network's blocks. A bottleneck's inner width is `inner` quarters of its outer one."""

    depths: Sequence[int]
    bottleneck: bool = True
    inner: int = 1
    groups: int = 1


_TASKS = image_tasks("ResNet")
_DEPTHS_50, _DEPTHS_101 = (3, 4, 6, 3), (3, 4, 23, 3)
_TIMM = {
    "resnet18": _Architecture((2, 2, 2, 2), False),
    "resnet26": _Architecture((2, 2, 2, 2)),
    "resnet34": _Architecture(_DEPTHS_50, False),
    "resnet50": _Architecture(_DEPTHS_50),
    "resnet101": _Architecture(_DEPTHS_101),
    "resnet152": _Architecture((3, 8, 36, 3)),
    "resnet200": _Architecture((3, 24, 36, 3)),
    "wide_resnet50_2": _Architecture(_DEPTHS_50, inner=2),
    "wide_resnet101_2": _Architecture(_DEPTHS_101, inner=2),
    "resnext50_32x4d": _Architecture(_DEPTHS_50, inner=2, groups=32),
    "resnext101_32x4d": _Architecture(_DEPTHS_101, inner=2, groups=32),
    "resnext101_32x8d": _Architecture(_DEPTHS_101, inner=4, groups=32),
    "resnext101_64x4d": _Architecture(_DEPTHS_101, inner=4, groups=64),
}
_SKIPPED: Names = {r".*num_batches_tracked": ()}
_TIMM_NAMES: Names = {
    **_SKIPPED,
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


def from_timm(request: FamilyRequest) -> Blueprint:
    config = request.config
    architecture = config.choice("architecture", "", _TIMM)
    config.require(global_pool="avg")
    config.ignore("num_features label_descriptions")
    widths = [(256 if architecture.bottleneck else 64) << stage for stage in range(4)]
    channels = len(request.pixels.mean) if request.pixels else 3
    x = image_input(request.pixels, ("height", "width", channels))
    x = _body(x, architecture, 64, widths) >> GlobalAveragePool(name="pool")
    classes = config.get("num_classes", 1000)
    if classes := request.classes or classes:
        x >>= Dense(classes, name="head")
    return Blueprint(x, _TIMM_NAMES, "classification" if classes else "states", {})


def from_transformers(request: FamilyRequest) -> Blueprint:
    config = request.config
    task = request.task(_TASKS)
    config.require(hidden_act="relu")
    config.ignore("out_features out_indices stage_names")
    depths = config.get("depths", _DEPTHS_50)
    widths = config.get("hidden_sizes", (256, 512, 1024, 2048))
    if len(depths) != len(widths):
        config.refuse("depths", "It needs an entry for each of hidden_sizes.")
    kinds = {"basic": False, "bottleneck": True}
    x = _body(
        image_input(request.pixels, ("height", "width", config.get("num_channels", 3))),
        _Architecture(depths, config.choice("layer_type", "bottleneck", kinds)),
        config.get("embedding_size", 64),
        widths,
        first_stride=1 + config.get("downsample_in_first_stage", False),
        strides_early=config.get("downsample_in_bottleneck", False),
    )
    if task == "classification":
        x = x >> GlobalAveragePool(name="pool") >> request.head()
    names = {f"embedder.embedder.{old}": f"stem.{new}" for old, new in _PARTS.items()}
    names |= {
        rf"encoder.stages.{stage}.layers.(\d+).{step}.{old}": rf"stage{stage + 1}.block\1.{new}{n}"
        for stage in range(len(depths))
        for step, n in _STEPS.items()
        for old, new in _PARTS.items()
    }
    return Blueprint(x, {**_SKIPPED, **names, "classifier.1": "head"}, task, _TASKS, "resnet.")


def _body(
    x: Node,
    architecture: _Architecture,
    stem_width: int,
    widths: Sequence[int],
    first_stride: int = 1,
    strides_early: bool = False,
) -> Node:
    pool = MaxPool(3, stride=2, padding=1, name="pool")
    x >>= Block(_conv_norm("", stem_width, 7, 2), ReLU(name="relu"), pool, name="stem")
    options = architecture.bottleneck, architecture.inner, architecture.groups, strides_early
    for stage, (depth, width) in enumerate(zip(architecture.depths, widths, strict=True), 1):
        strides = [first_stride if stage == 1 else 2] + [1] * (depth - 1)
        blocks = (
            _ResNetBlock(width, stride, *options, name=f"block{number}")
            for number, stride in enumerate(strides)
        )
        x >>= Block(*blocks, name=f"stage{stage}")
    return x


class _ResNetBlock(Composite):
    width: int
    stride: int
    bottleneck: bool
    inner: int
    groups: int
    strides_early: bool

    def build(self, x: Node) -> Node:
        width, stride, inner = self.width, self.stride, self.width // 4 * self.inner
        # The filters, kernel size, stride and groups of each convolution.
        steps = [(width, 3, stride, 1), (width, 3, 1, 1)]
        if self.bottleneck:
            first, second = (stride, 1) if self.strides_early else (1, stride)
            steps = [(inner, 1, first, 1), (inner, 3, second, self.groups), (width, 1, 1, 1)]
        y = x
        for number, step in enumerate(steps, 1):
            y >>= _conv_norm(str(number), *step)
            y = y >> ReLU(name=f"relu{number}") if number < len(steps) else y
        if stride > 1 or x.shape[-1] != width:
            x >>= _conv_norm("_shortcut", width, 1, stride)
        return Add(name="sum")(y, x) >> ReLU(name="relu")


def _conv_norm(suffix: str, width: int, size: int, stride: int, groups: int = 1) -> Layer:
    conv = Conv(width, size, stride, size // 2, groups=groups, use_bias=False, name=f"conv{suffix}")
    return conv >> BatchNorm(name=f"norm{suffix}")
