"""What SSD and YOLO have in common."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from frcnn.config.spec import ModelSpec
from frcnn.inference.backend import Selection
from frcnn.model.backbones.base import Backbone
from frcnn.model.boxes import clip
from frcnn.model.head import FeatureMaps, Head, Losses, ParameterGroups
from frcnn.model.neck import Neck
from frcnn.model.pooler import Rois
from frcnn.model.suppression import select_detections
from frcnn.model.two_stage.mask_networks import build_mask_head
from frcnn.structures.instances import Instances
from frcnn.utils.errors import SettingError


class Positives(NamedTuple):
    rois: Rois
    """The boxes that the head gave for the objects."""
    objects: Tensor
    """[P] indices of those objects, which are numbered through the whole batch."""


class SingleShotHead(Head):
    """Its input is a square of one side. A view that augmentation has shrunk is padded to that."""

    nms_iou: float

    def __init__(self, model: ModelSpec, backbone: Backbone, neck: Neck, class_count: int) -> None:
        super().__init__()
        if not model.input.square:
            raise SettingError("SSD and YOLO take a square input; add --set input.square=true")
        self.side = backbone.pad_size_divisor
        self.class_count = class_count
        self.mask_head = build_mask_head(model.head.mask_head, backbone, neck, class_count)
        self.reads_pixels = bool(self.mask_head and self.mask_head.reads_pixels)

    def scored_boxes(self, maps: FeatureMaps) -> tuple[Tensor, Tensor]:
        """The [N, A, 4] boxes and their [N, A, K] scores."""
        raise NotImplementedError

    def box_losses(self, maps: FeatureMaps, generator: torch.Generator) -> tuple[Losses, Positives]:
        raise NotImplementedError

    def output_layers(self) -> list[nn.Module]:
        raise NotImplementedError

    def anatomy(self, maps: FeatureMaps) -> dict[str, Any]:
        """What `frcnn info` says of the head's own maps."""
        raise NotImplementedError

    def losses(self, maps: FeatureMaps, generator: torch.Generator) -> Losses:
        losses, positives = self.box_losses(maps, generator)
        return losses | self.mask_head.losses(maps, *positives, generator) if self.mask_head else losses

    def predict(self, maps: FeatureMaps, selection: Selection) -> list[Instances[Tensor]]:
        boxes, scores = self.scored_boxes(maps)
        found = []
        for image, size in enumerate(maps.batch.sizes):
            by_class = clip(boxes[image], size)[:, None].expand(-1, self.class_count, -1)
            found.append(select_detections(by_class, scores[image], selection, self.nms_iou))
        return self.mask_head.with_masks(maps, found, selection) if self.mask_head else found

    def parameter_groups(self) -> ParameterGroups:
        of_masks = self.mask_head.output_layers() if self.mask_head else []
        return ParameterGroups.of_new_layers(self, [*self.output_layers(), *of_masks])

    def _class_layers_of_masks(self) -> list[nn.Module]:
        return self.mask_head.class_layers() if self.mask_head else []


@torch.no_grad()
def copy_rows(ours: nn.Module, theirs: nn.Module, groups: int, source_rows: dict[int, int]) -> None:
    """Copy some outputs between two layers whose outputs come in as many groups, one for each box or cell."""
    for own, source in zip(ours.parameters(), theirs.parameters(), strict=True):
        copied = source.unflatten(0, (groups, -1))[:, list(source_rows.values())]
        own.unflatten(0, (groups, -1))[:, list(source_rows)] = copied
