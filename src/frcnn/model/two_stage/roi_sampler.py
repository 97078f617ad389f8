"""Choosing the RoIs that the second stage learns from. Every branch of that stage shares them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.config.two_stage_spec import RoiSamplerSpec
from frcnn.model.batch import Target
from frcnn.model.boxes import decode
from frcnn.model.matcher import index_in_batch, match, sample
from frcnn.model.pooler import Rois
from frcnn.model.two_stage.proposals import Proposals

_JITTER = 0.15  # the standard deviation of a jittered box's deltas


@dataclass(frozen=True)
class SampledRois:
    rois: Rois
    classes: Tensor
    """[R], 0 for background and otherwise the object's label plus 1."""
    positives: Tensor
    """[P] indices of the RoIs that are matched to an object."""
    objects: Tensor
    """[P] indices of their objects, which are numbered through the whole batch."""
    true_boxes: Tensor
    """[P, 4] boxes of their objects."""


def sample_rois(
    proposals: Proposals, targets: Sequence[Target[Tensor]], spec: RoiSamplerSpec, generator: torch.Generator
) -> SampledRois:
    """Match the proposals, the true boxes and jittered copies of those, and draw a sample in each image."""
    true_boxes = torch.cat([target.objects.boxes for target in targets])
    labels = torch.cat([target.objects.labels for target in targets])
    # Random numbers come from the host, in one piece for the batch, since each transfer stalls a GPU.
    jitter = _JITTER * torch.randn(len(true_boxes), spec.jittered_copies, 4, generator=generator)
    counts = [
        len(proposed) + (1 + spec.jittered_copies) * len(target.objects)
        for proposed, target in zip(proposals, targets, strict=True)
    ]
    random = torch.cat([jitter.flatten(), torch.rand(sum(counts), generator=generator)]).to(true_boxes.device)
    deltas, *noises = random.split([jitter.numel(), *counts])
    jittered = decode(deltas.view_as(jitter), true_boxes[:, None])
    copies = torch.cat([true_boxes[:, None], jittered], dim=1).split(
        [len(target.objects) for target in targets]
    )
    candidates = [
        torch.cat([proposed.boxes, copied.flatten(0, 1)])
        for proposed, copied in zip(proposals, copies, strict=True)
    ]
    matches = [
        match(boxes.detach(), target, spec.matcher) for boxes, target in zip(candidates, targets, strict=True)
    ]
    masks = [sample(indices, spec.sampler, noise) for indices, noise in zip(matches, noises, strict=True)]

    drawn = torch.cat(masks).nonzero()[:, 0]
    matched = torch.cat(index_in_batch(matches, targets))[drawn]
    classes = F.pad(labels + 1, (1, 0))[matched + 1]  # background is matched as -1
    positives = classes.nonzero()[:, 0]
    objects = matched[positives]
    return SampledRois(Rois.of(candidates)[drawn], classes, positives, objects, true_boxes[objects])
