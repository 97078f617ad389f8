"""Winograd's F(4x4, 3x3) convolution (Lavin and Gray, 2016), which needs a quarter of the multiplications."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_KERNEL: list[list[float]] = [
    [1 / 4, 0, 0],
    [-1 / 6, -1 / 6, -1 / 6],
    [-1 / 6, 1 / 6, -1 / 6],
    [1 / 24, 1 / 12, 1 / 6],
    [1 / 24, -1 / 12, 1 / 6],
    [0, 0, 1],
]
_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
_LEAST_CHANNELS = 128  # with fewer, the transforms cost what the products save
_LEAST_CELLS = 100  # of a map; in a smaller one, too much of the tiles hangs over its edge
_TILES_AT_ONCE = 128  # enough for fast products, and few enough to stay in the processor's cache


def _on_both_axes(matrix: list[list[int]] | list[list[float]]) -> Tensor:
    return torch.kron(*[torch.tensor(matrix, dtype=torch.float64)] * 2)


class WinogradConv(nn.Module):
    """Stands in for a 3 by 3 convolution on a CPU, in float32 and without gradients."""

    @staticmethod
    def suits(conv: nn.Conv2d) -> bool:
        plain = (conv.kernel_size, conv.stride, conv.padding, conv.dilation) == (
            (3, 3),
            (1, 1),
            (1, 1),
            (1, 1),
        )
        return plain and conv.groups == 1 and min(conv.in_channels, conv.out_channels) >= _LEAST_CHANNELS

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        assert conv.bias is not None
        self._into, self._out_of = _on_both_axes(_INPUT).float(), _on_both_axes(_OUTPUT).float()
        kernels = conv.weight.detach().permute(2, 3, 1, 0).flatten(0, 1)  # [K, C, 3, 3] -> [9, C, K]
        self._kernels = torch.tensordot(_on_both_axes(_KERNEL).float(), kernels, 1)
        self._conv, self._bias = conv, conv.bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        (count, channels, height, width), outputs = x.shape, len(self._bias)
        if height * width < _LEAST_CELLS:
            return self._conv(x)
        rows, columns = (height + 3) // 4, (width + 3) // 4
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 4 * columns + 1 - width, 1, 4 * rows + 1 - height))
        # [N, H, W, C] -> [6, 6, N, rows, columns, C]
        tiles = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)
        result = x.new_empty(count, rows, 4, columns, 4, outputs)
        places = result.permute(2, 4, 0, 1, 3, 5)  # [4, 4, N, rows, columns, K]
        axis, each = (3, columns) if count == 1 else (2, rows * columns)
        step = max(_TILES_AT_ONCE // each, 1)
        for own, place in zip(tiles.split(step, axis), places.split(step, axis), strict=True):
            products = (self._into @ own.flatten(2).flatten(0, 1)).unflatten(
                1, (-1, channels)
            ) @ self._kernels
            torch.add((self._out_of @ products.flatten(1)).view(place.shape), self._bias, out=place)
        whole = result.view(count, 4 * rows, 4 * columns, outputs)
        return whole[:, :height, :width].contiguous().permute(0, 3, 1, 2)
