"""How suggestions compare with the labels that a person then confirmed."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from frcnn.labelling.assisted.labels import IGNORED, Label, boxes_of
from frcnn.structures.boxes import Ints, iou

MATCHING_IOU = 0.5
# The work that a suggestion saves. A box takes two clicks to draw, and one to rename or to delete.
RIGHT = 2
MISNAMED = 1
WRONG = -1


class Tally(Struct, frozen=True):
    objects: int
    suggested: int
    right: int


def savings(suggested: Sequence[Label], labels: Sequence[Label]) -> Ints:
    """What each suggestion saved. They come best first, and each takes the closest label that is left."""
    overlaps = iou(boxes_of(suggested), boxes_of(labels))
    saved = np.full(len(suggested), WRONG)
    for row, suggestion in enumerate(suggested):
        if overlaps[row].max(initial=0) >= MATCHING_IOU:
            column = overlaps[row].argmax()
            overlaps[:, column] = 0
            saved[row] = RIGHT if suggestion.name == labels[column].name else MISNAMED
    return saved


def tally(suggested: Sequence[Label], labels: Sequence[Label]) -> Tally:
    objects = [label for label in labels if label.name != IGNORED]
    return Tally(len(objects), len(suggested), int((savings(suggested, objects) == RIGHT).sum()))


def recounted(earlier: Tally, labels: Sequence[Label]) -> Tally:
    """After a later correction. An object that was added then had not been suggested."""
    objects = tally((), labels).objects
    return Tally(objects, earlier.suggested, min(earlier.right, objects))
