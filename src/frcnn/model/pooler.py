"""Pooling a fixed grid of features from each region of interest (RoI)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.config.two_stage_spec import PoolerSpec
from frcnn.model.boxes import area, enlarge

# The FPN paper's rule: a box of 224 pixels belongs to the level of stride 16.
_CELLS_PER_BOX = 14


@dataclass(frozen=True)
class Rois:
    """The RoIs of a whole batch."""

    boxes: Tensor  # [R, 4]
    images: Tensor  # [R], each one's index in the batch

    @classmethod
    def of(cls, boxes_by_image: Sequence[Tensor]) -> Self:
        images = [
            torch.full_like(boxes[:, 0], image, dtype=torch.long)
            for image, boxes in enumerate(boxes_by_image)
        ]
        return cls(torch.cat(list(boxes_by_image)), torch.cat(images))

    def __getitem__(self, which: Tensor | slice) -> Self:
        return type(self)(self.boxes[which], self.images[which])


@dataclass(frozen=True)
class Pooler:
    """Pools each RoI from the level that suits its size. Any branch of a head can have one."""

    spec: PoolerSpec
    strides: Sequence[int]

    def __call__(self, levels: Sequence[Tensor], rois: Rois) -> Tensor:
        """The [R, size, size, C] features."""
        spec = self.spec
        enlarged = rois if spec.context == 1 else Rois(enlarge(rois.boxes, spec.context), rois.images)
        count = len(set(self.strides))  # of two maps at one stride, the first is read
        if count == 1:
            return self._pool(levels[0], self.strides[0], enlarged)
        octaves = (area(rois.boxes.detach()).sqrt() / (_CELLS_PER_BOX * self.strides[0])).log2()
        assigned = octaves.nan_to_num().floor().clamp(0, count - 1)
        pooled = rois.boxes.new_empty(
            rois.boxes.shape[0], spec.output_size, spec.output_size, levels[0].shape[1]
        )
        for level in range(count):
            rows = (assigned == level).nonzero()[:, 0]
            pooled.index_copy_(0, rows, self._pool(levels[level], self.strides[level], enlarged[rows]))
        return pooled

    def _pool(self, features: Tensor, stride: int, rois: Rois) -> Tensor:
        spec = self.spec
        boxes = rois.boxes
        if spec.kind == "max":
            from torchvision.ops import roi_pool

            # The operation takes a box's last pixel, not its far edge.
            rows = torch.cat([rois.images[:, None], boxes[:, :2], boxes[:, 2:] - 1], dim=1)
            return roi_pool(features.float(), rows, spec.output_size, 1 / stride).permute(0, 2, 3, 1)
        cells = boxes / stride
        if not spec.aligned:  # which also takes every box to span at least a cell
            cells = torch.cat([cells[:, :2], torch.maximum(cells[:, 2:], cells[:, :2] + 1)], dim=1) + 0.5
        return roi_align(features, cells, rois.images, spec.output_size, spec.sampling_ratio)


def roi_align(features: Tensor, boxes: Tensor, images: Tensor, bins: int, sampling_ratio: int) -> Tensor:
    """Aligned RoIAlign of [R, 4] boxes, in cells of [N, C, H, W] features, giving [R, bins, bins, C].

    Each bin is a weighted sum of a few cells. With the cells as the rows of a table that is one
    `embedding_bag`, which on a CPU is many times as fast as torchvision's kernel. Unlike that kernel it
    is differentiable in the boxes, by way of the weights.
    """
    features = features.to(boxes.dtype)
    if torch.compiler.is_exporting() and bins == 1 and sampling_ratio and features.shape[0] == 1:
        return means_by_product(features[0], boxes, sampling_ratio)[:, None, None]
    if torch.compiler.is_exporting() or not (features.is_cpu or boxes.requires_grad):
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


def means_by_product(features: Tensor, boxes: Tensor, samples: int) -> Tensor:
    """RoIAlign of [C, H, W] features to one bin, as a matrix product, which ONNX Runtime does much sooner."""

    def weights_along(start: Tensor, end: Tensor, length: int) -> Tensor:
        points, weights = _points(start, end, length, 1, samples)
        distances = (points[..., None] - torch.arange(length)).abs()
        return ((1 - distances).relu() * weights[..., None]).sum(dim=1)  # [R, length]

    rows = weights_along(boxes[:, 1], boxes[:, 3], features.shape[1])
    columns = weights_along(boxes[:, 0], boxes[:, 2], features.shape[2])
    return (rows[:, :, None] * columns[:, None, :]).flatten(1) @ features.permute(1, 2, 0).flatten(0, 1)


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
    points, weight = _points(start, end, length, bins, samples)
    before = points.long()
    beyond = points - before
    cells = torch.stack([before, (before + 1).clamp(max=length - 1)], dim=-1)
    weights = torch.stack([weight * (1 - beyond), weight * beyond], dim=-1)
    return cells.view(-1, bins, 2 * samples), weights.view(-1, bins, 2 * samples)


def _points(start: Tensor, end: Tensor, length: int, bins: int, samples: int) -> tuple[Tensor, Tensor]:
    """Along one axis, the [R, bins * samples] points that are read, and their weights."""
    fractions = (torch.arange(bins * samples).to(start) + 0.5) / (bins * samples)
    points = start[:, None] - 0.5 + (end - start)[:, None] * fractions
    weights = ((points >= -1) & (points <= length)) / samples  # points further out read zero
    return points.clamp(0, length - 1), weights
