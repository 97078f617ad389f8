"""What every mask head shares: its targets, its loss, and giving detections their masks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.config.head_spec import MaskHeadSpec
from frcnn.inference.backend import Selection
from frcnn.model.head import FeatureMaps, Head, Losses, Positives, RoiBranch
from frcnn.model.layers import copy_outputs
from frcnn.model.pooler import Rois
from frcnn.structures.boxes import Flags, Size
from frcnn.structures.instances import Instances
from frcnn.structures.shapes import Shape, soft_masks
from frcnn.structures.transform import Transform

_ROIS_AT_ONCE_ON_CPU = 16
_ROIS_AT_ONCE_ON_GPU = 512


class MaskHead(RoiBranch):
    """A subclass's `forward` takes the maps, the RoIs and their labels, and gives [R, side, side] logits."""

    learns_from_regressed = False
    """Whether it learns in the boxes that the box head gives, or in the proposals."""

    def __init__(self, spec: MaskHeadSpec, class_count: int, side: int) -> None:
        super().__init__()
        self.spec = spec
        self.class_count = class_count
        self.side = side
        self.mask_count = class_count if spec.class_specific else 1

    def levels(self, logits: Tensor) -> Tensor:
        """What is interpolated when a mask is pasted into its image. The edge lies at 0."""
        return logits

    def errors(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Each RoI's loss."""
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(dim=(1, 2))

    def losses(self, maps: FeatureMaps, positives: Positives, generator: torch.Generator) -> Losses:
        """Learn from a sample of the positives whose objects have outlines."""
        rois, objects, proposals = positives
        if proposals is not None and not self.learns_from_regressed:
            rois = proposals
        truth = [target.objects for target in maps.batch.targets]
        shapes = [shape for image in truth for shape in image.shapes or [None] * len(image)]
        # Outlines are rasterised on the host, which gets all that it needs in one transfer.
        on_host = torch.cat([objects[:, None], rois.boxes.detach()], dim=1).tolist()
        candidates = [
            (row, shape, box) for row, (index, *box) in enumerate(on_host) if (shape := shapes[int(index)])
        ]
        order = torch.randperm(len(candidates), generator=generator)[: self.spec.count * len(maps.batch)]
        chosen = [candidates[index] for index in order.tolist()]
        masks = np.array([mask_target(shape, box, self.side) for _, shape, box in chosen], bool)
        targets = torch.from_numpy(masks).view(-1, self.side, self.side).to(objects.device)
        rows = objects.new_tensor([row for row, _, _ in chosen])
        labels = torch.cat([image.labels for image in truth])[objects[rows]]
        logits = self(maps, Rois(rois.boxes[rows].detach(), rois.images[rows]), labels)
        return {"head_mask": self.errors(logits, targets.float()).sum() / max(len(chosen), 1)}

    def predict(
        self, maps: FeatureMaps, found: list[Instances[Tensor]], selection: Selection
    ) -> list[Instances[Tensor]]:
        if not selection.max_masks:
            return found
        return [self._with_masks(maps, image, one, selection) for image, one in enumerate(found)]

    @torch.no_grad()
    def _with_masks(
        self, maps: FeatureMaps, image: int, found: Instances[Tensor], selection: Selection
    ) -> Instances[Tensor]:
        """One image's detections, of which the best get masks."""
        labels = found.labels * self.spec.class_specific
        rois = torch.cat([found.boxes, labels[:, None]], dim=1).cpu()
        limit = min(selection.max_masks, int((found.scores >= selection.detail_threshold).sum()))
        # One box often stands for several classes, and a class-agnostic mask then serves them all.
        distinct, copies = rois[:limit].unique(dim=0, return_inverse=True)
        parts = distinct.to(labels.device).split(
            _ROIS_AT_ONCE_ON_CPU if labels.is_cpu else _ROIS_AT_ONCE_ON_GPU
        )
        levels = torch.cat([self.levels_in(maps, image, part[:, :4], part[:, 4].long()) for part in parts])
        levels = levels.half()  # not sooner, since autocast to bfloat16 refuses to join float16 tensors
        shapes = soft_masks(levels.cpu()[copies].numpy(), rois[:, :4].numpy(), self.spec.snaps_to_pixels)
        return replace(found, shapes=shapes)

    def levels_in(self, maps: FeatureMaps, image: int, boxes: Tensor, labels: Tensor) -> Tensor:
        return self.levels(self(maps, Rois(boxes, torch.full_like(labels, image)), labels))

    def of_labels(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Of an output layer's [R, K * C, H, W] channels, the C that belong to each RoI's class."""
        if not self.spec.class_specific:
            return logits.float()
        by_class = logits.float().unflatten(1, (self.class_count, -1))
        return by_class[torch.arange(labels.shape[0], device=labels.device), labels]

    def class_layers(self) -> list[nn.Module]:
        return self.output_layers() if self.spec.class_specific else []

    def copy_classes(self, source: RoiBranch, source_labels: Mapping[int, int]) -> None:
        assert isinstance(source, MaskHead)
        designs = {(head.spec.kind, head.spec.channels, head.spec.class_specific) for head in (self, source)}
        if len(designs) > 1:
            return
        for layer, source_layer in zip(self.class_layers(), source.class_layers(), strict=True):
            width = len(layer.get_parameter("bias")) // self.class_count
            copy_outputs(layer, source_layer, source_labels, width=width)


def mask_head_of(head: Head) -> MaskHead | None:
    return next((branch for branch in head.branches.values() if isinstance(branch, MaskHead)), None)


def mask_target(shape: Shape, box: Sequence[float], side: int) -> Flags:
    """The part of an object's mask that lies in a box, as a square grid."""
    x1, y1, x2, y2 = box
    grid = Size(side, side)
    return shape.transformed(Transform((x1, y1, max(x2, x1 + 1), max(y2, y1 + 1)), grid)).mask(grid)
