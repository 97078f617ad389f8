"""Lines and zones, and what crosses or occupies them. An object is where the centre of its box is."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from frcnn.structures.boxes import Flags, Floats, Ints, Size, sides
from frcnn.utils.console import log, shortened
from frcnn.utils.errors import SettingError
from frcnn.video.tracking.motion import Tracks, centres

Points = tuple[tuple[float, float], ...]

_CLEARANCE = 0.4  # of a box's extent across the line
_MAX_COORDINATE = 1e9
_MAX_CLASSES = 4


class Crossing(NamedTuple):
    id: int
    name: str
    way: str


@dataclass(frozen=True)
class Line:
    points: Points
    counts: dict[str, dict[str, int]]
    """By class, how many have crossed "in" and "out" so far."""
    crossings: tuple[Crossing, ...] = field(default=(), repr=False)
    """Those that this frame added to the counts."""


@dataclass(frozen=True)
class Zone:
    points: Points
    counts: dict[str, int]
    """By class, how many are inside now."""
    occupants: dict[int, str] = field(default_factory=dict, repr=False)
    """The class of each of them, by its id."""


def format_counts(counts: Mapping[str, int], limit: int = _MAX_CLASSES) -> str:
    """Such as `3 car, 1 bus`, commonest first."""
    ordered = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    return shortened([f"{count} {name}" for name, count in ordered if count], limit) or "none"


def format_crossings(line: Line, limit: int = _MAX_CLASSES) -> str:
    ways = {way: {name: counts[way] for name, counts in line.counts.items()} for way in ("in", "out")}
    return "; ".join(f"{way}: {format_counts(counts, limit)}" for way, counts in ways.items())


def line_points(given: ArrayLike | str) -> Points:
    points = _points(given)
    if len(points) != 2 or points[0] == points[1]:
        raise SettingError(f"a line is two different points, X1,Y1,X2,Y2 in pixels, not {given!r}")
    return points


def zone_points(given: ArrayLike | str) -> Points:
    points = _points(given)
    if len(points) < 3 or np.linalg.matrix_rank(np.subtract(points, points[0])) < 2:
        raise SettingError(
            f"a zone is three or more corners around an area, X1,Y1,X2,Y2,X3,Y3... in pixels, not {given!r}"
        )
    return points


def _points(given: ArrayLike | str) -> Points:
    """The points of a flat list, of pairs or of text, or none if it is anything else."""
    try:
        numbers = np.array(given.replace(",", " ").split() if isinstance(given, str) else given, float)
        pairs = numbers.reshape(-1, 2)
    except (TypeError, ValueError):
        return ()
    return tuple((x, y) for x, y in pairs.tolist()) if (abs(pairs) < _MAX_COORDINATE).all() else ()


def warn_if_misplaced(points: Points, size: Size) -> None:
    """Of a line or a zone that is likely to count nothing in frames of this size."""
    place = ",".join(f"{number:g}" for point in points for number in point)
    frame = f"the {size.width}x{size.height} frame"
    if (np.max(points, axis=0) <= 0).any() or (np.min(points, axis=0) >= size).any():
        log.warning("%s lies outside %s or on its edge, and will count nothing", place, frame)
    elif np.max(points) <= 1:
        log.warning("%s looks like fractions, but lines and zones are in pixels of %s", place, frame)


def inward(points: ArrayLike) -> Floats:
    """The unit vector of "in" for [..., 2, 2] lines: to the left of someone who walks along the line."""
    along = np.diff(points, axis=-2)[..., 0, :]
    return along[..., ::-1] * (1, -1) / np.linalg.norm(along, axis=-1, keepdims=True)


class LineCounter:
    """A crossing counts at once, and the next only when the object has been clear of the line in between."""

    def __init__(self, lines: Sequence[Points]) -> None:
        self._lines = lines
        ends = np.array(lines, float).reshape(-1, 2, 2)
        self._inward = inward(ends).T
        self._offsets = (ends[:, 0] * inward(ends)).sum(axis=1)
        self._counts: list[dict[str, dict[str, int]]] = [{} for _ in lines]
        self._crossings: list[list[Crossing]] = [[] for _ in lines]
        each_line = (len(lines),)
        self.fields: list[Any] = [
            ("last_centre", float, 2),
            ("counted_inside", bool, each_line),
            ("was_clear", bool, each_line),
            ("passed_between_ends", bool, each_line),
        ]
        """What each track has to remember. It lies in the track's own row, and so is dropped with it."""

    def start(self, tracks: Tracks, boxes: Floats) -> None:
        depth = self._depths(centres(boxes))
        tracks["last_centre"] = centres(boxes)
        tracks["counted_inside"] = depth > 0
        tracks["was_clear"] = self._is_clear(depth, boxes)

    def update(self, tracks: Tracks, boxes: Floats, names: Sequence[str]) -> None:
        """Move each track to its box. One that is not confirmed yet is counted once it is."""
        if not self._lines:
            return
        before = tracks["last_centre"]
        now = centres(boxes)
        depth = self._depths(now)  # [tracks, lines]
        is_inside = depth > 0
        for row, line in zip(*np.nonzero(is_inside != (self._depths(before) > 0)), strict=True):
            tracks["passed_between_ends"][row, line] = _separates(before[row], now[row], self._lines[line])
        tracks["last_centre"] = now

        is_clear = self._is_clear(depth, boxes)
        has_crossed = (is_inside != tracks["counted_inside"]) & (tracks["was_clear"] | is_clear)
        has_crossed &= tracks["id"][:, None] > 0
        for row, line in zip(*np.nonzero(has_crossed & tracks["passed_between_ends"]), strict=True):
            name = names[tracks["label"][row]]
            way = "in" if is_inside[row, line] else "out"
            self._counts[line].setdefault(name, {"in": 0, "out": 0})[way] += 1
            self._crossings[line].append(Crossing(int(tracks["id"][row]), name, way))
        tracks["counted_inside"] ^= has_crossed
        tracks["was_clear"] = is_clear | (tracks["was_clear"] & ~has_crossed)

    def lines(self) -> tuple[Line, ...]:
        """Each with its counts so far, and with its crossings since the last call."""
        crossings = self._crossings
        self._crossings = [[] for _ in self._lines]
        return tuple(
            Line(points, {name: dict(ways) for name, ways in counts.items()}, tuple(new))
            for points, counts, new in zip(self._lines, self._counts, crossings, strict=True)
        )

    def _is_clear(self, depth: Floats, boxes: Floats) -> Flags:
        return abs(depth) > _CLEARANCE * sides(boxes) @ abs(self._inward)

    def _depths(self, points: Floats) -> Floats:
        """How far each point lies on the "in" side of each line."""
        return points @ self._inward - self._offsets


def _separates(start: Floats, end: Floats, points: Points) -> bool:
    """Whether two points lie on either side of the straight line from `start` to `end`."""
    x1, y1 = start.tolist()
    x2, y2 = end.tolist()
    first, second = ((x2 - x1) * (y - y1) - (y2 - y1) * (x - x1) for x, y in points)
    return first * second <= 0


def count_inside(corners: Points, points: Floats, ids: Ints, labels: Ints, names: Sequence[str]) -> Zone:
    is_inside = _are_inside(corners, points)
    inside = [names[label] for label in labels[is_inside].tolist()]
    return Zone(corners, dict(Counter(inside)), dict(zip(ids[is_inside].tolist(), inside, strict=True)))


def zone_cells(zones: Sequence[Zone], boxes: Floats, is_counted: Flags) -> list[str | None]:
    """For each box, the numbers of the zones that count it, such as `1` or `1 3`."""
    is_inside = [_are_inside(zone.points, centres(boxes)) & is_counted for zone in zones]
    return [
        " ".join(str(number) for number, flags in enumerate(is_inside, 1) if flags[row]) or None
        for row in range(len(boxes))
    ]


def is_clear_of_edges(corners: Points, box: Floats) -> bool:
    """Whether a box's centre is further from a zone's outline than jitter would take it."""
    # In units of the box's sides, and from its centre.
    starts = (np.array(corners) - centres(box[None])) / np.maximum(sides(box[None]), 1)
    edges = np.roll(starts, -1, axis=0) - starts
    along = -(starts * edges).sum(axis=1) / np.maximum((edges**2).sum(axis=1), 1e-12)
    nearest = starts + along.clip(0, 1)[:, None] * edges
    return bool(np.linalg.norm(nearest, axis=1).min() > _CLEARANCE)


def _are_inside(corners: Points, points: Floats) -> Flags:
    """A point is inside if a ray from it to the right meets an odd number of edges."""
    x1, y1 = np.array(corners).T
    x2, y2 = np.array([*corners[1:], corners[0]]).T
    x, y = points.T[..., None]
    is_level_with = (y1 > y) != (y2 > y)
    is_left_of = ((x2 - x1) * (y - y1) > (x - x1) * (y2 - y1)) == (y2 > y1)
    return np.logical_xor.reduce(is_level_with & is_left_of, axis=1)
