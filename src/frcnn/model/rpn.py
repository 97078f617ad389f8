"""The region proposal network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.core.anchors import anchor_shapes
from frcnn.core.boxes import Size
from frcnn.core.spec import AnchorSpec, RpnSpec
from frcnn.model.boxes import clip, decode, giou_loss, iou, nms
from frcnn.model.targets import IGNORED, Target, assign, sample

_FIRST_SCORE = 0.01  # nearly every anchor is background, so scores start low
_LEAST_SIDE = 1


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


def anchor_grid(shapes: Tensor, height: int, width: int, stride: int) -> Tensor:
    """[A, 4] shapes placed at the centre of every cell: [H * W * A, 4]."""
    xs, ys = ((torch.arange(side, device=shapes.device) + 0.5) * stride for side in (width, height))
    x, y = torch.meshgrid(xs, ys, indexing="xy")
    return (torch.stack([x, y, x, y], dim=-1)[:, :, None] + shapes).view(-1, 4)


class Rpn(nn.Module):
    shapes: Tensor

    def __init__(self, spec: RpnSpec, anchors: AnchorSpec, channels: int, strides: Sequence[int]) -> None:
        super().__init__()
        self.spec, self.strides = spec, strides
        shapes = torch.stack(
            [torch.from_numpy(anchor_shapes(sizes, anchors.ratios)) for sizes in anchors.sizes]
        )
        self.register_buffer("shapes", shapes, persistent=False)
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)
        self.output = nn.Conv2d(channels, shapes.shape[1] * 5, 1)  # each anchor's logit, then its offsets
        assert self.output.bias is not None
        nn.init.normal_(self.output.weight, std=0.01)
        nn.init.zeros_(self.output.bias)
        nn.init.constant_(self.output.bias[::5], math.log(_FIRST_SCORE / (1 - _FIRST_SCORE)))

    def forward(self, levels: Sequence[Tensor]) -> AnchorPredictions:
        # [N, A*5, H, W] -> [N, H*W*A, 5]
        outputs = [
            self.output(self.conv(x).relu_()).permute(0, 2, 3, 1).reshape(len(x), -1, 5) for x in levels
        ]
        grids = [
            anchor_grid(shapes, x.shape[2], x.shape[3], stride)
            for shapes, x, stride in zip(self.shapes, levels, self.strides, strict=True)
        ]
        logits, offsets = torch.cat(outputs, dim=1).float().split([1, 4], dim=-1)
        return AnchorPredictions(torch.cat(grids), logits.squeeze(-1), offsets, [len(grid) for grid in grids])

    @torch.no_grad()
    def propose(self, predicted: AnchorPredictions, sizes: Sequence[Size], count: int) -> list[Proposals]:
        start, best = 0, []
        for logits in predicted.logits.split(predicted.level_sizes, dim=1):
            best.append(logits.topk(min(self.spec.candidates, logits.shape[1])).indices + start)
            start += logits.shape[1]
        proposals = []
        for image, (size, chosen) in enumerate(zip(sizes, torch.cat(best, dim=1), strict=True)):
            boxes = clip(decode(predicted.offsets[image, chosen], predicted.anchors[chosen]), size)
            usable = (boxes[:, 2:] - boxes[:, :2] >= _LEAST_SIDE).all(dim=1)  # which also drops any NaN
            boxes, logits = boxes[usable], predicted.logits[image, chosen[usable]]
            kept = nms(boxes, logits, self.spec.nms_iou, count)
            proposals.append(Proposals(boxes[kept], logits[kept].sigmoid()))
        return proposals

    def losses(
        self, predicted: AnchorPredictions, targets: Sequence[Target], generator: torch.Generator
    ) -> dict[str, Tensor]:
        assigned = torch.stack([self._assign(predicted.anchors, target, generator) for target in targets])
        images, anchors = (assigned >= 0).nonzero().unbind(dim=1)
        counts = torch.tensor([0, *(len(target.boxes) for target in targets)], device=assigned.device)
        objects = assigned[images, anchors] + counts.cumsum(0)[images]
        true = torch.cat([target.boxes for target in targets])[objects]
        boxes = decode(predicted.offsets[images, anchors], predicted.anchors[anchors])

        wanted = torch.zeros_like(predicted.logits)
        counted = assigned != IGNORED
        wanted[images, anchors] = 1 if self.spec.sampling else iou(boxes.detach(), true)
        errors = F.binary_cross_entropy_with_logits(predicted.logits, wanted, reduction="none") * counted
        if self.spec.sampling:
            score_loss = errors.sum() / counted.sum().clamp(min=1)
        else:
            # The quality focal loss: the many anchors that are right already count for next to nothing.
            focus = (predicted.logits.sigmoid() - wanted).square()
            score_loss = (errors * focus).sum() / wanted.sum().clamp(min=len(targets))
        # A large object has many more positive anchors than a small one, yet should weigh the same.
        weights = 1 / objects.bincount()[objects]
        box_loss = (giou_loss(boxes, true) * weights).sum() / weights.sum().clamp(min=1)
        return {"rpn_score": score_loss, "rpn_box": box_loss}

    def _assign(self, anchors: Tensor, target: Target, generator: torch.Generator) -> Tensor:
        assigned = assign(anchors, target, self.spec.labelling)
        if self.spec.sampling is None:
            return assigned
        drawn = sample(assigned, self.spec.sampling, generator)
        return torch.full_like(assigned, IGNORED).index_put_((drawn,), assigned[drawn])
