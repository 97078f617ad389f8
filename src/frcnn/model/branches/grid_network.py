"""The layers that the rotated head and the keypoint head share."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.model.corners import from_frames
from frcnn.model.head import FeatureMaps, Positives
from frcnn.model.layers import ChannelNorm, init_normal
from frcnn.model.pooler import cell_centres, standardised

_PIXELS_PER_BIN = 2
_DILATIONS = (1, 2, 4)  # with which three convolutions see the whole grid
_LOGIT_SCALE = 4  # without it, a few hundred steps are too few for an output layer to become sure


class GridNetwork(nn.Module):
    """Lays a grid over a window, which may be turned, and gives some outputs for each of its bins.

    It reads feature maps and the pixels. Being convolutional, it learns much from a few hundred steps.
    """

    def __init__(
        self, channels: Sequence[int], strides: Sequence[int], bins: int, width: int, depth: int, outputs: int
    ) -> None:
        super().__init__()
        self.bins = bins
        self._strides = strides
        self.from_maps = nn.ModuleList(
            nn.Sequential(nn.Conv2d(count, width, 1), ChannelNorm(width)) for count in channels
        )
        self.from_pixels = nn.Conv2d(3, width, 2 * _PIXELS_PER_BIN, _PIXELS_PER_BIN, _PIXELS_PER_BIN // 2)
        # It is flat, so that the optimiser treats it as it does a bias.
        self.position_embedding = nn.Parameter(smooth_patterns(bins, width).flatten())
        self.blocks = dilated_blocks(width, depth)
        self.activate = nn.Sequential(ChannelNorm(width), nn.GELU())
        self.output = nn.Conv2d(width, outputs, 1)
        init_normal(self.output, 0.01)

    def sources(self, maps: FeatureMaps, features: Sequence[Tensor]) -> list[Tensor]:
        """The pixels and the narrowed features, which serve for any number of windows."""
        assert maps.batch.pixels is not None
        narrowed = [layer(level) for layer, level in zip(self.from_maps, features, strict=True)]
        return [source.float() for source in (maps.batch.pixels.permute(0, 3, 1, 2), *narrowed)]

    def forward(self, sources: Sequence[Tensor], limits: Tensor, windows: Tensor, images: Tensor) -> Tensor:
        """The [R, outputs, bins * bins] outputs in windows that are given by their [R, 4, 2] corners."""
        pixels, *features = sources
        crops = _sampled(pixels, 1, limits, windows, images, _PIXELS_PER_BIN * self.bins)
        x = self.from_pixels(standardised(crops))
        x = x + self.position_embedding.view(self.bins, self.bins, -1).permute(2, 0, 1)
        for level, stride in zip(features, self._strides, strict=True):
            x = x + _sampled(level, stride, limits, windows, images, self.bins)
        for block in self.blocks:
            x = x + block(x)
        return _LOGIT_SCALE * self.output(self.activate(x)).float().flatten(2)


def bin_centres(bins: int, device: torch.device) -> Tensor:
    """[1, bins * bins, 2] points in a window's frame, row by row."""
    steps = 2 * cell_centres(bins, device) - 1
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=-1).view(1, -1, 2)


def _sampled(
    source: Tensor, stride: int, limits: Tensor, windows: Tensor, images: Tensor, bins: int
) -> Tensor:
    """[R, C, bins, bins] samples of [N, C, H, W] maps. Beyond an image's own size, its border goes on."""
    count, _, height, width = source.shape
    points = from_frames(bin_centres(bins, windows.device), windows) / stride
    x, y = torch.minimum(points, limits[images, None, :2] / stride - 0.5).clamp(min=0.5).unbind(dim=-1)
    # The images lie one below the other, so that one call samples them all.
    column = source.permute(0, 2, 3, 1).reshape(1, count * height, width, -1).permute(0, 3, 1, 2)
    grid = torch.stack([x / width, (y + images[:, None] * height) / (count * height)], dim=-1)
    samples = F.grid_sample(column, 2 * grid[None] - 1, padding_mode="border", align_corners=False)
    return samples[0].unflatten(2, (bins, bins)).transpose(0, 1)  # [C, R, bins, bins] -> [R, C, bins, bins]


def drawn_rows(positives: Positives, is_useful: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """A random few of the positives whose objects have something to teach."""
    rows = is_useful[positives.objects].nonzero()[:, 0]
    return rows[torch.randperm(len(rows), generator=generator)[:count].to(rows.device)]


def dilated_blocks(width: int, depth: int) -> nn.ModuleList:
    """The residual parts of so many blocks."""
    dilations = (_DILATIONS[index % len(_DILATIONS)] for index in range(depth))
    return nn.ModuleList(
        nn.Sequential(ChannelNorm(width), nn.GELU(), nn.Conv2d(width, width, 3, padding=step, dilation=step))
        for step in dilations
    )


def smooth_patterns(bins: int, channels: int) -> Tensor:
    """[bins, bins, channels] random quadratics, by which a head knows a box's middle at once."""
    x, y = torch.meshgrid([torch.linspace(-1, 1, bins)] * 2, indexing="xy")
    return torch.stack([x, y, 2 * x**2 - 1, 2 * y**2 - 1], dim=-1) @ (0.6 * torch.randn(4, channels))
