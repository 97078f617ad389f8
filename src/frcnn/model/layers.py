"""Small layers that several parts share, and the rewriting of a network's layers for speed."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from frcnn.model.ops.winograd import FixedWinograd, convolve, suits


class Conv3x3(nn.Conv2d):
    """A convolution that keeps a map's size."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(self, x, self.weight, self.bias)


class FoldedNorm(nn.BatchNorm2d):
    """A frozen batch norm that only holds its weights, since the `FoldedConv` before it does its work."""

    def __init__(self, norm: nn.BatchNorm2d, epsilon: float | None) -> None:
        super().__init__(norm.num_features, norm.eps if epsilon is None else epsilon)
        self.load_state_dict(norm.state_dict())
        self.act: nn.Module = getattr(norm, "act", nn.Identity())
        """The activation, which some of timm's norms include."""

    def forward(self, x: Tensor) -> Tensor:
        return self.act(x)


class FoldedConv(nn.Conv2d):
    """A convolution with the frozen batch norm after it folded in, which saves a pass over its output.

    Both keep their weights and their places. So they load as they were published, and the convolution
    learns at the scale at which it was pretrained. A float32 step of `fast` takes 0.87 of the time.
    """

    def __init__(self, conv: nn.Conv2d, norm: FoldedNorm) -> None:
        super().__init__(**_geometry(conv), bias=False, device="meta")
        self.weight = conv.weight
        self._norm = (norm,)  # in a tuple, so that it does not become a submodule a second time

    def folded(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias of the one convolution that does the work of both."""
        (norm,) = self._norm
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        return self.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale

    def forward(self, x: Tensor) -> Tensor:
        return convolve(self, x, *self.folded())


class ChannelNorm(nn.LayerNorm):
    """Normalises each cell by itself, so that neither the batch nor its padding changes the result."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def conv_relu_stack(channels: int, depth: int) -> nn.Sequential:
    stack = nn.Sequential()
    for _ in range(depth):
        stack.extend([Conv3x3(channels, channels), nn.ReLU(inplace=True)])
    return stack


def dropout(x: Tensor, rate: float, generator: torch.Generator | None) -> Tensor:
    """Dropout of [N, C, ...] by channel, which happens only in training, when there is a generator."""
    if generator is None or not rate:
        return x
    kept = torch.rand(*x.shape[:2], *[1] * (x.ndim - 2), generator=generator, device=generator.device) >= rate
    return x * (kept.to(x) / (1 - rate))


def init_normal(layer: nn.Conv2d | nn.Linear, std: float, bias: float = 0) -> None:
    assert layer.bias is not None
    nn.init.normal_(layer.weight, std=std)
    nn.init.constant_(layer.bias, bias)


@torch.no_grad()
def copy_outputs(
    layer: nn.Module, source: nn.Module, rows: Mapping[int, int], groups: int = 1, width: int = 1
) -> None:
    """Copy outputs between two layers that give [groups, rows, width]. `rows` maps each to its source."""
    for ours, theirs in zip(layer.parameters(), source.parameters(), strict=True):
        copied = theirs.unflatten(0, (groups, -1, width))[:, list(rows.values())]
        ours.unflatten(0, (groups, -1, width))[:, list(rows)] = copied


def _geometry(conv: nn.Conv2d) -> dict[str, Any]:
    """The arguments that make a convolution like this one."""
    names = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups")
    return {name: getattr(conv, name) for name in names}


def fold_norms(network: nn.Module, epsilon: float | None = None) -> None:
    """Fold every batch norm into the convolution before it. The layers must run in the order they are in."""
    for parent in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            is_plain_norm = type(norm).__name__ in ("BatchNorm2d", "BatchNormAct2d")  # the second is timm's
            if type(conv) is nn.Conv2d and conv.bias is None and is_plain_norm:
                assert isinstance(norm, nn.BatchNorm2d)
                folded = FoldedNorm(norm, epsilon)
                parent.add_module(conv_name, FoldedConv(conv, folded))
                parent.add_module(norm_name, folded)


def bake_norms(network: nn.Module) -> None:
    """Fold each norm into its convolution once, and not at every pass. The network can then learn no more."""

    def baked(module: nn.Module) -> nn.Module:
        if isinstance(module, FoldedConv):
            conv = nn.Conv2d(**_geometry(module), device="meta")
            weight, bias = module.folded()
            conv.weight = nn.Parameter(weight.detach(), requires_grad=False)
            conv.bias = nn.Parameter(bias.detach(), requires_grad=False)
            return conv
        return module.act if isinstance(module, FoldedNorm) else module

    _replace(network, baked)


def use_winograd(network: nn.Module) -> None:
    def substitute(module: nn.Module) -> nn.Module:
        # A subclass, such as one that standardises its weights, may compute something else.
        is_plain = type(module) is nn.Conv2d or isinstance(module, Conv3x3)
        if is_plain and isinstance(module, nn.Conv2d) and module.bias is not None and suits(module):
            return FixedWinograd(module)
        return module

    _replace(network, substitute)


def _replace(network: nn.Module, substitute: Callable[[nn.Module], nn.Module]) -> None:
    for parent in list(network.modules()):
        for name, child in list(parent.named_children()):
            parent.add_module(name, substitute(child))
