"""Choosing the cells that learn each object, by how well they predict it already (Lyu et al., 2022)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.core.dense_spec import AssignerSpec
from frcnn.core.instances import Instances
from frcnn.model.boxes import centres_and_sides, iou
from frcnn.model.matcher import BACKGROUND

_PAIRS_AT_ONCE = 1 << 21
_MAX_CENTRE_EXPONENT = 30  # beyond which float32 would overflow


class Cells(NamedTuple):
    """The A cells of all levels, in the order of level, row and column."""

    centres: Tensor  # [A, 2]
    strides: Tensor  # [A]


def assign(
    cells: Cells, boxes: Tensor, logits: Tensor, objects: Instances[Tensor], spec: AssignerSpec
) -> Tensor:
    """For each cell the index of its object or `BACKGROUND`, given its [A, 4] box and [A, K] logits."""
    lowest_cost = torch.full_like(cells.strides, torch.inf)
    matches = torch.full_like(cells.strides, BACKGROUND, dtype=torch.long)
    top_k, step = min(spec.top_k, len(boxes)), max(_PAIRS_AT_ONCE // len(boxes), 1)
    # Objects go a few at a time, so that a crowded image needs no more memory than a sparse one.
    for start in range(0, len(objects), step):
        true_boxes, labels = objects.boxes[start : start + step], objects.labels[start : start + step]
        costs, ious = _costs(cells, boxes, logits[:, labels].T, true_boxes, spec)  # [G, A]
        counts = ious.topk(top_k).values.sum(dim=1, keepdim=True).floor().clamp(min=1)
        cheapest = costs.topk(top_k, largest=False)
        is_taken = torch.arange(top_k, device=costs.device) < counts
        offers = torch.full_like(costs, torch.inf).scatter_(
            1, cheapest.indices, cheapest.values.where(is_taken, torch.inf)
        )
        cost, index = offers.min(dim=0)  # a cell that several objects want goes to the one that it suits best
        matches = torch.where(cost < lowest_cost, index + start, matches)
        lowest_cost = torch.minimum(cost, lowest_cost)
    return matches


def _costs(
    cells: Cells, boxes: Tensor, logits: Tensor, true_boxes: Tensor, spec: AssignerSpec
) -> tuple[Tensor, Tensor]:
    """The cost and the IoU of every pair of an object and a cell. `logits` are those of its class."""
    centres, sides = centres_and_sides(true_boxes[:, None])
    offsets = (cells.centres - centres).abs()
    # An object that is smaller than a cell holds no cell's centre, so it counts as one cell large.
    is_inside = (2 * offsets <= torch.maximum(sides, cells.strides[:, None])).all(dim=-1)
    ious = iou(true_boxes[:, None], boxes) * is_inside
    class_cost = F.binary_cross_entropy_with_logits(logits, ious, reduction="none")
    class_cost *= (logits.sigmoid() - ious).square()
    beyond_radius = offsets.norm(dim=-1) / cells.strides - spec.centre_radius
    centre_cost = 10 ** beyond_radius.clamp(max=_MAX_CENTRE_EXPONENT)
    costs = class_cost - spec.iou_weight * (ious + 1e-7).log() + centre_cost
    return costs.where(is_inside, torch.inf), ious
