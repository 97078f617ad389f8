"""Choosing the cells that learn each object, by how well they predict it already (Lyu et al., 2022)."""

from typing import NamedTuple

import torch
from torch import Tensor

from frcnn.model.boxes import area, centres_and_sides, iou
from frcnn.model.fixed_shapes import is_fixed
from frcnn.model.losses import quality_focal_losses
from frcnn.model.matcher import BACKGROUND, pairs_at_once
from frcnn.model.pooler import Rois

# These are RTMDet's values.
_TOP_K = 13  # an object gets as many cells as the IoUs of this many of its best boxes add up to
_IOU_WEIGHT = 3  # of a box's overlap in a cell's cost, beside its class score
_CENTRE_RADIUS = 3  # strides from an object's centre, beyond which a cell's cost soon becomes too high

_MAX_CENTRE_EXPONENT = 30  # beyond which float32 would overflow


class Cells(NamedTuple):
    """The A cells of all levels, in the order of level, row and column."""

    centres: Tensor  # [A, 2]
    strides: Tensor  # [A]


def assign(cells: Cells, boxes: Tensor, logits: Tensor, objects: Rois, labels: Tensor) -> Tensor:
    """For each of [N, A] cells, given its box and its K logits, the index of its object or `BACKGROUND`."""
    image_count, cell_count = boxes.shape[:2]
    top_k = min(_TOP_K, cell_count)
    step = max(pairs_at_once(boxes) // cell_count, 1)
    wanted_costs = []
    wanted_cells = []
    # Objects go a few at a time, so that a crowded batch needs no more memory than a sparse one.
    for start in range(0, max(len(labels), 1), step):
        part = objects[start : start + step]
        class_logits = logits[part.images, :, labels[start : start + step]]
        costs, ious = _costs(cells, boxes[part.images], class_logits, part.boxes)  # [G, A]
        counts = ious.topk(top_k).values.sum(dim=1, keepdim=True).floor().clamp(min=1)
        cheapest = costs.topk(top_k, largest=False)
        wanted_costs.append(
            cheapest.values.where(torch.arange(top_k, device=costs.device) < counts, torch.inf)
        )
        wanted_cells.append(cheapest.indices + part.images[:, None] * cell_count)
    matches = _cheapest_objects(torch.cat(wanted_costs), torch.cat(wanted_cells), image_count * cell_count)
    return matches.view(image_count, cell_count)


def _cheapest_objects(costs: Tensor, wanted_cells: Tensor, cell_count: int) -> Tensor:
    """A cell that several objects want goes to the one that it suits best. Both tensors are [G, top_k]."""
    no_object = len(costs)
    cells = wanted_cells.flatten()
    lowest = costs.new_full((cell_count,), torch.inf).scatter_reduce_(0, cells, costs.flatten(), "amin")
    wins = costs.isfinite() & (costs == lowest[wanted_cells])
    winners = torch.arange(no_object, device=costs.device)[:, None].where(wins, no_object)
    matches = cells.new_full((cell_count,), no_object).scatter_reduce_(0, cells, winners.flatten(), "amin")
    return matches.where(matches < no_object, BACKGROUND)


def _costs(cells: Cells, boxes: Tensor, logits: Tensor, true_boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The cost and the IoU of every pair of an object and a cell of its image, with its class's `logits`."""
    centres, sides = centres_and_sides(true_boxes[:, None])
    offsets = (cells.centres - centres).abs()
    # An object that is smaller than a cell holds no cell's centre, so it counts as one cell large.
    is_inside = (2 * offsets <= torch.maximum(sides, cells.strides[:, None])).all(dim=-1)
    if is_fixed():
        is_inside &= area(true_boxes)[:, None] > 0
    ious = iou(true_boxes[:, None], boxes) * is_inside
    beyond_radius = offsets.norm(dim=-1) / cells.strides - _CENTRE_RADIUS
    centre_cost = 10 ** beyond_radius.clamp(max=_MAX_CENTRE_EXPONENT)
    costs = quality_focal_losses(logits, ious) - _IOU_WEIGHT * (ious + 1e-7).log() + centre_cost
    return costs.where(is_inside, torch.inf), ious
