"""Where a two-stage head's proposals come from."""

import torch
from torch import Tensor, nn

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


def as_proposals(boxes: Tensor, scores: Tensor | None = None) -> Instances[Tensor]:
    scores = torch.ones_like(boxes[:, 0]) if scores is None else scores
    return Instances(boxes, scores, torch.zeros_like(scores, dtype=torch.long))
