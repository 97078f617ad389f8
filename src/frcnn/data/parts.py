"""Objects that were drawn as several shapes: parts to join, and holes to cut."""

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import partial

from frcnn.data.builder import NamedBox
from frcnn.data.geometry import Box, NoAreaError, corners, envelope
from frcnn.structures.boxes import MAX_PIXELS, Size
from frcnn.structures.rle import Patch
from frcnn.structures.shapes import Bitmap, Polygons, Shape, united
from frcnn.utils.iteration import grouped


def join_groups(shapes: Iterable[tuple[Hashable, NamedBox]]) -> list[NamedBox]:
    """Shapes with one class and one group are one object, such as a car behind a pole. None is no group."""
    parts_of = grouped(
        (index if group is None else (named.name, group), named)
        for index, (group, named) in enumerate(shapes)
    )
    return [_joined(parts) if len(parts) > 1 else parts[0] for parts in parts_of.values()]


def _joined(parts: list[NamedBox]) -> NamedBox:
    whole = envelope([corner for part in parts for corner in corners(*part.box)])
    outline = partial(_united, parts, whole) if any(part.outline for part in parts) else None
    keypoints = next((part.keypoints for part in parts if part.keypoints), None)
    return parts[0]._replace(box=whole, outline=outline, corners=None, keypoints=keypoints)


def _united(parts: list[NamedBox], whole: Box) -> Shape:
    """A rectangle is a part too, unless it is the box around all the others."""
    return united([_shape(part) for part in parts if part.outline or part.box != whole])


def _shape(named: NamedBox) -> Shape:
    drawn = named.outline() if callable(named.outline) else named.outline
    return drawn or Polygons.of(named.corners or corners(*named.box))


def overlap(first: NamedBox, second: NamedBox) -> bool:
    """Whether their boxes do."""
    return all(
        first.box[axis] < second.box[axis + 2] and second.box[axis] < first.box[axis + 2] for axis in (0, 1)
    )


def with_holes(named: NamedBox, holes: Sequence[NamedBox]) -> NamedBox:
    """What is left of an outlined object. A `ValueError` says why there is nothing."""
    size = Size(*(max(math.ceil(end), 1) for end in named.box[2:]))
    if size.width * size.height > MAX_PIXELS:
        raise ValueError(f"its mask has more than the limit of {MAX_PIXELS:,} pixels")
    whole = _shape(named).patch(size).trimmed()
    left, top, right, bottom = whole.box
    covered = united(list(map(_shape, holes))).mask(size)[top:bottom, left:right] & whole.pixels
    if not covered.any():
        return named
    rest = Patch(left, top, whole.pixels & ~covered).trimmed()
    if not rest.pixels.any():
        raise NoAreaError(f"{holes[0].name} covers all of it")
    return named._replace(box=named.box if rest.box == whole.box else rest.box, outline=Bitmap.of(rest))
