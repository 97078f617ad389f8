"""Rows of a text file that describes one image, whether they are labels or detections."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np

from frcnn.data.dataset import MAX_FRACTION
from frcnn.data.files import numbered_lines
from frcnn.data.tables import split_fields, to_number
from frcnn.structures.boxes import Floats

Layout = Literal["corners", "corner and size", "centre and size"]
_MAX_REVERSED_FRACTION = 0.1  # a few reversed boxes are slips of the hand
_MIN_INSIDE_FRACTION = 0.9
_MARGIN = 0.02  # of the image


def numbered_fields(path: Path, count: int) -> list[tuple[int, list[str]]]:
    """The fields of each line that is no comment, where a row has at least `count`."""
    rows = ((number, split_fields(line, count)) for number, line in numbered_lines(path) if line[0] != "#")
    return [(number, fields) for number, fields in rows if fields]


def is_number(text: str) -> bool:
    return not text.isalpha() and math.isfinite(to_number(text))  # a class may be called `true`


def finite_numbers(fields: Sequence[str]) -> list[float]:
    """A `ValueError` names a field that is no finite number."""
    with suppress(ValueError):
        values = [float(text.replace(",", ".")) for text in fields]
        if all(map(math.isfinite, values)):
            return values
    faulty = next(text for text in fields if not is_number(text))
    raise ValueError(f"{faulty[:40]!r} is not a number")


def split_name(fields: list[str]) -> tuple[str, list[str]]:
    """The words that a row begins with, and its other fields."""
    count = next((index for index, text in enumerate(fields) if is_number(text)), len(fields))
    return " ".join(fields[:count]), fields[count:]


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
