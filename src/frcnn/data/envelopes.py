"""The shapes that annotation tools draw, and the upright boxes around them."""

import math
from collections.abc import Sequence

import numpy as np

from frcnn.structures.shapes import Polygons

Point = Sequence[float]
Box = tuple[float, float, float, float]

_ELLIPSE_POINTS = 64


class NoAreaError(ValueError):
    """The shape is a line or a point. It is sound, but no object of a detector."""


def envelope(points: Sequence[Point], degrees: float = 0, about: Point = (0, 0)) -> Box:
    """The upright box around points that are turned clockwise. A `ValueError` says why there is none."""
    if not points or not all(len(point) == 2 for point in points):
        raise ValueError("its points are not pairs of numbers")
    if not math.isfinite(degrees + sum(map(sum, points))):
        raise ValueError("it holds a number that is not finite")
    if degrees:  # to multiply by a complex number of length 1 is to turn
        pivot = complex(*about)
        turn = 1j ** (degrees / 90)
        turned = (pivot + (complex(*point) - pivot) * turn for point in points)
        points = [(point.real, point.imag) for point in turned]
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def corners(x1: float, y1: float, x2: float, y2: float) -> list[Point]:
    return [(x1, y1), (x2, y1), (x2, y2), (x1, y2)]


def turned_box(box: Sequence[float], degrees: float) -> Box:
    """The envelope of a box that is turned clockwise about its centre."""
    x1, y1, x2, y2 = box
    return envelope(corners(x1, y1, x2, y2), degrees, ((x1 + x2) / 2, (y1 + y2) / 2))


def box_from_corner(x: float, y: float, width: float, height: float) -> Box:
    if not math.isfinite(x + y + width + height):
        raise ValueError("it holds a number that is not finite")
    return x, y, x + width, y + height


def box_from_centre(x: float, y: float, width: float, height: float) -> Box:
    if not math.isfinite(x + y + width + height):
        raise ValueError("it holds a number that is not finite")
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def ellipse_envelope(x: float, y: float, rx: float, ry: float, degrees: float = 0) -> Box:
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    width, height = math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos)
    return envelope([(x - width, y - height), (x + width, y + height)])


def ellipse_outline(x: float, y: float, rx: float, ry: float, degrees: float = 0) -> Polygons:
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_POINTS, endpoint=False)
    points = complex(x, y) + (rx * np.cos(angles) + 1j * ry * np.sin(angles)) * 1j ** (degrees / 90)
    return Polygons.of(np.column_stack([points.real, points.imag]))


def with_last_pixel(box: Box) -> Box:
    """A box whose corners are the indices of its first and last pixel, in continuous coordinates."""
    x1, y1, x2, y2 = box
    return x1, y1, x2 + 1, y2 + 1
