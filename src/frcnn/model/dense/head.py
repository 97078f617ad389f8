"""The dense head's layers, its losses and its detections."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from frcnn.config.head_spec import DenseSpec
from frcnn.config.spec import ModelSpec
from frcnn.inference.backend import Selection
from frcnn.model.anchors import anchor_grid
from frcnn.model.backbones.base import Backbone
from frcnn.model.batch import Batch
from frcnn.model.boxes import clip, decode, from_centres, iou
from frcnn.model.branches import build_branches
from frcnn.model.dense.assigner import Cells, assign
from frcnn.model.head import FeatureMaps, Head, Losses, Positives
from frcnn.model.layers import conv_relu_stack, copy_outputs, init_normal
from frcnn.model.losses import PRIOR_LOGIT, giou_loss, quality_focal_losses
from frcnn.model.matcher import positive_cells
from frcnn.model.neck import Neck
from frcnn.model.pooler import Rois
from frcnn.model.suppression import select_best_pairs
from frcnn.structures.boxes import Size
from frcnn.structures.instances import Instances

_FIRST_SIDE = 4  # in strides, of the box that a cell gives before it has learned


class DenseOutputs(NamedTuple):
    cells: Cells
    boxes: Tensor  # [N, A, 4]
    logits: Tensor  # [N, A, K]


class DenseHead(Head):
    """A class's score is also the IoU that its box is expected to have, so tight boxes win in NMS."""

    def __init__(self, model: ModelSpec, backbone: Backbone, neck: Neck, class_count: int) -> None:
        super().__init__()
        assert isinstance(model.head, DenseSpec)
        self.spec = model.head
        self.strides = neck.strides
        self.class_branch = conv_relu_stack(neck.channels, self.spec.convolutions)
        self.box_branch = conv_relu_stack(neck.channels, self.spec.convolutions)
        self.classifier = nn.Conv2d(neck.channels, class_count, 1)
        self.regressor = nn.Conv2d(neck.channels, 4, 1)
        init_normal(self.classifier, 0.01, bias=PRIOR_LOGIT)
        init_normal(self.regressor, 0.01)
        self.add_branches(build_branches(model, backbone, neck, class_count))

    def forward(self, levels: Sequence[Tensor]) -> DenseOutputs:
        logits = _by_cell([self.classifier(self.class_branch(level)) for level in levels])
        deltas = _by_cell([self.regressor(self.box_branch(level)) for level in levels])
        cells = _cells(levels, self.strides)
        first_boxes = from_centres(cells.centres, _FIRST_SIDE * cells.strides[:, None])
        return DenseOutputs(cells, decode(deltas, first_boxes), logits)

    def losses(self, maps: FeatureMaps, generator: torch.Generator) -> Losses:
        cells, boxes, logits = self(maps.levels)
        targets = maps.batch.targets
        truth = Rois.of([target.objects.boxes for target in targets])
        true_labels = torch.cat([target.objects.labels for target in targets])
        with torch.no_grad():
            matched = assign(cells, boxes, logits, truth, true_labels)  # [N, A]
        images, positives = positive_cells(matched)
        objects = matched[images, positives]
        predicted = boxes[images, positives]
        true_boxes = truth.boxes[objects]
        labels = true_labels[objects]

        quality = iou(predicted.detach(), true_boxes) * (objects >= 0)
        wanted = torch.zeros_like(logits)
        wanted[images, positives, labels] = quality
        total = quality.sum().clamp(min=len(targets))
        counted = _counted(cells, maps.batch, class_count=logits.shape[-1])
        counted |= (matched >= 0)[..., None]  # a labelled object is of no other class
        losses = {
            "dense_score": (quality_focal_losses(logits, wanted) * counted).sum() / total,
            "dense_box": self.spec.box_weight * (giou_loss(predicted, true_boxes) * quality).sum() / total,
        }
        return losses | self.branch_losses(maps, Positives(Rois(predicted, images), objects), generator)

    def predict_boxes(self, maps: FeatureMaps, selection: Selection) -> list[Instances[Tensor]]:
        spec = self.spec
        _, boxes, logits = self(maps.levels)
        return [
            select_best_pairs(
                clip(boxes[image], limits),
                logits[image].sigmoid(),
                selection,
                spec.pre_nms_top_k,
                *spec.nms_and_voting(spec.nms_iou, spec.voting_iou),
            )
            for image, limits in enumerate(maps.batch.limits)
        ]

    def output_layers(self) -> list[nn.Module]:
        return [self.classifier, self.regressor]

    def class_layers(self) -> list[nn.Module]:
        return [self.classifier]

    def copy_classes(self, source: Head, source_labels: Mapping[int, int]) -> bool:
        if not isinstance(source, DenseHead) or source.classifier.in_channels != self.classifier.in_channels:
            return False
        copy_outputs(self.classifier, source.classifier, source_labels)
        return True


def _by_cell(levels: Sequence[Tensor]) -> Tensor:
    """[N, C, H, W] for each level -> [N, A, C]"""
    return torch.cat([level.flatten(2) for level in levels], dim=2).transpose(1, 2).float()


def _cells(levels: Sequence[Tensor], strides: Sequence[int]) -> Cells:
    point = torch.zeros(1, 4, device=levels[0].device)
    grids = [
        anchor_grid(point, level.shape[2], level.shape[3], Size(stride, stride))[:, :2]
        for level, stride in zip(levels, strides, strict=True)
    ]
    of_cells = [torch.full_like(grid[:, 0], stride) for grid, stride in zip(grids, strides, strict=True)]
    return Cells(torch.cat(grids), torch.cat(of_cells))


def _counted(cells: Cells, batch: Batch, class_count: int) -> Tensor:
    """[N, A, K], true where no object means background: in the image, not ignored, and looked for."""
    centres = cells.centres
    regions = Rois.of([target.ignored for target in batch.targets])
    is_inside = (centres < batch.limits[:, None, :2]).all(dim=-1)
    covers = ((centres >= regions.boxes[:, None, :2]) & (centres <= regions.boxes[:, None, 2:])).all(dim=-1)
    is_ignored = centres.new_zeros(is_inside.shape).index_add_(0, regions.images, covers.float()) > 0
    counted = (is_inside & ~is_ignored)[..., None].repeat(1, 1, class_count)
    for image, target in enumerate(batch.targets):
        if target.unverified is not None:
            counted[image] &= ~target.unverified
    return counted
