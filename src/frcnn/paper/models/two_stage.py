"""The two-stage head of the paper's experiments. In its image pyramid, an RoI's size chooses its scale."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.config.spec import ModelSpec
from frcnn.inference.backend import Selection
from frcnn.model.backbones.base import Backbone
from frcnn.model.batch import Batch
from frcnn.model.boxes import area
from frcnn.model.head import FeatureMaps, Losses
from frcnn.model.neck import Neck
from frcnn.model.pooler import Rois
from frcnn.model.two_stage.head import Pooled, TwoStageHead
from frcnn.model.two_stage.roi_sampler import SampledRois
from frcnn.paper.models.proposal_sources import build_proposal_source
from frcnn.paper.specs import PaperHeadSpec
from frcnn.structures.instances import Instances
from frcnn.utils.errors import SettingError

_BEST_AREA = 224**2  # that of the images on which the backbone was pretrained


@dataclass(frozen=True)
class _Pyramid(FeatureMaps):
    at_scale: Callable[[float], FeatureMaps]


class PaperHead(TwoStageHead):
    """It takes any source of proposals, and can run the layers below it again, on other pixels."""

    spec: PaperHeadSpec
    build_proposal_source = staticmethod(build_proposal_source)

    def __init__(self, model: ModelSpec, backbone: Backbone, neck: Neck, class_count: int) -> None:
        super().__init__(model, backbone, neck, class_count)
        self._below = backbone, neck  # in a tuple, so that they do not become submodules a second time
        self._scales = self.spec.pooler.image_scales
        self.reads_pixels |= bool(self._scales)
        if self._scales and model.backbone.fixed_size:
            raise SettingError(
                f"{model.backbone.architecture} takes inputs of one size; --set head.pooler.image_scales=[]"
            )

    def roi_losses(self, maps: FeatureMaps, sampled: SampledRois, generator: torch.Generator) -> Losses:
        return super().roi_losses(self.pyramid(maps), sampled, generator)

    def predict(self, maps: FeatureMaps, selection: Selection) -> list[Instances[Tensor]]:
        return super().predict(self.pyramid(maps), selection)

    def pyramid(self, maps: FeatureMaps) -> FeatureMaps:
        """The same maps, with those of each other scale made when an RoI first needs them."""
        return _Pyramid(maps.batch, maps.backbone, maps.levels, cache(partial(self._scaled, maps)))

    def pooled(self, maps: FeatureMaps, rois: Rois) -> Pooled:
        if not (self._scales and len(rois.boxes)):
            return self.pooled_at_one_scale(maps, rois)
        assert isinstance(maps, _Pyramid)
        areas = area(rois.boxes.detach())[:, None] * rois.boxes.new_tensor(self._scales).square()
        nearest = (areas - _BEST_AREA).abs().argmin(dim=1)
        parts = []
        for index in nearest.unique().tolist():
            scale = self._scales[index]
            chosen = rois[nearest == index]
            scaled = Rois(chosen.boxes * scale, chosen.images)
            parts.append(self.pooled_at_one_scale(maps.at_scale(scale), scaled))
        order = nearest.argsort(stable=True).argsort()
        summaries = [part.summaries for part in parts if part.summaries is not None]
        return Pooled(
            torch.cat([part.grids for part in parts])[order],
            torch.cat(summaries)[order] if summaries else None,
        )

    def pooled_at_one_scale(self, maps: FeatureMaps, rois: Rois) -> Pooled:
        return super().pooled(maps, rois)

    def maps_of(self, pixels: Tensor) -> FeatureMaps:
        """Of [N, 3, H, W] pixels."""
        backbone, neck = self._below
        batch = Batch.of_pixels(pixels.permute(0, 2, 3, 1))
        features = backbone(batch.pixels)
        return FeatureMaps(batch, features, neck(features))

    def _scaled(self, maps: FeatureMaps, scale: float) -> FeatureMaps:
        if scale == 1:
            return maps
        assert maps.batch.pixels is not None
        pixels = maps.batch.pixels.permute(0, 3, 1, 2).float()
        size = [max(round(side * scale), 1) for side in pixels.shape[2:]]
        return self.maps_of(F.interpolate(pixels, size, mode="bilinear", antialias=scale < 1))
