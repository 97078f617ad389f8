"""Box arithmetic on tensors."""

import math

import torch
import torchvision.ops
from torch import Tensor

from frcnn.core import boxes as arrays
from frcnn.core.boxes import Size

# Keeps the exponential finite while the offsets are still wild.
_MOST_GROWTH = math.log(1000 / 16)
_TINY = 1e-9


def centres_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    sides = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + sides / 2, sides


def from_centres(centres: Tensor, sides: Tensor) -> Tensor:
    return torch.cat([centres - sides / 2, centres + sides / 2], dim=-1)


def enlarge(boxes: Tensor, factor: float) -> Tensor:
    centres, sides = centres_and_sides(boxes)
    return from_centres(centres, sides * factor)


def clip(boxes: Tensor, size: Size) -> Tensor:
    return torch.minimum(boxes.clamp(min=0), boxes.new_tensor([*size, *size]))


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
    return shared / (area(a) + _TINY + area(b) - shared)


def giou_loss(predicted: Tensor, true: Tensor) -> Tensor:
    """One minus the generalised IoU of each pair, which has a gradient even where the two do not meet."""
    shared = intersection(predicted, true)
    union = area(predicted) + area(true) - shared + _TINY
    hull = torch.maximum(predicted[..., 2:], true[..., 2:]) - torch.minimum(predicted[..., :2], true[..., :2])
    return 2 - shared / union - union / (hull[..., 0] * hull[..., 1] + _TINY)


def encode(boxes: Tensor, references: Tensor, weights: tuple[float, float] = (1, 1)) -> Tensor:
    """The offsets that take `references` to `boxes`, with the shifts and the log growths each weighted."""
    (centres, sides), (origins, units) = centres_and_sides(boxes), centres_and_sides(references)
    return torch.cat([weights[0] * (centres - origins) / units, weights[1] * (sides / units).log()], dim=-1)


def decode(offsets: Tensor, references: Tensor, weights: tuple[float, float] = (1, 1)) -> Tensor:
    """The inverse of `encode`."""
    origins, units = centres_and_sides(references)
    growth = (offsets[..., 2:] / weights[1]).clamp(max=_MOST_GROWTH).exp()
    return from_centres(origins + offsets[..., :2] / weights[0] * units, growth * units)


def nms(boxes: Tensor, scores: Tensor, threshold: float, limit: int, groups: Tensor | None = None) -> Tensor:
    """The indices, best first, of the first `limit` boxes that non-maximum suppression keeps."""
    if boxes.is_cpu:
        within = None if groups is None else groups.numpy()
        return torch.from_numpy(arrays.nms(boxes.numpy(), scores.numpy(), threshold, limit, within))
    if groups is None:
        return torchvision.ops.nms(boxes, scores, threshold)[:limit]
    return torchvision.ops.batched_nms(boxes, scores, groups, threshold)[:limit]
