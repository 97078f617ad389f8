"""Scoring rotated boxes. The engine is that of upright ones: only the records and the overlap differ."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from frcnn.data.cleaning import with_sizes
from frcnn.data.dataset import Dataset
from frcnn.data.objects import Objects, corners_of, has_corners
from frcnn.data.outlines import load_outlines
from frcnn.data.problems import summarise
from frcnn.data.rotated import with_corners_from_outlines
from frcnn.evaluation.masks import with_fields
from frcnn.structures.boxes import Floats, Ints, ratio
from frcnn.structures.corners import clockwise, rotated_area, rotated_iou
from frcnn.utils.console import log


def with_corners(records: NDArray[np.void], corners: Floats) -> NDArray[np.void]:
    """Records with [N, 4, 2] `corners` and their `area`."""
    extended = with_fields(records, area=np.float64, corners=(np.float64, (4, 2)))
    extended["corners"] = clockwise(np.reshape(corners, (-1, 4, 2)))
    extended["area"] = rotated_area(extended["corners"])
    return extended


def corner_iou(found: NDArray[np.void], truth: NDArray[np.void]) -> Callable[[Ints, Ints], Floats]:
    """The rotated boxes' intersection over their union. With a crowd, it is over the detection's area."""

    def of_pairs(detections: Ints, objects: Ints) -> Floats:
        overlaps = rotated_iou(found["corners"][detections], truth["corners"][objects])
        detected = found["area"][detections]
        shared = overlaps / (1 + overlaps) * (detected + truth["area"][objects])
        return np.where(truth["crowd"][objects], ratio(shared, detected), overlaps)

    return of_pairs


def with_true_corners(dataset: Dataset) -> Dataset:
    """An object that has an outline is scored by the rectangle that `train --rotated` would learn."""
    dataset, problems = load_outlines(with_sizes(dataset), must_fit=False)
    summarise(problems)
    dataset = with_corners_from_outlines(dataset)
    if len(objects := dataset.all_objects()) and not has_corners(objects).any():
        log.warning("%s has only upright boxes, which a turned detection cannot fit", dataset.path)
    return dataset


def true_corners(dataset: Dataset) -> Objects:
    """All the objects, with corners. An upright box is a rotated one like any other."""
    objects = dataset.all_objects()
    return with_corners(objects, corners_of(objects))
