"""Running the network in shapes that do not depend on the image, so that a GPU never waits for the host.

A list whose length depends on the image, such as the proposals that survive NMS, is then filled up to a fixed
capacity. The padding is always an empty box, which overlaps nothing and is never reported. Outside
`fixed_shapes`, the same code gets short lists without padding, which is what a CPU is quickest with.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_overflows: ContextVar[list[Tensor] | None] = ContextVar("overflows", default=None)


@contextmanager
def fixed_shapes() -> Iterator[list[Tensor]]:
    """Gives a list of flags. If any is true, a capacity was too small and the results are not to be used."""
    overflows: list[Tensor] = []
    token = _overflows.set(overflows)
    try:
        yield overflows
    finally:
        _overflows.reset(token)


def is_fixed() -> bool:
    return _overflows.get() is not None


def note_overflow(flags: Tensor) -> None:
    overflows = _overflows.get()
    assert overflows is not None
    overflows.append(flags.any())


def rows_where(mask: Tensor, capacity: int | None = None) -> Tensor:
    """The indices at which an [R] mask is true, in order.

    In fixed shapes they come with other rows, for which `mask[rows]` is false: all R, or enough to make up
    `capacity`.
    """
    if not is_fixed():
        return mask.nonzero()[:, 0]
    if capacity is None or capacity >= len(mask):
        return torch.arange(len(mask), device=mask.device)
    note_overflow(mask.sum() > capacity)
    return (~mask).byte().argsort(stable=True)[:capacity]


def emptied(boxes: Tensor, is_real: Tensor) -> Tensor:
    """[..., 4] boxes, of which those that are only padding become empty."""
    return boxes.where(is_real[..., None], 0) if is_fixed() else boxes


def made_harmless(boxes: Tensor, is_real: Tensor) -> Tensor:
    """The same with a box of one pixel as padding, whose losses are finite and so can be multiplied by 0."""
    if not is_fixed():
        return boxes
    return boxes.where(is_real[..., None], torch.arange(4, device=boxes.device) // 2)
