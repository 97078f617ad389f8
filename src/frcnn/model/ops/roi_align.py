"""RoIAlign. Of 1,000 RoIs on a CPU, it takes a fifth of the time of torchvision's kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.model.fixed_shapes import is_fixed


def roi_align(features: Tensor, boxes: Tensor, images: Tensor, bins: int, sampling_ratio: int) -> Tensor:
    """Aligned RoIAlign of [R, 4] boxes, in cells of [N, C, H, W] features, giving [R, bins, bins, C].

    Each bin is a weighted sum of a few cells. With the cells as the rows of a table that is one
    `embedding_bag`. Unlike torchvision's kernel it is differentiable in the boxes, by way of the weights.
    """
    features = features.to(boxes.dtype)
    if torch.compiler.is_exporting() or is_fixed() or not (features.is_cpu or boxes.requires_grad):
        import torchvision.ops

        rois = torch.cat([images[:, None], boxes], dim=1)
        pooled = torchvision.ops.roi_align(features, rois, bins, 1, sampling_ratio, aligned=True)
        return pooled.permute(0, 2, 3, 1)  # [R, C, bins, bins] -> [R, bins, bins, C]
    table = features.permute(0, 2, 3, 1).contiguous()
    if sampling_ratio:
        return _sample(table, boxes, images, bins, sampling_ratio, sampling_ratio)
    counts = ((boxes[:, 2:] - boxes[:, :2]) / bins).ceil().long()
    pooled = table.new_zeros(len(boxes), bins, bins, table.shape[3])
    for pair in counts[counts.amin(dim=1) > 0].unique(dim=0):
        rows = (counts == pair).all(dim=1).nonzero()[:, 0]
        pooled.index_copy_(0, rows, _sample(table, boxes[rows], images[rows], bins, *pair.tolist()))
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
