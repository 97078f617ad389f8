"""Putting views together as one batch on the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from frcnn.model.batch import Batch, Target
from frcnn.model.runtime import pins_for, upload
from frcnn.training.data.views import View

_DTYPES = {"f": torch.float32, "i": torch.long, "u": torch.long, "b": torch.bool}  # by NumPy's kind


def collate(views: Sequence[View], device: torch.device) -> Batch:
    """The views must all have features, or pixels, or both."""
    pixels = None
    features = None
    if views[0].pixels is not None:
        pixels = _stacked([view.pixels for view in views], torch.uint8, device)
    if views[0].features is not None:
        # A GPU is sent half as many bytes, and a CPU converts as it stacks.
        dtype = torch.float32 if device.type == "cpu" else torch.float16
        levels = zip(*(view.features or () for view in views), strict=True)
        features = [_stacked(level, dtype, device).float().permute(0, 3, 1, 2) for level in levels]
    given = [view.proposals for view in views if view.proposals is not None]
    sizes = [view.size for view in views]
    limits, *proposals = _in_one_transfer([np.tile(sizes, 2).astype(np.float32), *given], device)
    targets = collate_targets([view.target for view in views], device)
    return Batch(sizes, pixels, features, proposals, targets, limits)


def collate_targets(targets: Sequence[Target[NDArray[Any]]], device: torch.device) -> list[Target[Tensor]]:
    arrays: list[NDArray[Any]] = []

    def listed(array: NDArray[Any]) -> NDArray[Any]:
        arrays.append(array)
        return array

    for target in targets:
        target.converted(listed)
    tensors = iter(_in_one_transfer(arrays, device))
    return [target.converted(lambda _: next(tensors)) for target in targets]


def _in_one_transfer(arrays: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    """Small arrays as tensors on the device. Each transfer has a cost of its own, whatever its size."""
    if not arrays:
        return []
    packed = np.concatenate([array.ravel() for array in arrays], dtype=np.float32)
    pieces = upload(torch.from_numpy(packed), device).split([array.size for array in arrays])
    return [
        piece.view(array.shape).to(_DTYPES[array.dtype.kind])
        for piece, array in zip(pieces, arrays, strict=True)
    ]


def _stacked(arrays: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Stack [H, W, C] arrays, padding them with zeros on the right and below."""
    shape = [max(sides) for sides in zip(*(array.shape for array in arrays), strict=True)]
    stacked = torch.empty(len(arrays), *shape, dtype=dtype, pin_memory=pins_for(device))
    for slot, array in zip(stacked, arrays, strict=True):
        if array.shape != slot.shape:
            slot.zero_()
        slot[: array.shape[0], : array.shape[1]] = torch.from_numpy(array)
    return upload(stacked, device)
