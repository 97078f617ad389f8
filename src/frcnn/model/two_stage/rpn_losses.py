"""The RPN's losses for objectness and for box regression."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.config.two_stage_spec import RpnSpec, SampledCrossEntropy
from frcnn.model.batch import Batch, Target
from frcnn.model.boxes import clip, decode, iou
from frcnn.model.fixed_shapes import made_harmless
from frcnn.model.head import Losses
from frcnn.model.losses import box_regression_losses, quality_focal_losses
from frcnn.model.matcher import BACKGROUND, IGNORED, index_in_batch, match_each, positive_cells, sample

_LIKELY_FRACTION = 0.02  # of an image's anchors


@dataclass(frozen=True)
class RpnOutputs:
    """The RPN's outputs for all A anchors, in the order of level, row, column and shape."""

    anchors: Tensor  # [A, 4]
    logits: Tensor  # [N, A]
    deltas: Tensor  # [N, A, 4]
    level_sizes: list[int]
    anchors_per_cell: int


def rpn_losses(outputs: RpnOutputs, batch: Batch, spec: RpnSpec, generator: torch.Generator) -> Losses:
    matches = match_anchors(outputs.anchors, batch, spec)
    matched = torch.stack(index_in_batch(matches, batch.targets))  # [N, A]
    if any(target.unverified is not None for target in batch.targets):
        matched = _without_likely_objects(matched, outputs.logits.detach(), batch.targets)
    if is_sampled := isinstance(spec.objectness_loss, SampledCrossEntropy):
        noise = torch.rand(matched.shape, generator=generator, device=generator.device).to(matched.device)
        matched = matched.where(sample(matched, spec.objectness_loss, noise), IGNORED)
    counted = matched != IGNORED

    images, positives = positive_cells(matched)
    all_objects = torch.cat([target.objects.boxes for target in batch.targets])
    objects = matched[images, positives]
    is_positive = objects >= 0
    deltas = outputs.deltas[images, positives]
    anchors = outputs.anchors[positives]
    true_boxes = made_harmless(all_objects[objects], is_positive)

    if is_sampled:
        errors = F.binary_cross_entropy_with_logits(outputs.logits, (matched >= 0).float(), reduction="none")
        objectness_loss = (errors * counted).sum() / counted.sum().clamp(min=1)
    else:
        quality = torch.zeros_like(outputs.logits)
        quality[images, positives] = iou(decode(deltas.detach(), anchors), true_boxes) * is_positive
        errors = quality_focal_losses(outputs.logits, quality)
        objectness_loss = (errors * counted).sum() / quality.sum().clamp(min=len(batch))

    errors = box_regression_losses(deltas, anchors, true_boxes, spec.box_loss) * is_positive
    if spec.box_loss.per == "positive":
        # A large object has many more positive anchors than a small one, yet should weigh the same.
        anchor_counts = errors.new_zeros(len(all_objects)).index_add_(0, objects.relu(), is_positive.float())
        weights = is_positive / anchor_counts[objects].clamp(min=1)
        box_loss = (errors * weights).sum() / weights.sum().clamp(min=1)
    elif spec.box_loss.per == "sample":
        box_loss = errors.sum() / counted.sum().clamp(min=1)
    else:
        box_loss = errors.sum() / (matched.numel() // outputs.anchors_per_cell)
    return {"rpn_score": objectness_loss, "rpn_box": box_loss}


def _without_likely_objects(matched: Tensor, logits: Tensor, targets: Sequence[Target[Tensor]]) -> Tensor:
    """Where a class was not looked for, the background that scores highest may be its objects.

    The rest still counts. If every dataset lacks some class, there is no other background to learn from.
    """
    is_background = matched == BACKGROUND
    count = math.ceil(_LIKELY_FRACTION * matched.shape[1])
    highest = logits.where(is_background, -torch.inf).topk(count).indices
    is_likely = torch.zeros_like(is_background).scatter_(1, highest, True) & is_background
    for image, target in enumerate(targets):
        is_likely[image] &= False if target.unverified is None else target.unverified.any()
    return matched.masked_fill(is_likely, IGNORED)


def match_anchors(anchors: Tensor, batch: Batch, spec: RpnSpec) -> list[Tensor]:
    """In each image, for each anchor the index of its object, or `BACKGROUND` or `IGNORED`."""
    if not spec.ignore_border_anchors:
        return match_each([anchors] * len(batch), batch.targets, spec.matcher)
    inside = (clip(anchors, batch.limits[:, None]) == anchors).all(dim=2)
    matches = match_each(list(anchors.where(inside[..., None], 0)), batch.targets, spec.matcher)
    return list(torch.stack(matches).where(inside, IGNORED))
