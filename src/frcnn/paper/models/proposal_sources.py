"""Other sources of proposals than the plain RPN: Fast R-CNN's, and those of the paper's ablations."""

from copy import deepcopy
from dataclasses import replace

import torch

from frcnn.config.spec import ModelSpec
from frcnn.config.two_stage_spec import RpnSpec
from frcnn.model.anchors import AnchorGenerator
from frcnn.model.backbones.base import Backbone
from frcnn.model.boxes import area, clip
from frcnn.model.head import FeatureMaps
from frcnn.model.neck import Neck
from frcnn.model.two_stage.proposals import Proposals, ProposalSource, as_proposals
from frcnn.model.two_stage.rpn import Rpn
from frcnn.model.two_stage.rpn_losses import RpnOutputs
from frcnn.paper.models.multibox import MultiBox
from frcnn.paper.specs import AblationSpec, paper_head


def build_proposal_source(model: ModelSpec, backbone: Backbone, neck: Neck) -> ProposalSource:
    spec = paper_head(model)
    if spec.proposals.is_external:
        return GivenProposals(spec.rpn)
    if spec.proposals.method == "multibox":
        return MultiBox(spec, neck)
    anchors = AnchorGenerator(spec.anchors, neck.strides)
    if spec.proposals.method == "windows":
        return SlidingWindows(anchors)
    if spec.ablation != AblationSpec():
        return AblatedRpn(spec.rpn, spec.ablation, anchors, backbone, neck)
    return Rpn(spec.rpn, anchors, neck.channels)


class GivenProposals(ProposalSource):
    """Proposals that come with the batch, from Selective Search or a file, as in Fast R-CNN."""

    def __init__(self, spec: RpnSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, maps: FeatureMaps) -> Proposals:
        return [as_proposals(boxes[: self.spec.post_nms_top_k]) for boxes in maps.batch.proposals]

    def training_proposals(self, maps: FeatureMaps) -> Proposals:
        return [as_proposals(boxes[: self.spec.post_nms_top_k_train]) for boxes in maps.batch.proposals]


class SlidingWindows(ProposalSource):
    """Proposes every anchor, which makes the one-stage detector of the paper's Table X."""

    def __init__(self, anchors: AnchorGenerator) -> None:
        super().__init__()
        self.anchors = anchors

    def forward(self, maps: FeatureMaps) -> Proposals:
        anchors = torch.cat(self.anchors(maps.levels))
        clipped = [clip(anchors, limits) for limits in maps.batch.limits]
        return [as_proposals(windows[area(windows) > 0]) for windows in clipped]


class AblatedRpn(Rpn):
    """An RPN of Table II: without its scores, without its deltas, or on layers that it does not share."""

    def __init__(
        self, spec: RpnSpec, ablation: AblationSpec, anchors: AnchorGenerator, backbone: Backbone, neck: Neck
    ) -> None:
        super().__init__(spec, anchors, neck.channels)
        self.ablation = ablation
        self.backbone = deepcopy(backbone) if ablation.unshared == "backbone" else None
        self.neck = None if ablation.unshared == "nothing" else deepcopy(neck)

    def outputs(self, maps: FeatureMaps) -> RpnOutputs:
        if self.neck is None:
            return super().outputs(maps)
        features = maps.backbone if self.backbone is None else self.backbone(maps.batch.pixels)
        return super().outputs(FeatureMaps(maps.batch, features, self.neck(features)))

    def forward(self, maps: FeatureMaps) -> Proposals:
        outputs = self.outputs(maps)
        limits = maps.batch.limits
        counts = self.spec.pre_nms_top_k, self.spec.post_nms_top_k
        if not self.ablation.use_deltas:
            outputs = replace(outputs, deltas=torch.zeros_like(outputs.deltas))
        if self.ablation.use_scores:
            return self.select(outputs, limits, *counts)
        ranks = torch.randn(outputs.logits.shape[1], generator=torch.Generator().manual_seed(0))
        outputs = replace(outputs, logits=ranks.to(outputs.logits).expand_as(outputs.logits))
        return [as_proposals(drawn.boxes) for drawn in self.select(outputs, limits, *counts, nms_iou=1)]
