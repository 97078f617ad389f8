"""Carrying labels over to an image that was resized after labelling, or that was labelled sideways."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from frcnn.data.dataset import NO_SHAPE, Dataset, Objects, Sample
from frcnn.data.deferred import DeferredShapes, LazyShape
from frcnn.data.images import QUARTER_TURNS
from frcnn.data.outlines import has_outline
from frcnn.data.problems import Fault, Problem
from frcnn.structures.boxes import Floats, Size
from frcnn.structures.rle import Patch
from frcnn.structures.shapes import Bitmap, Polygons, Shape
from frcnn.structures.transform import Transform

_ROUNDING = 1.02  # by which a box that fits may overhang
_OVERHANG = 1.1  # a box that reaches further was not drawn on an image of that size
_MIN_TELLING_BOXES = 20


class Header(NamedTuple):
    """What an image's file says of it."""

    size: Size
    """Once it is upright."""
    orientation: int


def fitted_to_images(dataset: Dataset, headers: Mapping[Sample, Header]) -> tuple[Dataset, list[Problem]]:
    """Give each sample that has a header the size of its upright image, and labels in those pixels."""
    changes = {
        sample: _Change.of(sample.size, header)
        for sample, header in headers.items()
        if sample.size not in (None, header.size)
    }
    resized = {sample: change for sample, change in changes.items() if change.is_resized}
    are_stale = _sizes_are_stale(resized)
    samples = []
    problems = []
    for sample in dataset.samples:
        if change := changes.get(sample):
            is_wrong = not change.is_possible or (
                change.is_resized and (are_stale or _fits_only_file(sample, change))
            )
            samples.append(replace(sample, size=change.size) if is_wrong else change.applied(sample))
            problems.append(Problem(Fault.SIZE, _message(sample, change, is_wrong)))
        elif sample.size is None and sample in headers:
            samples.append(replace(sample, size=headers[sample].size))
        else:
            samples.append(sample)
    return dataset.with_samples(samples), problems


class _Change(NamedTuple):
    """From the pixels that were labelled to the upright image: perhaps a quarter turn, and then a scaling."""

    recorded: Size
    orientation: int | None
    """The EXIF turn that the labelling tool did not apply."""
    size: Size

    @classmethod
    def of(cls, recorded: Size | None, header: Header) -> "_Change":
        assert recorded is not None
        size, orientation = header
        is_sideways = (recorded.width - recorded.height) * (size.width - size.height) < 0
        return cls(recorded, orientation if is_sideways and orientation in QUARTER_TURNS else None, size)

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
    def scales(self) -> Floats:
        return np.divide(self.size, self.upright)

    def applied(self, sample: Sample) -> Sample:
        objects = self._objects(sample.objects)
        shapes = sample.instances().shapes or ()
        if shapes:
            objects["shape"] = np.where(has_outline(objects), np.arange(len(objects)), NO_SHAPE)
            notices = sample.shapes.notices if isinstance(sample.shapes, DeferredShapes) else ()
            shapes = DeferredShapes(sample.source, len(shapes), partial(self._shapes, shapes), notices)
        regions = self._objects(sample.regions)
        return replace(sample, size=self.size, objects=objects, regions=regions, shapes=shapes)

    def turned(self, boxes: Floats) -> Floats:
        if not self.orientation:
            return boxes
        y1, x1, y2, x2 = boxes.T  # every quarter turn is a transposition, then mirrorings
        if self.orientation in (6, 7):
            x1, x2 = self.upright.width - x2, self.upright.width - x1
        if self.orientation in (7, 8):
            y1, y2 = self.upright.height - y2, self.upright.height - y1
        return np.stack([x1, y1, x2, y2], axis=1)

    def _objects(self, objects: Objects) -> Objects:
        moved = objects.copy()
        if self.orientation:
            moved["sides"] = objects["sides"][:, ::-1]
            moved["height"] = moved["sides"][:, 1]
        moved["box"] = self.turned(objects["box"]) * np.tile(self.scales, 2)
        moved["sides"] *= self.scales
        moved["height"] *= self.scales[1]
        moved["area"] *= self.scales.prod()
        return moved

    def _shapes(self, shapes: Sequence[Shape | None]) -> list[LazyShape]:
        return [partial(self._shape, shapes, index) for index in range(len(shapes))]

    def _shape(self, shapes: Sequence[Shape | None], index: int) -> Shape | None:
        if (shape := shapes[index]) is None:
            return None
        if self.orientation:
            shape = self._turned_shape(shape)
        return shape.transformed(Transform.resize(self.upright, self.size))

    def _turned_shape(self, shape: Shape) -> Shape:
        if isinstance(shape, Polygons):  # a point is a box of no size
            return Polygons.of(*(self.turned(np.tile(part, 2))[:, :2] for part in shape.parts))
        patch = shape.patch(self.recorded)
        left, top, _, _ = self.turned(np.array([patch.box], float))[0]
        down = -1 if self.orientation in (7, 8) else 1
        across = -1 if self.orientation in (6, 7) else 1
        return Bitmap.of(Patch(int(left), int(top), patch.pixels.T[::down, ::across]))


def _reach(sample: Sample, size: Size) -> float:
    """How far across or down an image of this size the boxes reach, where 1 is its edge."""
    return float((sample.objects["box"][:, 2:] / size).max(initial=0))


def _fits_only_file(sample: Sample, change: _Change) -> bool:
    return _reach(sample, change.recorded) > _OVERHANG and _reach(sample, change.size) <= _ROUNDING


def _sizes_are_stale(resized: Mapping[Sample, _Change]) -> bool:
    """Whether the boxes are in the files' pixels already, as when a script scaled them but not the sizes."""
    if 4 * sum(_fits_only_file(*pair) for pair in resized.items()) > len(resized):
        return True
    # Many boxes that fill the files, but keep to a corner of the recorded size, are no accident.
    if len({tuple(box) for sample in resized for box in sample.objects["box"].tolist()}) < _MIN_TELLING_BOXES:
        return False
    in_files = max(_reach(sample, change.size) for sample, change in resized.items())
    as_recorded = max(_reach(sample, change.recorded) for sample, change in resized.items())
    return as_recorded * _OVERHANG < 1 / _OVERHANG < in_files <= _ROUNDING


def _message(sample: Sample, change: _Change, is_wrong: bool) -> str:
    name = sample.path.name
    if not (is_wrong or change.is_resized):
        return f"{sample.source}: the boxes of {name} were drawn sideways; they were turned upright"
    if is_wrong:
        done = "that size cannot be right, so the boxes were taken as they stand"
    else:
        done = f"the labels were {'turned upright and ' if change.orientation else ''}scaled to fit"
    return (
        f"{sample.source} gives {name} the size {change.recorded.width}x{change.recorded.height}, "
        f"but it is {change.size.width}x{change.size.height}; {done}"
    )
