"""Choosing the RoIs that the second stage learns from. Every branch of that stage shares them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.config.two_stage_spec import RoiSamplerSpec
from frcnn.model.batch import Target
from frcnn.model.boxes import area, decode
from frcnn.model.fixed_shapes import is_fixed, made_harmless, rows_where
from frcnn.model.matcher import IGNORED, index_in_batch, match_each, sample
from frcnn.model.pooler import Rois
from frcnn.model.two_stage.proposals import Proposals

_JITTER = 0.15  # the standard deviation of a jittered box's deltas


@dataclass(frozen=True)
class SampledRois:
    rois: Rois
    classes: Tensor
    """[R], 0 for background and otherwise the object's label plus 1. Padding is `IGNORED`."""
    positives: Tensor
    """[P] indices of the RoIs that are matched to an object."""
    objects: Tensor
    """[P] indices of their objects, which are numbered through the whole batch. Padding's are negative."""
    true_boxes: Tensor
    """[P, 4] boxes of their objects."""


def sample_rois(
    proposals: Proposals, targets: Sequence[Target[Tensor]], spec: RoiSamplerSpec, generator: torch.Generator
) -> SampledRois:
    """Match the proposals, the true boxes and jittered copies of those, and draw a sample in each image."""
    true_boxes = torch.cat([target.objects.boxes for target in targets])
    labels = torch.cat([target.objects.labels for target in targets])
    # Random numbers are drawn in one piece for the batch, since each transfer from the host stalls a GPU.
    drawing: dict[str, Any] = {"generator": generator, "device": generator.device}
    jitter = _JITTER * torch.randn(len(true_boxes), spec.jittered_copies, 4, **drawing)
    counts = [
        len(proposed) + (1 + spec.jittered_copies) * len(target.objects)
        for proposed, target in zip(proposals, targets, strict=True)
    ]
    random = torch.cat([jitter.flatten(), torch.rand(sum(counts), **drawing)]).to(true_boxes.device)
    deltas, *noises = random.split([jitter.numel(), *counts])
    jittered = decode(deltas.view_as(jitter), true_boxes[:, None])
    copies = torch.cat([true_boxes[:, None], jittered], dim=1).split(
        [len(target.objects) for target in targets]
    )
    candidates = [
        torch.cat([proposed.boxes, copied.flatten(0, 1)])
        for proposed, copied in zip(proposals, copies, strict=True)
    ]
    matches = match_each([boxes.detach() for boxes in candidates], targets, spec.matcher)
    if is_fixed():
        stacked = torch.stack(matches).where(area(torch.stack(candidates)) > 0, IGNORED)
        is_drawn = sample(stacked, spec.sampler, torch.stack(noises)).flatten()
    else:
        is_drawn = torch.cat(
            [sample(rows, spec.sampler, noise) for rows, noise in zip(matches, noises, strict=True)]
        )

    drawn = rows_where(is_drawn, len(targets) * spec.sampler.count)
    matched = torch.cat(index_in_batch(matches, targets))[drawn].where(is_drawn[drawn], IGNORED)
    classes = F.pad(labels + 1, (1, 0))[matched + 1].where(
        is_drawn[drawn], IGNORED
    )  # background is matched as -1
    positives = rows_where(
        matched >= 0, len(targets) * int(spec.sampler.count * spec.sampler.positive_fraction)
    )
    objects = matched[positives]
    rois = Rois.of(candidates)[drawn]
    rois = Rois(made_harmless(rois.boxes, area(rois.boxes) > 0), rois.images)
    return SampledRois(rois, classes, positives, objects, made_harmless(true_boxes[objects], objects >= 0))
