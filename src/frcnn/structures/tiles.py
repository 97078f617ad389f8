"""Cutting a large image into overlapping tiles, and merging their detections, much as SAHI does.

Tiles come in levels, each twice as large as the last, up to the whole image. An object that is no longer
than a level's overlap lies whole in one of its tiles, and a longer one is left to the next level as well.
"""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np

from frcnn.structures.boxes import Flags, Floats, Size, intersection, sides
from frcnn.structures.instances import ArrayInstances, concatenate, without_duplicates

_OVERLAP = 0.5  # an object near a seam lacks context, and this gives it a tile in which it is central
_EDGE = 0.01  # of a tile; a box that ends this near a seam is taken to be cut by it
_SLACK = 1.25  # an image this much larger than a tile is still taken whole


@dataclass(frozen=True)
class Tile:
    window: tuple[int, int, int, int]
    """Corners in the image's pixels."""
    seams: tuple[bool, ...]
    """Whether the image goes on past the left, top, right and bottom."""
    min_side: float
    """Objects whose long side is shorter are left to the finer levels."""

    @property
    def size(self) -> Size:
        return Size(self.window[2] - self.window[0], self.window[3] - self.window[1])

    def owns(self, boxes: Floats) -> Flags:
        """Which boxes, in the image's pixels, lie whole in the tile and are large enough for its level."""
        margins = np.hstack([boxes[:, :2] - self.window[:2], self.window[2:] - boxes[:, 2:]])
        cut = (margins < _EDGE * max(self.size)) & self.seams
        return ~cut.any(axis=1) & (sides(boxes).max(axis=1) >= self.min_side)


def tiles_of(size: Size, side: int, overlap: float = _OVERLAP) -> list[Tile]:
    """The tiles of every level, finest first. The last is the whole image; with a `side` of 0 it is all."""
    tiles = []
    min_side = 0.0
    while side and max(size) > _SLACK * side:
        columns, rows = (_spans(length, side, overlap) for length in size)
        for (top, bottom), (left, right) in product(rows, columns):
            seams = left > 0, top > 0, right < size.width, bottom < size.height
            tiles.append(Tile((left, top, right, bottom), seams, min_side))
        min_side = (overlap - 2 * _EDGE) * side
        side *= 2
    return [*tiles, Tile((0, 0, *size), (False,) * 4, min_side)]


def _spans(length: int, side: int, overlap: float) -> list[tuple[int, int]]:
    count = max(math.ceil((length - side) / ((1 - overlap) * side)), 0) + 1
    starts = np.linspace(0, max(length - side, 0), count).round().astype(int).tolist()
    return [(start, min(start + side, length)) for start in starts]


def merge(tiles: list[Tile], found_by_tile: list[ArrayInstances], iou: float) -> ArrayInstances:
    """One image's detections, best first, in which an object that several tiles found keeps one box.

    Suppression goes tile by tile, so that its cost grows with the image's area and not with its square.
    """
    pairs = zip(tiles, found_by_tile, strict=True)
    found = concatenate([part[tile.owns(part.boxes)] for tile, part in pairs])
    boxes = found.boxes
    alive = np.ones(len(boxes), bool)
    for tile in (tile for tile in tiles if not tile.min_side):
        near = np.flatnonzero(alive & (intersection(boxes, np.array(tile.window, boxes.dtype)) > 0))
        alive[near] = False
        alive[near[without_duplicates(found[near], iou, by_class=True)]] = True
    kept = np.flatnonzero(alive)
    return found[kept[np.argsort(-found.scores[kept], kind="stable")]]
