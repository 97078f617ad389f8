"""Backbones whose stages simply follow one another: VGG-16, ZF, and torchvision's MobileNet."""

from collections import OrderedDict

import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.config.spec import BackboneSpec
from frcnn.model.backbones.base import Backbone, check_layers
from frcnn.model.layers import fold_norms

Window = nn.Conv2d | nn.MaxPool2d


class ChainBackbone(Backbone):
    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__(spec)
        stages = CHAINS[spec.architecture](spec)
        check_layers(spec, len(stages))
        self.body = nn.Sequential(*stages[: spec.layers[-1]])
        self._read = spec.layers
        self.channels = []
        self.strides = []
        for layer in spec.layers:
            windows = _windows(self.body[:layer])
            convolutions = [window for window in windows if isinstance(window, nn.Conv2d)]
            self.channels.append(convolutions[-1].out_channels)
            self.strides.append(_reach(windows)[1])

    def feature_maps(self, x: Tensor) -> list[Tensor]:
        maps = []
        for layer, stage in enumerate(self.body, 1):
            x = stage(x)
            if layer in self._read:
                maps.append(x)
        return maps

    def stage_parameters(self) -> list[list[nn.Parameter]]:
        return [list(stage.parameters()) for stage in self.body]

    def receptive_field(self, convolutions: int) -> int:
        """The side of the input that one cell sees, after so many further 3 by 3 convolutions."""
        field, stride = _reach(_windows(self))
        return field + 2 * convolutions * stride


def _windows(network: nn.Module) -> list[Window]:
    return [module for module in network.modules() if isinstance(module, Window)]


def _reach(windows: list[Window]) -> tuple[int, int]:
    """The receptive field and the stride of a chain of layers."""
    field = 1
    stride = 1
    for window in windows:
        field += (_along_one_axis(window.kernel_size) - 1) * stride
        stride *= _along_one_axis(window.stride)
    return field, stride


def _along_one_axis(value: int | tuple[int, ...]) -> int:
    return value if isinstance(value, int) else value[0]


class WithinChannelNorm(nn.Module):
    """ZF's local response normalisation. PyTorch's own works across channels, and is not the same."""

    def forward(self, x: Tensor) -> Tensor:
        return x * (1 + 5e-5 * F.avg_pool2d(x.square(), 3, 1, 1)) ** -0.75


def _conv_relu(name: str, inputs: int, outputs: int, side: int = 3, stride: int = 1) -> dict[str, nn.Module]:
    conv = nn.Conv2d(inputs, outputs, side, stride, side // 2)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    return {f"conv{name}": conv, f"relu{name}": nn.ReLU(inplace=True)}


def _vgg16(spec: BackboneSpec) -> list[nn.Module]:
    stages: list[nn.Module] = []
    inputs = 3
    for block, (count, channels) in enumerate([(2, 64), (2, 128), (3, 256), (3, 512), (3, 512)], 1):
        layers: dict[str, nn.Module] = {"pool": nn.MaxPool2d(2, ceil_mode=True)} if stages else {}
        outputs = max(round(spec.width * channels), 1)
        for number in range(1, count + 1):
            layers |= _conv_relu(f"{block}_{number}", inputs, outputs)
            inputs = outputs
        stages.append(nn.Sequential(OrderedDict(layers)))
    return stages


def _zf(spec: BackboneSpec) -> list[nn.Module]:
    stages: list[nn.Module] = []
    inputs = 3
    for number, (channels, side) in enumerate([(96, 7), (256, 5), (384, 3), (384, 3), (256, 3)], 1):
        outputs = max(round(spec.width * channels), 1)
        layers = _conv_relu(str(number), inputs, outputs, side, stride=2 if number <= 2 else 1)
        if number <= 2:
            layers |= {"norm": WithinChannelNorm(), "pool": nn.MaxPool2d(3, 2, 1, ceil_mode=True)}
        stages.append(nn.Sequential(OrderedDict(layers)))
        inputs = outputs
    return stages


def _mobilenet(spec: BackboneSpec) -> list[nn.Module]:
    from torchvision.models import mobilenet_v3_large

    features = mobilenet_v3_large().features
    fold_norms(features, spec.norm_epsilon)
    return list(features)


CHAINS = {"vgg16": _vgg16, "zf": _zf, "mobilenet_v3_large": _mobilenet}
