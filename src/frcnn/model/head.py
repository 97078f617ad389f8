"""The head, which names each region and tightens its box."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.core.boxes import Size
from frcnn.core.errors import SettingError
from frcnn.core.spec import ModelSpec, Sampling
from frcnn.model.backbone import build_resnet
from frcnn.model.boxes import box_errors, clip, decode
from frcnn.model.layers import Conv3x3, drop
from frcnn.model.pooler import pool, roi_align
from frcnn.model.rpn import Proposals
from frcnn.model.targets import Target, assign, sample

_OFFSET_WEIGHTS = (10, 5)
_JITTER = 0.15  # the deviation of a shaken box's offsets
_SUMMARY_SAMPLES = 3
_CONVOLUTIONS = 4
_POOLED_AT_ONCE = 1 << 22  # values; more would only spill out of a CPU's caches


@dataclass(frozen=True)
class Maps:
    """What the head pools from, and what the RPN slides over."""

    levels: Sequence[Tensor]
    strides: Sequence[int]
    backbone: Tensor
    backbone_stride: int
    rpn_levels: Sequence[Tensor]


class Head(nn.Module):
    def __init__(self, model: ModelSpec, channels: int, backbone_channels: int, classes: int) -> None:
        super().__init__()
        self.spec, self.pooler, self.class_count = model.head, model.pooler, classes
        spec, width = model.head, model.head.width
        self.convolutions = nn.Sequential()
        if spec.kind == "residual":
            if model.neck.kind != "none" or max(model.backbone.layers) != 3:
                raise SettingError("head.kind: residual needs neck.kind=none and backbone.layers=[3]")
            resnet = build_resnet(model.backbone)
            self.convolutions, width = resnet.layer4, resnet.num_features
        elif spec.kind == "convolutional":
            for _ in range(_CONVOLUTIONS):
                self.convolutions.extend([Conv3x3(channels, channels), nn.ReLU(inplace=True)])
        self.grid = None if spec.kind == "residual" else nn.Linear(channels * model.pooler.bins**2, width)
        # The neck is narrow to be fast. This path gives the head all that the backbone knows of a class.
        self.summary = nn.Linear(backbone_channels, width) if spec.reads_backbone else None
        self.hidden = nn.Sequential(nn.ReLU())
        if spec.kind == "normed":
            self.hidden = nn.Sequential(nn.LayerNorm(width), nn.GELU(), nn.Linear(width, width), nn.GELU())
        elif spec.kind == "dense":
            self.hidden.extend([nn.Linear(width, width), nn.ReLU()])
        self.offset_rows = 4 * (1 + classes if spec.boxes_per_class else 1)
        # The offsets, then the logits of background, the classes and the spares.
        self.output = nn.Linear(width, self.offset_rows + 1 + classes + spec.spare_logits)
        nn.init.normal_(self.output.weight, std=0.01)
        nn.init.zeros_(self.output.bias)
        if spec.boxes_per_class:
            nn.init.normal_(self.output.weight[: self.offset_rows], std=0.001)

    def forward(
        self, maps: Maps, boxes: Tensor, images: Tensor, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """The logits of [R, 4] boxes, and their [R, 1 + K, 4] offsets. A generator turns dropout on."""
        x = pool(maps.levels, maps.strides, boxes, images, self.pooler)
        x = self.convolutions(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)  # by way of [R, C, bins, bins]
        x = self.grid(x.flatten(1)) if self.grid else x.mean(dim=(1, 2))
        if self.summary:
            means = roi_align(maps.backbone, boxes / maps.backbone_stride, images, 1, _SUMMARY_SAMPLES)
            x = x + self.summary(means.flatten(1))
        for layer in self.hidden:
            x = layer(x)
            if isinstance(layer, nn.ReLU | nn.GELU):
                x = drop(x, self.spec.dropout, generator)
        outputs = self.output(x).float()
        offsets = outputs[:, : self.offset_rows].unflatten(1, (self.offset_rows // 4, 4))
        return outputs[:, self.offset_rows :], offsets.expand(-1, 1 + self.class_count, -1)

    def losses(
        self,
        maps: Maps,
        proposals: Sequence[Proposals],
        targets: Sequence[Target],
        sampling: Sampling,
        generator: torch.Generator,
    ) -> dict[str, Tensor]:
        regions, classes, true_boxes = [], [], []
        for proposed, target in zip(proposals, targets, strict=True):
            copies = target.boxes.repeat(self.spec.jittered_copies, 1)
            noise = _JITTER * torch.randn(copies.shape, generator=generator).to(copies.device)
            boxes = torch.cat([proposed.boxes, target.boxes, decode(noise, copies)])
            assigned = assign(boxes.detach(), target, self.spec.labelling)
            drawn = sample(assigned, sampling, generator)
            objects = assigned[drawn]
            regions.append(boxes[drawn])
            classes.append(F.pad(target.labels + 1, (1, 0))[objects + 1])  # background is -1, and class 0
            true_boxes.append(target.boxes[objects[objects >= 0]])
        boxes, wanted, true = torch.cat(regions), torch.cat(classes), torch.cat(true_boxes)
        logits, offsets = self(maps, boxes, _owners(regions), generator)
        logits = torch.cat(list(map(self._verified, logits.split([len(own) for own in regions]), targets)))
        rule, positive = self.spec.box_loss, wanted.nonzero()[:, 0]
        errors = box_errors(
            offsets[positive, wanted[positive]], boxes[positive].detach(), true, rule, _OFFSET_WEIGHTS
        )
        return {
            "head_class": F.cross_entropy(logits, wanted, reduction="sum") / max(len(wanted), 1),
            "head_box": errors.sum() / max(len(true if rule.per == "positive" else wanted), 1),
        }

    def refine(
        self, maps: Maps, proposals: Sequence[Proposals], sizes: Sequence[Size]
    ) -> list[tuple[Tensor, Tensor]]:
        """Each image's [R, K, 4] final boxes and their [R, K] scores."""
        regions = [proposed.boxes for proposed in proposals]
        counts, images, passes = [own.shape[0] for own in regions], _owners(regions), []
        for _ in range(self.spec.passes):
            logits, offsets = self._in_parts(maps, torch.cat(regions), images)
            passes.append(logits.softmax(dim=1)[:, 1 : 1 + self.class_count])
            offsets = offsets[:, 1:] if self.spec.boxes_per_class else offsets[:, :1]
            moved = decode(offsets, torch.cat(regions)[:, None], _OFFSET_WEIGHTS).nan_to_num()
            boxes = [
                clip(own, size).expand(-1, self.class_count, -1)
                for own, size in zip(moved.split(counts), sizes, strict=True)
            ]
            likeliest = passes[-1].argmax(dim=1)[:, None, None].expand(-1, 1, 4).split(counts)
            regions = [own.gather(1, best)[:, 0] for own, best in zip(boxes, likeliest, strict=True)]
        scores = torch.stack(passes).mean(dim=0)
        if share := self.spec.objectness_share:
            scores = scores ** (1 - share) * torch.cat([own.scores for own in proposals])[:, None] ** share
        return list(zip(boxes, scores.split(counts), strict=True))

    def _in_parts(self, maps: Maps, boxes: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """`forward`, a few regions at a time, so that memory does not grow with their number."""
        if torch.compiler.is_exporting():
            return self(maps, boxes, images)
        values = _POOLED_AT_ONCE if boxes.is_cpu else 64 * _POOLED_AT_ONCE
        count = max(values // (maps.levels[0].shape[1] * self.pooler.bins**2), 1)
        parts = [self(maps, *own) for own in zip(boxes.split(count), images.split(count), strict=True)]
        return torch.cat([logits for logits, _ in parts]), torch.cat([offsets for _, offsets in parts])

    def _verified(self, logits: Tensor, target: Target) -> Tensor:
        """Take the classes that may be there unlabelled out of the softmax, so that they are not punished."""
        if target.unverified is None:
            return logits
        return logits.masked_fill(F.pad(target.unverified, (1, self.spec.spare_logits)), -torch.inf)


def _owners(regions: Sequence[Tensor]) -> Tensor:
    """For all the images' regions together, each one's image."""
    return torch.cat(
        [torch.full_like(own[:, 0], image, dtype=torch.long) for image, own in enumerate(regions)]
    )
