"""The first YOLO: fully connected layers give a grid of cells, each with two boxes and one class."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.config.spec import ModelSpec
from frcnn.model.backbones.base import Backbone
from frcnn.model.batch import Target
from frcnn.model.boxes import centres_and_sides, from_centres, iou
from frcnn.model.head import FeatureMaps, Head, Losses, Positives
from frcnn.model.layers import copy_outputs, dropout, init_normal
from frcnn.model.matcher import index_in_batch
from frcnn.model.neck import Neck
from frcnn.model.pooler import Rois
from frcnn.paper.models.single_shot import SingleShotHead
from frcnn.paper.specs import YoloSpec

_LEAK = 0.1
_FIRST_CODE = 0.5  # a box starts in the middle of its cell, with a quarter of the input's side


class YoloHead(SingleShotHead):
    """A box's code is its centre within its cell, and the square roots of its sides over the input's."""

    def __init__(self, model: ModelSpec, backbone: Backbone, neck: Neck, class_count: int) -> None:
        super().__init__(model, backbone, neck, class_count)
        assert isinstance(model.head, YoloSpec)
        spec = model.head
        self.spec = spec
        self.nms_iou = spec.nms_iou
        self._box_values = 5 * spec.boxes_per_cell
        self.convolutions = nn.ModuleList(
            nn.Conv2d(spec.channels if index else neck.channels, spec.channels, 3, stride, padding=1)
            for index, stride in enumerate((1, 2, 1, 1))
        )
        self.hidden = nn.Linear(spec.grid**2 * spec.channels, spec.hidden_width)
        self.output = nn.Linear(spec.hidden_width, spec.grid**2 * (self._box_values + class_count))
        for layer in (*self.convolutions, self.hidden):
            assert isinstance(layer.weight, Tensor)
            nn.init.kaiming_normal_(layer.weight, _LEAK)
        init_normal(self.output, 0.001)
        nn.init.constant_(self._split(self.output.bias.view(1, spec.grid, spec.grid, -1))[0], _FIRST_CODE)

    def forward(self, maps: FeatureMaps, generator: torch.Generator | None = None) -> Tensor:
        """[N, S, S, 5 * B + K]: each box's code and confidence, and then the classes. All are linear."""
        grid = self.spec.grid
        # At 448 pixels, VGG-16's map has this size already, and the pooling is its own pool5.
        x = F.max_pool2d(F.interpolate(maps.levels[-1], (4 * grid, 4 * grid), mode="bilinear"), 2)
        for convolution in self.convolutions:
            x = F.leaky_relu(convolution(x), _LEAK)
        x = F.leaky_relu(self.hidden(x.permute(0, 2, 3, 1).flatten(1)), _LEAK)
        x = dropout(x, self.spec.hidden_dropout, generator)
        return self.output(x).float().unflatten(1, (grid, grid, -1))

    def scored_boxes(self, maps: FeatureMaps) -> tuple[Tensor, Tensor]:
        codes, confidences, classes = self._split(self(maps))
        scores = confidences.clamp(0, 1)[..., None] * classes.clamp(0, 1)[:, :, None]
        return self._decoded(codes).flatten(1, 2), scores.flatten(1, 2)

    def box_losses(self, maps: FeatureMaps, generator: torch.Generator) -> tuple[Losses, Positives]:
        codes, confidences, classes = self._split(self(maps, generator))
        targets = maps.batch.targets
        matched = torch.stack(index_in_batch([self._objects_of_cells(target) for target in targets], targets))
        images, cells = (matched >= 0).nonzero().unbind(dim=1)
        objects = matched[images, cells]
        true_boxes = torch.cat([target.objects.boxes for target in targets])[objects]
        labels = torch.cat([target.objects.labels for target in targets])[objects]

        # Of a cell's boxes, the one that overlaps the object most answers for it, or else the nearest.
        boxes = self._decoded(codes.detach())[images, cells]  # [P, B, 4]
        ious = iou(boxes, true_boxes[:, None])
        responsible = ious.where(ious > 0, -(boxes - true_boxes[:, None]).norm(dim=-1)).argmax(dim=1)
        chosen = (images, cells, responsible)
        rows = torch.arange(len(objects), device=objects.device)
        wanted = torch.zeros_like(confidences)
        weights = torch.empty_like(confidences)
        for image, target in enumerate(targets):
            weights[image] = self.spec.background_weight * ~self._is_ignored(target)[:, None]
        wanted[chosen] = ious[rows, responsible]
        weights[chosen] = 1
        squared_errors = {
            "yolo_box": self.spec.box_weight * (codes[chosen] - self._encoded(true_boxes, cells)).square(),
            "yolo_confidence": weights * (confidences - wanted).square(),
            "yolo_class": (classes[images, cells] - F.one_hot(labels, self.class_count)).square(),
        }
        losses = {name: errors.sum() / len(targets) for name, errors in squared_errors.items()}
        return losses, Positives(Rois(boxes[rows, responsible], images), objects)

    def anatomy(self, maps: FeatureMaps) -> dict[str, Any]:
        output = list(self(maps).shape[1:])
        return {"feature_maps": [output[:2]], "strides": [round(self.side / output[0])], "output": output}

    def output_layers(self) -> list[nn.Module]:
        return [self.output]

    def class_layers(self) -> list[nn.Module]:
        return [self.output]

    def copy_classes(self, source: Head, source_labels: Mapping[int, int]) -> bool:
        def layout(spec: YoloSpec) -> tuple[int, ...]:
            return spec.grid, spec.boxes_per_cell, spec.hidden_width

        if not isinstance(source, YoloHead) or layout(source.spec) != layout(self.spec):
            return False
        first = self._box_values
        rows = {row: row for row in range(first)}
        rows |= {first + label: first + theirs for label, theirs in source_labels.items()}
        copy_outputs(self.output, source.output, rows, groups=self.spec.grid**2)
        return True

    def _split(self, output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For C = S * S cells, the [N, C, B, 4] codes, [N, C, B] confidences and [N, C, K] classes."""
        by_cell = output.flatten(1, 2)
        boxes = by_cell[..., : self._box_values].unflatten(2, (-1, 5))
        return boxes[..., :4], boxes[..., 4], by_cell[..., self._box_values :]

    def _corners(self, device: torch.device) -> Tensor:
        """[C, 2], each cell's column and row."""
        cells = torch.arange(self.spec.grid**2, device=device)
        grid = self.spec.grid
        return torch.stack([cells % grid, cells // grid], dim=1)

    def _decoded(self, codes: Tensor) -> Tensor:
        centres = (codes[..., :2] + self._corners(codes.device)[:, None]) / self.spec.grid
        return self.side * from_centres(centres, codes[..., 2:].square())

    def _encoded(self, boxes: Tensor, cells: Tensor) -> Tensor:
        centres, sides = centres_and_sides(boxes / self.side)
        return torch.cat([centres * self.spec.grid - self._corners(boxes.device)[cells], sides.sqrt()], dim=1)

    def _objects_of_cells(self, target: Target[Tensor]) -> Tensor:
        """[C], the first object whose centre lies in each cell, or -1."""
        grid = self.spec.grid
        centres = centres_and_sides(target.objects.boxes)[0]
        columns, rows = (centres * grid / self.side).long().clamp(0, grid - 1).unbind(dim=1)
        objects = torch.arange(len(centres), device=centres.device)
        empty = objects.new_full((grid**2,), -1)
        return empty.scatter_reduce(0, rows * grid + columns, objects, "amin", include_self=False)

    def _is_ignored(self, target: Target[Tensor]) -> Tensor:
        """[C], true where a cell's middle lies in an ignored region."""
        middles = (self._corners(target.ignored.device) + 0.5) * self.side / self.spec.grid
        regions = target.ignored[:, None]
        return ((middles >= regions[..., :2]) & (middles <= regions[..., 2:])).all(dim=-1).any(dim=0)
