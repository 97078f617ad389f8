"""Small layers that several parts share."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from frcnn.model.winograd import convolve


class Conv3x3(nn.Conv2d):
    """A convolution that keeps a map's size."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(self, x, self.weight, self.bias)


class FoldedConv(nn.Module):
    """A convolution with the frozen batch norm after it folded in, which saves a pass over its output.

    The two stay apart in the weights, so the convolution learns at the scale at which it was pretrained.
    """

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.conv, self.norm = conv, norm

    def folded(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias of the one convolution that does the work of both."""
        norm = self.norm
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        return self.conv.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale

    def forward(self, x: Tensor) -> Tensor:
        return convolve(self.conv, x, *self.folded())


def fold_norms(network: nn.Module, epsilon: float) -> None:
    """Make a `FoldedConv` of every convolution that a batch norm follows."""
    for parent in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and type(norm) is nn.BatchNorm2d:
                norm.eps = epsilon
                parent.add_module(conv_name, FoldedConv(conv, norm))
                parent.add_module(norm_name, nn.Identity())


class ChannelNorm(nn.LayerNorm):
    """Normalises each cell by itself, so that neither the batch nor its padding changes the result."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def drop(x: Tensor, rate: float, generator: torch.Generator | None) -> Tensor:
    """Dropout of [N, ..., C] by channel, which happens only in training, when there is a generator."""
    if generator is None or not rate:
        return x
    kept = torch.rand(len(x), *[1] * (x.ndim - 2), x.shape[-1], generator=generator) >= rate
    return x * (kept.to(x) / (1 - rate))
