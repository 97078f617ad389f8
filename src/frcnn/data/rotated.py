"""A dataset's rotated boxes: whether it has them, making them of outlines, and doing without them."""

from dataclasses import replace

import numpy as np

from frcnn.data.dataset import Dataset, Sample
from frcnn.data.objects import Objects, corners_of, has_corners
from frcnn.data.outlines import has_outline
from frcnn.structures.boxes import Flags, Size, area
from frcnn.structures.corners import envelopes, rotated_area, smallest_rectangle
from frcnn.structures.shapes import Polygons
from frcnn.structures.tracing import traced

_MAX_FILL = 0.95  # of its envelope; a square that is turned by a degree and a half fills as much
_MIN_TURNED_FRACTION = 0.1  # a few boxes may have been turned by a slip of the mouse


def is_turned(objects: Objects) -> Flags:
    """Formats of rotated boxes hold upright ones too."""
    return rotated_area(objects["corners"]) < _MAX_FILL * area(envelopes(objects["corners"]))


def has_turned_boxes(dataset: Dataset) -> bool:
    objects = dataset.ordinary_objects()
    turned = is_turned(objects[has_corners(objects)]).sum()
    return bool(turned > _MIN_TURNED_FRACTION * len(objects))


def with_corners_from_outlines(dataset: Dataset) -> Dataset:
    """Give each object with a loaded outline the smallest rectangle around it, unless it has its own."""

    def fitted(sample: Sample) -> Sample:
        objects = sample.objects.copy()
        for row in np.flatnonzero(has_outline(objects) & ~has_corners(objects)).tolist():
            if shape := sample.outlines()[row]:
                size = sample.size or Size(*np.ceil(shape.envelope[2:]).astype(int).tolist())
                parts = shape.parts if isinstance(shape, Polygons) else traced(shape, size)
                corners = smallest_rectangle(np.concatenate(parts)) if parts else None
                objects["corners"][row] = np.nan if corners is None else corners
        return replace(sample, objects=objects)

    return dataset.with_samples(fitted(s) if s.shapes else s for s in dataset.samples)


def with_corners_throughout(dataset: Dataset) -> Dataset:
    """Among rotated boxes, one that nobody has turned is one of them."""

    def filled(sample: Sample) -> Sample:
        objects = sample.objects.copy()
        objects["corners"] = corners_of(objects)
        return replace(sample, objects=objects)

    return dataset.with_samples(filled(s) if not s.model_labelled else s for s in dataset.samples)


def without_corners(dataset: Dataset) -> Dataset:
    def upright(sample: Sample) -> Sample:
        objects = sample.objects.copy()
        objects["corners"] = np.nan
        return replace(sample, objects=objects)

    return dataset.with_samples(map(upright, dataset.samples))
