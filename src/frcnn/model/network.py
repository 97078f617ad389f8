"""The one Faster R-CNN."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from frcnn.core.boxes import Size
from frcnn.core.spec import ModelSpec
from frcnn.inference.backend import Found, Selection
from frcnn.model.backbone import build_backbone
from frcnn.model.boxes import area, nms
from frcnn.model.head import Head, Maps
from frcnn.model.neck import build_neck
from frcnn.model.rpn import Rpn
from frcnn.model.targets import Target

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


class FasterRcnn(nn.Module):
    """Pixels go through `features` and `maps`, and then to `losses` or `detect`.

    The steps are apart so that training can cache what a frozen backbone gives.
    """

    pixel_mean: Tensor
    pixel_deviation: Tensor

    def __init__(self, spec: ModelSpec, classes: Sequence[str]) -> None:
        super().__init__()
        self.spec, self.classes = spec, tuple(classes)
        self.register_buffer("pixel_mean", 255 * torch.tensor(_IMAGENET_MEAN))
        self.register_buffer("pixel_deviation", 255 * torch.tensor(_IMAGENET_DEVIATION))
        self.backbone = build_backbone(spec.backbone)
        self.neck = build_neck(spec.neck, self.backbone.channels, self.backbone.strides)
        self.rpn = Rpn(spec.rpn, spec.anchors, self.neck.channels, self.neck.strides)
        self.head = Head(spec.head, spec.pooler, self.neck.channels, self.backbone.channels[-1], len(classes))
        self.to(memory_format=torch.channels_last)
        self.eval()  # for good: no layer behaves differently in training

    def features(self, pixels: Tensor) -> list[Tensor]:
        """The backbone's maps for [N, H, W, 3] RGB bytes."""
        return self.backbone(((pixels - self.pixel_mean) / self.pixel_deviation).permute(0, 3, 1, 2))

    def maps(self, features: Sequence[Tensor]) -> Maps:
        return Maps(self.neck(features), self.neck.strides, features[-1], self.backbone.strides[-1])

    def losses(
        self, maps: Maps, sizes: Sequence[Size], targets: Sequence[Target], generator: torch.Generator
    ) -> dict[str, Tensor]:
        """The two losses of each stage. `sizes` are the images' own, without the batch's padding."""
        predicted = self.rpn(maps.levels)
        proposals = self.rpn.propose(predicted, sizes, self.spec.rpn.training_proposals)
        return self.rpn.losses(predicted, targets, generator) | self.head.losses(
            maps, proposals, targets, generator
        )

    @torch.no_grad()
    def detect(self, maps: Maps, sizes: Sequence[Size], selection: Selection) -> list[Found]:
        proposals = self.rpn.propose(self.rpn(maps.levels), sizes, self.spec.rpn.proposals)
        return [self._select(*refined, selection) for refined in self.head.refine(maps, proposals, sizes)]

    def _select(self, boxes: Tensor, scores: Tensor, selection: Selection) -> Found:
        wanted = (scores >= selection.threshold) & (area(boxes) > 0)[:, None]
        if selection.labels is not None:
            wanted &= torch.tensor([label in selection.labels for label in range(scores.shape[1])]).to(wanted)
        regions, labels = wanted.nonzero().unbind(dim=1)
        boxes, scores = boxes[regions], scores[regions, labels]
        kept = nms(boxes, scores, self.spec.head.nms_iou, selection.limit, groups=labels)
        return Found(boxes[kept].cpu().numpy(), scores[kept].cpu().numpy(), labels[kept].cpu().numpy())
