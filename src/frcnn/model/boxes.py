"""Box arithmetic on tensors, and the coding of box regression as deltas from a reference box."""

import math

import torch
from torch import Tensor

from frcnn.structures.boxes import Size

# Keeps the exponential finite while the deltas are still wild.
_MAX_LOG_GROWTH = math.log(1000 / 16)
EPSILON = 1e-9


def centres_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    sides = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + sides / 2, sides


def from_centres(centres: Tensor, sides: Tensor) -> Tensor:
    return torch.cat([centres - sides / 2, centres + sides / 2], dim=-1)


def enlarge(boxes: Tensor, factor: float) -> Tensor:
    centres, sides = centres_and_sides(boxes)
    return from_centres(centres, sides * factor)


def limits_of(size: Size, device: torch.device | None = None) -> Tensor:
    """The [4] highest values of a box in an image, filled in on the device to spare a transfer."""
    return torch.stack([torch.full((), side, dtype=torch.float32, device=device) for side in (*size, *size)])


def clip(boxes: Tensor, limits: Tensor) -> Tensor:
    """Clip [..., 4] boxes to their image, whose `limits` are broadcast."""
    return torch.minimum(boxes.clamp(min=0), limits)


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(a: Tensor, b: Tensor) -> Tensor:
    """The area that two broadcastable tensors of boxes share."""
    width = torch.minimum(a[..., 2], b[..., 2]) - torch.maximum(a[..., 0], b[..., 0])
    height = torch.minimum(a[..., 3], b[..., 3]) - torch.maximum(a[..., 1], b[..., 1])
    return width.relu_() * height.relu_()


def iou(a: Tensor, b: Tensor) -> Tensor:
    """The intersection over union of two broadcastable tensors of boxes."""
    shared = intersection(a, b)
    return shared / (area(a) + EPSILON + area(b) - shared)


def encode(boxes: Tensor, references: Tensor, weights: tuple[float, float] = (1, 1)) -> Tensor:
    """The deltas that take `references` to `boxes`, with the shifts and the log growths each weighted."""
    centres, sides = centres_and_sides(boxes)
    origins, units = centres_and_sides(references)
    return torch.cat([weights[0] * (centres - origins) / units, weights[1] * (sides / units).log()], dim=-1)


def decode(deltas: Tensor, references: Tensor, weights: tuple[float, float] = (1, 1)) -> Tensor:
    """The inverse of `encode`."""
    origins, units = centres_and_sides(references)
    growth = (deltas[..., 2:] / weights[1]).clamp(max=_MAX_LOG_GROWTH).exp()
    return from_centres(origins + deltas[..., :2] / weights[0] * units, growth * units)
