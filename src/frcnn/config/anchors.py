"""Anchor shapes, and their fitting to a dataset."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from frcnn.config.two_stage_spec import AnchorSpec
from frcnn.structures.boxes import Floats, iou

_WINDOW = 16
_SUITABLE_IOU = 0.35
_SUITED_FRACTION = 0.75


def anchor_shapes(sizes: Sequence[float], ratios: Sequence[float], rounding: str = "none") -> Floats:
    """One cell's [A, 4] anchors about the origin, by ratio and then by size."""
    widths = _WINDOW / np.sqrt(ratios)
    heights = _WINDOW * np.sqrt(ratios)
    if rounding == "window":
        widths, heights = widths.round(), (widths.round() * ratios).round()
    sides = np.stack([np.outer(widths, sizes).ravel(), np.outer(heights, sizes).ravel()], axis=1) / _WINDOW
    halves = (sides / 2).round() if rounding == "corners" else sides / 2
    return np.concatenate([-halves, halves], axis=1).astype(np.float32)


def fit_anchors(like: AnchorSpec, sides: Floats) -> AnchorSpec:
    """As many anchors as `like` has, spread evenly in proportion over objects of these [N, 2] sides."""
    widths, heights = np.log(np.maximum(sides, 1)).T
    sizes = _spread((widths + heights) / 2, np.size(like.sizes), min_step=1.2).reshape(len(like.sizes), -1)
    ratios = _spread(heights - widths, len(like.ratios), min_step=1.3)
    return replace(
        like, sizes=tuple(map(tuple, sizes.round(1).tolist())), ratios=tuple(ratios.round(3).tolist())
    )


def suit(anchors: AnchorSpec, sides: Floats) -> bool:
    """Whether most objects of these [N, 2] sides have an anchor of about their size and shape."""
    shapes = np.concatenate([anchor_shapes(sizes, anchors.ratios) for sizes in anchors.sizes])
    overlaps = iou(np.concatenate([-sides, sides], axis=1) / 2, shapes).max(axis=1)
    return bool(np.mean(overlaps >= _SUITABLE_IOU) >= _SUITED_FRACTION)


def _spread(logs: Floats, count: int, min_step: float) -> Floats:
    """The middles of `count` equal parts of the values' range, outliers aside."""
    low, high = np.quantile(logs, [0.01, 0.99])
    step = max((high - low) / count, np.log(min_step))
    return np.exp((low + high) / 2 + step * (np.arange(count) - (count - 1) / 2))
