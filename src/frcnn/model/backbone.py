"""Classification networks, cut off after the last layer that is read."""

from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F
from timm.models import create_model, is_model_in_modules
from timm.models.resnet import Bottleneck
from torch import Tensor, nn
from torchvision.models import mobilenet_v3_large

from frcnn.core.errors import SettingError
from frcnn.core.spec import BackboneSpec
from frcnn.model.layers import fold_norms


class Backbone(nn.Module):
    """Maps normalised pixels to a list of feature maps, finest first."""

    body: Any
    """The network, under the parameter names of whoever published it."""
    channels: list[int]
    strides: list[int]
    stages: list[nn.Module]

    def train_last(self, count: int) -> None:
        """Let only the last `count` stages learn. Any more than there are lets the stem learn too."""
        self.requires_grad_(count > len(self.stages))
        for stage in self.stages[::-1][:count]:
            stage.requires_grad_(True)


class ResNetBackbone(Backbone):
    def __init__(self, body: Any, layers: tuple[int, ...]) -> None:
        super().__init__()
        self.body, self.indices = body, list(layers)
        self.channels = [body.feature_info[layer]["num_chs"] for layer in layers]
        self.strides = [body.feature_info[layer]["reduction"] for layer in layers]
        self.stages = [body.layer1, body.layer2, body.layer3, body.layer4][: layers[-1]]
        body.prune_intermediate_layers(self.indices)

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


class ChainBackbone(Backbone):
    """Stages that simply follow one another."""

    def __init__(self, stages: list[nn.Module], layers: tuple[int, ...]) -> None:
        super().__init__()
        self.layers, self.stages = layers, stages[: layers[-1]]
        self.body = nn.Sequential(*self.stages)
        self.channels, self.strides = [], []
        for layer in layers:
            windows = _windows(nn.Sequential(*stages[: layer - 1], stages[layer - 1]))
            self.channels.append([own.out_channels for own in windows if isinstance(own, nn.Conv2d)][-1])
            self.strides.append(_reach(windows)[1])

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = []
        for layer, stage in enumerate(self.body, 1):
            x = stage(x)
            if layer in self.layers:
                maps.append(x)
        return maps

    def receptive_field(self, then: nn.Module) -> int:
        """The side of the input that one output of `then` sees through the convolutions and poolings."""
        return _reach(_windows(self) + _windows(then))[0]


def _windows(network: nn.Module) -> list[nn.Conv2d | nn.MaxPool2d]:
    return [module for module in network.modules() if isinstance(module, nn.Conv2d | nn.MaxPool2d)]


def _reach(windows: list[nn.Conv2d | nn.MaxPool2d]) -> tuple[int, int]:
    """The receptive field and the stride of a chain of layers."""
    field = stride = 1
    for window in windows:
        side, step = (own if isinstance(own, int) else own[0] for own in (window.kernel_size, window.stride))
        field, stride = field + (side - 1) * stride, stride * step
    return field, stride


class WithinChannelNorm(nn.Module):
    """ZF's local response normalisation. PyTorch's own works across channels, and is not the same."""

    def forward(self, x: Tensor) -> Tensor:
        return x * (1 + 5e-5 * F.avg_pool2d(x.square(), 3, 1, 1)) ** -0.75


def _rectified(name: str, inputs: int, outputs: int, side: int = 3, stride: int = 1) -> dict[str, nn.Module]:
    conv = nn.Conv2d(inputs, outputs, side, stride, side // 2)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    return {f"conv{name}": conv, f"relu{name}": nn.ReLU(inplace=True)}


def _vgg16(width: float) -> list[nn.Module]:
    stages: list[nn.Module] = []
    inputs = 3
    for block, (count, channels) in enumerate([(2, 64), (2, 128), (3, 256), (3, 512), (3, 512)], 1):
        layers: dict[str, nn.Module] = {"pool": nn.MaxPool2d(2, ceil_mode=True)} if stages else {}
        for number in range(1, count + 1):
            layers |= _rectified(f"{block}_{number}", inputs, inputs := max(round(width * channels), 1))
        stages.append(nn.Sequential(OrderedDict(layers)))
    return stages


def _zf(width: float) -> list[nn.Module]:
    stages: list[nn.Module] = []
    inputs = 3
    for number, (channels, side) in enumerate([(96, 7), (256, 5), (384, 3), (384, 3), (256, 3)], 1):
        stride = 2 if number <= 2 else 1
        layers = _rectified(str(number), inputs, inputs := max(round(width * channels), 1), side, stride)
        if number <= 2:
            layers |= {"norm": WithinChannelNorm(), "pool": nn.MaxPool2d(3, 2, 1, ceil_mode=True)}
        stages.append(nn.Sequential(OrderedDict(layers)))
    return stages


def build_resnet(spec: BackboneSpec) -> Any:
    if not is_model_in_modules(spec.architecture, ["resnet"]):
        raise SettingError(f"head.kind: residual needs a ResNet, and {spec.architecture} is none")
    body = create_model(spec.architecture, zero_init_last=False)
    for block in body.modules():
        if spec.strides_early and isinstance(block, Bottleneck):
            block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride
    fold_norms(body, spec.norm_epsilon)
    return body


def build_backbone(spec: BackboneSpec) -> Backbone:
    """The network that a specification names, with random weights."""
    name, layers = spec.architecture, tuple(sorted(set(spec.layers)))
    try:
        if name in ("vgg16", "zf"):
            return ChainBackbone((_vgg16 if name == "vgg16" else _zf)(spec.width), layers)
        if name == "mobilenet_v3_large":
            fold_norms(features := mobilenet_v3_large().features, spec.norm_epsilon)
            return ChainBackbone(list(features), layers)
        if is_model_in_modules(name, ["vision_transformer"]):
            return TransformerBackbone(create_model(name, dynamic_img_size=True), layers)
        if is_model_in_modules(name, ["resnet"]):
            return ResNetBackbone(build_resnet(spec), layers)
    except (AssertionError, IndexError) as error:
        raise SettingError(f"backbone.layers: {name} has no layer {layers[-1]}") from error
    raise SettingError(
        f"backbone.architecture: {name!r} is no ResNet or vision transformer in timm, "
        "nor vgg16, zf or mobilenet_v3_large"
    )
