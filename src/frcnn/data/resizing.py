"""Carrying labels over to an image that was resized after labelling, or that was labelled sideways."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from frcnn.data.images import QUARTER_TURNS, ImageHeader
from frcnn.structures.boxes import Floats, Size
from frcnn.structures.corners import moved_corners
from frcnn.structures.shapes import Shape
from frcnn.structures.transform import Transform

_ROUNDING = 1.02  # by which a box that fits may overhang
_OVERHANG = 1.1  # a box that reaches further was not drawn on an image of that size
_MIN_TELLING_BOXES = 20
_MIRRORED_AND_TURNS = {None: (False, 0), 5: (True, 3), 6: (False, 1), 7: (True, 1), 8: (False, 3)}  # by EXIF


@dataclass(frozen=True, eq=False)
class Resize:
    """From the pixels that were labelled to the upright image: perhaps a quarter turn, and then a scaling."""

    recorded: Size
    header: ImageHeader
    boxes: Floats
    """The image's labels, which may show that the recorded size is wrong."""

    @property
    def size(self) -> Size:
        return self.header.size

    @property
    def orientation(self) -> int | None:
        """The EXIF turn that the labelling tool did not apply."""
        is_sideways = (self.recorded.width - self.recorded.height) * (self.size.width - self.size.height) < 0
        return self.header.orientation if is_sideways and self.header.orientation in QUARTER_TURNS else None

    @property
    def upright(self) -> Size:
        return Size(self.recorded.height, self.recorded.width) if self.orientation else self.recorded

    @property
    def is_possible(self) -> bool:
        """Scripts write a size of 0 or 1 where they know none, and they confuse width and height."""
        return min(self.recorded) > 1 and (self.upright == self.size or self.upright != self.size[::-1])

    @property
    def is_resized(self) -> bool:
        return self.is_possible and self.upright != self.size

    @property
    def fits_only_file(self) -> bool:
        return self.reach(self.recorded) > _OVERHANG and self.reach(self.size) <= _ROUNDING

    def reach(self, size: Size) -> float:
        """How far across or down an image of this size the boxes reach, where 1 is its edge."""
        return float((self.boxes[:, 2:] / size).max(initial=0))

    def message(self, name: str, is_wrong: bool) -> str:
        """What follows the label file's name in a warning."""
        if not (is_wrong or self.is_resized):
            return f": the boxes of {name} were drawn sideways; they were turned upright"
        if is_wrong:
            done = "that size cannot be right, so the boxes were taken as they stand"
        else:
            done = f"the labels were {'turned upright and ' if self.orientation else ''}scaled to fit"
        return (
            f" gives {name} the size {self.recorded.width}x{self.recorded.height}, "
            f"but it is {self.size.width}x{self.size.height}; {done}"
        )

    @property
    def transform(self) -> Transform:
        return Transform((0, 0, *self.recorded), self.size, *_MIRRORED_AND_TURNS[self.orientation])

    def moved_objects(self, objects: NDArray[np.void]) -> NDArray[np.void]:
        scales = np.divide(self.size, self.upright)
        moved = objects.copy()
        if self.orientation:
            moved["sides"] = objects["sides"][:, ::-1]
            moved["height"] = moved["sides"][:, 1]
        moved["box"] = self.transform.boxes(objects["box"])
        moved["corners"] = moved_corners(self.transform, objects["corners"])
        moved["sides"] *= scales
        moved["height"] *= scales[1]
        moved["area"] *= scales.prod()
        return moved

    def moved_shape(self, shapes: Sequence[Shape | None], index: int) -> Shape | None:
        shape = shapes[index]
        return shape and shape.transformed(self.transform)


def with_wrong_sizes(resizes: Collection[Resize]) -> set[Resize]:
    """Those of a dataset's resizes that must not be applied, since the recorded size cannot be right."""
    resized = [resize for resize in resizes if resize.is_resized]
    are_stale = _sizes_are_stale(resized)
    impossible = {resize for resize in resizes if not resize.is_possible}
    return impossible | {resize for resize in resized if are_stale or resize.fits_only_file}


def _sizes_are_stale(resized: Sequence[Resize]) -> bool:
    """Whether the boxes are in the files' pixels already, as when a script scaled them but not the sizes."""
    if 4 * sum(resize.fits_only_file for resize in resized) > len(resized):
        return True
    # Many boxes that fill the files, but keep to a corner of the recorded size, are no accident.
    if len({tuple(box) for resize in resized for box in resize.boxes.tolist()}) < _MIN_TELLING_BOXES:
        return False
    in_files = max(resize.reach(resize.size) for resize in resized)
    as_recorded = max(resize.reach(resize.recorded) for resize in resized)
    return as_recorded * _OVERHANG < 1 / _OVERHANG < in_files <= _ROUNDING
