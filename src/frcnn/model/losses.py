"""The losses that several heads share."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.config.two_stage_spec import BoxLossSpec
from frcnn.model.boxes import EPSILON, area, decode, encode, intersection

PRIOR_LOGIT = math.log(0.01 / (1 - 0.01))
"""Under a focal loss nearly every box is background, so scores start at 0.01."""


def giou_loss(predicted: Tensor, true: Tensor) -> Tensor:
    """One minus the generalised IoU of each pair, which has a gradient even where the two do not meet."""
    shared = intersection(predicted, true)
    union = area(predicted) + area(true) - shared + EPSILON
    hull = torch.maximum(predicted[..., 2:], true[..., 2:]) - torch.minimum(predicted[..., :2], true[..., :2])
    return 2 - shared / union - union / (hull[..., 0] * hull[..., 1] + EPSILON)


def box_regression_losses(
    deltas: Tensor, references: Tensor, true: Tensor, loss: BoxLossSpec, weights: tuple[float, float] = (1, 1)
) -> Tensor:
    """The [R] weighted losses of deltas that should take their references to the true boxes."""
    if loss.kind == "giou":
        return loss.weight * giou_loss(decode(deltas, references, weights), true)
    errors = F.smooth_l1_loss(deltas, encode(true, references, weights), reduction="none", beta=loss.beta)
    return loss.weight * errors.sum(dim=1)


def quality_focal_losses(logits: Tensor, quality: Tensor) -> Tensor:
    """Cross-entropy against each box's IoU, in which the many that are right count for next to nothing."""
    cross_entropy = F.binary_cross_entropy_with_logits(logits, quality, reduction="none")
    return cross_entropy * (logits.sigmoid() - quality).square()
