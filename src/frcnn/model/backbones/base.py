"""What every backbone has."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.config.spec import BackboneSpec
from frcnn.utils.errors import SettingError


class Backbone(nn.Module):
    """Turns pixels into a list of feature maps, finest first."""

    body: Any
    """The classification network, under the parameter names of whoever published it."""
    channels: list[int]
    strides: list[int]
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        self.register_buffer("pixel_mean", torch.tensor(spec.pixel_mean), persistent=False)
        self.register_buffer("pixel_std", torch.tensor(spec.pixel_std), persistent=False)
        self.pad_size_divisor = spec.fixed_size or 1

    def pad_to_multiples_of(self, divisor: int) -> None:
        self.pad_size_divisor = math.lcm(self.pad_size_divisor, divisor)

    def pad_to_square(self, side: int) -> None:
        self.pad_size_divisor *= math.ceil(side / self.pad_size_divisor)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """The maps of [N, H, W, 3] RGB pixels from 0 to 255."""
        x = (pixels - self.pixel_mean) / self.pixel_std
        if (divisor := self.pad_size_divisor) > 1:
            below, right = ((side + divisor - 1) // divisor * divisor - side for side in x.shape[1:3])
            x = F.pad(x, (0, 0, 0, right, 0, below))
        return self.feature_maps(x.permute(0, 3, 1, 2))

    def feature_maps(self, x: Tensor) -> list[Tensor]:
        """The maps of a normalised [N, 3, H, W] input."""
        raise NotImplementedError

    def stage_parameters(self) -> list[list[nn.Parameter]]:
        """The parameters of each stage or block, in order. The stem is not a stage."""
        raise NotImplementedError

    def train_last(self, count: int) -> None:
        """Let only the last `count` stages learn. A count above their number lets the stem learn too."""
        stages = self.stage_parameters() if count else []
        self.requires_grad_(count > len(stages))
        for stage in stages[::-1][:count]:
            for parameter in stage:
                parameter.requires_grad_(True)


def check_layers(spec: BackboneSpec, count: int) -> None:
    if spec.layers[-1] > count:
        raise SettingError(
            f"backbone.layers: {spec.architecture} has no layer {spec.layers[-1]}, only {count}; "
            "--backbone NAME chooses layers and a neck that fit"
        )


def side_by_side(blocks: Sequence[Tensor]) -> Tensor:
    """The [N, H, W, C] outputs of a transformer's blocks, each normalised, as one map with channels first."""
    return torch.cat([F.layer_norm(block, block.shape[-1:]) for block in blocks], dim=-1).permute(0, 3, 1, 2)
