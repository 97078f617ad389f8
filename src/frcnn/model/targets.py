"""Deciding which anchors and regions are objects, and which of them are learned from."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from frcnn.core.spec import Labelling, Sampling
from frcnn.model.boxes import area, intersection, iou

BACKGROUND = -1
IGNORED = -2
_IGNORED_COVER = 0.5
_PAIRS_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class Target:
    """One image's truth."""

    boxes: Tensor  # [G, 4]
    labels: Tensor  # [G], from 0
    ignored: Tensor  # [I, 4] regions that are neither objects nor background
    unverified: Tensor | None = None  # [K], true for the classes that nobody looked for in this image
    proposals: Tensor = field(default_factory=lambda: torch.zeros(0, 4))  # from outside the network

    def to(self, device: torch.device) -> "Target":
        return replace(self, **{name: own.to(device) for name, own in vars(self).items() if own is not None})

    def mirrored(self, width: int) -> "Target":
        def flip(boxes: Tensor) -> Tensor:
            return torch.stack([width - boxes[:, 2], boxes[:, 1], width - boxes[:, 0], boxes[:, 3]], dim=1)

        return Target(
            flip(self.boxes), self.labels, flip(self.ignored), self.unverified, flip(self.proposals)
        )


def assign(boxes: Tensor, target: Target, rule: Labelling) -> Tensor:
    """For each of [R, 4] boxes the index of its object, or `BACKGROUND` or `IGNORED`."""
    boxes = boxes.T.contiguous().T  # each coordinate in one run of memory, which vectorises
    best = boxes.new_zeros(len(boxes))
    owner = torch.zeros_like(best, dtype=torch.long)
    chosen = torch.zeros_like(best, dtype=torch.bool)
    # Objects go a few at a time, so that a crowded image needs no more memory than a sparse one.
    step = max(_PAIRS_AT_ONCE // max(len(boxes), 1), 1)
    for start in range(0, len(target.boxes), step):
        overlaps = iou(target.boxes[start : start + step, None], boxes)  # [G, R]
        overlap, index = overlaps.max(dim=0)
        owner = torch.where(overlap > best, index + start, owner)
        best = torch.maximum(best, overlap)
        if rule.best_per_object:
            bar = overlaps.topk(min(rule.best_per_object, len(boxes))).values[:, -1:]
            chosen |= (overlaps >= bar.clamp(min=1e-6)).any(dim=0)  # an object that meets no box picks none
    background = best < rule.negative_iou
    if len(target.boxes):  # an image without objects has only easy background to offer
        background &= best >= rule.least_iou
    for regions in target.ignored.split(step):
        background &= ~(intersection(regions[:, None], boxes) > _IGNORED_COVER * area(boxes)).any(dim=0)
    positive = chosen | ((best >= rule.positive_iou) & (best > 0))
    return torch.where(positive, owner, torch.where(background, BACKGROUND, IGNORED))


def sample(assigned: Tensor, rule: Sampling, generator: torch.Generator) -> Tensor:
    """The indices of a random set of positives, up to their share, filled up with background."""

    def some(mask: Tensor, count: int) -> Tensor:
        indices = mask.nonzero()[:, 0]
        return indices[torch.randperm(len(indices), generator=generator)[:count]]

    positives = some(assigned >= 0, int(rule.count * rule.positive_share))
    return torch.cat([positives, some(assigned == BACKGROUND, rule.count - len(positives))])
