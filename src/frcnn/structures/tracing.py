"""From a shape's pixels to polygons that a person can edit."""

from collections.abc import Iterator, Sequence

import numpy as np
import scipy  # whose parts load on first use
from contourpy import FillType, contour_generator

from frcnn.structures import rle
from frcnn.structures.boxes import Floats, Size
from frcnn.structures.rle import Patch
from frcnn.structures.shapes import Polygons, Shape

_MIN_IOU = 0.99
_TOLERANCES = (4, 2, 1, 0.6, 0.4)  # pixels; the first that keeps the IoU is taken


def polygons_of(shape: Shape, size: Size) -> list[Floats]:
    """A [P, 2] polygon for each of a shape's parts. Polygons that were drawn stay as they are."""
    return list(shape.parts) if isinstance(shape, Polygons) else traced(shape, size)


def traced(shape: Shape, size: Size) -> list[Floats]:
    """Polygons with few points that lie in the image, do not overlap, and cover nearly the same pixels."""
    patch = shape.patch(size)
    parts = contours(patch)
    wanted = rle.from_runs(patch.runs(size), size)
    for tolerance in _TOLERANCES:
        polygons = [joined([_simplified(ring, tolerance) for ring in rings]) for rings in parts]
        if rle.ious([rle.from_polygons(polygons, size)], wanted)[0] >= _MIN_IOU:
            return polygons
    return [joined(rings) for rings in parts]


def contours(patch: Patch) -> list[list[Floats]]:
    """For each connected part, the ring around it and then those around its holes."""
    if not patch.pixels.any():
        return []
    generator = contour_generator(z=np.pad(patch.pixels, 1), fill_type=FillType.OuterOffset)
    corner = np.array([patch.left, patch.top]) - 0.5  # where the centre of the padding's first pixel lies
    return [
        [_corners(ring[:-1]) + corner for ring in np.split(np.asarray(points), np.asarray(offsets)[1:-1])]
        for points, offsets in zip(*generator.filled(0.5, 2), strict=True)
    ]


def joined(rings: Sequence[Floats]) -> Floats:
    """One polygon that visits every ring, by short cuts of no width."""
    forks = _forks(rings)

    def tour(ring: int, entry: int) -> Iterator[Floats]:
        """Around a ring from one of its points, with a detour at each fork."""
        points = np.roll(rings[ring], -entry, axis=0)
        detours = sorted(((fork - entry) % len(points), *branch) for fork, *branch in forks[ring])
        start = 0
        for fork, other, other_entry in detours:
            yield points[start : fork + 1]
            yield from tour(other, other_entry)
            yield rings[other][other_entry][None]
            start = fork
        yield points[start:]

    return np.concatenate(list(tour(0, 0)))


def _forks(rings: Sequence[Floats]) -> list[list[tuple[int, int, int]]]:
    """For each ring, the cuts that leave it: from which of its points, to which ring, and to which point.

    The rings join in random order, in rounds that double their number, each at the nearest point of an
    earlier round. That needs one search tree for each round, and keeps the cuts short.
    """
    forks: list[list[tuple[int, int, int]]] = [[] for _ in rings]
    if len(rings) < 2:
        return forks
    order = [0, *(1 + np.random.default_rng(0).permutation(len(rings) - 1)).tolist()]
    points = np.concatenate([rings[ring] for ring in order])
    starts = np.cumsum([0, *(len(rings[ring]) for ring in order)])
    done = 1
    while done < len(order):
        stop = min(2 * done, len(order))
        tree = scipy.spatial.KDTree(points[: starts[done]])
        distances, nearest = tree.query(points[starts[done] : starts[stop]])
        for place in range(done, stop):
            own = slice(starts[place] - starts[done], starts[place + 1] - starts[done])
            entry = int(distances[own].argmin())
            target = nearest[own][entry]
            parent = int(starts.searchsorted(target, "right")) - 1
            forks[order[parent]].append((int(target - starts[parent]), order[place], entry))
        done = stop
    return forks


def _corners(ring: Floats) -> Floats:
    """The points at which a ring turns."""
    steps = np.diff(ring, axis=0, prepend=ring[-1:], append=ring[:1])
    return ring[steps[:-1, 0] * steps[1:, 1] != steps[:-1, 1] * steps[1:, 0]]


def _simplified(ring: Floats, tolerance: float) -> Floats:
    """The Douglas-Peucker algorithm. A ring that it would flatten is kept."""
    points = np.append(ring, ring[:1], axis=0) @ (1, 1j)
    farthest = int(abs(points - points[0]).argmax())
    kept = [0, farthest]
    spans = [(0, farthest), (farthest, len(ring))]
    while spans:
        start, end = spans.pop()
        chord = points[end] - points[start]
        distances = abs(((points[start:end] - points[start]) * chord.conjugate()).imag)
        if distances.max(initial=0) > tolerance * abs(chord):
            kept.append(middle := start + int(distances.argmax()))
            spans += [(start, middle), (middle, end)]
    return ring[sorted(kept)] if len(kept) > 2 else ring
