"""Pooling a fixed grid of features, or of pixels, from each region of interest (RoI)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.config.two_stage_spec import PoolerSpec
from frcnn.model.boxes import area, enlarge
from frcnn.model.fixed_shapes import is_fixed
from frcnn.model.ops.roi_align import roi_align

# The FPN paper's rule: a box of 224 pixels belongs to the level of stride 16.
_CELLS_PER_BOX = 14
_OUTSIDE = -10_000
_MIN_CONTRAST = 6  # grey levels; keeps the noise of a flat crop from being blown up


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
        if is_fixed():  # every level gets every RoI, but those of other levels lie outside it, and read zeros
            by_level = (enlarged.boxes.where(assigned[:, None] == level, _OUTSIDE) for level in range(count))
            parts = (
                self._pool(levels[n], self.strides[n], Rois(boxes, rois.images))
                for n, boxes in enumerate(by_level)
            )
            return reduce(torch.add, parts)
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


def crop_pixels(pixels: Tensor, limits: Tensor, rois: Rois, side: int) -> Tensor:
    """[R, 3, side, side] crops of [N, H, W, 3] images. Beyond an image's own size, its border goes on."""
    count, height, width, _ = pixels.shape
    boxes = rois.boxes
    fractions = cell_centres(side, rois.boxes.device)
    points = boxes[:, :2, None] + (boxes[:, 2:] - boxes[:, :2])[..., None] * fractions  # [R, 2, side]
    x, y = torch.minimum(points.clamp(min=0.5), limits[rois.images, :2, None] - 0.5).unbind(dim=1)
    # The images lie one below the other, as do the crops, so that one call samples them all.
    column = pixels.reshape(1, count * height, width, 3).permute(0, 3, 1, 2).float()
    x = 2 * x / width - 1
    y = 2 * (y + rois.images[:, None] * height) / (count * height) - 1
    grid = torch.stack([x[:, None, :].expand(-1, side, -1), y[:, :, None].expand(-1, -1, side)], dim=-1)
    crops = F.grid_sample(column, grid.flatten(0, 1)[None], align_corners=False)  # [1, 3, R * side, side]
    return crops[0].unflatten(1, (boxes.shape[0], side)).transpose(0, 1)


def standardised(crops: Tensor) -> Tensor:
    """The same brightness and contrast for every crop, so that a faint edge looks like a strong one."""
    centred = crops - crops.mean(dim=(2, 3), keepdim=True)
    contrast = centred.square().mean(dim=(1, 2, 3), keepdim=True).sqrt()
    return (centred / (contrast + _MIN_CONTRAST)).contiguous(memory_format=torch.channels_last)


def cell_centres(count: int, device: torch.device | None = None) -> Tensor:
    return (torch.arange(count, device=device) + 0.5) / count
