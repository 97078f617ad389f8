"""A dataset's outlines: loading them, checking them, or doing without them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from frcnn.data.dataset import Dataset, Sample
from frcnn.data.deferred import DeferredShapes
from frcnn.data.objects import NO_SHAPE, Objects, has_corners
from frcnn.data.problems import Fault, Problem
from frcnn.structures import rle
from frcnn.structures.boxes import MAX_PIXELS, Flags, Floats, clip, iou
from frcnn.structures.shapes import Polygons, Shape
from frcnn.utils.errors import DatasetError

_MIN_FIT = 0.2  # the IoU of an outline's envelope with its object's box
_SAMPLED_OBJECTS = 100


def has_outline(objects: Objects) -> Flags:
    return np.not_equal(objects["shape"], NO_SHAPE)


def with_shapes(sample: Sample, shapes: Sequence[Shape | None]) -> Sample:
    """The sample with these shapes, one for each of its objects."""
    objects = sample.objects.copy()
    known = np.array([shape is not None for shape in shapes], bool)
    objects["shape"] = np.where(known, known.cumsum() - 1, NO_SHAPE)
    return replace(sample, objects=objects, shapes=tuple(filter(None, shapes)))


def without_outlines(dataset: Dataset) -> Dataset:
    return dataset.with_samples(
        with_shapes(s, [None] * len(s.objects)) if s.shapes else s for s in dataset.samples
    )


def load_outlines(dataset: Dataset, *, must_fit: bool = True) -> tuple[Dataset, list[Problem]]:
    """Read every outline. One that is damaged, or that lies elsewhere than its box, is dropped."""
    problems: list[Problem] = []

    def loaded(sample: Sample) -> Sample:
        shapes: list[Shape | None] = [None] * len(sample.objects)
        for row in np.flatnonzero(has_outline(sample.objects)).tolist():
            try:
                _check_size(sample)
                shapes[row] = shape = sample.shapes[sample.objects["shape"][row]]
                if shape and must_fit and not _fits(shape, sample.objects["box"][row], sample):
                    raise DatasetError(f"{sample.source} has an outline that is empty, or is not in its box")
            except DatasetError as error:
                shapes[row] = None
                what = dataset.object_text(sample, sample.objects[row])
                problems.append(Problem(Fault.OUTLINE, f"{error}; {what} keeps only its box"))
        if isinstance(sample.shapes, DeferredShapes):
            problems.extend(Problem(Fault.OUTLINE, notice) for notice in sample.shapes.notices)
        return with_shapes(sample, shapes)

    return dataset.with_samples(loaded(s) if s.shapes else s for s in dataset.samples), problems


def _check_size(sample: Sample) -> None:
    """Only an absent image can be so large."""
    if sample.size and sample.size.width * sample.size.height > MAX_PIXELS:
        raise DatasetError(
            f"{sample.source} gives an image the size {sample.size.width}x{sample.size.height}, "
            f"which is over a mask's limit of {MAX_PIXELS:,} pixels"
        )


def _fits(shape: Shape, box: Floats, sample: Sample) -> bool:
    envelope = np.array([shape.envelope], float)
    return bool(iou(clip(envelope, sample.size) if sample.size else envelope, box[None]) >= _MIN_FIT)


def are_mostly_outlined(dataset: Dataset) -> bool:
    is_outlined = has_outline(dataset.ordinary_objects())
    # Counting comes first, since it opens no file.
    return bool(2 * is_outlined.sum() > len(is_outlined)) and outlined_fraction(dataset) > 0.5


def outlined_fraction(dataset: Dataset) -> float:
    """The fraction of the objects whose outline is more than a box, rotated or not, going by a few."""
    objects = dataset.ordinary_objects()
    outlined = objects[has_outline(objects) & ~has_corners(objects)]
    shapes = []
    for record in outlined[:: max(len(outlined) // _SAMPLED_OBJECTS, 1)]:
        with suppress(DatasetError):  # which is reported when all are loaded
            shapes.append(dataset.samples[record["image"]].shapes[record["shape"]])
    found = list(filter(None, shapes))
    if all(map(_is_a_box, found)):
        return 0
    return len(outlined) / len(objects) * len(found) / len(shapes)


def _is_a_box(shape: Shape) -> bool:
    """Converters often fill a box dataset's `segmentation` with the four corners of each box."""
    if not isinstance(shape, Polygons):
        return False
    corners = {tuple(point) for part in shape.parts for point in part.tolist()}
    return len({x for x, _ in corners}) <= 2 and len({y for _, y in corners}) <= 2 and len(corners) != 3


def with_mask_areas(dataset: Dataset) -> Dataset:
    """Give each object with a loaded outline the area of its mask, unless its file has stated one."""

    def measured(sample: Sample) -> Sample:
        objects = sample.objects.copy()
        rows = has_outline(objects) & ~objects["area_is_stated"]
        if not (rows.any() and sample.size):
            return sample
        shapes = filter(None, sample.instances()[rows].shapes or ())
        objects["area"][rows] = rle.areas([shape.encoded(sample.size) for shape in shapes])
        return replace(sample, objects=objects)

    return dataset.with_samples(map(measured, dataset.samples))
