"""What every kind of head has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor, nn

from frcnn.inference.backend import Selection
from frcnn.model.batch import Batch
from frcnn.structures.instances import Instances

if TYPE_CHECKING:
    from frcnn.model.two_stage.mask_head import MaskHead

Losses = dict[str, Tensor]


@dataclass(frozen=True)
class FeatureMaps:
    """A batch, with what the backbone and the neck have made of it."""

    batch: Batch
    backbone: Sequence[Tensor]
    levels: Sequence[Tensor]


@dataclass(frozen=True, eq=False)
class MaskedInstances(Instances[Tensor]):
    """One image's detections, of which the first M have masks."""

    mask_levels: Tensor
    """[M, S, S] grids over their boxes, which are positive inside the objects."""
    snaps_to_pixels: bool


class ParameterGroups(NamedTuple):
    """The parameters that learn, in the groups that the optimiser treats differently."""

    backbone: list[nn.Parameter]
    hidden: list[nn.Parameter]
    """The weight matrices and kernels of the new hidden layers."""
    other: list[nn.Parameter]
    """The new output layers, biases and norms."""

    @classmethod
    def of_new_layers(cls, part: nn.Module, output_layers: Sequence[nn.Module] = ()) -> Self:
        in_outputs = {parameter for layer in output_layers for parameter in layer.parameters()}
        groups = cls([], [], [])
        for parameter in learning(part):
            is_hidden = parameter.ndim > 1 and parameter not in in_outputs
            (groups.hidden if is_hidden else groups.other).append(parameter)
        return groups


def learning(part: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in part.parameters() if parameter.requires_grad]


class Head(nn.Module):
    """Turns feature maps into losses or into detections."""

    reads_pixels = False
    """Whether a batch must bring its pixels even where it has the backbone's features."""
    mask_head: "MaskHead | None"

    def losses(self, maps: FeatureMaps, generator: torch.Generator) -> Losses:
        """The losses against the batch's targets, by name. Training minimises their sum."""
        raise NotImplementedError

    def predict(self, maps: FeatureMaps, selection: Selection) -> list[Instances[Tensor]]:
        """Each image's detections, best first."""
        raise NotImplementedError

    def parameter_groups(self) -> ParameterGroups:
        raise NotImplementedError

    def start_from_classifier(self, weights: Mapping[str, Tensor]) -> None:
        """Take over what fits of the top layers of the classifier that the backbone comes from."""

    def class_layers(self) -> list[nn.Module]:
        """The layers whose outputs depend on the list of classes."""
        raise NotImplementedError

    def copy_classes(self, source: "Head", source_labels: Mapping[int, int]) -> bool:
        """Take over another head's outputs for the labels that the two share, and say whether they fit."""
        raise NotImplementedError
