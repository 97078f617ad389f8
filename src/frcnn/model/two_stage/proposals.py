"""Where a two-stage head's proposals come from."""

import torch
from torch import Tensor, nn

from frcnn.config.two_stage_spec import RpnSpec
from frcnn.model.head import FeatureMaps, Losses
from frcnn.structures.instances import Instances

Proposals = list[Instances[Tensor]]
"""Each image's class-agnostic boxes, best first."""


class ProposalSource(nn.Module):
    def forward(self, maps: FeatureMaps) -> Proposals:
        """The proposals to detect among."""
        raise NotImplementedError

    def training_proposals(self, maps: FeatureMaps) -> Proposals:
        """The proposals for the box head to learn from."""
        return self(maps)

    def proposals_and_losses(self, maps: FeatureMaps, generator: torch.Generator) -> tuple[Proposals, Losses]:
        """The training proposals, and the losses from which the source itself learns."""
        return self.training_proposals(maps), {}

    def output_layers(self) -> list[nn.Module]:
        return []


class GivenProposals(ProposalSource):
    """Proposals that come with the batch, from Selective Search or a file, as in Fast R-CNN."""

    def __init__(self, spec: RpnSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, maps: FeatureMaps) -> Proposals:
        return [as_proposals(boxes[: self.spec.post_nms_top_k]) for boxes in maps.batch.proposals]

    def training_proposals(self, maps: FeatureMaps) -> Proposals:
        return [as_proposals(boxes[: self.spec.post_nms_top_k_train]) for boxes in maps.batch.proposals]


def as_proposals(boxes: Tensor, scores: Tensor | None = None) -> Instances[Tensor]:
    scores = torch.ones_like(boxes[:, 0]) if scores is None else scores
    return Instances(boxes, scores, torch.zeros_like(scores, dtype=torch.long))
