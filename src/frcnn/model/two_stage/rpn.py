"""The region proposal network."""

import torch
from torch import Tensor, nn

from frcnn.config.two_stage_spec import QualityFocalLoss, RpnSpec
from frcnn.model.anchors import AnchorGenerator, by_anchor
from frcnn.model.boxes import clip, decode
from frcnn.model.fixed_shapes import emptied, is_fixed, note_overflow
from frcnn.model.head import FeatureMaps, Losses
from frcnn.model.layers import Conv3x3, init_normal
from frcnn.model.losses import PRIOR_LOGIT
from frcnn.model.suppression import nms_in_each_image, room_for
from frcnn.model.two_stage.proposals import Proposals, ProposalSource, as_proposals
from frcnn.model.two_stage.rpn_losses import RpnOutputs, rpn_losses
from frcnn.structures.instances import Instances


class Rpn(ProposalSource):
    def __init__(self, spec: RpnSpec, anchors: AnchorGenerator, channels: int) -> None:
        super().__init__()
        self.spec = spec
        self.anchors = anchors
        width = spec.width or channels
        window = Conv3x3(channels, width)
        self.convolutions = nn.ModuleList(
            [window, *(Conv3x3(width, width) for _ in range(1, spec.convolutions))]
        )
        self._logit_count = 2 if spec.softmax_objectness else 1  # the object's logit, then background's
        self.objectness = nn.Conv2d(width, anchors.per_cell * self._logit_count, 1)
        self.regressor = nn.Conv2d(width, anchors.per_cell * 4, 1)
        init_normal(self.objectness, 0.01)
        init_normal(self.regressor, 0.01)
        if isinstance(spec.objectness_loss, QualityFocalLoss):
            assert self.objectness.bias is not None
            nn.init.constant_(self.objectness.bias[:: self._logit_count], PRIOR_LOGIT)
        else:
            init_normal(window, 0.01)

    def forward(self, maps: FeatureMaps) -> Proposals:
        spec = self.spec
        outputs = self.outputs(maps)
        if not spec.grows_in_crowds:
            return self.select(outputs, maps.batch.limits, spec.pre_nms_top_k, spec.post_nms_top_k)
        are_likely = outputs.logits.sigmoid() > spec.crowd_score
        pre_nms_top_k = room_for(are_likely, spec.pre_nms_top_k)
        if is_fixed():  # one more than there is room for tells whether a likely one is left out
            selected = self.select(outputs, maps.batch.limits, pre_nms_top_k, spec.post_nms_top_k + 1)
            scores = torch.stack([proposals.scores for proposals in selected])
            note_overflow(scores[:, spec.post_nms_top_k :] > spec.crowd_score)
            return [proposals[: spec.post_nms_top_k] for proposals in selected]
        post_nms_top_k = room_for(are_likely, spec.post_nms_top_k)
        selected = self.select(outputs, maps.batch.limits, pre_nms_top_k, post_nms_top_k)
        return list(map(self._best_or_likely, selected))

    def _best_or_likely(self, proposals: Instances[Tensor]) -> Instances[Tensor]:
        ranks = torch.arange(proposals.scores.shape[0], device=proposals.scores.device)
        is_kept = (ranks < self.spec.post_nms_top_k) | (proposals.scores > self.spec.crowd_score)
        return proposals[is_kept.nonzero()[:, 0]]

    def training_proposals(self, maps: FeatureMaps) -> Proposals:
        with torch.no_grad():
            return self.select_for_training(self.outputs(maps), maps.batch.limits)

    def proposals_and_losses(self, maps: FeatureMaps, generator: torch.Generator) -> tuple[Proposals, Losses]:
        outputs = self.outputs(maps)
        with torch.no_grad():  # no gradient flows back through the proposals' corners
            proposals = self.select_for_training(outputs, maps.batch.limits)
        return proposals, rpn_losses(outputs, maps.batch, self.spec, generator)

    def output_layers(self) -> list[nn.Module]:
        return [self.objectness, self.regressor]

    def outputs(self, maps: FeatureMaps) -> RpnOutputs:
        logits = []
        deltas = []
        for x in maps.levels:
            for conv in self.convolutions:
                x = conv(x).relu_()
            logits.append(by_anchor(self.objectness(x), self._logit_count))
            deltas.append(by_anchor(self.regressor(x), 4))
        pairs = torch.cat(logits, dim=1).float()
        grids = self.anchors(maps.levels)
        return RpnOutputs(
            anchors=torch.cat(grids),
            logits=pairs[..., 0] - pairs[..., 1] if self.spec.softmax_objectness else pairs[..., 0],
            deltas=torch.cat(deltas, dim=1).float(),
            level_sizes=[grid.shape[0] for grid in grids],
            anchors_per_cell=self.anchors.per_cell,
        )

    def select_for_training(self, outputs: RpnOutputs, limits: Tensor) -> Proposals:
        pre_nms_top_k = self.spec.pre_nms_top_k_train or self.spec.pre_nms_top_k
        return self.select(outputs, limits, pre_nms_top_k, self.spec.post_nms_top_k_train)

    def select(
        self,
        outputs: RpnOutputs,
        limits: Tensor,
        pre_nms_top_k: int,
        post_nms_top_k: int,
        nms_iou: float | None = None,
    ) -> Proposals:
        """Each image's best boxes after NMS. Their corners carry the gradient of the deltas."""
        spec = self.spec
        all_logits = outputs.logits.detach()
        chosen, levels = _top_k_of_each_level(all_logits, outputs.level_sizes, pre_nms_top_k)
        logits = all_logits.gather(1, chosen)
        decoded = decode(
            outputs.deltas.gather(1, chosen[..., None].expand(-1, -1, 4)), outputs.anchors[chosen]
        )
        boxes = clip(decoded, limits[:, None])
        large_enough = (boxes[..., 2:] - boxes[..., :2] >= spec.min_size).all(dim=-1)  # and not NaN
        kept = nms_in_each_image(
            boxes.detach(),
            logits,
            usable=large_enough & (logits.sigmoid() >= spec.min_score),
            groups=levels if spec.nms_by_level else None,
            threshold=spec.nms_iou if nms_iou is None else nms_iou,
            limit=post_nms_top_k,
        )
        return [
            as_proposals(emptied(boxes[image][rows], rows >= 0), logits[image][rows].sigmoid() * (rows >= 0))
            for image, rows in enumerate(kept)
        ]


def _top_k_of_each_level(logits: Tensor, level_sizes: list[int], count: int) -> tuple[Tensor, Tensor]:
    """The [N, R] indices of each level's best anchors, and the [R] level that each comes from."""
    start = 0
    best = []
    levels = []
    for level, length in enumerate(level_sizes):
        best.append(start + logits.narrow(1, start, length).topk(torch.sym_min(count, length)).indices)
        levels.append(torch.full_like(best[-1][0], level))
        start += length
    return torch.cat(best, dim=1), torch.cat(levels)
