"""Pooling a fixed grid of features from each region."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
import torchvision.ops
from torch import Tensor

from frcnn.core.spec import PoolerSpec
from frcnn.model.boxes import area, enlarge

# The FPN paper's rule: a box of 224 pixels belongs to the level of stride 16.
_CELLS_PER_BOX = 14


def pool(
    maps: Sequence[Tensor], strides: Sequence[int], boxes: Tensor, images: Tensor, spec: PoolerSpec
) -> Tensor:
    """Pool [R, bins, bins, C] for [R, 4] boxes in the given [R] images, each from the level that suits it."""
    octaves = (area(boxes).sqrt() / (_CELLS_PER_BOX * strides[0])).log2()
    levels = octaves.floor().clamp(0, len(maps) - 1)
    boxes = enlarge(boxes, spec.context)
    members = [(levels == level).nonzero()[:, 0] for level in range(len(maps))]
    pooled = [
        roi_align(features, boxes[own] / stride, images[own], spec.bins, spec.samples)
        for features, stride, own in zip(maps, strides, members, strict=True)
    ]
    return torch.cat(pooled).index_select(0, torch.cat(members).argsort())


def roi_align(features: Tensor, boxes: Tensor, images: Tensor, bins: int, samples: int) -> Tensor:
    """Aligned RoIAlign of [R, 4] boxes, in cells of [N, C, H, W] features, giving [R, bins, bins, C].

    Each bin is a weighted sum of a few cells. With the cells as the rows of a table that is one
    `embedding_bag`, which on a CPU is many times as fast as torchvision's kernel.
    """
    features = features.float()
    if not features.is_cpu:
        regions = torch.cat([images[:, None], boxes], dim=1)
        pooled = torchvision.ops.roi_align(features, regions, bins, 1, samples, aligned=True)
        return pooled.permute(0, 2, 3, 1)  # [R, C, bins, bins] -> [R, bins, bins, C]
    _, channels, height, width = features.shape
    rows, row_weights = _taps(boxes[:, 1], boxes[:, 3], height, bins, samples)
    columns, column_weights = _taps(boxes[:, 0], boxes[:, 2], width, bins, samples)
    rows = (rows + images[:, None, None] * height) * width
    # [R, bins, taps] of each axis -> [R, bins, bins, taps, taps]
    cells = rows[:, :, None, :, None] + columns[:, None, :, None, :]
    weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
    table = features.permute(0, 2, 3, 1).reshape(-1, channels)
    taps = (2 * samples) ** 2
    pooled = F.embedding_bag(
        cells.view(-1, taps), table, mode="sum", per_sample_weights=weights.view(-1, taps)
    )
    return pooled.view(len(boxes), bins, bins, channels)


def _taps(start: Tensor, end: Tensor, length: int, bins: int, samples: int) -> tuple[Tensor, Tensor]:
    """Along one axis, the [R, bins, 2 * samples] cells that each bin reads, and their weights."""
    fractions = (torch.arange(bins * samples, dtype=start.dtype) + 0.5) / (bins * samples)
    points = start[:, None] - 0.5 + (end - start)[:, None] * fractions
    weight = ((points >= -1) & (points <= length)) / samples  # points further out read zero
    points = points.clamp(0, length - 1)
    before = points.long()
    beyond = points - before
    cells = torch.stack([before, (before + 1).clamp(max=length - 1)], dim=-1)
    weights = torch.stack([weight * (1 - beyond), weight * beyond], dim=-1)
    return cells.view(-1, bins, 2 * samples), weights.view(-1, bins, 2 * samples)
