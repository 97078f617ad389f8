"""Attention as plain matrix products on blocks that fit the processor's cache.

Without AMX, PyTorch's fused kernel is no quicker in bfloat16 than in float32, though its products are.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ROWS_AT_ONCE = 512
_SCORES_AT_ONCE = 2_000_000


def quickest_attention(x: Tensor) -> AbstractContextManager[object]:
    """The context in which a network should run on this input."""
    in_bfloat16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    pays = x.is_cpu and in_bfloat16 and not torch.cpu._is_amx_tile_supported()
    return BlockedAttention() if pays else nullcontext()


class BlockedAttention(TorchFunctionMode):
    """Takes the place of the fused kernel in whichever network calls it."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        options = kwargs or {}
        if func is F.scaled_dot_product_attention and _suits_blocks(args, options):
            return _attend(*args)
        return func(*args, **options)


def _suits_blocks(tensors: Sequence[Any], options: dict[str, Any]) -> bool:
    if len(tensors) != 3 or any(isinstance(option, Tensor) or option for option in options.values()):
        return False  # it has a mask, dropout or a scale of its own
    # For a gradient all the scores would be kept, whose number is the square of the tokens'.
    return all(x.shape[:-2] == tensors[0].shape[:-2] and x.ndim > 2 and not x.requires_grad for x in tensors)


def _attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Each is [..., tokens, C]."""
    heads = max(_SCORES_AT_ONCE // (min(queries.shape[-2], _ROWS_AT_ONCE) * keys.shape[-2]), 1)
    scaled = queries * queries.shape[-1] ** -0.5
    groups = zip(*(x.flatten(0, -3).contiguous().split(heads) for x in (scaled, keys, values)), strict=True)
    attended = [
        torch.cat([(rows @ k.mT).softmax(dim=-1) @ v for rows in q.split(_ROWS_AT_ONCE, dim=1)], dim=1)
        for q, k, v in groups
    ]
    return torch.cat(attended).unflatten(0, queries.shape[:-2])
