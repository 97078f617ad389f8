"""The two stages together."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from frcnn.config.spec import ModelSpec
from frcnn.config.two_stage_spec import PoolerSpec
from frcnn.inference.backend import Selection
from frcnn.model.anchors import AnchorGenerator
from frcnn.model.backbones.base import Backbone
from frcnn.model.boxes import clip
from frcnn.model.branches import build_branches
from frcnn.model.fixed_shapes import rows_where
from frcnn.model.head import FeatureMaps, Head, Losses, Positives
from frcnn.model.neck import Neck
from frcnn.model.pooler import Pooler, Rois
from frcnn.model.suppression import select_detections
from frcnn.model.two_stage.box_head import BoxHead, BoxOutputs
from frcnn.model.two_stage.edge_head import EdgeHead, Edges
from frcnn.model.two_stage.proposals import Proposals, ProposalSource
from frcnn.model.two_stage.roi_sampler import SampledRois, sample_rois
from frcnn.model.two_stage.rpn import Rpn
from frcnn.structures.instances import Instances

_MEAN_OVER_BOX = PoolerSpec(output_size=1, sampling_ratio=3, context=1)
_POOLED_AT_ONCE = 1 << 22  # values; more would only spill out of a CPU's caches


class Pooled(NamedTuple):
    """What the box head reads of each RoI."""

    grids: Tensor  # [R, size, size, C]
    summaries: Tensor | None
    """Further features, such as the backbone's last map averaged over the box."""


class TwoStageHead(Head):
    box_head_type = BoxHead

    def __init__(self, model: ModelSpec, backbone: Backbone, neck: Neck, class_count: int) -> None:
        super().__init__()
        self.spec = model.two_stage
        self.proposal_source = self.build_proposal_source(model, backbone, neck)
        self.pooler = Pooler(self.spec.pooler, neck.pooled_strides)
        self._backbone_pooler = Pooler(_MEAN_OVER_BOX, backbone.strides[-1:])
        self.values_per_roi = neck.channels * self.spec.pooler.output_size**2
        self.box_head = self.box_head_type(model, neck.channels, backbone.channels[-1], class_count)
        self.reads_pixels = self.spec.edge_head.enabled
        self.edge_head = None
        if self.spec.edge_head.enabled:
            self.edge_head = EdgeHead(self.spec.edge_head, neck.channels, neck.strides[0])
        self.add_branches(build_branches(model, backbone, neck, class_count))

    @staticmethod
    def build_proposal_source(model: ModelSpec, backbone: Backbone, neck: Neck) -> ProposalSource:
        spec = model.two_stage
        return Rpn(spec.rpn, AnchorGenerator(spec.anchors, neck.strides), neck.channels)

    def losses(self, maps: FeatureMaps, generator: torch.Generator) -> Losses:
        proposals, losses = self.proposal_source.proposals_and_losses(maps, generator)
        sampled = sample_rois(proposals, maps.batch.targets, self.spec.roi_sampler, generator)
        return losses | self.roi_losses(maps, sampled, generator)

    def roi_losses(self, maps: FeatureMaps, sampled: SampledRois, generator: torch.Generator) -> Losses:
        """The losses of the second stage."""
        outputs = self.box_outputs(maps, sampled.rois, generator)
        losses = self.box_head.losses(outputs, sampled, maps.batch.targets)
        if not (self.edge_head or self.branches):
            return losses
        with torch.no_grad():
            regressed = self.box_head.regressed_positives(outputs, sampled)
        if self.edge_head:
            losses |= self.edge_head.losses(
                maps, regressed, sampled.true_boxes, sampled.objects >= 0, generator
            )
        positives = Positives(regressed, sampled.objects, sampled.rois[sampled.positives])
        return losses | self.branch_losses(maps, positives, generator)

    def predict_boxes(self, maps: FeatureMaps, selection: Selection) -> list[Instances[Tensor]]:
        nms_iou, voting_iou = self.spec.nms_and_voting(self.spec.nms_iou, self.spec.voting_iou)
        # In box voting, a box counts even if it is not reported itself.
        threshold = selection.threshold if voting_iou == 1 else 0
        return [
            select_detections(boxes, scores, selection, nms_iou, voting_iou)
            for boxes, scores in self._refine(maps, self.proposal_source(maps), threshold)
        ]

    def box_outputs(
        self, maps: FeatureMaps, rois: Rois, generator: torch.Generator | None = None
    ) -> BoxOutputs:
        return self.box_head(*self.pooled(maps, rois), generator)

    def pooled(self, maps: FeatureMaps, rois: Rois) -> Pooled:
        means = self._backbone_pooler(maps.backbone[-1:], rois) if self.spec.box_head.reads_backbone else None
        return Pooled(self.pooler(maps.levels, rois), means)

    def output_layers(self) -> list[nn.Module]:
        of_edges = [self.edge_head.output] if self.edge_head else []
        return [*self.proposal_source.output_layers(), *self.class_layers(), *of_edges]

    def class_layers(self) -> list[nn.Module]:
        return [self.box_head.classifier, self.box_head.regressor]

    def copy_classes(self, source: Head, source_labels: Mapping[int, int]) -> bool:
        return isinstance(source, TwoStageHead) and self.box_head.copy_classes(source.box_head, source_labels)

    def _refine(
        self, maps: FeatureMaps, proposals: Proposals, threshold: float
    ) -> list[tuple[Tensor, Tensor]]:
        """Each image's [R, K, 4] final boxes and their [R, K] scores, where those reach the threshold."""
        rois = Rois.of([proposed.boxes for proposed in proposals])
        counts = [proposed.boxes.shape[0] for proposed in proposals]
        limits = maps.batch.limits[rois.images, None]
        scores_by_pass = []
        for _ in range(self.spec.passes):
            outputs = self._box_outputs_in_parts(maps, rois)
            scores_by_pass.append(self.box_head.scores(outputs))
            boxes = clip(self.box_head.boxes(outputs, rois.boxes), limits)
            boxes = boxes.expand(-1, self.box_head.class_count, -1)
            likeliest = scores_by_pass[-1].argmax(dim=1)[:, None, None].expand(-1, 1, 4)
            rois = Rois(boxes.gather(1, likeliest)[:, 0], rois.images)
        scores = torch.stack(scores_by_pass).mean(dim=0)
        if weight := self.spec.objectness_weight:
            objectness = torch.cat([proposed.scores for proposed in proposals])
            scores = _geometric_mean(scores, objectness, weight)
        if self.edge_head:
            weight = self.spec.edge_head.quality_weight
            # A quality is at most 1, so most RoIs are already known to fall short.
            edges = _edges_of(
                self.edge_head, maps, rois, wanted=(scores ** (1 - weight) >= threshold).any(dim=1)
            )
            boxes = clip(edges.boxes[:, None], limits).expand_as(boxes)
            scores = _geometric_mean(scores, edges.quality, weight)
        return list(zip(boxes.split(counts), scores.split(counts), strict=True))

    def _box_outputs_in_parts(self, maps: FeatureMaps, rois: Rois) -> BoxOutputs:
        parts = [self.box_outputs(maps, part) for part in in_parts(rois, self.values_per_roi)]
        return BoxOutputs(
            torch.cat([part.logits for part in parts]), torch.cat([part.deltas for part in parts])
        )


def in_parts(rois: Rois, values_per_roi: int) -> list[Rois]:
    """A few RoIs at a time, so that memory does not grow with their number."""
    if torch.compiler.is_exporting():
        return [rois]
    count = max((_POOLED_AT_ONCE if rois.boxes.is_cpu else 64 * _POOLED_AT_ONCE) // values_per_roi, 1)
    return [rois[start : start + count] for start in range(0, max(len(rois.boxes), 1), count)]


def _edges_of(head: EdgeHead, maps: FeatureMaps, rois: Rois, wanted: Tensor) -> Edges:
    """The edges of the wanted RoIs. The others keep their boxes, and get no quality."""
    # The first is always taken, since not every operation of ONNX Runtime takes an empty batch.
    rows = rows_where(wanted | (torch.arange(wanted.shape[0], device=wanted.device) == 0))
    logits = torch.cat([head(maps, part) for part in in_parts(rois[rows], head.values_per_roi)])
    boxes, quality = head.edges(logits, rois.boxes[rows])
    no_quality = torch.zeros_like(rois.boxes[:, 0])
    return Edges(rois.boxes.index_put((rows,), boxes), no_quality.index_put((rows,), quality))


def _geometric_mean(scores: Tensor, evidence: Tensor, weight: float) -> Tensor:
    """[R, K] scores joined with [R] others that hold for every class."""
    return scores ** (1 - weight) * evidence[:, None] ** weight
