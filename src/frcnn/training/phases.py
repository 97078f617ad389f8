"""The phases of a run. The default detector has only one, in which everything learns together."""

from dataclasses import dataclass

import torch

from frcnn.model.batch import Batch
from frcnn.model.head import FeatureMaps, Losses
from frcnn.model.network import Network


@dataclass
class Phase:
    """A run's phases have equal parts of its time, and each has a learning rate schedule of its own."""

    name: str = "joint"

    def begin(self, network: Network, trained_stages: int) -> None:
        """Choose the parts that learn."""
        network.set_trainable_stages(trained_stages)

    def updates(self, batch: Batch) -> list[Batch]:
        """The parts of a batch, each of which makes one update of the weights."""
        return [batch]

    def losses(self, network: Network, maps: FeatureMaps, generator: torch.Generator) -> Losses:
        return network.head.losses(maps, generator)
