"""The head, which names each region and tightens its box."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.core.boxes import Size
from frcnn.core.spec import HeadSpec, PoolerSpec
from frcnn.model.boxes import clip, decode, giou_loss
from frcnn.model.pooler import pool, roi_align
from frcnn.model.rpn import Proposals
from frcnn.model.targets import Target, assign, sample

_OFFSET_WEIGHTS = (10, 5)
_JITTER = 0.15  # the deviation of a shaken box's offsets
_SUMMARY_SAMPLES = 3
_BOX_LOSS_WEIGHT = 2


@dataclass(frozen=True)
class Maps:
    """What the head pools from."""

    levels: Sequence[Tensor]
    strides: Sequence[int]
    backbone: Tensor
    backbone_stride: int


def _verified_only(logits: Tensor, target: Target) -> Tensor:
    """Take the classes that may be there unlabelled out of the softmax, so that they are not punished."""
    return (
        logits
        if target.unverified is None
        else logits.masked_fill(F.pad(target.unverified, (1, 0)), -torch.inf)
    )


class Head(nn.Module):
    def __init__(
        self, spec: HeadSpec, pooler: PoolerSpec, channels: int, backbone_channels: int, classes: int
    ) -> None:
        super().__init__()
        self.spec, self.pooler = spec, pooler
        self.grid = nn.Linear(channels * pooler.bins**2, spec.width)
        # The neck is narrow to be fast. This path gives the head all that the backbone knows of a class.
        self.summary = nn.Linear(backbone_channels, spec.width) if spec.reads_backbone else None
        self.hidden = nn.Sequential(
            nn.LayerNorm(spec.width), nn.GELU(), nn.Linear(spec.width, spec.width), nn.GELU()
        )
        self.output = nn.Linear(spec.width, 4 + 1 + classes)  # offsets, then background and the classes
        nn.init.normal_(self.output.weight, std=0.01)
        nn.init.zeros_(self.output.bias)

    def forward(self, maps: Maps, regions: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The [R, 1 + K] logits and the [R, 4] refined boxes of all the images' regions."""
        boxes = torch.cat(list(regions))
        images = torch.repeat_interleave(torch.tensor([len(own) for own in regions])).to(boxes.device)
        x = self.grid(pool(maps.levels, maps.strides, boxes, images, self.pooler).flatten(1))
        if self.summary:
            means = roi_align(maps.backbone, boxes / maps.backbone_stride, images, 1, _SUMMARY_SAMPLES)
            x = x + self.summary(means.flatten(1))
        outputs = self.output(self.hidden(x)).float()
        return outputs[:, 4:], decode(outputs[:, :4], boxes, _OFFSET_WEIGHTS)

    def losses(
        self,
        maps: Maps,
        proposals: Sequence[Proposals],
        targets: Sequence[Target],
        generator: torch.Generator,
    ) -> dict[str, Tensor]:
        regions, classes, true_boxes = [], [], []
        for proposed, target in zip(proposals, targets, strict=True):
            copies = target.boxes.repeat(self.spec.jittered_copies, 1)
            noise = _JITTER * torch.randn(copies.shape, generator=generator).to(copies.device)
            boxes = torch.cat([proposed.boxes, target.boxes, decode(noise, copies)])
            assigned = assign(boxes, target, self.spec.labelling)
            drawn = sample(assigned, self.spec.sampling, generator)
            objects = assigned[drawn]
            regions.append(boxes[drawn])
            classes.append(F.pad(target.labels + 1, (1, 0))[objects + 1])  # background is -1, and class 0
            true_boxes.append(target.boxes[objects[objects >= 0]])
        logits, refined = self(maps, regions)
        logits = torch.cat(list(map(_verified_only, logits.split([len(own) for own in regions]), targets)))
        wanted, true = torch.cat(classes), torch.cat(true_boxes)
        return {
            "head_class": F.cross_entropy(logits, wanted, reduction="sum") / max(len(wanted), 1),
            "head_box": _BOX_LOSS_WEIGHT * giou_loss(refined[wanted > 0], true).sum() / max(len(true), 1),
        }

    def refine(
        self, maps: Maps, proposals: Sequence[Proposals], sizes: Sequence[Size]
    ) -> list[tuple[Tensor, Tensor]]:
        """Each image's [R, 4] final boxes and their [R, K] scores."""
        regions = [proposed.boxes for proposed in proposals]
        counts = [len(own) for own in regions]
        passes = []
        for _ in range(self.spec.passes):
            logits, boxes = self(maps, regions)
            passes.append(logits.softmax(dim=1)[:, 1:])
            regions = [
                clip(own.nan_to_num(), size) for own, size in zip(boxes.split(counts), sizes, strict=True)
            ]
        objectness, share = torch.cat([proposed.scores for proposed in proposals]), self.spec.objectness_share
        scores = torch.stack(passes).mean(dim=0) ** (1 - share) * objectness[:, None] ** share
        return list(zip(regions, scores.split(counts), strict=True))
