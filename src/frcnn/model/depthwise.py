"""Keeping depthwise convolutions away from cuDNN.

Since its release 9.10, cuDNN compiles a kernel for each new shape of one, which takes over a second, and
photos come in many shapes. PyTorch uses a kernel of its own if the tensors are float32 with channels first.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def quickest_depthwise(x: Tensor) -> AbstractContextManager[object]:
    """The context in which a network should run on this input."""
    return NativeDepthwise() if x.is_cuda else nullcontext()


class NativeDepthwise(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is torch.conv2d and args[1].shape[1] == 1:
            return _convolve_natively(*args, **kwargs or {})
        return func(*args, **kwargs or {})


def _convolve_natively(x: Tensor, weight: Tensor, *arguments: Any, **options: Any) -> Tensor:
    with torch.autocast("cuda", enabled=False):
        result = torch.conv2d(_channels_first(x), _channels_first(weight), *arguments, **options)
    return result.to(x.dtype, memory_format=torch.channels_last)


def _channels_first(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32, memory_format=torch.contiguous_format)
