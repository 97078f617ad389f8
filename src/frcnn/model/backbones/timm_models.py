"""Backbones from timm. A network either has stages at several strides, or blocks that all keep one."""

import difflib
from typing import Any

import timm
import torch
from timm.models import PretrainedCfg, get_pretrained_cfg, is_model, is_model_in_modules
from timm.models.resnet import Bottleneck
from torch import Tensor, nn

from frcnn.config.spec import BackboneSpec
from frcnn.model.backbones.base import Backbone, check_layers, side_by_side
from frcnn.model.layers import fold_norms
from frcnn.model.ops.overrides import quickest_attention, quickest_depthwise, quickest_gradients
from frcnn.utils.errors import SettingError

FIRST_STAGE_STRIDE = 4
"""Maps that are finer than this belong to the stem, so that stage 1 is a ResNet's `layer1` everywhere."""
_PROBE_SIDE = 64
_ANY_SIZE_OPTIONS: list[dict[str, Any]] = [{"dynamic_img_size": True}, {"strict_img_size": False}]


class StagedBackbone(Backbone):
    """A convolutional network or a hierarchical transformer, through timm's `features_only`."""

    def __init__(self, spec: BackboneSpec, map_strides: dict[int, int]) -> None:
        super().__init__(spec)
        indices = list(map_strides)
        strides = list(map_strides.values())
        self._stem_maps = sum(stride < FIRST_STAGE_STRIDE for stride in strides)
        self._read = [self._stem_maps + layer - 1 for layer in spec.layers]
        check_layers(spec, len(strides) - self._stem_maps)
        self.body = create(spec.architecture, features_only=True, out_indices=indices[: self._read[-1] + 1])
        if is_resnet(spec.architecture):
            adapt_resnet(self.body, spec)
        elif is_model_in_modules(spec.architecture, ["mobilenetv3"]):
            fold_norms(self.body)
        self.channels = [self.body.feature_info.channels()[place] for place in self._read]
        self.strides = [strides[place] for place in self._read]
        self._channels_last = getattr(self.body, "output_fmt", "NCHW") == "NHWC"

    def feature_maps(self, x: Tensor) -> list[Tensor]:
        with quickest_gradients(x), quickest_depthwise(x):
            maps = self.body(x)
        return [
            maps[index].permute(0, 3, 1, 2) if self._channels_last else maps[index] for index in self._read
        ]

    def stage_parameters(self) -> list[list[nn.Parameter]]:
        # Every family nests its layers differently, so autograd is asked which of them each map depends on.
        parameters = list(self.requires_grad_(True).parameters())
        side = self.pad_size_divisor * -(-_PROBE_SIDE // self.pad_size_divisor)
        stages = []
        seen = set[int]()
        probe = self.pixel_mean.new_zeros(1, 3, side, side)
        with torch.enable_grad(), quickest_depthwise(probe):
            for feature_map in self.body(probe):
                gradients = torch.autograd.grad(
                    feature_map.sum(), parameters, retain_graph=True, allow_unused=True
                )
                reached = {index for index, gradient in enumerate(gradients) if gradient is not None}
                stages.append([parameters[index] for index in sorted(reached - seen)])
                seen |= reached
        return stages[self._stem_maps :]


class IsotropicBackbone(Backbone):
    """A plain vision transformer or the like. Its one map holds the chosen blocks' outputs side by side."""

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__(spec)
        self.body = create(spec.architecture)
        check_layers(spec, len(self.body.feature_info))
        self._read = [layer - 1 for layer in spec.layers]
        self.channels = [sum(self.body.feature_info[index]["num_chs"] for index in self._read)]
        self.strides = [self.body.feature_info[0]["reduction"]]
        self._blocks = [entry["module"] for entry in self.body.feature_info[: spec.layers[-1]]]
        self.body.prune_intermediate_layers(self._read, prune_norm=True)
        self.pad_to_multiples_of(self.strides[0])

    def feature_maps(self, x: Tensor) -> list[Tensor]:
        with quickest_attention(x), quickest_depthwise(x):
            blocks = self.body.forward_intermediates(x, indices=self._read, intermediates_only=True)
        return [side_by_side([block.permute(0, 2, 3, 1) for block in blocks])]

    def stage_parameters(self) -> list[list[nn.Parameter]]:
        return [list(self.body.get_submodule(block).parameters()) for block in self._blocks]


def timm_backbone(spec: BackboneSpec) -> Backbone:
    if is_model_in_modules(spec.architecture, ["vision_transformer"]):  # which spares asking for its strides
        return IsotropicBackbone(spec)
    strides = map_strides(spec.architecture)
    return IsotropicBackbone(spec) if len(set(strides.values())) == 1 else StagedBackbone(spec, strides)


def config_of_weights(spec: BackboneSpec) -> PretrainedCfg:
    """One architecture may have several sets of weights, each with pixel statistics of its own."""
    config = timm_config(spec.architecture)
    published = spec.weights.removeprefix("timm/")
    if spec.pixel_mean is None and published in timm.list_pretrained(f"{spec.architecture}.*"):
        return timm_config(published)
    return config


def timm_config(name: str) -> PretrainedCfg:
    """What timm records of a network's weights. The name may have a tag, as in `resnet50.a1_in1k`."""
    if not is_model(name):
        close = difflib.get_close_matches(name.partition(".")[0], timm.list_models(), 3)
        hint = f"did you mean {' or '.join(close)}?" if close else "timm.list_models() gives their names"
        raise SettingError(f"timm has no backbone called {name!r}; {hint}")
    try:
        return get_pretrained_cfg(name) or PretrainedCfg()
    except RuntimeError:
        known = ", ".join(timm.list_pretrained(f"{name.partition('.')[0]}.*")) or "none"
        raise SettingError(f"timm has no weights called {name!r}; this network's are {known}") from None


def create(architecture: str, **options: Any) -> Any:
    """A timm network with random weights, which takes any input size if its family has an option for that."""
    if is_resnet(architecture):
        return timm.create_model(architecture, zero_init_last=False, **options)
    for any_size in _ANY_SIZE_OPTIONS:
        try:
            return timm.create_model(architecture, **options, **any_size)
        except TypeError:  # which is the only way in which timm says that a family lacks an option
            continue
    return timm.create_model(architecture, **options)


def map_strides(architecture: str) -> dict[int, int]:
    """The stride of every stage or block whose output timm can give, by timm's index for it."""
    with torch.device("meta"):
        entries = create(architecture, features_only=True).feature_info.info
    return {index: entry["reduction"] for index, entry in enumerate(entries) if entry["module"]}


def is_resnet(architecture: str) -> bool:
    return is_model_in_modules(architecture, ["resnet"])


def adapt_resnet(resnet: nn.Module, spec: BackboneSpec) -> None:
    for block in resnet.modules():
        if spec.stride_in_1x1 and isinstance(block, Bottleneck):
            block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride
    fold_norms(resnet, spec.norm_epsilon)


def resnet_top(spec: BackboneSpec) -> tuple[nn.Module, int]:
    """A ResNet's last stage, and the channels that it gives."""
    if not is_resnet(spec.architecture):
        raise SettingError(f"head.box_head.kind: residual needs a ResNet, and {spec.architecture} is none")
    resnet = create(spec.architecture)
    adapt_resnet(resnet, spec)
    return resnet.layer4, resnet.num_features
