"""How torchvision lays an SSD out."""

from functools import partial

import torch
from torch import Tensor, nn

from frcnn.config.spec import ModelSpec
from frcnn.model.network import Network
from frcnn.paper.models.ssd import SsdHead
from frcnn.paper.presets import TORCHVISION_SSD
from frcnn.weights.importing.layouts import Layout, PixelFormat

_CLASSIFIERS = "head.classification_head.module_list"
_REGRESSORS = "head.regression_head.module_list"
_FIRST_MAP_BOXES = 4
_VGG16 = [
    *(f"features.{index}" for index in (0, 2, 5, 7, 10, 12, 14, 17, 19, 21)),
    *(f"extra.0.{index}" for index in (1, 3, 5)),
]


class TorchvisionSsd(Layout):
    mark = "backbone.scale_weight"
    first_label = 1
    pixel_scale = 255
    usual_pixels = PixelFormat((0.48235, 0.45882, 0.40784), (1 / 255,) * 3, "RGB")
    spare_logits = "head.unused_logits"

    @property
    def class_count(self) -> int:
        return max(len(self.tensors.get(f"{_CLASSIFIERS}.0.weight", ())) // _FIRST_MAP_BOXES - 1, 1)

    def candidates(self) -> dict[str, ModelSpec]:
        return TORCHVISION_SSD

    @torch.no_grad()
    def fill(self, network: Network, rows: list[int]) -> None:
        head = network.head
        assert isinstance(head, SsdHead)
        convolutions = (layer for layer in network.backbone.modules() if isinstance(layer, nn.Conv2d))
        for convolution, name in zip(convolutions, _VGG16, strict=False):
            self._copy(convolution, f"backbone.{name}")
        with self._noting_faults(self.mark):
            head.norms.copy_(self._read(self.mark).view_as(head.norms))
        self._copy(head.fc6, "backbone.extra.0.7.1")
        self._copy(head.fc7, "backbone.extra.0.7.3")
        for number, extra in enumerate(head.extras, 1):
            for layer, index in zip(extra.children(), (0, 2), strict=True):
                self._copy(layer, f"backbone.extra.{number}.{index}")
        for level, (classifier, regressor) in enumerate(zip(head.classifiers, head.regressors, strict=True)):
            self._copy(classifier, f"{_CLASSIFIERS}.{level}", partial(_reordered, rows))
            self._copy(regressor, f"{_REGRESSORS}.{level}")


def _reordered(rows: list[int], outputs: Tensor) -> Tensor:
    """Each default box has a logit for every class."""
    return outputs.unflatten(0, (-1, len(rows)))[:, rows].flatten(0, 1)
