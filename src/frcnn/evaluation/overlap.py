"""How much a detection overlaps an object. A protocol names the measure that it matches by."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from frcnn.data.dataset import box_areas
from frcnn.structures.boxes import Floats, Ints, intersection, ratio

Overlap = Callable[[NDArray[np.void], NDArray[np.void]], Callable[[Ints, Ints], Floats]]
"""Takes the detections and the objects, and gives a function from pairs of their indices to the overlaps."""


def box_iou(found: NDArray[np.void], truth: NDArray[np.void]) -> Callable[[Ints, Ints], Floats]:
    """The boxes' intersection over their union. With a crowd, it is over the detection's area alone."""
    found_boxes = np.ascontiguousarray(found["box"])
    truth_boxes = np.ascontiguousarray(truth["box"])
    found_areas = box_areas(found)
    truth_areas = box_areas(truth)

    def of_pairs(detections: Ints, objects: Ints) -> Floats:
        shared = intersection(found_boxes.take(detections, 0), truth_boxes.take(objects, 0))
        detected = found_areas[detections]
        return ratio(
            shared, np.where(truth["crowd"][objects], detected, detected + truth_areas[objects] - shared)
        )

    return of_pairs
