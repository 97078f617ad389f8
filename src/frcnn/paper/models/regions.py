"""R-CNN and SPPnet. Both fine-tune with a softmax, and then detect with SVMs and ridge regression."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import Tensor, nn

from frcnn.config.spec import ModelSpec
from frcnn.model.backbones.base import Backbone
from frcnn.model.batch import Target
from frcnn.model.boxes import enlarge
from frcnn.model.head import FeatureMaps, Losses
from frcnn.model.layers import init_normal
from frcnn.model.neck import Neck
from frcnn.model.pooler import Pooler, Rois, crop_pixels
from frcnn.model.two_stage.box_head import BoxHead, BoxOutputs
from frcnn.model.two_stage.head import Pooled
from frcnn.model.two_stage.roi_sampler import SampledRois
from frcnn.paper.models.two_stage import PaperHead
from frcnn.paper.specs import RcnnSpec, SppSpec, SvmHeadSpec

_CROP_VALUES_PER_PIXEL = 8  # so that a CPU takes ten crops of 224 pixels at a time


class SvmBoxHead(BoxHead):
    """The SVMs read the last hidden layer, fc7, and box regression reads the pooled grid, pool5.

    No gradient reaches either. Until they have been fitted, the softmax scores the proposals as they are.
    """

    def __init__(self, model: ModelSpec, channels: int, backbone_channels: int, class_count: int) -> None:
        super().__init__(model, channels, backbone_channels, class_count)
        self.svms = nn.Linear(self.classifier.in_features, class_count)
        self.regressor = nn.Linear(channels * model.two_stage.pooler.output_size**2, 4 * (1 + class_count))
        init_normal(self.svms, 0)
        init_normal(self.regressor, 0)

    @property
    def has_svms(self) -> bool:
        return bool(self.svms.bias.any())

    def forward(
        self, pooled: Tensor, summaries: Tensor | None, generator: torch.Generator | None = None
    ) -> BoxOutputs:
        x = self.features(pooled, summaries, generator)
        with torch.no_grad():
            deltas = self.regressor(pooled.flatten(1)).float().unflatten(1, (1 + self.class_count, 4))
        scoring = self.svms if self.has_svms and generator is None else self.classifier
        return BoxOutputs(scoring(x).float(), deltas)

    def losses(self, outputs: BoxOutputs, sampled: SampledRois, targets: Sequence[Target[Tensor]]) -> Losses:
        return {"head_class": super().losses(outputs, sampled, targets)["head_class"]}

    def scores(self, outputs: BoxOutputs) -> Tensor:
        return outputs.logits.sigmoid() if self.has_svms else super().scores(outputs)


class SvmHead(PaperHead):
    box_head_type = SvmBoxHead
    box_head: SvmBoxHead
    spec: SvmHeadSpec

    def class_layers(self) -> list[nn.Module]:
        return [*super().class_layers(), self.box_head.svms]


class RcnnHead(SvmHead):
    spec: RcnnSpec

    def __init__(self, model: ModelSpec, backbone: Backbone, neck: Neck, class_count: int) -> None:
        super().__init__(model, backbone, neck, class_count)
        self.reads_pixels = True
        self.values_per_roi = _CROP_VALUES_PER_PIXEL * self.spec.crop_size**2
        self._strides = backbone.strides[-1], neck.strides[-1]

    def pooled(self, maps: FeatureMaps, rois: Rois) -> Pooled:
        if not len(rois.boxes):  # which not every backbone takes
            return super().pooled(maps, rois)
        batch = maps.batch
        pooler = self.spec.pooler
        side = self.spec.crop_size
        assert batch.pixels is not None
        with_context = Rois(enlarge(rois.boxes, pooler.context), rois.images)
        crops = self.maps_of(crop_pixels(batch.pixels, batch.limits, with_context, side))
        features, level = (
            padded[..., : math.ceil(side / stride), : math.ceil(side / stride)]
            for padded, stride in zip((crops.backbone[-1], crops.levels[-1]), self._strides, strict=True)
        )
        grids = F.adaptive_max_pool2d(level, pooler.output_size).permute(0, 2, 3, 1)  # VGG-16's own pool5
        return Pooled(grids, features.mean(dim=(2, 3)) if self.spec.box_head.reads_backbone else None)


class SppHead(SvmHead):
    """The coarser grids have a layer of their own beside fc6, so that a classifier's fc6 still fits."""

    spec: SppSpec

    def __init__(self, model: ModelSpec, backbone: Backbone, neck: Neck, class_count: int) -> None:
        super().__init__(model, backbone, neck, class_count)
        spec = self.spec
        box_head = self.box_head
        self._coarser = [
            Pooler(replace(spec.pooler, output_size=bins), neck.pooled_strides) for bins in spec.coarser_grids
        ]
        inputs = neck.channels * sum(bins**2 for bins in spec.coarser_grids)
        inputs += backbone.channels[-1] * spec.box_head.reads_backbone
        box_head.summary = nn.Linear(inputs, box_head.classifier.in_features)
        init_normal(box_head.summary, 0.001)

    def pooled_at_one_scale(self, maps: FeatureMaps, rois: Rois) -> Pooled:
        grids, means = super().pooled_at_one_scale(maps, rois)
        parts = [pooler(maps.levels, rois) for pooler in self._coarser] + ([] if means is None else [means])
        return Pooled(grids, torch.cat([part.flatten(1) for part in parts], dim=1))
