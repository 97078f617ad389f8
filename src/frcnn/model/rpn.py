"""The region proposal network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import Tensor, nn

from frcnn.core.anchors import anchor_shapes
from frcnn.core.boxes import Size
from frcnn.core.spec import AnchorSpec, RpnSpec
from frcnn.model.boxes import box_errors, clip, decode, iou, nms
from frcnn.model.layers import Conv3x3
from frcnn.model.targets import IGNORED, Target, assign, sample

_FIRST_SCORE = 0.01  # nearly every anchor is background, so scores start low


@dataclass(frozen=True)
class AnchorPredictions:
    """The RPN's outputs for all A anchors, by level, row, column and shape."""

    anchors: Tensor  # [A, 4]
    logits: Tensor  # [N, A]
    offsets: Tensor  # [N, A, 4]
    level_sizes: list[int]


@dataclass(frozen=True)
class Proposals:
    """One image's regions, best first."""

    boxes: Tensor  # [R, 4]
    scores: Tensor  # [R]

    @classmethod
    def unscored(cls, boxes: Tensor) -> "Proposals":
        return cls(boxes, torch.ones_like(boxes[:, 0]))


def anchor_grid(shapes: Tensor, height: int, width: int, steps: Size, centre: float = 0.5) -> Tensor:
    """[A, 4] shapes placed in every cell: [H * W * A, 4]."""
    xs = (torch.arange(width, device=shapes.device) + float(centre)) * steps.width
    ys = (torch.arange(height, device=shapes.device) + float(centre)) * steps.height
    x, y = torch.meshgrid(xs, ys, indexing="xy")
    return (torch.stack([x, y, x, y], dim=-1)[:, :, None] + shapes).reshape(-1, 4)


class Rpn(nn.Module):
    shapes: Tensor

    def __init__(self, spec: RpnSpec, anchors: AnchorSpec, channels: int, strides: Sequence[int]) -> None:
        super().__init__()
        self.spec, self.anchor_spec, self.strides = spec, anchors, strides
        shapes = [anchor_shapes(sizes, anchors.ratios, anchors.rounding).tolist() for sizes in anchors.sizes]
        self.register_buffer("shapes", torch.tensor(shapes), persistent=False)
        width = spec.width or channels
        self.conv = Conv3x3(channels, width)
        self.further = nn.ModuleList(Conv3x3(width, width) for _ in range(1, spec.convolutions))
        self._outputs = 5 + spec.scores_background  # an anchor's logit, its offsets, and background's logit
        self.output = nn.Conv2d(width, len(shapes[0]) * self._outputs, 1)
        for layer in (self.conv, self.output) if spec.sampling else (self.output,):
            assert layer.bias is not None
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.bias)
        if self.output.bias is not None and not spec.sampling:
            nn.init.constant_(self.output.bias[:: self._outputs], math.log(_FIRST_SCORE / (1 - _FIRST_SCORE)))

    def forward(self, levels: Sequence[Tensor]) -> AnchorPredictions:
        parts = []
        for x in levels:
            for conv in (self.conv, *self.further):
                x = conv(x).relu_()
            # [N, A*5, H, W] -> [N, H*W*A, 5]
            parts.append(self.output(x).permute(0, 2, 3, 1).reshape(x.shape[0], -1, self._outputs))
        outputs, grids = torch.cat(parts, dim=1).float(), self.anchors(levels)
        logits = outputs[..., 0] - outputs[..., 5] if self.spec.scores_background else outputs[..., 0]
        return AnchorPredictions(torch.cat(grids), logits, outputs[..., 1:5], [own.shape[0] for own in grids])

    def anchors(self, levels: Sequence[Tensor]) -> list[Tensor]:
        """Each level's [A, 4] anchors."""
        grids, spec = [], self.anchor_spec
        input_height, input_width = (side * self.strides[0] for side in levels[0].shape[2:])
        for shapes, x, stride in zip(self.shapes, levels, self.strides, strict=True):
            height, width = x.shape[2:]
            steps = (input_width // width, input_height // height) if spec.spans_input else (stride, stride)
            grids.append(anchor_grid(shapes, height, width, Size(*steps), spec.centre))
        return grids

    @property
    def in_training(self) -> RpnSpec:
        """The settings by which the head is given proposals to learn from."""
        spec = self.spec
        candidates = spec.training_candidates or spec.candidates
        return replace(
            spec,
            proposals=spec.training_proposals,
            candidates=candidates,
            uses_scores=True,
            uses_offsets=True,
        )

    def propose(self, predicted: AnchorPredictions, sizes: Sequence[Size], spec: RpnSpec) -> list[Proposals]:
        """Each image's best boxes. Their corners carry the gradient of the offsets."""
        logits, scored = predicted.logits.detach(), spec.uses_scores
        if not scored:
            logits = torch.randn(logits.shape[1], generator=torch.Generator().manual_seed(0)).to(logits)
            logits = logits.expand_as(predicted.logits)
        start, best, levels = 0, [], []
        for level, length in enumerate(predicted.level_sizes):
            best.append(
                logits.narrow(1, start, length).topk(torch.sym_min(spec.candidates, length)).indices + start
            )
            levels.append(torch.full_like(best[-1][0], level))
            start += length
        proposals = []
        for image, (size, chosen) in enumerate(zip(sizes, torch.cat(best, dim=1), strict=True)):
            boxes, own = predicted.anchors[chosen], logits[image][chosen]
            boxes = clip(
                decode(predicted.offsets[image][chosen], boxes) if spec.uses_offsets else boxes, size
            )
            usable = (boxes[:, 2:] - boxes[:, :2] >= spec.least_side).all(dim=1)  # which also drops any NaN
            usable = (usable & (own.sigmoid() >= spec.least_score)).nonzero()[:, 0]
            boxes, own = boxes[usable], own[usable]
            groups = torch.cat(levels)[usable] if spec.nms_by_level else None
            kept = nms(boxes.detach(), own, spec.nms_iou if scored else 1, spec.proposals, groups)
            proposals.append(
                Proposals(boxes[kept], own[kept].sigmoid()) if scored else Proposals.unscored(boxes[kept])
            )
        return proposals

    def losses(
        self,
        predicted: AnchorPredictions,
        sizes: Sequence[Size],
        targets: Sequence[Target],
        generator: torch.Generator,
    ) -> dict[str, Tensor]:
        assigned = torch.stack(
            [
                self._sampled(self.label(predicted.anchors, size, target), generator)
                for size, target in zip(sizes, targets, strict=True)
            ]
        )
        images, anchors = (assigned >= 0).nonzero().unbind(dim=1)
        counts = torch.tensor([0, *(len(target.boxes) for target in targets)], device=assigned.device)
        objects = assigned[images, anchors] + counts.cumsum(0)[images]
        true = torch.cat([target.boxes for target in targets])[objects]
        offsets, references = predicted.offsets[images, anchors], predicted.anchors[anchors]

        wanted = torch.zeros_like(predicted.logits)
        counted = assigned != IGNORED
        wanted[images, anchors] = 1 if self.spec.sampling else iou(decode(offsets.detach(), references), true)
        errors = F.binary_cross_entropy_with_logits(predicted.logits, wanted, reduction="none") * counted
        if self.spec.sampling:
            score_loss = errors.sum() / counted.sum().clamp(min=1)
        else:
            # The quality focal loss: the many anchors that are right already count for next to nothing.
            focus = (predicted.logits.sigmoid() - wanted).square()
            score_loss = (errors * focus).sum() / wanted.sum().clamp(min=len(targets))

        rule = self.spec.box_loss
        errors = box_errors(offsets, references, true, rule)
        if rule.per == "positive":
            # A large object has many more positive anchors than a small one, yet should weigh the same.
            weights = 1 / objects.bincount()[objects]
            box_loss = (errors * weights).sum() / weights.sum().clamp(min=1)
        elif rule.per == "sample":
            box_loss = errors.sum() / counted.sum().clamp(min=1)
        else:
            box_loss = errors.sum() / (assigned.numel() // self.shapes.shape[1])
        return {"rpn_score": score_loss, "rpn_box": box_loss}

    def label(self, anchors: Tensor, size: Size, target: Target) -> Tensor:
        """For each anchor the index of its object, or `BACKGROUND` or `IGNORED`."""
        if not self.spec.ignores_border_anchors:
            return assign(anchors, target, self.spec.labelling)
        inside = (clip(anchors, size) == anchors).all(dim=1)
        labels = torch.full_like(inside, IGNORED, dtype=torch.long)
        return labels.index_put_((inside,), assign(anchors[inside], target, self.spec.labelling))

    def _sampled(self, assigned: Tensor, generator: torch.Generator) -> Tensor:
        if self.spec.sampling is None:
            return assigned
        drawn = sample(assigned, self.spec.sampling, generator)
        return torch.full_like(assigned, IGNORED).index_put_((drawn,), assigned[drawn])
