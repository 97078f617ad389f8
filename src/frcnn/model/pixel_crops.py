"""The pixels of each RoI, for the heads that need more detail than a feature map holds."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.model.boxes import clip
from frcnn.model.pooler import Rois
from frcnn.structures.boxes import Size

_MIN_CONTRAST = 6  # grey levels; keeps the noise of a flat crop from being blown up


def crop_pixels(pixels: Tensor, sizes: Sequence[Size], rois: Rois, side: int) -> Tensor:
    """[R, 3, side, side] crops of [N, H, W, 3] images. Beyond an image's own size, its border goes on."""
    count, height, width, _ = pixels.shape
    boxes = rois.boxes
    fractions = cell_centres(side, rois.boxes.device)
    far_corners = torch.stack([clip(boxes.new_full((4,), torch.inf), size)[2:] for size in sizes])
    points = boxes[:, :2, None] + (boxes[:, 2:] - boxes[:, :2])[..., None] * fractions  # [R, 2, side]
    x, y = torch.minimum(points.clamp(min=0.5), far_corners[rois.images, :, None] - 0.5).unbind(dim=1)
    # The images lie one below the other, as do the crops, so that one call samples them all.
    column = pixels.reshape(1, count * height, width, 3).permute(0, 3, 1, 2).float()
    x, y = 2 * x / width - 1, 2 * (y + rois.images[:, None] * height) / (count * height) - 1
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
