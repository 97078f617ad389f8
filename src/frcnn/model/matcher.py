"""The matcher, which assigns anchors and proposals to objects, and the sampler that draws from them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from frcnn.config.two_stage_spec import MatcherSpec, SamplerSpec
from frcnn.model.batch import Target
from frcnn.model.boxes import area, intersection, iou
from frcnn.model.fixed_shapes import is_fixed, rows_where

BACKGROUND = -1
IGNORED = -2
_IGNORED_COVER = 0.5  # a box with more than this fraction inside an ignored region is no background


def match(boxes: Tensor, target: Target[Tensor], matcher: MatcherSpec) -> Tensor:
    """For each of [R, 4] boxes the index of its object, or `BACKGROUND` or `IGNORED`.

    The boxes and the target may also have the images of a batch as a first axis.
    """
    objects = target.objects.boxes
    boxes = boxes.mT.contiguous().mT[
        ..., None, :, :
    ]  # each coordinate in one run of memory, which vectorises
    best_iou = torch.zeros_like(boxes[..., 0, :, 0])
    best_object = torch.zeros_like(best_iou, dtype=torch.long)
    among_best = torch.zeros_like(best_iou, dtype=torch.bool)
    # Objects go a few at a time, so that a crowded image needs no more memory than a sparse one.
    step = max(pairs_at_once(boxes) // max(best_iou.numel(), 1), 1)
    for start in range(0, objects.shape[-2], step):
        ious = iou(objects[..., start : start + step, None, :], boxes)  # [G, R]
        highest, index = ious.max(dim=-2)
        best_object = torch.where(highest > best_iou, index + start, best_object)
        best_iou = torch.maximum(best_iou, highest)
        if matcher.best_per_object:
            threshold = ious.topk(min(matcher.best_per_object, ious.shape[-1])).values[..., -1:]
            # An object that overlaps no box picks none.
            among_best |= (ious >= threshold.clamp(min=1e-6)).any(dim=-2)
    background = best_iou < matcher.negative_iou
    if matcher.min_negative_iou:  # but an image without objects has only easy background to offer
        background &= (best_iou >= matcher.min_negative_iou) | ~(area(objects) > 0).any(dim=-1, keepdim=True)
    for regions in target.ignored.split(step, dim=-2):
        background &= ~(intersection(regions[..., None, :], boxes) > _IGNORED_COVER * area(boxes)).any(dim=-2)
    positive = among_best | ((best_iou >= matcher.positive_iou) & (best_iou > 0))
    return torch.where(positive, best_object, torch.where(background, BACKGROUND, IGNORED))


def match_each(
    boxes: Sequence[Tensor], targets: Sequence[Target[Tensor]], matcher: MatcherSpec
) -> list[Tensor]:
    """Match each image's boxes. In fixed shapes all images have as many boxes and objects, and go at once."""
    if not is_fixed():
        return [match(*pair, matcher) for pair in zip(boxes, targets, strict=True)]
    objects = replace(targets[0].objects, boxes=torch.stack([target.objects.boxes for target in targets]))
    stacked = Target(objects, torch.stack([target.ignored for target in targets]))
    return list(match(torch.stack(list(boxes)), stacked, matcher))


def pairs_at_once(boxes: Tensor) -> int:
    """How many overlaps are computed in one go. A CPU is quickest with what fits its caches."""
    return 1 << 21 if boxes.is_cpu else 1 << 24


def index_in_batch(matches: Sequence[Tensor], targets: Sequence[Target[Tensor]]) -> list[Tensor]:
    """Each image's matches, with the objects numbered through the whole batch."""
    firsts = accumulate((len(target.objects) for target in targets), initial=0)
    return [
        indices.where(indices < 0, indices + first) for indices, first in zip(matches, firsts, strict=False)
    ]


def positive_cells(matched: Tensor) -> tuple[Tensor, Tensor]:
    """The images and anchors of the [N, A] matches that are objects. Fixed shapes have all others too."""
    rows = rows_where(matched.flatten() >= 0)
    return rows // matched.shape[1], rows % matched.shape[1]


def sample(matches: Tensor, sampler: SamplerSpec, noise: Tensor) -> Tensor:
    """A mask of random positives, up to their fraction, and of enough background to make up the count.

    `noise` holds a random number from 0 to 1 for each match. Choosing by it, and not by shuffling indices,
    needs no count of the positives, for which a GPU would have to wait.
    """

    def lowest(priorities: Tensor, count: int) -> Tensor:
        chosen = priorities.topk(min(count, priorities.shape[-1]), largest=False, sorted=False).indices
        return torch.zeros_like(matches, dtype=torch.bool).scatter_(-1, chosen, True) & priorities.isfinite()

    positives = lowest(noise.where(matches >= 0, torch.inf), int(sampler.count * sampler.positive_fraction))
    priorities = noise.where(matches == BACKGROUND, torch.inf).masked_fill(positives, -1)
    return lowest(priorities, sampler.count)
