"""Quicker kernels for some calls of PyTorch's, in networks whose code may be timm's."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ROWS_AT_ONCE = 512
_SCORES_AT_ONCE = 2_000_000


class Overrides(TorchFunctionMode):
    """In this context, the calls of some of PyTorch's functions go to their replacements."""

    def __init__(self, replacements: Mapping[Any, Callable[..., Tensor]]) -> None:
        self._replacements = replacements

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self._replacements.get(func, func)(*args, **kwargs or {})


def quickest_attention(x: Tensor) -> AbstractContextManager[object]:
    """The context in which a transformer should run on this input."""
    in_bfloat16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    if x.is_cpu and in_bfloat16 and not torch.cpu._is_amx_tile_supported():
        return Overrides({F.scaled_dot_product_attention: blocked_attention})
    return nullcontext()


def blocked_attention(*tensors: Tensor, **options: Any) -> Tensor:
    """Attention as plain matrix products, on blocks that fit the processor's cache.

    Without AMX, PyTorch's fused kernel is no quicker in bfloat16 than in float32, though its products are.
    With this, a detection by `builtin` takes 0.63 of the time on an AMD EPYC with bfloat16.
    """
    has_options = any(isinstance(option, Tensor) or option for option in options.values())  # such as a mask
    are_alike = all(x.ndim > 2 and x.shape[:-2] == tensors[0].shape[:-2] for x in tensors)
    # For a gradient all the scores would be kept, whose number is the square of the tokens'.
    if len(tensors) != 3 or has_options or not are_alike or any(x.requires_grad for x in tensors):
        return F.scaled_dot_product_attention(*tensors, **options)  # type: ignore[arg-type]
    queries, keys, values = tensors  # each [..., tokens, C]
    heads = max(_SCORES_AT_ONCE // (min(queries.shape[-2], _ROWS_AT_ONCE) * keys.shape[-2]), 1)
    scaled = queries * queries.shape[-1] ** -0.5
    groups = zip(*(x.flatten(0, -3).contiguous().split(heads) for x in (scaled, keys, values)), strict=True)
    attended = [
        torch.cat([(rows @ k.mT).softmax(dim=-1) @ v for rows in q.split(_ROWS_AT_ONCE, dim=1)], dim=1)
        for q, k, v in groups
    ]
    return torch.cat(attended).unflatten(0, queries.shape[:-2])


def quickest_depthwise(x: Tensor) -> AbstractContextManager[object]:
    """The context in which a network that may have depthwise convolutions should run on this input."""
    return Overrides({torch.conv2d: _depthwise_without_cudnn}) if x.is_cuda else nullcontext()


def _depthwise_without_cudnn(x: Tensor, weight: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """Since 9.10, cuDNN takes over a second to compile one for each new shape, and photos come in many.

    PyTorch uses a kernel of its own if the tensors are float32 with channels first.
    """
    if weight.shape[1] != 1:
        return torch.conv2d(x, weight, *arguments, **options)
    channels_first = x.to(torch.float32, memory_format=torch.contiguous_format)
    weight = weight.to(torch.float32, memory_format=torch.contiguous_format)
    with torch.autocast("cuda", enabled=False):
        result = torch.conv2d(channels_first, weight, *arguments, **options)
    return result.to(x.dtype, memory_format=torch.channels_last)


def quickest_gradients(x: Tensor) -> AbstractContextManager[object]:
    """The context in which a mobile network should learn from this input."""
    if x.is_cpu and torch.is_grad_enabled() and torch.is_autocast_enabled("cpu"):
        return Overrides({torch.conv2d: _depthwise_in_float32, Tensor.mean: _mean_with_channels_last})
    return nullcontext()


def _depthwise_in_float32(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Any = 1, *rest: Any, **options: Any
) -> Tensor:
    """Of depthwise convolutions, only 3 by 3 ones without a stride have quick gradients in bfloat16.

    With the others in float32, a training step of `fast` takes 0.66 of the time on an AMD EPYC.
    """
    is_quick = weight.shape[1] != 1 or (weight.shape[-1] <= 3 and stride in (1, (1, 1)))
    if is_quick or not (x.requires_grad or weight.requires_grad):
        return torch.conv2d(x, weight, bias, stride, *rest, **options)
    with torch.autocast("cpu", enabled=False):
        result = torch.conv2d(x.float(), weight, bias, stride, *rest, **options)
    return result.to(torch.get_autocast_dtype("cpu"))


def _mean_with_channels_last(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """Squeeze-and-excitation's mean, whose gradient is then laid out like the one that it is added to.

    With it, the same step takes 0.96 of the time. In float32 it gains nothing.
    """
    if x.ndim == 4 and arguments == ((2, 3),) and options == {"keepdim": True}:
        return x.permute(0, 2, 3, 1).mean(dim=(1, 2))[..., None, None]
    return x.mean(*arguments, **options)
