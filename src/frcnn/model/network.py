"""A backbone, a neck and a head."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from frcnn.config.head_spec import DenseSpec
from frcnn.config.settings import from_paper
from frcnn.config.spec import ModelSpec
from frcnn.config.two_stage_spec import TwoStageSpec
from frcnn.inference.backend import Selection
from frcnn.model.backbones import build_backbone, with_pixel_statistics
from frcnn.model.batch import Batch
from frcnn.model.dense.head import DenseHead
from frcnn.model.head import FeatureMaps, Head, Losses, ParameterGroups, trainable_parameters
from frcnn.model.neck import build_neck
from frcnn.model.two_stage.head import TwoStageHead
from frcnn.structures.boxes import Size
from frcnn.structures.calibration import Calibration
from frcnn.structures.instances import Instances
from frcnn.structures.provenance import Provenance

HEADS: dict[type, type[Head]] = {TwoStageSpec: TwoStageHead, DenseSpec: DenseHead}
"""The head that each kind of specification stands for."""


class Network(nn.Module):
    def __init__(self, spec: ModelSpec, classes: Sequence[str]) -> None:
        super().__init__()
        spec = replace(spec, backbone=with_pixel_statistics(spec.backbone))
        self.spec = spec
        self.classes = tuple(classes)
        self.provenance = Provenance()
        self.calibration = Calibration()
        self.best_thresholds: Mapping[str, float | None] = {}
        self.backbone = build_backbone(spec.backbone)
        self.backbone.pad_to_multiples_of(spec.input.pad_size_divisor)
        if spec.input.square:
            self.backbone.pad_to_square(spec.input.size_for(Size(1, 1)).width)
        self.neck = build_neck(spec.neck, self.backbone.channels, self.backbone.strides)
        head_type = HEADS.get(type(spec.head)) or from_paper("models:HEADS")[type(spec.head)]
        self.head: Head = head_type(spec, self.backbone, self.neck, len(classes))
        self.to(memory_format=torch.channels_last)
        self.eval()  # for good: batch norms stay frozen, and dropout goes by whether there is a generator

    def features(self, batch: Batch) -> Sequence[Tensor]:
        """The backbone's maps, which a cached batch brings with it."""
        return self.backbone(batch.pixels) if batch.features is None else batch.features

    def feature_maps(self, batch: Batch) -> FeatureMaps:
        features = self.features(batch)
        return FeatureMaps(batch, features, self.neck(features))

    def losses(self, batch: Batch, generator: torch.Generator) -> Losses:
        return self.head.losses(self.feature_maps(batch), generator)

    @torch.no_grad()
    def predict(self, batch: Batch, selection: Selection) -> list[Instances[Tensor]]:
        """Each image's detections, best first. Detecting and timing go through this."""
        return self.predict_from(self.feature_maps(batch), selection)

    def predict_from(self, maps: FeatureMaps, selection: Selection) -> list[Instances[Tensor]]:
        """The head's detections. The thresholds and the scores are calibrated ones."""
        results = self.head.predict(maps, self.raw_selection(selection))
        return [dataclasses.replace(found, scores=self.calibration(found.scores)) for found in results]

    def raw_selection(self, selection: Selection) -> Selection:
        """The same selection, by the head's own scores."""
        return selection.converted(self._raw_threshold)

    def _raw_threshold(self, threshold: Any) -> Any:
        """It is a number, or a tensor while the network is exported."""
        if isinstance(threshold, Tensor):
            return self.calibration.inverse()(threshold)
        return float(self.calibration.inverse()(np.array(threshold, float)))

    def set_trainable_stages(self, trained_stages: int) -> None:
        """Let the neck, the head and the backbone's last stages learn. Batch norms never do."""
        self.requires_grad_(True)
        self.backbone.train_last(trained_stages)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.requires_grad_(False)

    def parameter_groups(self) -> ParameterGroups:
        neck = ParameterGroups.of_new_layers(self.neck)
        head = self.head.parameter_groups()
        return ParameterGroups(
            trainable_parameters(self.backbone), neck.hidden + head.hidden, neck.other + head.other
        )
