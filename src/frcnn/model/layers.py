"""Small layers that several parts share."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from frcnn.model.winograd import convolve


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
    learns at the scale at which it was pretrained.
    """

    def __init__(self, conv: nn.Conv2d, norm: FoldedNorm) -> None:
        super().__init__(**geometry(conv), bias=False, device="meta")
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


def geometry(conv: nn.Conv2d) -> dict[str, Any]:
    """The arguments that make a convolution like this one."""
    names = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups")
    return {name: getattr(conv, name) for name in names}


def fold_norms(network: nn.Module, epsilon: float | None = None) -> None:
    """Fold every batch norm into the convolution before it. The layers must run in the order they are in."""
    from timm.layers.norm_act import BatchNormAct2d

    for parent in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if (
                type(conv) is nn.Conv2d
                and conv.bias is None
                and type(norm) in (nn.BatchNorm2d, BatchNormAct2d)
            ):
                assert isinstance(norm, nn.BatchNorm2d)
                folded = FoldedNorm(norm, epsilon)
                parent.add_module(conv_name, FoldedConv(conv, folded))
                parent.add_module(norm_name, folded)


class ChannelNorm(nn.LayerNorm):
    """Normalises each cell by itself, so that neither the batch nor its padding changes the result."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def dropout(x: Tensor, rate: float, generator: torch.Generator | None) -> Tensor:
    """Dropout of [N, C, ...] by channel, which happens only in training, when there is a generator."""
    if generator is None or not rate:
        return x
    kept = torch.rand(*x.shape[:2], *[1] * (x.ndim - 2), generator=generator) >= rate
    return x * (kept.to(x) / (1 - rate))


def init_normal(layer: nn.Conv2d | nn.Linear, std: float, bias: float = 0) -> None:
    assert layer.bias is not None
    nn.init.normal_(layer.weight, std=std)
    nn.init.constant_(layer.bias, bias)
