"""Where the objects are in the frames that the detector skips."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from frcnn.data.detections import Detections
from frcnn.structures.boxes import Floats, Ints, Size, area, clip
from frcnn.structures.shapes import SoftMask
from frcnn.tracking.tracker import Tracker, latest


class Keyframe(NamedTuple):
    """A frame that the detector looked at."""

    number: int
    found: Detections
    serials: Ints
    """Of each detection's track, or 0."""
    velocities: Floats

    @classmethod
    def after_update(cls, tracker: Tracker, number: int, found: Detections) -> "Keyframe":
        return cls(number, found, latest(tracker, "serial"), latest(tracker, "velocity"))


def between(before: Keyframe, after: Keyframe | None, number: int) -> Detections:
    """A box and its mask move straight to where its track is next seen, or else go on at its speed."""
    found = before.found
    elapsed = number - before.number
    boxes = found.boxes + elapsed * np.tile(before.velocities, 2)
    if after:
        serials = before.serials[:, None]
        rows, next_rows = np.nonzero((serials == after.serials) & (serials > 0))
        fraction = elapsed / (after.number - before.number)
        boxes[rows] = (1 - fraction) * found.boxes[rows] + fraction * after.found.boxes[next_rows]
    shapes = found.shapes and [
        replace(shape, window=tuple(box)) if isinstance(shape, SoftMask) else None
        for shape, box in zip(found.shapes, boxes.tolist(), strict=True)
    ]
    boxes = clip(boxes, Size(found.width, found.height))
    return replace(found, boxes=boxes, shapes=shapes)[area(boxes) > 0]
