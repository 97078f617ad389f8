"""The shape that an object may have beside its box: polygons, a bitmap, or a network's soft mask.

None holds a whole image's pixels, and each moves without being resampled. Pixels are made on demand.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from frcnn.structures import rle
from frcnn.structures.boxes import Flags, Floats, Ints, Size
from frcnn.structures.rle import Patch, Rle
from frcnn.structures.transform import Transform, Window

_OUTSIDE = -0.5  # the level around a soft mask, which is a probability of 0


class Shape(ABC):
    @property
    @abstractmethod
    def envelope(self) -> Window:
        """A box that holds it."""

    @abstractmethod
    def transformed(self, transform: Transform) -> Self: ...

    @abstractmethod
    def patch(self, size: Size) -> Patch:
        """The pixels that it covers in an image of this size."""

    def encoded(self, size: Size) -> Rle:
        return rle.from_runs(self.patch(size).runs(size), size)

    def mask(self, size: Size) -> Flags:
        return self.patch(size).paste(np.zeros((size.height, size.width), bool))


@dataclass(frozen=True, eq=False, slots=True)
class Polygons(Shape):
    """The union of some polygons. One that has a hole reaches it by a cut of no width."""

    parts: tuple[Floats, ...]
    """Each is [P, 2], in continuous coordinates."""

    @classmethod
    def of(cls, *parts: ArrayLike) -> Self:
        """From pairs of numbers, or flat lists of them. A part with under three points covers nothing."""
        arrays = [np.asarray(part, np.float64) for part in parts]
        if any(array.size % 2 or not np.isfinite(array).all() for array in arrays):
            raise ValueError("its points are not pairs of finite numbers")
        return cls(tuple(array.reshape(-1, 2) for array in arrays if array.size >= 6))

    @property
    def envelope(self) -> Window:
        points = np.concatenate(self.parts) if self.parts else np.zeros((1, 2))
        x1, y1 = points.min(axis=0).tolist()
        x2, y2 = points.max(axis=0).tolist()
        return x1, y1, x2, y2

    def transformed(self, transform: Transform) -> Self:
        return type(self)(tuple(map(transform.points, self.parts)))

    def patch(self, size: Size) -> Patch:
        return rle.decode(self.encoded(size))

    def encoded(self, size: Size) -> Rle:
        return rle.from_polygons(self.parts, size)


@dataclass(frozen=True, eq=False, slots=True)
class Bitmap(Shape):
    """A grid of pixels, which is kept encoded and is stretched over a window of the image."""

    grid: Rle
    window: Window
    mirrored: bool = False

    @classmethod
    def of(cls, patch: Patch) -> Self:
        left, top, pixels = patch.trimmed()
        size = Size(max(pixels.shape[1], 1), max(pixels.shape[0], 1))
        grid = rle.from_runs(Patch(0, 0, pixels).runs(size), size)
        return cls(grid, (left, top, left + size.width, top + size.height))

    @classmethod
    def of_image(cls, encoded: Rle) -> Self:
        return cls(encoded, (0, 0, *rle.size_of(encoded)))

    @property
    def envelope(self) -> Window:
        x1, y1, x2, y2 = self.window
        stretch = Transform((0, 0, *rle.size_of(self.grid)), Size(1, 1), self.mirrored)
        fractions = stretch.boxes(rle.envelopes([self.grid]))[0]
        return tuple((np.tile((x1, y1), 2) + fractions * np.tile((x2 - x1, y2 - y1), 2)).tolist())

    def transformed(self, transform: Transform) -> Self:
        mirrored = self.mirrored != transform.mirrored
        window = _moved(self.window, transform)
        if not transform.turns:
            return replace(self, window=window, mirrored=mirrored)
        size = rle.size_of(self.grid)
        turn = Transform((0, 0, *size), size.turned(transform.turns), mirrored, transform.turns)
        source = rle.decode(self.grid)
        left, top, _, _ = map(int, _moved(source.box, turn))
        runs = Patch(left, top, turn.oriented(source.pixels)).runs(turn.size)
        return type(self)(rle.from_runs(runs, turn.size), window)

    def patch(self, size: Size) -> Patch:
        source = rle.decode(self.grid)
        x1, y1, x2, y2 = self.window
        grid = rle.size_of(self.grid)
        left, across = _centres(x1, x2, size.width)
        top, down = _centres(y1, y2, size.height)
        columns = ((1 - across if self.mirrored else across) * grid.width).astype(int) - source.left
        rows = (down * grid.height).astype(int) - source.top
        in_rows, in_columns = (
            np.flatnonzero((indices >= 0) & (indices < length))
            for indices, length in zip((rows, columns), source.pixels.shape, strict=True)
        )
        if not (len(in_rows) and len(in_columns)):
            return Patch(0, 0, np.zeros((0, 0), bool))
        pixels = source.pixels[rows[in_rows]][:, columns[in_columns]]
        return Patch(left + int(in_columns[0]), top + int(in_rows[0]), pixels)

    def encoded(self, size: Size) -> Rle:
        is_whole = rle.size_of(self.grid) == size and self.window == (0, 0, *size) and not self.mirrored
        return self.grid if is_whole else Shape.encoded(self, size)


@dataclass(frozen=True, eq=False, slots=True)
class SoftMask(Shape):
    """What a mask head gives: a small grid of levels over a box, which are positive inside the object.

    The levels are interpolated first, so that the edge is smooth at any size.
    """

    levels: NDArray[np.float16]
    window: Window
    snaps_to_pixels: bool = False

    @property
    def envelope(self) -> Window:
        return self.window

    def transformed(self, transform: Transform) -> Self:
        return replace(self, levels=transform.oriented(self.levels), window=_moved(self.window, transform))

    def patch(self, size: Size) -> Patch:
        cells = len(self.levels)
        x1, y1, x2, y2 = self.window
        if self.snaps_to_pixels:
            x1, x2 = _snapped(x1, x2, cells)
            y1, y2 = _snapped(y1, y2, cells)
        left, across = _centres(x1, x2, size.width)
        top, down = _centres(y1, y2, size.height)
        levels = np.pad(self.levels.astype(np.float32), 1, constant_values=_OUTSIDE)
        levels = _rows_at(levels.T, across * cells + 0.5).T
        return Patch(left, top, _rows_at(np.ascontiguousarray(levels), down * cells + 0.5) > 0).trimmed()


@dataclass(frozen=True, eq=False, slots=True)
class Parts(Shape):
    """The union of shapes of any kinds."""

    shapes: tuple[Shape, ...]

    @property
    def envelope(self) -> Window:
        boxes = np.array([shape.envelope for shape in self.shapes], float)
        x1, y1 = boxes[:, :2].min(axis=0).tolist()
        x2, y2 = boxes[:, 2:].max(axis=0).tolist()
        return x1, y1, x2, y2

    def transformed(self, transform: Transform) -> Self:
        return type(self)(tuple(shape.transformed(transform) for shape in self.shapes))

    def patch(self, size: Size) -> Patch:
        return rle.decode(self.encoded(size))

    def encoded(self, size: Size) -> Rle:
        return rle.union([shape.encoded(size) for shape in self.shapes], size)


def soft_masks(levels: Floats, boxes: Floats, snaps_to_pixels: bool) -> tuple[SoftMask | None, ...]:
    """A shape for each of [N, 4] boxes. Those past the [M, S, S] levels have none."""
    grids = levels.astype(np.float16)
    masks = (
        SoftMask(grid, tuple(box), snaps_to_pixels) for grid, box in zip(grids, boxes.tolist(), strict=False)
    )
    return (*masks, *[None] * (len(boxes) - len(grids)))


def united(shapes: Sequence[Shape]) -> Shape:
    """One object of several parts."""
    polygons = [shape for shape in shapes if isinstance(shape, Polygons)]
    if len(polygons) == len(shapes):
        return Polygons(tuple(part for shape in polygons for part in shape.parts))
    return Parts(tuple(shapes))


def pasted(shapes: Iterable[Shape | None], size: Size) -> Flags:
    """The [N, H, W] masks. That of an object without a shape is empty."""
    listed = list(shapes)
    masks = np.zeros((len(listed), size.height, size.width), bool)
    for mask, shape in zip(masks, listed, strict=True):
        if shape is not None:
            shape.patch(size).paste(mask)
    return masks


def _moved(window: Window, transform: Transform) -> Window:
    return tuple(transform.boxes(np.array([window], float))[0].tolist())


def _centres(start: float, end: float, length: int) -> tuple[int, Floats]:
    """Along one axis, the first pixel whose centre is in a span, and how far along the span each one is."""
    first, last = (min(max(int(np.ceil(edge - 0.5)), 0), length) for edge in (start, end))
    return first, (np.arange(first, last) + 0.5 - start) / max(end - start, 1e-9)


def _rows_at(grid: Floats, places: Floats) -> Floats:
    """Rows that are interpolated between those of a grid."""
    before: Ints = places.astype(int)
    rows = np.diff(grid, axis=0)[before]
    rows *= (places - before).astype(grid.dtype)[:, None]
    rows += grid[before]
    return rows


def _snapped(start: float, end: float, cells: int) -> tuple[float, float]:
    """torchvision widens a box by a cell, cuts its corners to whole numbers, and includes the last pixel."""
    cell = (end - start) / cells
    start = int(start - cell)
    end = int(end + cell) + 1
    cell = (end - start) / (cells + 2)
    return start + cell, end - cell
