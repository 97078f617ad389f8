"""Rotated boxes as tensors of [..., 4, 2] corners, in operations that ONNX has."""

import torch
from torch import Tensor

from frcnn.model.boxes import EPSILON, intersection

SIGNS = ((-1.0, -1.0), (1.0, -1.0), (1.0, 1.0), (-1.0, 1.0))
"""The corners of a box in its own frame, clockwise on the screen."""
_NMS_ROUNDS = 8


def envelopes(corners: Tensor) -> Tensor:
    return torch.cat([corners.amin(dim=-2), corners.amax(dim=-2)], dim=-1)


def upright_corners(boxes: Tensor) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(dim=-1)
    return torch.stack([x1, y1, x2, y1, x2, y2, x1, y2], dim=-1).unflatten(-1, (4, 2))


def centres_and_axes(corners: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each box's frame, as [R, 1, 2] arrays: its centre, and the steps to the middles of two sides."""
    first, second, third, fourth = corners.split(1, dim=1)
    centres = (first + second + third + fourth) / 4
    return centres, (second + third) / 2 - centres, (third + fourth) / 2 - centres


def from_frames(points: Tensor, corners: Tensor) -> Tensor:
    """Carry [R or 1, P, 2] points from their boxes' frames, in which a box spans -1 to 1, to the image."""
    centres, across, down = centres_and_axes(corners)
    return centres + points[..., :1] * across + points[..., 1:] * down


def into_frames(points: Tensor, corners: Tensor) -> Tensor:
    """The inverse of `from_frames`."""
    centres, across, down = centres_and_axes(corners)
    offsets = points - centres
    scale = cross(across, down).clamp(min=EPSILON)
    return torch.stack([cross(offsets, down) / scale, cross(across, offsets) / scale], dim=-1)


def cross(a: Tensor, b: Tensor) -> Tensor:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def rotated_iou(a: Tensor, b: Tensor) -> Tensor:
    """The exact IoU of pairs of [P, 4, 2] rectangles.

    In the frame of `b`, which is a square there, Green's theorem gives the shared area as a sum over the
    sides of `a`. That needs no list of the crossings, and is continuous where two sides coincide.
    """
    x, y = into_frames(a, b).unbind(dim=-1)
    next_x, next_y = (torch.cat([values[:, 1:], values[:, :1]], dim=1) for values in (x, y))
    top, bottom = y.clamp(-1, 1), next_y.clamp(-1, 1)
    slopes = (next_x - x) / torch.where((next_y - y).abs() > 1e-6, next_y - y, 1)
    mean_x = _mean_of_clamped(x + slopes * (top - y), x + slopes * (bottom - y))
    area_a, area_b = (4 * cross(*centres_and_axes(corners)[1:])[:, 0] for corners in (a, b))
    shared = (mean_x * (bottom - top)).sum(dim=1) * area_b / 4
    return shared / (area_a + area_b - shared + EPSILON)


def _mean_of_clamped(start: Tensor, end: Tensor) -> Tensor:
    """The mean of a number that runs evenly from `start` to `end`, and is held between -1 and 1."""
    low, high = torch.minimum(start, end), torch.maximum(start, end)
    inner_low, inner_high = low.clamp(-1, 1), high.clamp(-1, 1)
    under = high.clamp(max=-1) - low.clamp(max=-1)
    over = high.clamp(min=1) - low.clamp(min=1)
    inner = inner_high - inner_low
    middle = (inner_low + inner_high) / 2
    return (over - under + (inner + EPSILON) * middle) / (over + under + inner + EPSILON)


def rotated_nms(corners: Tensor, labels: Tensor, threshold: float) -> Tensor:
    """Which of some boxes, best first, survive NMS within their classes.

    A graph has no loop over the boxes. As in Cluster-NMS, all are decided together in a few rounds, which
    gives the greedy result unless a chain of boxes that suppress each other is longer than that.
    """
    places = torch.arange(labels.shape[0], device=labels.device)
    # Class by class, the table of pairs stays small.
    groups = [places] if torch.compiler.is_exporting() else [places[labels == one] for one in labels.unique()]
    boxes = envelopes(corners)
    pairs = []
    for rows in groups:
        are_near = (intersection(boxes[rows][:, None], boxes[rows]) > 0) & (
            labels[rows][:, None] == labels[rows]
        )
        pairs.append(rows[(are_near & (rows[:, None] <= rows)).nonzero()])
    better, worse = torch.cat(pairs).unbind(dim=1)
    # Each box is paired with itself too, since not every operation of ONNX Runtime takes an empty batch.
    clashes = ((rotated_iou(corners[better], corners[worse]) > threshold) & (better < worse)).float()
    is_alive = torch.ones_like(labels, dtype=torch.float32)
    for _ in range(_NMS_ROUNDS):
        is_alive = (torch.zeros_like(is_alive).scatter_add(0, worse, clashes * is_alive[better]) == 0).float()
    return is_alive > 0
