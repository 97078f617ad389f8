"""timm's networks, cut off after the last layer that is read."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from timm.models import create_model, is_model_in_modules
from torch import Tensor, nn

from frcnn.core.errors import SettingError
from frcnn.core.spec import BackboneSpec


class Backbone(nn.Module):
    """Maps normalised pixels to a list of feature maps, finest first."""

    body: Any
    """timm's network, under timm's parameter names."""
    channels: list[int]
    strides: list[int]
    stages: list[nn.Module]

    def train_last(self, count: int) -> None:
        """Let only the last `count` stages learn. Any more than there are lets the stem learn too."""
        self.requires_grad_(count > len(self.stages))
        for stage in self.stages[::-1][:count]:
            stage.requires_grad_(True)
        for module in self.modules():
            if isinstance(module, FoldedConv):
                module.norm.requires_grad_(False)


class FoldedConv(nn.Module):
    """A convolution with the frozen batch norm after it folded in, which saves a pass over its output.

    The two stay apart in the weights, so the convolution learns at the scale at which it was pretrained.
    """

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.conv, self.norm = conv, norm

    def forward(self, x: Tensor) -> Tensor:
        conv, norm = self.conv, self.norm
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        weight, bias = conv.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale
        return F.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)


class ResNetBackbone(Backbone):
    def __init__(self, body: Any, layers: tuple[int, ...]) -> None:
        super().__init__()
        self.body, self.indices = body, list(layers)
        self.channels = [body.feature_info[layer]["num_chs"] for layer in layers]
        self.strides = [body.feature_info[layer]["reduction"] for layer in layers]
        self.stages = [body.layer1, body.layer2, body.layer3, body.layer4][: layers[-1]]
        body.prune_intermediate_layers(self.indices)
        for parent in list(body.modules()):
            for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
                if isinstance(conv, nn.Conv2d) and type(norm) is nn.BatchNorm2d:
                    parent.add_module(conv_name, FoldedConv(conv, norm))
                    parent.add_module(norm_name, nn.Identity())

    def forward(self, x: Tensor) -> list[Tensor]:
        return self.body.forward_intermediates(x, self.indices, stop_early=True, intermediates_only=True)


class TransformerBackbone(Backbone):
    """Gives one map: the chosen blocks' outputs side by side, each normalised."""

    def __init__(self, body: Any, layers: tuple[int, ...]) -> None:
        super().__init__()
        self.body, self.indices = body, [layer - 1 for layer in layers]
        self.channels = [body.embed_dim * len(layers)]
        self.strides = [body.patch_embed.patch_size[0]]
        body.prune_intermediate_layers(self.indices, prune_norm=True)
        self.stages = list(body.blocks)

    def forward(self, x: Tensor) -> list[Tensor]:
        blocks = self.body.forward_intermediates(x, self.indices, output_fmt="NLC", intermediates_only=True)
        tokens = torch.cat([F.layer_norm(block, block.shape[-1:]) for block in blocks], dim=-1)
        grid = [side // self.strides[0] for side in x.shape[2:]]
        return [tokens.unflatten(1, grid).permute(0, 3, 1, 2)]  # [N, H*W, C] -> [N, C, H, W]


def build_backbone(spec: BackboneSpec) -> Backbone:
    """The network that a specification names, with random weights."""
    name, layers = spec.architecture, tuple(sorted(set(spec.layers)))
    try:
        if is_model_in_modules(name, ["vision_transformer"]):
            return TransformerBackbone(create_model(name, dynamic_img_size=True), layers)
        if is_model_in_modules(name, ["resnet"]):
            return ResNetBackbone(create_model(name, zero_init_last=False), layers)
    except (AssertionError, IndexError) as error:
        raise SettingError(f"backbone.layers: {name} has no layer {layers[-1]}") from error
    raise SettingError(f"backbone.architecture: {name!r} is no ResNet or vision transformer in timm")
