"""Quicker ways to the gradients that take most of a mobile network's training step on a CPU."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def quickest_gradients(x: Tensor) -> AbstractContextManager[object]:
    """The context in which a network should run on this input."""
    may_learn = torch.is_grad_enabled() and not torch.compiler.is_exporting()
    return MobileGradients() if x.is_cpu and may_learn else nullcontext()


class MobileGradients(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        options = kwargs or {}
        if func is torch.conv2d and _is_slow_in_bfloat16(*args):
            return _convolve_in_float32(*args)
        if (
            func is Tensor.mean
            and args[0].ndim == 4
            and args[1:] == ((2, 3),)
            and options == {"keepdim": True}
        ):
            # Squeeze-and-excitation's mean. Its gradient now has its channels last, like the one it adds to.
            return args[0].permute(0, 2, 3, 1).mean(dim=(1, 2))[..., None, None]
        return func(*args, **options)


def _is_slow_in_bfloat16(
    x: Tensor, weight: Tensor, bias: object = None, stride: object = 1, *_: object
) -> bool:
    """Of depthwise convolutions, only 3 by 3 ones without a stride have quick gradients in bfloat16."""
    is_depthwise = weight.shape[1] == 1
    learns = x.requires_grad or weight.requires_grad
    is_plain = weight.shape[-1] <= 3 and stride in (1, (1, 1))
    return is_depthwise and learns and not is_plain and torch.is_autocast_enabled("cpu")


def _convolve_in_float32(x: Tensor, *arguments: Any) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return torch.conv2d(x.float(), *arguments).to(torch.get_autocast_dtype("cpu"))
