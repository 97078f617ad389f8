"""COCO's run-length encoding (RLE) of a mask, which goes down the image's columns and starts with background.

pycocotools compresses, rasterises and intersects. It trusts its input, and hangs on runs that do not add up,
so `areas` must have passed whatever comes from a file.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self, TypedDict

import numpy as np
from pycocotools import mask as coco

from frcnn.core.boxes import Flags, Floats, Ints, Size

_MAX_DIGITS = 7  # of five bits each
_CHECKED_AT_ONCE = 256  # masks, so that the work stays in the processor's cache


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
    if not len(runs) or np.min(runs) < 0 or np.sum(runs, dtype=float) != size.width * size.height:
        raise ValueError(f"its runs do not add up to {size.width}x{size.height} pixels")
    uncompressed = {"size": [size.height, size.width], "counts": runs}
    return _as_text(coco.frPyObjects(uncompressed, size.height, size.width))


def from_polygons(parts: Sequence[Floats], size: Size) -> Rle:
    """The union of [P, 2] polygons, pixel for pixel as COCO has it."""
    if not parts:
        return from_runs([size.width * size.height], size)
    # The rasteriser walks along every edge, and so would take for ever to reach an absurd point.
    reach = 100 * max(size)
    flat = [part.clip(-reach, reach).ravel().tolist() for part in parts]
    return _as_text(coco.merge(coco.frPyObjects(flat, size.height, size.width)))


def decode(rle: Rle) -> Patch:
    """The mask's pixels. Only the columns that hold any are ever made."""
    height, ends = rle["size"][0], _runs([rle["counts"]])[0].cumsum()
    if len(ends) < 2:
        return Patch(0, 0, np.zeros((0, 0), bool))
    left, right = int(ends[0] // height), int(-(-ends[1::2][-1] // height))
    lengths = np.diff(ends.clip(left * height, right * height), prepend=left * height)
    columns = np.repeat(np.arange(len(ends)) % 2 == 1, lengths).reshape(right - left, height)
    return Patch(left, 0, columns.T).trimmed()


def areas(rles: Sequence[Rle]) -> Ints:
    """How many pixels each mask has. A `ValueError` says that one is damaged."""
    pieces = [np.zeros(0, np.int64)]
    for start in range(0, len(rles), _CHECKED_AT_ONCE):
        some = rles[start : start + _CHECKED_AT_ONCE]
        runs, firsts, is_object = _runs([rle["counts"] for rle in some])
        totals = [height * width for height, width in (rle["size"] for rle in some)]
        if runs.min() < 0 or np.add.reduceat(runs, firsts).tolist() != totals:
            raise ValueError("its runs do not add up to its size")
        pieces.append(np.add.reduceat(runs * is_object, firsts))
    return np.concatenate(pieces)


def envelopes(rles: Sequence[Rle]) -> Floats:
    """The [N, 4] boxes around the masks."""
    boxes = np.reshape(coco.toBbox(list(rles)) if len(rles) else [], (-1, 4))
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def ious(rles: list[Rle], other: Rle, *, is_crowd: bool = False) -> Floats:
    """Each mask's intersection with another, over their union, or with a crowd over its own area."""
    return coco.iou(rles, [other], [is_crowd])[:, 0]


def _as_text(rle: dict[str, list[int] | bytes]) -> Rle:
    size, counts = rle["size"], rle["counts"]
    assert isinstance(counts, bytes)
    return {"size": [int(side) for side in size], "counts": counts.decode()}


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
    numbers, longer = (codes[ends] ^ 16).astype(np.int64) - 16, np.flatnonzero(digits > 1)
    for back in range(1, _MAX_DIGITS):
        longer = longer[digits[longer] > back]
        numbers[longer] = 32 * numbers[longer] + (codes[ends[longer] - back] & 31)

    bounds = np.searchsorted(ends, [0, *text_ends])
    firsts, first_of_own = bounds[:-1], np.repeat(bounds[:-1], np.diff(bounds))
    is_object = (np.arange(len(numbers)) - first_of_own) & 1
    sums = np.zeros(len(numbers) + 1, np.int64)  # of every second number; the spare 0 stands before the first
    sums[0:-1:2], sums[1:-1:2] = numbers[0::2].cumsum(), numbers[1::2].cumsum()
    runs = sums[:-1] - sums[first_of_own - is_object]
    runs[firsts] = numbers[firsts]
    return runs, firsts, is_object
