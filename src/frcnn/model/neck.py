"""From the backbone's maps to the levels that the head reads."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.config.spec import NeckSpec
from frcnn.model.layers import ChannelNorm, Conv3x3
from frcnn.utils.errors import SettingError


class Neck(nn.Module):
    """The plainest neck passes the backbone's last map on as the only level."""

    def __init__(self, spec: NeckSpec, channels: int, strides: Sequence[int]) -> None:
        super().__init__()
        self.channels = channels
        self._extra_level = spec.extra_level
        self.pooled_strides = list(strides)
        """The strides of the levels from which RoIs are pooled, which is all but an extra one."""
        self.strides = [*strides, 2 * strides[-1]] if spec.extra_level else list(strides)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        levels = self.levels(maps)
        return [*levels, levels[-1][..., ::2, ::2]] if self._extra_level else levels

    def levels(self, maps: Sequence[Tensor]) -> list[Tensor]:
        return [maps[-1]]


class Fpn(Neck):
    """A feature pyramid network: each map gets what the coarser ones know."""

    def __init__(self, spec: NeckSpec, channels: Sequence[int], strides: Sequence[int]) -> None:
        super().__init__(spec, spec.channels, strides)
        width = spec.channels
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.Conv2d(c, width, 1), ChannelNorm(width) if spec.layer_norm else nn.Identity())
            for c in channels
        )
        self.outputs = nn.ModuleList(Conv3x3(width, width) for _ in channels)

    def levels(self, maps: Sequence[Tensor]) -> list[Tensor]:
        merged = [lateral(x) for lateral, x in zip(self.laterals, maps, strict=True)]
        for level in reversed(range(len(merged) - 1)):
            merged[level] = F.interpolate(merged[level + 1], merged[level].shape[2:]).add_(merged[level])
        return [output(x) for output, x in zip(self.outputs, merged, strict=True)]


class SimplePyramid(Neck):
    """A simple feature pyramid, after ViTDet: one level at the map's stride, and one at half of it.

    A transformer's token knows what lies where within its patch, and the fine level unpacks that.
    """

    def __init__(self, spec: NeckSpec, channels: int, stride: int) -> None:
        super().__init__(spec, spec.channels, [stride // 2, stride])
        inner = spec.inner_channels
        self.project = nn.Conv2d(channels, inner, 1)
        self.mix = nn.Sequential(ChannelNorm(inner), nn.GELU(), Conv3x3(inner, inner))
        self.blocks = nn.ModuleList(_bottleneck(inner, dilation) for dilation in spec.dilations)
        self.activate = nn.Sequential(ChannelNorm(inner), nn.GELU())
        self.fine = nn.Sequential(nn.Conv2d(inner, 4 * spec.channels, 1), nn.PixelShuffle(2))
        self.coarse = nn.Conv2d(inner, spec.channels, 1)

    def levels(self, maps: Sequence[Tensor]) -> list[Tensor]:
        x = self.project(maps[-1])
        for block in (self.mix, *self.blocks):
            x = x + block(x)
        x = self.activate(x)
        return [self.fine(x), self.coarse(x)]


def _bottleneck(channels: int, dilation: int) -> nn.Module:
    half = max(channels // 2, 1)
    return nn.Sequential(
        ChannelNorm(channels),
        nn.Conv2d(channels, half, 1),
        nn.ReLU(inplace=True),
        nn.Conv2d(half, half, 3, padding=dilation, dilation=dilation),
        nn.ReLU(inplace=True),
        nn.Conv2d(half, channels, 1),
    )


def build_neck(spec: NeckSpec, channels: Sequence[int], strides: Sequence[int]) -> Neck:
    if spec.kind == "simple_pyramid":
        return SimplePyramid(spec, channels[-1], strides[-1])
    if spec.kind == "none":
        return Neck(spec, channels[-1], strides[-1:])
    if len(strides) < 2:
        raise SettingError(
            "neck.kind: fpn needs a backbone that gives several maps; use simple_pyramid or none"
        )
    return Fpn(spec, channels, strides)
