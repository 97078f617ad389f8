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
    enlarged = boxes if spec.context == 1 else enlarge(boxes, spec.context)
    count = len(set(strides))  # of two maps at one stride, the first is read
    if count == 1:
        return _pool_level(maps[0], strides[0], enlarged, images, spec)
    octaves = (area(boxes.detach()).sqrt() / (_CELLS_PER_BOX * strides[0])).log2()
    levels = octaves.nan_to_num().floor().clamp(0, count - 1)
    pooled = boxes.new_empty(boxes.shape[0], spec.bins, spec.bins, maps[0].shape[1])
    for level in range(count):
        own = (levels == level).nonzero()[:, 0]
        pooled.index_copy_(0, own, _pool_level(maps[level], strides[level], enlarged[own], images[own], spec))
    return pooled


def _pool_level(features: Tensor, stride: int, boxes: Tensor, images: Tensor, spec: PoolerSpec) -> Tensor:
    if spec.kind == "max":
        # The operation takes a box's last pixel, not its far edge.
        regions = torch.cat([images[:, None], boxes[:, :2], boxes[:, 2:] - 1], dim=1)
        return torchvision.ops.roi_pool(features.float(), regions, spec.bins, 1 / stride).permute(0, 2, 3, 1)
    cells = boxes / stride
    if not spec.centred:  # which also takes every box to span at least a cell
        cells = torch.cat([cells[:, :2], torch.maximum(cells[:, 2:], cells[:, :2] + 1)], dim=1) + 0.5
    return roi_align(features, cells, images, spec.bins, spec.samples)


def roi_align(features: Tensor, boxes: Tensor, images: Tensor, bins: int, samples: int) -> Tensor:
    """Aligned RoIAlign of [R, 4] boxes, in cells of [N, C, H, W] features, giving [R, bins, bins, C].

    Each bin is a weighted sum of a few cells. With the cells as the rows of a table that is one
    `embedding_bag`, which on a CPU is many times as fast as torchvision's kernel. Unlike that kernel it
    is differentiable in the boxes, by way of the weights.
    """
    features = features.to(boxes.dtype)
    if torch.compiler.is_exporting() or not (features.is_cpu or boxes.requires_grad):
        regions = torch.cat([images[:, None], boxes], dim=1)
        pooled = torchvision.ops.roi_align(features, regions, bins, 1, samples, aligned=True)
        return pooled.permute(0, 2, 3, 1)  # [R, C, bins, bins] -> [R, bins, bins, C]
    table = features.permute(0, 2, 3, 1).contiguous()
    if samples:
        return _sample(table, boxes, images, bins, samples, samples)
    counts = ((boxes[:, 2:] - boxes[:, :2]) / bins).ceil().long()
    pooled = table.new_zeros(len(boxes), bins, bins, table.shape[3])
    for pair in counts[counts.amin(dim=1) > 0].unique(dim=0):
        own = (counts == pair).all(dim=1).nonzero()[:, 0]
        pooled.index_copy_(0, own, _sample(table, boxes[own], images[own], bins, *pair.tolist()))
    return pooled


def _sample(table: Tensor, boxes: Tensor, images: Tensor, bins: int, across: int, down: int) -> Tensor:
    """RoIAlign on [N, H, W, C] features, with `across` by `down` samples in a bin."""
    _, height, width, channels = table.shape
    rows, row_weights = _taps(boxes[:, 1], boxes[:, 3], height, bins, down)
    columns, column_weights = _taps(boxes[:, 0], boxes[:, 2], width, bins, across)
    rows = (rows + images[:, None, None] * height) * width
    # [R, bins, taps] of each axis -> [R, bins, bins, taps, taps]
    cells = rows[:, :, None, :, None] + columns[:, None, :, None, :]
    weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
    taps = 4 * across * down
    pooled = F.embedding_bag(
        cells.view(-1, taps), table.view(-1, channels), mode="sum", per_sample_weights=weights.view(-1, taps)
    )
    return pooled.view(len(boxes), bins, bins, channels)


def _taps(start: Tensor, end: Tensor, length: int, bins: int, samples: int) -> tuple[Tensor, Tensor]:
    """Along one axis, the [R, bins, 2 * samples] cells that each bin reads, and their weights."""
    fractions = (torch.arange(bins * samples).to(start) + 0.5) / (bins * samples)
    points = start[:, None] - 0.5 + (end - start)[:, None] * fractions
    weight = ((points >= -1) & (points <= length)) / samples  # points further out read zero
    points = points.clamp(0, length - 1)
    before = points.long()
    beyond = points - before
    cells = torch.stack([before, (before + 1).clamp(max=length - 1)], dim=-1)
    weights = torch.stack([weight * (1 - beyond), weight * beyond], dim=-1)
    return cells.view(-1, bins, 2 * samples), weights.view(-1, bins, 2 * samples)
