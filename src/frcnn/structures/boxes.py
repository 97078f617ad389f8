"""Box arithmetic on arrays. A box is continuous x1, y1, x2, y2 along the last axis."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]
Iou = Callable[[Floats, Floats], Floats]

SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
"""COCO's ranges of area."""
MAX_PIXELS = 500_000_000
"""Of an image or a mask."""
MERGING_IOU = 0.5
"""Above this, two boxes from different tiles or classes are taken for one object."""
_NMS_BLOCK = 128
_NMS_JOINT_LIMIT = 2000


class Size(NamedTuple):
    """An image's size in pixels, in Pillow's order."""

    width: int
    height: int

    def turned(self, quarters: int) -> "Size":
        return Size(self.height, self.width) if quarters % 2 else self


def sides(boxes: Floats) -> Floats:
    """The [..., 2] widths and heights."""
    return boxes[..., 2:] - boxes[..., :2]


def area(boxes: Floats) -> Floats:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(a: Floats, b: Floats) -> Floats:
    """The area that two broadcastable arrays of boxes share."""
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def ratio(part: Floats, whole: Floats) -> Floats:
    """`part / whole`, and 0 wherever the part is, so that empty boxes overlap nothing."""
    return np.divide(part, whole, out=np.zeros_like(part), where=part > 0)


def iou(a: Floats, b: Floats) -> Floats:
    """The [A, B] intersection over union of [A, 4] and [B, 4] boxes."""
    shared = intersection(a[:, None], b[None])
    return ratio(shared, area(a)[:, None] + area(b)[None] - shared)


def clip(boxes: Floats, size: Size) -> Floats:
    return np.clip(boxes, 0, np.array([*size, *size], boxes.dtype))


def rescale(boxes: Floats, old: Size, new: Size) -> Floats:
    """Carry boxes from an image of one size to the same image at another."""
    return boxes * np.array([new.width / old.width, new.height / old.height] * 2, boxes.dtype)


def nms(
    boxes: Floats,
    scores: Floats,
    threshold: float,
    limit: int | None = None,
    groups: Ints | None = None,
    overlap: Iou = iou,
) -> Ints:
    """The indices, best first, of the first `limit` boxes that greedy non-maximum suppression keeps.

    Boxes suppress each other only within a group. Boxes of another kind bring their own `overlap`.
    """
    order = np.argsort(-scores, kind="stable")
    if threshold >= 1:
        return order[:limit]
    if groups is None or (limit is not None and limit <= _NMS_JOINT_LIMIT):
        return _survivors(boxes, order, threshold, limit, overlap, groups)
    # With many survivors, most comparisons would be across groups, so each group goes by itself.
    by_group = order[np.argsort(groups[order], kind="stable")]
    alive = np.zeros(len(boxes), bool)
    for members in np.split(by_group, np.flatnonzero(np.diff(groups[by_group])) + 1):
        alive[_survivors(boxes, members, threshold, limit, overlap)] = True
    return order[alive[order]][:limit]


def _survivors(
    boxes: Floats, order: Ints, threshold: float, limit: int | None, overlap: Iou, groups: Ints | None = None
) -> Ints:
    """Boxes are compared a block at a time with the survivors so far, and only until there are enough."""
    kept = order[:0]

    def clashes(rows: Ints, columns: Ints) -> Flags:
        overlapping = overlap(boxes[rows], boxes[columns]) > threshold
        return overlapping if groups is None else overlapping & (groups[rows, None] == groups[columns])

    for start in range(0, len(order), _NMS_BLOCK):
        block = order[start : start + _NMS_BLOCK]
        block = block[~clashes(kept, block).any(axis=0)]
        suppresses = np.triu(clashes(block, block), 1)
        alive = np.ones(len(block), bool)
        for index in np.flatnonzero(suppresses.any(axis=1)):
            if alive[index]:
                alive &= ~suppresses[index]
        kept = np.concatenate([kept, block[alive]])
        if limit is not None and len(kept) >= limit:
            break
    return kept[:limit]
