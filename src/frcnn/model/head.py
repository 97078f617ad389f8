"""What every kind of head has, and every RoI branch on one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from frcnn.inference.backend import UNLIMITED, Selection
from frcnn.model.batch import Batch
from frcnn.model.pooler import Rois
from frcnn.structures.instances import Instances

Losses = dict[str, Tensor]


@dataclass(frozen=True)
class FeatureMaps:
    """A batch, with what the backbone and the neck have made of it."""

    batch: Batch
    backbone: Sequence[Tensor]
    levels: Sequence[Tensor]


class Positives(NamedTuple):
    """The boxes that a head has matched to objects in training, from which its branches learn."""

    regressed: Rois
    """The boxes that the head gave."""
    objects: Tensor
    """[P] indices of their objects, which are numbered through the whole batch."""
    proposals: Rois | None = None
    """What a two-stage head regressed them from."""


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
        for parameter in trainable_parameters(part):
            is_hidden = parameter.ndim > 1 and parameter not in in_outputs
            (groups.hidden if is_hidden else groups.other).append(parameter)
        return groups


def trainable_parameters(part: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in part.parameters() if parameter.requires_grad]


class RoiBranch(nn.Module):
    """Looks into each of a head's boxes for one more field of `Instances`, such as its mask."""

    reads_pixels = False
    suppresses = False
    """Whether it drops detections. It then applies the selection's cap, in place of the head."""

    def losses(self, maps: FeatureMaps, positives: Positives, generator: torch.Generator) -> Losses:
        raise NotImplementedError

    def predict(
        self, maps: FeatureMaps, found: list[Instances[Tensor]], selection: Selection
    ) -> list[Instances[Tensor]]:
        """Each image's detections, with this branch's field."""
        raise NotImplementedError

    def output_layers(self) -> list[nn.Module]:
        raise NotImplementedError

    def class_layers(self) -> list[nn.Module]:
        """The layers whose outputs depend on the list of classes."""
        return []

    def copy_classes(self, source: "RoiBranch", source_labels: Mapping[int, int]) -> None:
        """Take over another branch's outputs for the labels that the two share, if they fit."""


class Head(nn.Module):
    """Turns feature maps into losses or detections. A subclass finds the boxes, and branches add to them."""

    reads_pixels = False
    """Whether a batch must bring its pixels even where it has the backbone's features."""

    def add_branches(self, branches: Mapping[str, RoiBranch]) -> None:
        for name, branch in branches.items():
            self.add_module(name, branch)
            self.reads_pixels |= branch.reads_pixels

    @property
    def branches(self) -> dict[str, RoiBranch]:
        return {name: child for name, child in self.named_children() if isinstance(child, RoiBranch)}

    def losses(self, maps: FeatureMaps, generator: torch.Generator) -> Losses:
        """Its own and its branches' losses against the targets, by name. Training minimises their sum."""
        raise NotImplementedError

    def branch_losses(self, maps: FeatureMaps, positives: Positives, generator: torch.Generator) -> Losses:
        losses: Losses = {}
        for branch in self.branches.values():
            losses |= branch.losses(maps, positives, generator)
        return losses

    def predict(self, maps: FeatureMaps, selection: Selection) -> list[Instances[Tensor]]:
        """Each image's detections, best first."""
        return self.with_branches(maps, self.predict_boxes(maps, self.for_boxes(selection)), selection)

    def for_boxes(self, selection: Selection) -> Selection:
        """What `predict_boxes` must give, for the branches to end up with this selection."""
        is_thinned = any(branch.suppresses for branch in self.branches.values())
        return replace(selection, max_detections=UNLIMITED) if is_thinned else selection

    def with_branches(
        self, maps: FeatureMaps, found: list[Instances[Tensor]], selection: Selection
    ) -> list[Instances[Tensor]]:
        for branch in self.branches.values():
            found = branch.predict(maps, found, selection)
        return found

    def predict_boxes(self, maps: FeatureMaps, selection: Selection) -> list[Instances[Tensor]]:
        """The detections without the branches' fields."""
        raise NotImplementedError

    def parameter_groups(self) -> ParameterGroups:
        of_branches = [layer for branch in self.branches.values() for layer in branch.output_layers()]
        return ParameterGroups.of_new_layers(self, self.output_layers() + of_branches)

    def start_from_classifier(self, weights: Mapping[str, Tensor]) -> None:
        """Take over what fits of the top layers of the classifier that the backbone comes from."""

    def output_layers(self) -> list[nn.Module]:
        """The head's own. Like the two methods below, it leaves the branches to answer for themselves."""
        raise NotImplementedError

    def class_layers(self) -> list[nn.Module]:
        """The layers whose outputs depend on the list of classes."""
        raise NotImplementedError

    def copy_classes(self, source: "Head", source_labels: Mapping[int, int]) -> bool:
        """Take over another head's outputs for the labels that the two share, and say whether they fit."""
        raise NotImplementedError
