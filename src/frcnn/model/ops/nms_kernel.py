"""Greedy non-maximum suppression as one Triton kernel, in which each image has one block of threads."""

from typing import TypeAlias

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024  # boxes, which then stay in registers
_WARPS = 8

Value: TypeAlias = tl.tensor
"""A number, a pointer, or a block of them."""


def suppress(boxes: Tensor, groups: Tensor, kept: Tensor, threshold: float) -> None:
    """Write into [N, limit] `kept` the survivors among [N, R, 4] boxes, which are sorted best first."""
    image_count, count = groups.shape
    greedy_nms[(image_count,)](boxes, groups, kept, count, kept.shape[1], threshold, BLOCK, num_warps=_WARPS)


@triton.jit(do_not_specialize=["count", "limit"])
def greedy_nms(
    boxes: Value,
    groups: Value,
    kept: Value,
    count: Value,
    limit: Value,
    threshold: Value,
    block: tl.constexpr,
) -> None:
    image = tl.program_id(0)
    boxes += image * count * 4
    groups += image * count
    kept += image * limit
    done = 0
    start = 0
    while (start < count) & (done < limit):
        rows = start + tl.arange(0, block)
        candidates = _loaded(boxes, groups, rows, count)
        x1, y1, x2, y2, _ = candidates
        alive = (x2 > x1) & (y2 > y1)
        # The survivors of the earlier blocks go first. One thread wrote them, and all must see that.
        tl.debug_barrier()
        earlier = 0
        while earlier < done:
            survivor = tl.load(kept + earlier, volatile=True)
            alive &= _are_spared(candidates, _loaded(boxes, groups, survivor, count), threshold)
            earlier += 1
        best = tl.min(tl.where(alive, rows, count))
        while (best < count) & (done < limit):
            tl.store(kept + done, best)
            done += 1
            alive &= (rows > best) & _are_spared(candidates, _loaded(boxes, groups, best, count), threshold)
            best = tl.min(tl.where(alive, rows, count))
        start += block


@triton.jit
def _loaded(boxes: Value, groups: Value, rows: Value, count: Value) -> Value:
    """The four sides and the group of a box, or of a block of them."""
    inside = rows < count
    x1 = tl.load(boxes + 4 * rows, inside, 0.0)
    y1 = tl.load(boxes + 4 * rows + 1, inside, 0.0)
    x2 = tl.load(boxes + 4 * rows + 2, inside, 0.0)
    y2 = tl.load(boxes + 4 * rows + 3, inside, 0.0)
    return x1, y1, x2, y2, tl.load(groups + rows, inside, 0)


@triton.jit
def _are_spared(candidates: Value, survivor: Value, threshold: Value) -> Value:
    """Which of a block's boxes one survivor does not suppress."""
    x1, y1, x2, y2, group = candidates
    left, top, right, bottom, its_group = survivor
    width = tl.maximum(tl.minimum(x2, right) - tl.maximum(x1, left), 0.0)
    height = tl.maximum(tl.minimum(y2, bottom) - tl.maximum(y1, top), 0.0)
    union = (x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - width * height
    return (width * height <= threshold * union) | (group != its_group)
