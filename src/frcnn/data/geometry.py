"""The shapes that annotation tools draw, and the upright boxes around them."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from frcnn.data.deferred import LazyShape
from frcnn.structures.shapes import Polygons

Point = Sequence[float]
Box = tuple[float, float, float, float]
Geometry = tuple[Box, LazyShape]
"""An object's upright box, and its outline if it has one."""

_ELLIPSE_POINTS = 64


class NoAreaError(ValueError):
    """The shape is a line or a point. It is sound, but no object of a detector."""


def envelope(points: Sequence[Point]) -> Box:
    """The upright box around some points. A `ValueError` says why there is none."""
    if not points or not all(len(point) == 2 for point in points):
        raise ValueError("its points are not pairs of numbers")
    _check_finite(sum(map(sum, points)))
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def corners(x1: float, y1: float, x2: float, y2: float) -> list[Point]:
    return [(x1, y1), (x2, y1), (x2, y2), (x1, y2)]


def turned_corners(box: Sequence[float], degrees: float, about: Point | None = None) -> list[Point] | None:
    """Those of a box that is turned clockwise, by default about its centre. An unturned one needs none."""
    if not degrees:
        return None
    _check_finite(degrees)
    x1, y1, x2, y2 = box
    pivot = complex(*about) if about else complex(x1 + x2, y1 + y2) / 2
    turn = 1j ** (degrees / 90)  # to multiply by a complex number of length 1 is to turn
    turned = (pivot + (complex(*point) - pivot) * turn for point in corners(*box))
    return [(point.real, point.imag) for point in turned]


def quadrilateral(points: Sequence[Point]) -> list[Point]:
    """A rotated box's corners, clockwise from the same first one. A `ValueError` says why it is none."""
    if len(points) != 4:
        raise ValueError(f"a rotated box needs 4 corners, not {len(points)}")
    ring = [complex(*point) for point in points]
    edges = [ring[index] - ring[index - 1] for index in range(4)]
    bends = [(edges[index - 1].conjugate() * edges[index]).imag for index in range(4)]
    if not any(bends):
        raise NoAreaError("its corners enclose no area")
    if min(sum(bend > 0 for bend in bends), sum(bend < 0 for bend in bends)) == 2:
        raise ValueError("its sides cross each other")
    return list(points) if sum(bends) > 0 else [points[0], *points[:0:-1]]


def box_from_corner(x: float, y: float, width: float, height: float) -> Box:
    _check_finite(x + y + width + height)
    return x, y, x + width, y + height


def box_from_centre(x: float, y: float, width: float, height: float) -> Box:
    _check_finite(x + y + width + height)
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def polygon(points: Sequence[Point]) -> Geometry:
    return envelope(points), Polygons.of(points)


def ellipse(x: float, y: float, rx: float, ry: float, degrees: float = 0) -> Geometry:
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    across = math.hypot(rx * cos, ry * sin)
    down = math.hypot(rx * sin, ry * cos)
    box = envelope([(x - across, y - down), (x + across, y + down)])
    return box, partial(_ellipse_outline, x, y, rx, ry, degrees)


def _ellipse_outline(x: float, y: float, rx: float, ry: float, degrees: float) -> Polygons:
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_POINTS, endpoint=False)
    points = complex(x, y) + (rx * np.cos(angles) + 1j * ry * np.sin(angles)) * 1j ** (degrees / 90)
    return Polygons.of(np.column_stack([points.real, points.imag]))


def with_last_pixel(box: Box) -> Box:
    """A box whose corners are the indices of its first and last pixel, in continuous coordinates."""
    x1, y1, x2, y2 = box
    return x1, y1, x2 + 1, y2 + 1


def _check_finite(total: float) -> None:
    if not math.isfinite(total):
        raise ValueError("it holds a number that is not finite")
