"""SSD: default boxes on six maps, and hard negative mining."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.config.spec import ModelSpec
from frcnn.config.two_stage_spec import BoxLossSpec, MatcherSpec
from frcnn.model.anchors import anchor_grid, by_anchor
from frcnn.model.backbones.base import Backbone
from frcnn.model.batch import Target
from frcnn.model.boxes import decode, from_centres, iou
from frcnn.model.head import FeatureMaps, Head, Losses, Positives
from frcnn.model.layers import copy_outputs
from frcnn.model.losses import box_regression_losses
from frcnn.model.matcher import BACKGROUND, index_in_batch, match
from frcnn.model.neck import Neck
from frcnn.model.pooler import Rois
from frcnn.model.two_stage.box_head import DELTA_WEIGHTS, with_background
from frcnn.paper.models.single_shot import SingleShotHead
from frcnn.paper.specs import SsdSpec
from frcnn.structures.boxes import Size

_FIRST_NORM = 20  # of each cell of the first map, whose own values are far larger than those of the others
_SMOOTH_L1 = BoxLossSpec("smooth_l1")


class SsdOutputs(NamedTuple):
    default_boxes: Tensor  # [A, 4]
    deltas: Tensor  # [N, A, 4]
    logits: Tensor  # [N, A, 1 + K + spares], with background first


class SsdHead(SingleShotHead):
    """It reads two maps, which in VGG-16 are conv4_3 and conv5_3, and makes the others of the second."""

    def __init__(self, model: ModelSpec, backbone: Backbone, neck: Neck, class_count: int) -> None:
        super().__init__(model, backbone, neck, class_count)
        assert isinstance(model.head, SsdSpec)
        self.spec = model.head
        self.nms_iou = model.head.nms_iou
        self._has_neck = model.neck.kind != "none"
        given = [neck.channels] * 2 if self._has_neck else backbone.channels[-2:]
        self._strides = neck.strides[:2] if self._has_neck else backbone.strides[-2:]
        wide = self.spec.channels
        self.norms = nn.Parameter(torch.full((given[0],), float(_FIRST_NORM)))
        self.fc6 = nn.Conv2d(given[-1], wide, 3, padding=6, dilation=6)
        self.fc7 = nn.Conv2d(wide, wide, 1)
        self.extras = nn.ModuleList(
            [
                _Extra(wide, wide // 2, halves=True),
                _Extra(wide // 2, wide // 4, halves=True),
                _Extra(wide // 4, wide // 4, halves=False),
                _Extra(wide // 4, wide // 4, halves=False),
            ]
        )
        self._shapes = default_shapes(self.spec)
        self._logit_count = 1 + class_count + self.spec.unused_logits
        by_map = list(zip([given[0], wide, wide // 2, *[wide // 4] * 3], map(len, self._shapes), strict=True))
        self.classifiers = _output_layers(by_map, self._logit_count)
        self.regressors = _output_layers(by_map, 4)
        for part in (self.fc6, self.fc7, self.extras, self.classifiers, self.regressors):
            for layer in part.modules():
                if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                    nn.init.xavier_uniform_(layer.weight)
                    nn.init.zeros_(layer.bias)

    @torch.no_grad()
    def start_from_classifier(self, weights: Mapping[str, Tensor]) -> None:
        """Take every fourth unit of VGG-16's fc6 and fc7, and 3 by 3 of fc6's 7 by 7 cells, if they fit."""
        fc6 = weights.get("fc6.weight")
        if fc6 is None or fc6.numel() * 9 != self.fc6.weight.numel() * 4 * 49:
            return
        units = 4 * self.spec.channels
        self.fc6.weight.copy_(fc6.reshape(units, -1, 7, 7)[::4, :, ::3, ::3])
        self.fc7.weight.copy_(weights["fc7.weight"].reshape(units, units, 1, 1)[::4, ::4])
        for layer, name in ((self.fc6, "fc6.bias"), (self.fc7, "fc7.bias")):
            assert layer.bias is not None
            layer.bias.copy_(weights[name][::4])

    def own_maps(self, maps: FeatureMaps) -> list[Tensor]:
        given = maps.levels[:2] if self._has_neck else maps.backbone[-2:]
        first = given[0] if len(given) == 2 else F.interpolate(given[0], scale_factor=2)
        x = self.fc7(self.fc6(F.max_pool2d(given[-1], 3, 1, 1)).relu_()).relu_()
        own = [F.normalize(first) * self.norms[:, None, None], x]
        for extra in self.extras:
            own.append(extra(own[-1]))
        return own

    def steps(self, own_maps: Sequence[Tensor]) -> list[float]:
        """The pixels between default boxes. The last two maps are not padded, so theirs are spread evenly."""
        second = self._strides[-1]
        first = self._strides[0] if len(self._strides) == 2 else second / 2
        return [first, second, 2 * second, 4 * second, *(self.side / x.shape[2] for x in own_maps[4:])]

    def forward(self, maps: FeatureMaps) -> SsdOutputs:
        own = self.own_maps(maps)
        grids = []
        for x, step, shapes in zip(own, self.steps(own), self._shapes, strict=True):
            sides = torch.tensor(shapes, device=x.device) * (self.side / step)  # in cells
            about_origin = from_centres(torch.zeros_like(sides), sides)
            grids.append(step * anchor_grid(about_origin, x.shape[2], x.shape[3], Size(1, 1)))
        return SsdOutputs(
            torch.cat(grids),
            _by_box(self.regressors, own, 4),
            _by_box(self.classifiers, own, self._logit_count),
        )

    def scored_boxes(self, maps: FeatureMaps) -> tuple[Tensor, Tensor]:
        default_boxes, deltas, logits = self(maps)
        scores = logits.softmax(dim=-1)[..., 1 : 1 + self.class_count]
        lowest = scores.topk(min(self.spec.pre_nms_top_k, len(default_boxes)), dim=1).values[:, -1:]
        return decode(deltas, default_boxes, DELTA_WEIGHTS), scores.where(scores >= lowest, -1)

    def box_losses(self, maps: FeatureMaps, generator: torch.Generator) -> tuple[Losses, Positives]:
        default_boxes, deltas, logits = self(maps)
        targets = maps.batch.targets
        matches = [match_default_boxes(default_boxes, target, self.spec.positive_iou) for target in targets]
        matched = torch.stack(index_in_batch(matches, targets))  # [N, A]
        images, positives = (matched >= 0).nonzero().unbind(dim=1)
        objects = matched[images, positives]
        references = default_boxes[positives]
        true_boxes = torch.cat([target.objects.boxes for target in targets])[objects]
        classes = torch.zeros_like(matched)
        classes[images, positives] = torch.cat([target.objects.labels for target in targets])[objects] + 1

        logits = torch.stack([self._verified(*image) for image in zip(logits, classes, targets, strict=True)])
        entropies = F.cross_entropy(logits.flatten(0, 1), classes.flatten(), reduction="none")
        entropies = entropies.view_as(classes)
        negatives = hard_negatives(entropies.detach(), matched, self.spec.negatives_per_positive)
        counted = (matched >= 0) | negatives
        deltas = deltas[images, positives]
        count = max(len(objects), 1)
        errors = box_regression_losses(deltas, references, true_boxes, _SMOOTH_L1, DELTA_WEIGHTS)
        boxes = decode(deltas.detach(), references, DELTA_WEIGHTS)
        losses = {"ssd_class": (entropies * counted).sum() / count, "ssd_box": errors.sum() / count}
        return losses, Positives(Rois(boxes, images), objects)

    def _verified(self, logits: Tensor, classes: Tensor, target: Target[Tensor]) -> Tensor:
        """What has no label may be of a class that nobody looked for, which then leaves the softmax."""
        if target.unverified is None:
            return logits
        unverified = F.pad(target.unverified, (1, self.spec.unused_logits))
        return logits.masked_fill(unverified & (classes == 0)[:, None], -torch.inf)

    def anatomy(self, maps: FeatureMaps) -> dict[str, Any]:
        own = self.own_maps(maps)
        return {
            "feature_maps": [list(x.shape[2:]) for x in own],
            "strides": [round(step) for step in self.steps(own)],
            "anchors": len(self(maps).default_boxes),
        }

    def output_layers(self) -> list[nn.Module]:
        return [self.classifiers, self.regressors]

    def class_layers(self) -> list[nn.Module]:
        return [self.classifiers]

    def copy_classes(self, source: Head, source_labels: Mapping[int, int]) -> bool:
        def shapes(head: SsdHead) -> list[torch.Size]:
            return [weight.shape for weight in head.regressors.parameters()]

        if not isinstance(source, SsdHead) or shapes(source) != shapes(self):
            return False
        for ours, theirs, boxes in zip(self.classifiers, source.classifiers, self._shapes, strict=True):
            copy_outputs(ours, theirs, with_background(source_labels), groups=len(boxes))
        return True


def default_shapes(spec: SsdSpec) -> list[list[tuple[float, float]]]:
    """The widths and heights of the default boxes in a cell of each map, as fractions of the input's side."""
    shapes = []
    for (scale, following), ratios in zip(pairwise(spec.scales), spec.ratios, strict=True):
        between = math.sqrt(scale * following)
        sides = [(scale, scale), (between, between)]
        for stretch in map(math.sqrt, ratios):
            sides += [(scale * stretch, scale / stretch), (scale / stretch, scale * stretch)]
        shapes.append([(min(width, 1), min(height, 1)) for width, height in sides])
    return shapes


def match_default_boxes(default_boxes: Tensor, target: Target[Tensor], positive_iou: float) -> Tensor:
    """Like `match`, but each object takes its best box, even from an object that the box overlaps more."""
    matches = match(default_boxes, target, MatcherSpec(positive_iou, positive_iou))
    best = iou(target.objects.boxes[:, None], default_boxes).argmax(dim=1)
    objects = torch.arange(len(best), device=best.device)
    return matches.scatter_reduce(0, best, objects, "amax", include_self=False)


def hard_negatives(losses: Tensor, matches: Tensor, per_positive: float) -> Tensor:
    """An [N, A] mask of each image's background boxes of the highest loss."""
    is_background = matches == BACKGROUND
    ranks = losses.where(is_background, -torch.inf).argsort(dim=1, descending=True).argsort(dim=1)
    return is_background & (ranks < per_positive * (matches >= 0).sum(dim=1, keepdim=True))


class _Extra(nn.Module):
    """Makes the next map, which is half as large or else two cells smaller."""

    def __init__(self, inputs: int, outputs: int, *, halves: bool) -> None:
        super().__init__()
        self.reduce = nn.Conv2d(inputs, outputs // 2, 1)
        self.window = nn.Conv2d(outputs // 2, outputs, 3, stride=2 if halves else 1, padding=int(halves))
        self._min_side = 1 if halves else 3

    def forward(self, x: Tensor) -> Tensor:
        missing = max(self._min_side - x.shape[2], 0)  # only with inputs of under about 260 pixels
        return self.window(F.pad(self.reduce(x).relu_(), (missing // 2, missing - missing // 2) * 2)).relu_()


def _output_layers(channels_and_boxes: Sequence[tuple[int, int]], values: int) -> nn.ModuleList:
    return nn.ModuleList(
        nn.Conv2d(channels, boxes * values, 3, padding=1) for channels, boxes in channels_and_boxes
    )


def _by_box(layers: nn.ModuleList, own_maps: Sequence[Tensor], values: int) -> Tensor:
    """[N, B*V, H, W] for each map -> [N, A, V]"""
    outputs = [by_anchor(layer(x), values) for layer, x in zip(layers, own_maps, strict=True)]
    return torch.cat(outputs, dim=1).float()
