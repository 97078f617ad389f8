"""Telling from bare numbers how they give boxes, whether they are labels or detections."""

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from frcnn.data.dataset import MAX_FRACTION
from frcnn.data.tables import to_number
from frcnn.structures.boxes import Floats

Layout = Literal["corners", "corner and size", "centre and size"]
_MAX_REVERSED_FRACTION = 0.1  # a few reversed boxes are slips of the hand
_MIN_INSIDE_FRACTION = 0.9
_MARGIN = 0.02  # of the image


def are_fractions(values: Floats) -> bool:
    return bool(values.size and values.max() <= MAX_FRACTION)


def layout_of(values: Floats) -> Layout:
    """What the [N, 4] numbers of many boxes are: corners, unless too many would end before they begin."""
    is_reversed = (values[:, 2:] < values[:, :2]).any(axis=1)
    if is_reversed.sum() <= _MAX_REVERSED_FRACTION * len(values):
        return "corners"
    return "centre and size" if are_fractions(values) else "corner and size"


def as_corners(values: Floats, layout: Layout) -> Floats:
    if layout == "corners":
        return values
    starts = values[:, :2] - values[:, 2:] / 2 if layout == "centre and size" else values[:, :2]
    return np.hstack([starts, starts + values[:, 2:]])


def lie_in_image(centres_and_sizes: Floats) -> int:
    """How many of these boxes, as fractions, are within their image."""
    boxes = as_corners(centres_and_sizes, "centre and size")
    return int(((boxes >= -_MARGIN) & (boxes <= 1 + _MARGIN)).all(axis=1).sum())


def keypoint_shape(rows: Sequence[Sequence[float]]) -> tuple[int, int] | None:
    """The count and the dimensions of the keypoints, if YOLO's rows look like a box with keypoints in it.

    Such a row could also be a polygon. But a polygon's second point lies among the others, and here it is the
    box's size.
    """
    if len({len(row) for row in rows}) != 1:
        return None
    values = np.array(rows)
    boxes = as_corners(values[:, :4], "centre and size")[:, None]

    def inside(points: Floats) -> Floats:
        is_within = ((points >= boxes[..., :2] - _MARGIN) & (points <= boxes[..., 2:] + _MARGIN)).all(axis=2)
        return (is_within | ~points.any(axis=2)).mean()  # a keypoint that was not marked is at 0, 0

    if lie_in_image(values[:, :4]) < _MIN_INSIDE_FRACTION * len(rows) or inside(values[:, None, 2:4]) > 0.5:
        return None
    for dimensions in (3, 2):
        count, rest = divmod(values.shape[1] - 4, dimensions)
        if count and not rest:
            points = values[:, 4:].reshape(len(rows), count, dimensions)[..., :2]
            if inside(points) >= _MIN_INSIDE_FRACTION:
                return count, dimensions
    return None


def class_column(rows: Iterable[Sequence[str]]) -> int | None:
    """Which end holds the class, 0 or 4, if the rows of five numbers show it.

    A class is a whole number, repeats more often than a coordinate, and leaves four numbers that are corners.
    """
    values = np.array([list(map(to_number, row)) for row in rows if len(row) == 5]).reshape(-1, 5)
    values = values[np.isfinite(values).all(axis=1)]
    distinct = {end: len(set(values[:, end])) for end in (0, 4)}
    leaves_corners = {end: layout_of(np.delete(values, end, axis=1)) == "corners" for end in (0, 4)}
    for end, other in ((0, 4), (4, 0)):
        # In a few rows nothing may repeat, and then the corners alone decide.
        is_tied = distinct[end] == distinct[other]
        is_likelier = not leaves_corners[other] if is_tied else distinct[end] < distinct[other]
        if is_likelier and leaves_corners[end] and not (values[:, end] % 1).any():
            return end
    return None
