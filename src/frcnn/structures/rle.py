"""COCO's run-length encoding (RLE) of a mask, which goes down the image's columns and starts with background.

pycocotools compresses, rasterises and intersects. It trusts its input, and hangs on runs that do not add up,
so `areas` must have passed whatever comes from a file.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypedDict

import numpy as np
from pycocotools import mask as coco

from frcnn.structures.boxes import MAX_PIXELS, Flags, Floats, Ints, Size
from frcnn.utils.errors import TooLargeError

_MAX_DIGITS = 7  # of five bits each
_CHECKED_AT_ONCE = 256  # masks, so that the work stays in the processor's cache
_MAX_WALK = 1_000_000  # pixels along a polygon's edges; pycocotools takes about 100 bytes for each
_FAR = 1e8  # pixels; pycocotools counts fifths of a pixel in 32 bits
_MERGED_AT_ONCE = 16  # masks; pycocotools takes a time that grows with the square of their number


class Rle(TypedDict):
    size: list[int]
    """Height and width."""
    counts: str


class Patch(NamedTuple):
    """A mask without the empty space around it, which in a large image is nearly all."""

    left: int
    top: int
    pixels: Flags

    @property
    def box(self) -> tuple[int, int, int, int]:
        height, width = self.pixels.shape
        return self.left, self.top, self.left + width, self.top + height

    def transposed(self) -> Self:
        return type(self)(self.top, self.left, self.pixels.T)

    def trimmed(self) -> Self:
        rows, columns = (np.flatnonzero(self.pixels.any(axis)) for axis in (1, 0))
        if not len(rows):
            return type(self)(0, 0, np.zeros((0, 0), bool))
        pixels = self.pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        return type(self)(self.left + int(columns[0]), self.top + int(rows[0]), pixels)

    def paste(self, mask: Flags) -> Flags:
        """Add it to a whole image's mask, which is returned."""
        left, top, right, bottom = self.box
        mask[top:bottom, left:right] |= self.pixels
        return mask

    def runs(self, size: Size) -> Ints:
        """The lengths of the runs in an image of this size."""
        columns, rows = np.nonzero(np.diff(self.pixels.T, prepend=False, append=False))
        changes, counts = np.unique((columns + self.left) * size.height + rows + self.top, return_counts=True)
        # A change that comes twice is a run that goes on from the foot of one column to the top of the next.
        changes = changes[(counts == 1) & (changes < size.width * size.height)]
        return np.diff(changes, prepend=0, append=size.width * size.height)


def size_of(rle: Rle) -> Size:
    return Size(rle["size"][1], rle["size"][0])


def from_runs(runs: Sequence[int] | Ints, size: Size) -> Rle:
    _check_size(size)
    if not len(runs) or np.min(runs) < 0 or np.sum(runs, dtype=float) != size.width * size.height:
        raise ValueError(f"its runs do not add up to {size.width}x{size.height} pixels")
    uncompressed = {"size": [size.height, size.width], "counts": runs}
    return _as_text(coco.frPyObjects(uncompressed, size.height, size.width))


def from_polygons(parts: Sequence[Floats], size: Size) -> Rle:
    """The union of [P, 2] polygons, pixel for pixel as COCO has it."""
    _check_size(size)
    return union([_from_polygon(part.clip(-_FAR, _FAR), size) for part in parts], size)


def union(rles: Sequence[Rle], size: Size) -> Rle:
    while len(rles) > 1:
        starts = range(0, len(rles), _MERGED_AT_ONCE)
        rles = [_as_text(coco.merge(list(rles[start : start + _MERGED_AT_ONCE]))) for start in starts]
    return rles[0] if rles else from_runs([size.width * size.height], size)


def _from_polygon(points: Floats, size: Size) -> Rle:
    ends = np.concatenate([points[1:], points[:1]])
    if abs(ends - points).sum() <= _MAX_WALK:
        return _as_text(coco.frPyObjects([points.ravel().tolist()], size.height, size.width)[0])
    # pycocotools would store every step of every edge, in the image or not, and crash for want of memory.
    changes = np.zeros(0, np.int64)
    step = max(_MAX_WALK // size.width, 1)
    for first in range(0, len(points), step):
        crossings = _crossings(points[first : first + step], ends[first : first + step], size)
        places, counts = np.unique(np.concatenate([changes, crossings]), return_counts=True)
        changes = places[counts % 2 == 1]
    total = size.width * size.height
    return from_runs(np.diff(changes[changes < total], prepend=0, append=total), size)


def _crossings(starts: Floats, ends: Floats, size: Size) -> Ints:
    """Where edges cross the middle of a column: the index, down the columns, of the first pixel below."""
    # An edge and its reverse must round alike, or a cut of no width would show.
    is_reversed = (starts[:, 0] > ends[:, 0])[:, None]
    x1, y1 = np.where(is_reversed, ends, starts).T
    x2, y2 = np.where(is_reversed, starts, ends).T
    firsts, stops = np.ceil(np.stack([x1, x2]) - 0.5).clip(0, size.width).astype(np.int64)
    counts = stops - firsts
    edges = np.repeat(np.arange(len(counts)), counts)
    columns = np.arange(len(edges)) + (stops - counts.cumsum())[edges]
    heights = y1[edges] + (y2 - y1)[edges] * (columns + 0.5 - x1[edges]) / (x2 - x1)[edges]
    return columns * size.height + np.ceil(heights - 0.5).clip(0, size.height).astype(np.int64)


def _check_size(size: Size) -> None:
    """Beyond the limit, the lengths of runs overflow in pycocotools."""
    if size.width * size.height > MAX_PIXELS:
        raise TooLargeError(
            f"a mask of {size.width}x{size.height} has more than the limit of {MAX_PIXELS:,} pixels"
        )


def decode(rle: Rle) -> Patch:
    """The mask's pixels. Only the columns that hold any are made, where pycocotools would make the image."""
    height = rle["size"][0]
    ends = _runs([rle["counts"]])[0].cumsum()
    if len(ends) < 2:
        return Patch(0, 0, np.zeros((0, 0), bool))
    left = int(ends[0] // height)
    right = int(-(-ends[1::2][-1] // height))
    lengths = np.diff(ends.clip(left * height, right * height), prepend=left * height)
    columns = np.repeat(np.arange(len(ends)) % 2 == 1, lengths).reshape(right - left, height)
    return Patch(left, 0, columns.T).trimmed()


def areas(rles: Sequence[Rle]) -> Ints:
    """How many pixels each mask has. A `ValueError` says that one is damaged."""
    pieces = [np.zeros(0, np.int64)]
    for start in range(0, len(rles), _CHECKED_AT_ONCE):
        runs, firsts, is_object = _checked_runs(rles[start : start + _CHECKED_AT_ONCE])
        pieces.append(np.add.reduceat(runs * is_object, firsts))
    return np.concatenate(pieces)


def envelopes(rles: Sequence[Rle]) -> Floats:
    """The [N, 4] boxes around the masks."""
    boxes = np.reshape(coco.toBbox(list(rles)) if len(rles) else [], (-1, 4))
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def areas_and_envelopes(rles: Sequence[Rle]) -> tuple[Ints, Floats]:
    """Both of the above for many masks, which are then decoded only once."""
    starts = range(0, len(rles), _CHECKED_AT_ONCE)
    table = np.vstack(
        [np.zeros((0, 5), np.int64), *(_measured(rles[n : n + _CHECKED_AT_ONCE]) for n in starts)]
    )
    return table[:, 0], table[:, 1:].astype(float)


def _checked_runs(rles: Sequence[Rle]) -> tuple[Ints, Ints, Ints]:
    runs, firsts, is_object = _runs([rle["counts"] for rle in rles])
    totals = [height * width for height, width in (rle["size"] for rle in rles)]
    if runs.min() < 0 or np.add.reduceat(runs, firsts).tolist() != totals:
        raise ValueError("its runs do not add up to its size")
    return runs, firsts, is_object


def _measured(rles: Sequence[Rle]) -> Ints:
    """Each mask's area and envelope, as one row."""
    runs, firsts, is_object = _checked_runs(rles)
    totals = np.add.reduceat(runs, firsts)
    filled = np.flatnonzero(runs * is_object > 0)
    bounds = np.searchsorted(filled, [*firsts, len(runs)])
    counts = np.diff(bounds)
    lengths = runs[filled]
    starts = runs.cumsum()[filled] - lengths - np.repeat(np.cumsum(totals) - totals, counts)
    heights = np.repeat([rle["size"][0] for rle in rles], counts)
    tops = starts % heights
    bottoms = tops + lengths
    tops[bottoms > heights] = 0  # such a run goes on in the next column

    first = bounds[:-1][counts > 0]
    last = bounds[1:][counts > 0] - 1
    table = np.zeros((len(rles), 5), np.int64)
    table[counts > 0] = np.column_stack(
        [
            np.add.reduceat(lengths, first),
            starts[first] // heights[first],
            np.minimum.reduceat(tops, first),
            (starts[last] + lengths[last] - 1) // heights[last] + 1,
            np.minimum(np.maximum.reduceat(bottoms, first), heights[first]),
        ]
    )
    return table


def ious(rles: list[Rle], other: Rle, *, is_crowd: bool = False) -> Floats:
    """Each mask's intersection with another, over their union, or with a crowd over its own area."""
    return coco.iou(rles, [other], [is_crowd])[:, 0]


def _as_text(rle: dict[str, Any]) -> Rle:
    return {"size": [int(side) for side in rle["size"]], "counts": rle["counts"].decode()}


def _runs(texts: Sequence[str]) -> tuple[Ints, Ints, Ints]:
    """The runs of several masks end to end, where each mask's begin, and 1 for those that are not background.

    A number is signed, and has five bits in each character, lowest first. A sixth bit says that more follow.
    From the fourth on, a number is the difference from the run before last.
    """
    codes = np.frombuffer("".join(texts).encode("ascii", "replace"), np.uint8) - np.uint8(ord("0"))
    text_ends = np.cumsum([len(text) for text in texts])
    ends = np.flatnonzero(codes < 32)
    digits = np.diff(ends, prepend=-1)
    if not all(texts) or codes.max() > 63 or codes[text_ends - 1].max() > 31 or digits.max() > _MAX_DIGITS:
        raise ValueError("its counts are not COCO's compressed RLE")
    numbers = (codes[ends] ^ 16).astype(np.int64) - 16
    longer = np.flatnonzero(digits > 1)
    for back in range(1, _MAX_DIGITS):
        longer = longer[digits[longer] > back]
        numbers[longer] = 32 * numbers[longer] + (codes[ends[longer] - back] & 31)

    bounds = np.searchsorted(ends, [0, *text_ends])
    firsts = bounds[:-1]
    first_of_own = np.repeat(bounds[:-1], np.diff(bounds))
    is_object = (np.arange(len(numbers)) - first_of_own) & 1
    sums = np.zeros(len(numbers) + 1, np.int64)  # of every second number; the spare 0 stands before the first
    sums[0:-1:2] = numbers[0::2].cumsum()
    sums[1:-1:2] = numbers[1::2].cumsum()
    runs = sums[:-1] - sums[first_of_own - is_object]
    runs[firsts] = numbers[firsts]
    return runs, firsts, is_object
