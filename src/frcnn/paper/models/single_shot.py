"""What SSD and YOLO have in common."""

from typing import Any

import torch
from torch import Tensor

from frcnn.config.spec import ModelSpec
from frcnn.inference.backend import Selection
from frcnn.model.backbones.base import Backbone
from frcnn.model.boxes import clip
from frcnn.model.branches import build_branches
from frcnn.model.head import FeatureMaps, Head, Losses, Positives
from frcnn.model.neck import Neck
from frcnn.model.suppression import select_detections
from frcnn.structures.instances import Instances
from frcnn.utils.errors import SettingError


class SingleShotHead(Head):
    """Its input is a square of one side. A view that augmentation has shrunk is padded to that."""

    nms_iou: float

    def __init__(self, model: ModelSpec, backbone: Backbone, neck: Neck, class_count: int) -> None:
        super().__init__()
        if not model.input.square:
            raise SettingError("SSD and YOLO take a square input; add --set input.square=true")
        self.side = backbone.pad_size_divisor
        self.class_count = class_count
        self.add_branches(build_branches(model, backbone, neck, class_count))

    def scored_boxes(self, maps: FeatureMaps) -> tuple[Tensor, Tensor]:
        """The [N, A, 4] boxes and their [N, A, K] scores."""
        raise NotImplementedError

    def box_losses(self, maps: FeatureMaps, generator: torch.Generator) -> tuple[Losses, Positives]:
        raise NotImplementedError

    def anatomy(self, maps: FeatureMaps) -> dict[str, Any]:
        """What `frcnn info` says of the head's own maps."""
        raise NotImplementedError

    def losses(self, maps: FeatureMaps, generator: torch.Generator) -> Losses:
        losses, positives = self.box_losses(maps, generator)
        return losses | self.branch_losses(maps, positives, generator)

    def predict_boxes(self, maps: FeatureMaps, selection: Selection) -> list[Instances[Tensor]]:
        boxes, scores = self.scored_boxes(maps)
        found = []
        for image, limits in enumerate(maps.batch.limits):
            by_class = clip(boxes[image], limits)[:, None].expand(-1, self.class_count, -1)
            found.append(select_detections(by_class, scores[image], selection, self.nms_iou))
        return found
