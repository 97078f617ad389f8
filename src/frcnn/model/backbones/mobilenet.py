"""MobileNetV3-Large, the backbone of `fast`, in plain PyTorch and under timm's parameter names.

timm has the same network, but importing it takes longer than detecting in fifty photos.
"""

from collections import OrderedDict
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.config.spec import BackboneSpec
from frcnn.model.backbones.base import Backbone, check_layers
from frcnn.model.layers import fold_norms
from frcnn.model.ops.overrides import quickest_depthwise, quickest_gradients


class _Row(NamedTuple):
    """One block, as in table 1 of Howard et al. (2019)."""

    kernel: int
    expanded: int
    outputs: int
    stride: int = 1
    squeezed: int = 0


_STEM = 16
_GROUPS = [
    [_Row(3, 64, 24, 2), _Row(3, 72, 24)],
    [_Row(5, 72, 40, 2, 24), _Row(5, 120, 40, 1, 32), _Row(5, 120, 40, 1, 32)],
    [_Row(3, 240, 80, 2), _Row(3, 200, 80), _Row(3, 184, 80), _Row(3, 184, 80)],
    [_Row(3, 480, 112, 1, 120), _Row(3, 672, 112, 1, 168)],
    [_Row(5, 672, 160, 2, 168), _Row(5, 960, 160, 1, 240), _Row(5, 960, 160, 1, 240)],
]
_MIN_SWISH_OUTPUTS = 80  # the narrower blocks use ReLU
_STAGES = [slice(1, 2), slice(2, 3), slice(3, 5), slice(5, 7)]  # of the body's groups, by stride
_STAGE_CHANNELS = [24, 40, 112, 960]


class MobileNetBackbone(Backbone):
    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__(spec)
        check_layers(spec, len(_STAGES))
        self.body = nn.Sequential(OrderedDict(_conv("conv_stem", 1, 3, _STEM, nn.Hardswish, 3, 2)))
        self.body.blocks = _blocks()
        fold_norms(self.body)
        self._read = spec.layers
        self.channels = [_STAGE_CHANNELS[layer - 1] for layer in spec.layers]
        self.strides = [2 << layer for layer in spec.layers]

    def feature_maps(self, x: Tensor) -> list[Tensor]:
        maps = []
        with quickest_gradients(x), quickest_depthwise(x):
            x = self.body.blocks[0](self.body[:-1](x))
            for stage in _STAGES[: self._read[-1]]:
                maps.append(x := self.body.blocks[stage](x))
        return [maps[layer - 1] for layer in self._read]

    def stage_parameters(self) -> list[list[nn.Parameter]]:
        return [list(self.body.blocks[stage].parameters()) for stage in _STAGES[: self._read[-1]]]


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + x  # type: ignore[no-untyped-call]


class _SqueezeExcite(nn.Module):
    def __init__(self, channels: int, squeezed: int) -> None:
        super().__init__()
        self.conv_reduce = nn.Conv2d(channels, squeezed, 1)
        self.conv_expand = nn.Conv2d(squeezed, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * F.hardsigmoid(self.conv_expand(self.conv_reduce(x.mean((2, 3), keepdim=True)).relu_()))


def _conv(
    name: str, number: int, inputs: int, outputs: int, activation: type, kernel: int = 1, stride: int = 1
) -> dict[str, nn.Module]:
    groups = inputs if name == "conv_dw" else 1
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    # Its norm is frozen, so an untrained one must keep the signal's size by itself.
    nn.init.kaiming_normal_(conv.weight, nonlinearity="linear")
    return {name: conv, f"bn{number}": nn.BatchNorm2d(outputs), f"act{number}": activation(inplace=True)}


def _blocks() -> nn.Sequential:
    first = _conv("conv_dw", 1, _STEM, _STEM, nn.ReLU, 3) | _conv("conv_pw", 2, _STEM, _STEM, nn.Identity)
    groups = nn.Sequential(nn.Sequential(_Residual(OrderedDict(first))))
    inputs = _STEM
    for rows in _GROUPS:
        groups.append(group := nn.Sequential())
        for row in rows:
            group.append(_inverted_residual(inputs, row))
            inputs = row.outputs
    last = _conv("conv", 1, inputs, _STAGE_CHANNELS[-1], nn.Hardswish)
    return groups.append(nn.Sequential(nn.Sequential(OrderedDict(last))))


def _inverted_residual(inputs: int, row: _Row) -> nn.Module:
    activation = nn.Hardswish if row.outputs >= _MIN_SWISH_OUTPUTS else nn.ReLU
    layers = OrderedDict(_conv("conv_pw", 1, inputs, row.expanded, activation))
    layers |= _conv("conv_dw", 2, row.expanded, row.expanded, activation, row.kernel, row.stride)
    if row.squeezed:
        layers["se"] = _SqueezeExcite(row.expanded, row.squeezed)
    layers |= _conv("conv_pwl", 3, row.expanded, row.outputs, nn.Identity)
    return _Residual(layers) if (inputs, 1) == (row.outputs, row.stride) else nn.Sequential(layers)
