"""Rotated boxes. Each is [4, 2] corners, clockwise on the screen, and a label may be any quadrilateral.

Shapely is imported on first use, so that programs without rotated boxes do not wait for it.
"""

from typing import Any, NamedTuple, TypeVar

import numpy as np

from frcnn.structures.boxes import Floats, intersection, ratio
from frcnn.structures.transform import Transform

ROTATED_NMS_IOU = 0.3
"""Lower than for upright boxes: a slight turn costs a thin box much overlap, and neighbours have none."""

AnyArray = TypeVar("AnyArray", bound=Any)


class Rectangle(NamedTuple):
    x: float
    """Of the centre, like `y`."""
    y: float
    width: float
    height: float
    degrees: float
    """Clockwise, from -45 to 45."""


def upright_corners(boxes: Floats) -> Floats:
    """The [..., 4, 2] corners of [..., 4] upright boxes."""
    return boxes[..., [[0, 1], [2, 1], [2, 3], [0, 3]]]


def envelopes(corners: Floats) -> Floats:
    """The upright boxes around rotated ones."""
    return np.concatenate([corners.min(axis=-2), corners.max(axis=-2)], axis=-1)


def rotated_area(corners: Floats) -> Floats:
    """It is negative where the corners go anticlockwise."""
    first = corners[..., 2, :] - corners[..., 0, :]
    second = corners[..., 3, :] - corners[..., 1, :]
    return (first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]) / 2


def clockwise(corners: Floats) -> Floats:
    """The same boxes, from the same first corners."""
    return np.where(rotated_area(corners)[..., None, None] < 0, corners[..., [0, 3, 2, 1], :], corners)


def moved_corners(transform: Transform, corners: Floats) -> Floats:
    return clockwise(transform.points(corners))


def squared(corners: AnyArray) -> AnyArray:
    """[N, 4, 2] parallelograms as rectangles, whose diagonals are equal. It takes tensors too.

    Resizing stretches the two sides of an image a little differently, which shears a rotated box.
    """
    centres = corners.sum(1)[:, None] / 4
    reaches = ((corners - centres) ** 2).sum(2)[..., None] ** 0.5 + 1e-6
    return centres + (corners - centres) * (reaches.sum(1)[:, None] / 4 / reaches)


def rotated_iou(a: Floats, b: Floats) -> Floats:
    """The IoU of two broadcastable arrays of rotated boxes. One that crosses itself overlaps nothing."""
    import shapely

    a, b = np.broadcast_arrays(a, b)
    near = intersection(envelopes(a), envelopes(b)) > 0
    first = shapely.polygons(a[near])
    second = shapely.polygons(b[near])
    are_sound = shapely.is_valid(first) & shapely.is_valid(second)
    shared = np.zeros(len(first))
    shared[are_sound] = shapely.area(shapely.intersection(first[are_sound], second[are_sound]))
    overlaps = np.zeros(near.shape)
    overlaps[near] = ratio(shared, shapely.area(first) + shapely.area(second) - shared)
    return overlaps


def smallest_rectangle(points: Floats) -> Floats | None:
    """The corners of the rectangle of least area around [P, 2] points, unless those lie on a line."""
    import shapely

    origin = points.mean(axis=0)  # far from it, GEOS loses digits
    ring = shapely.get_coordinates(shapely.oriented_envelope(shapely.multipoints(points - origin)))
    return clockwise(ring[:4] + origin) if len(ring) > 4 else None


def as_rectangle(corners: Floats) -> Rectangle:
    """The smallest one around a rotated box, which most often is that box."""
    around = smallest_rectangle(corners)
    around = upright_corners(envelopes(corners)) if around is None else around
    edges = (np.roll(around, -1, axis=0) - around) @ (1, 1j)
    top = abs(np.angle(edges)).argmin()
    x, y = around.mean(axis=0).tolist()
    return Rectangle(
        x, y, float(abs(edges[top])), float(abs(edges[top - 1])), float(np.angle(edges[top], True))
    )
