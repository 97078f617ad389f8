"""Winograd's F(4x4, 3x3) convolution (Lavin and Gray, 2016), which needs a quarter of the multiplications.

A map is cut into tiles. Each is transformed, multiplied by the transformed kernel and transformed back. The
transforms are sparse sums of cells, so each is one `embedding_bag`, as in RoIAlign.

In float32 with only AVX2, a training step takes 0.83 (`fast`) to 0.88 (`resnet18-fpn`) of the time with it,
and a detection by `builtin-fast` 0.90. On an AMD EPYC with AVX-512 they take up to 1.07 of the time.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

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
_MIN_CHANNELS = 96  # with fewer, the transforms cost what the products save
_MIN_CELLS = 300  # of a map; a smaller one does not repay the reading of the larger kernels
_TILES_AT_ONCE = 200  # enough for fast products, and few enough to stay in the processor's cache


def suits(conv: nn.Conv2d) -> bool:
    plain = conv.kernel_size == (3, 3) and conv.stride == conv.padding == conv.dilation == (1, 1)
    plain = plain and conv.groups == 1 and conv.padding_mode == "zeros"
    return plain and min(conv.in_channels, conv.out_channels) >= _MIN_CHANNELS


def convolve(conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """What `conv` would give with this weight and bias, by Winograd's method where that is faster."""
    # A pass must also repay the transforming of the kernels, whose cost grows with the channels.
    if bias is not None and suits(conv) and _pays_on(x) and x.numel() >= 8 * conv.in_channels**2:
        return Winograd.apply(x, weight, bias)
    return F.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)


class Winograd(torch.autograd.Function):
    """The convolution with its gradients, which PyTorch is very slow to find on a CPU without AVX-512."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolved(x, _transformed(weight), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_gradient = None
        weight_gradient = None
        if ctx.needs_input_grad[0]:
            x_gradient = _convolved(
                gradient, _transformed(weight.flip(2, 3).transpose(0, 1)), x.new_zeros(())
            )
        if ctx.needs_input_grad[1]:
            total = x.new_zeros(36, weight.shape[1], weight.shape[0])
            for band, gradient_band in zip(_bands(x), _bands(gradient), strict=True):
                total.baddbmm_(band.through("input").mT, gradient_band.through("gradient"))
            weight_gradient = (
                torch.tensordot(_on_both_axes(_KERNEL).T, total, 1).permute(2, 1, 0).unflatten(2, (3, 3))
            )
        return x_gradient, weight_gradient, gradient.sum(dim=(0, 2, 3))


class FixedWinograd(nn.Module):
    """Stands in for a convolution that has finished learning, and transforms its kernels only once."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        assert conv.bias is not None
        self._conv = conv
        self._kernels = _transformed(conv.weight.detach())
        self._bias = conv.bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        return _convolved(x, self._kernels, self._bias) if _pays_on(x) else self._conv(x)


def _pays_on(x: Tensor) -> bool:
    if torch.compiler.is_exporting() or torch.is_autocast_enabled("cpu"):  # half precision is too coarse
        return False
    return x.is_cpu and x.dtype == torch.float32 and x.shape[2] * x.shape[3] >= _MIN_CELLS


def _transformed(weight: Tensor) -> Tensor:
    """[K, C, 3, 3] -> [36, C, K]"""
    return torch.tensordot(_on_both_axes(_KERNEL), weight.permute(2, 3, 1, 0).flatten(0, 1), 1)


def _convolved(x: Tensor, kernels: Tensor, bias: Tensor) -> Tensor:
    count, _, height, width = x.shape
    outputs = kernels.shape[2]
    result = torch.empty(count, outputs, height, width, dtype=x.dtype, memory_format=torch.channels_last)
    for band in _bands(x):
        products = band.through("input") @ kernels
        cells = band.transforms["output"](products.flatten(0, 1)).view(-1, (width + 3) // 4 * 4, outputs)
        place = result.permute(0, 2, 3, 1)[band.place]
        torch.add(cells[: len(place), :width], bias, out=place)
    return result


class _Band(NamedTuple):
    """A few rows of tiles, with the cells around them."""

    place: tuple[int, slice]  # the image and its rows
    cells: Tensor
    transforms: dict[str, Callable[[Tensor], Tensor]]

    def through(self, transform: str) -> Tensor:
        """[36, T, C] for the T tiles."""
        return self.transforms[transform](self.cells.flatten(0, 1)).unflatten(0, (36, -1))


def _bands(x: Tensor) -> Iterator[_Band]:
    height, width = x.shape[2:]
    columns = (width + 3) // 4
    step = 4 * math.ceil(_TILES_AT_ONCE / columns)
    for number, image in enumerate(x.permute(0, 2, 3, 1)):
        for top in range(0, height, step):
            rows = (min(step, height - top) + 3) // 4
            above = int(top == 0)
            cells = image[max(top - 1, 0) : top + step + 1]
            cells = F.pad(cells, (0, 0, 1, 4 * columns + 1 - width, above, 4 * rows + 2 - above - len(cells)))
            yield _Band((number, slice(top, top + step)), cells.contiguous(), _transforms(rows, columns))


@lru_cache(64)
def _transforms(rows: int, columns: int) -> dict[str, Callable[[Tensor], Tensor]]:
    """From a band's cells to its tiles' 36 terms, back again, and the transpose of the way back."""
    count = rows * columns
    cells = torch.arange((4 * rows + 2) * (4 * columns + 2)).view(4 * rows + 2, -1)
    tiles = cells.unfold(0, 6, 4).unfold(1, 6, 4).flatten(0, 1)  # [T, 6, 6]
    by_term = torch.arange(count * 36).view(count, 36).T.flatten()
    by_row = torch.arange(count * 16).view(rows, columns, 4, 4).transpose(1, 2).flatten()
    return {
        "input": _sums(_on_both_axes(_INPUT), tiles.flatten(1), by_term),
        "output": _sums(_on_both_axes(_OUTPUT), torch.arange(36 * count).view(36, count).T, by_row),
        "gradient": _sums(_on_both_axes(_OUTPUT).T, tiles[:, 1:5, 1:5].flatten(1), by_term),
    }


def _sums(matrix: Tensor, read: Tensor, order: Tensor) -> Callable[[Tensor], Tensor]:
    """Apply an [M, N] matrix to the [T, N] rows that the tiles read of a table.

    `order` arranges the results, and names each by its number among the [T, M].
    """
    weights = matrix[order % len(matrix)]
    rows = read[order // len(matrix)]
    used = weights != 0
    offsets = F.pad(used.sum(dim=1).cumsum(0), (1, -1))
    rows = rows[used]
    weights = weights[used]
    return lambda table: F.embedding_bag(rows, table, offsets, mode="sum", per_sample_weights=weights)


def _on_both_axes(matrix: list[list[int]] | list[list[float]]) -> Tensor:
    return torch.kron(*[torch.tensor(matrix, dtype=torch.float64)] * 2).float()
