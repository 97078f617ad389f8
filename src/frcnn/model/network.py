"""The one Faster R-CNN."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Literal

import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import Tensor, nn

from frcnn.core.boxes import Size
from frcnn.core.schemes import JOINT, Stage
from frcnn.core.spec import ModelSpec
from frcnn.inference.backend import Found, Selection
from frcnn.model.backbone import Backbone, build_backbone
from frcnn.model.boxes import area, clip, iou, nms
from frcnn.model.head import Head, Maps
from frcnn.model.neck import Neck, build_neck
from frcnn.model.rpn import Proposals, Rpn
from frcnn.model.targets import Target

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


class FasterRcnn(nn.Module):
    """Pixels go through `features` and `maps`, and then to `losses` or `detect`.

    The steps are apart so that training can cache what a frozen backbone gives.
    """

    pixel_mean: Tensor
    pixel_deviation: Tensor
    rpn_backbone: Backbone | None
    rpn_neck: Neck | None

    def __init__(self, spec: ModelSpec, classes: Sequence[str]) -> None:
        super().__init__()
        self.spec, self.classes = spec, tuple(classes)
        self.register_buffer("pixel_mean", 255 * torch.tensor(_IMAGENET_MEAN))
        self.register_buffer("pixel_deviation", 255 * torch.tensor(_IMAGENET_DEVIATION))
        self.backbone = build_backbone(spec.backbone)
        self.neck = build_neck(spec.neck, self.backbone.channels, self.backbone.strides)
        strides = self.neck.strides + [2 * self.neck.strides[-1]] * spec.neck.extra_level
        self.rpn = Rpn(spec.rpn, spec.anchors, self.neck.channels, strides)
        self.head = Head(spec, self.neck.channels, self.backbone.channels[-1], len(classes))
        self.give_rpn(spec.rpn.own)
        self.to(memory_format=torch.channels_last)
        self.eval()  # for good: no layer behaves differently in training

    def give_rpn(self, own: Literal["nothing", "neck", "backbone"]) -> None:
        """Give the RPN its own copy of the layers under it, or with `nothing`, take that away."""
        self.rpn_backbone = deepcopy(self.backbone) if own == "backbone" else None
        self.rpn_neck = None if own == "nothing" else deepcopy(self.neck)
        self.spec = replace(self.spec, rpn=replace(self.spec.rpn, own=own))

    def let_learn(self, stage: Stage, trained_stages: int) -> None:
        """Freeze all but the parts that learn in a stage. Batch norms never do."""
        for backbone, neck, needed in (
            (self.backbone, self.neck, stage.head or self.rpn_neck is None),
            (self.rpn_backbone, self.rpn_neck, stage.rpn),
        ):
            if backbone:
                backbone.train_last(trained_stages if stage.shared and needed else 0)
            if neck:
                neck.requires_grad_(stage.shared and needed)
        self.rpn.requires_grad_(stage.rpn)
        self.head.requires_grad_(stage.head)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.requires_grad_(False)

    def features(self, pixels: Tensor) -> list[Tensor]:
        """The backbone's maps for [N, H, W, 3] RGB from 0 to 255, and then those of the RPN's own."""
        x = (pixels - self.pixel_mean) / self.pixel_deviation
        if (step := self.spec.input.padding) > 1:
            below, right = ((side + step - 1) // step * step - side for side in x.shape[1:3])
            x = F.pad(x, (0, 0, 0, right, 0, below))
        x = x.permute(0, 3, 1, 2)
        return self.backbone(x) + (self.rpn_backbone(x) if self.rpn_backbone else [])

    def maps(self, features: Sequence[Tensor]) -> Maps:
        count = len(self.backbone.channels)
        levels = self.neck(features[:count])
        rpn_levels = self.rpn_neck(features[-count:]) if self.rpn_neck else levels
        if self.spec.neck.extra_level:
            rpn_levels = [*rpn_levels, rpn_levels[-1][..., ::2, ::2]]
        return Maps(levels, self.neck.strides, features[count - 1], self.backbone.strides[-1], rpn_levels)

    def losses(
        self,
        maps: Maps,
        sizes: Sequence[Size],
        targets: Sequence[Target],
        generator: torch.Generator,
        stage: Stage = JOINT,
    ) -> dict[str, Tensor]:
        """The two losses of each part that learns. `sizes` are the images' own, without any padding."""
        losses, sampling = {}, self.spec.head.sampling
        if self.spec.proposals.method == "rpn":
            predicted = self.rpn(maps.rpn_levels)
            if stage.rpn:
                losses = self.rpn.losses(predicted, sizes, targets, generator)
            if not stage.head:
                return losses
            with torch.set_grad_enabled(stage.through_boxes and torch.is_grad_enabled()):
                proposals = self.rpn.propose(predicted, sizes, self.rpn.in_training)
        elif self.spec.proposals.method == "windows":
            proposals = self.propose(maps, sizes)
        else:
            proposals = [
                Proposals.unscored(own.proposals[: self.spec.rpn.training_proposals]) for own in targets
            ]
        if not stage.rpn:  # as in Fast R-CNN, two images share one sample
            sampling = replace(sampling, count=(sampling.count + 1) // 2)
        return losses | self.head.losses(maps, proposals, targets, sampling, generator)

    def propose(self, maps: Maps, sizes: Sequence[Size], given: Sequence[Tensor] = ()) -> list[Proposals]:
        """Each image's regions for the head: the best of those given, or else the network's own."""
        if given:
            return [Proposals.unscored(own[: self.spec.rpn.proposals]) for own in given]
        if self.spec.proposals.method != "windows":
            return self.rpn.propose(self.rpn(maps.rpn_levels), sizes, self.spec.rpn)
        windows = [clip(torch.cat(self.rpn.anchors(maps.rpn_levels)), size) for size in sizes]
        return [Proposals.unscored(own[area(own) > 0]) for own in windows]

    @torch.no_grad()
    def detect(
        self,
        maps: Maps,
        sizes: Sequence[Size],
        selection: Selection,
        proposals: Sequence[Proposals] | None = None,
    ) -> list[Found]:
        """Detect among the given proposals, or among the network's own."""
        floors = torch.tensor(selection.floors(len(self.classes)), device=self.pixel_mean.device)
        refined = self.head.refine(maps, proposals or self.propose(maps, sizes), sizes)
        selected = [self.select(boxes, scores, floors, selection.limit) for boxes, scores in refined]
        return [Found(*(part.cpu().numpy() for part in parts)) for parts in selected]

    def select(self, boxes: Tensor, scores: Tensor, floors: Tensor, limit: int) -> tuple[Tensor, ...]:
        """The boxes, scores and labels that reach their class's floor and survive NMS."""
        spec = self.spec.head
        regions, labels = ((scores >= floors) & (area(boxes) > 0)).nonzero().unbind(dim=1)
        kept = nms(boxes[regions, labels], scores[regions, labels], spec.nms_iou, limit, groups=labels)
        regions, labels = regions[kept], labels[kept]
        final = boxes[regions, labels]
        if spec.voting_iou < 1:
            voters = boxes[:, labels]  # [R, kept, 4]
            votes = ((scores[:, labels] + 1e-12) * (iou(voters, final) >= spec.voting_iou))[..., None]
            final = (votes * voters).sum(dim=0) / votes.sum(dim=0)
        return final, scores[regions, labels], labels
