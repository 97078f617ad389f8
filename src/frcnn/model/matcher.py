"""The matcher, which assigns anchors and proposals to objects, and the sampler that draws from them."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from frcnn.config.two_stage_spec import MatcherSpec, SamplerSpec
from frcnn.model.batch import Target
from frcnn.model.boxes import area, intersection, iou

BACKGROUND = -1
IGNORED = -2
_IGNORED_COVER = 0.5  # a box with more than this fraction inside an ignored region is no background
_PAIRS_AT_ONCE = 1 << 21


def match(boxes: Tensor, target: Target[Tensor], matcher: MatcherSpec) -> Tensor:
    """For each of [R, 4] boxes the index of its object, or `BACKGROUND` or `IGNORED`."""
    objects = target.objects.boxes
    boxes = boxes.T.contiguous().T  # each coordinate in one run of memory, which vectorises
    best_iou = boxes.new_zeros(len(boxes))
    best_object = torch.zeros_like(best_iou, dtype=torch.long)
    among_best = torch.zeros_like(best_iou, dtype=torch.bool)
    # Objects go a few at a time, so that a crowded image needs no more memory than a sparse one.
    step = max(_PAIRS_AT_ONCE // max(len(boxes), 1), 1)
    for start in range(0, len(objects), step):
        ious = iou(objects[start : start + step, None], boxes)  # [G, R]
        highest, index = ious.max(dim=0)
        best_object = torch.where(highest > best_iou, index + start, best_object)
        best_iou = torch.maximum(best_iou, highest)
        if matcher.best_per_object:
            threshold = ious.topk(min(matcher.best_per_object, len(boxes))).values[:, -1:]
            # An object that overlaps no box picks none.
            among_best |= (ious >= threshold.clamp(min=1e-6)).any(dim=0)
    background = best_iou < matcher.negative_iou
    if len(objects):  # an image without objects has only easy background to offer
        background &= best_iou >= matcher.min_negative_iou
    for regions in target.ignored.split(step):
        background &= ~(intersection(regions[:, None], boxes) > _IGNORED_COVER * area(boxes)).any(dim=0)
    positive = among_best | ((best_iou >= matcher.positive_iou) & (best_iou > 0))
    return torch.where(positive, best_object, torch.where(background, BACKGROUND, IGNORED))


def index_in_batch(matches: Sequence[Tensor], targets: Sequence[Target[Tensor]]) -> list[Tensor]:
    """Each image's matches, with the objects numbered through the whole batch."""
    firsts = accumulate((len(target.objects) for target in targets), initial=0)
    return [
        indices.where(indices < 0, indices + first) for indices, first in zip(matches, firsts, strict=False)
    ]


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
