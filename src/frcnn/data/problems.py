"""What can be wrong with a dataset, and how to mend it."""

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import NamedTuple

from frcnn.utils.console import log
from frcnn.utils.iteration import grouped

_MAX_SHOWN = 5


class Fault(Enum):
    LABELS = "Unreadable or doubtful labels", "Correct the entry, or export the labels again."
    NO_OBJECTS = "No objects", "Check that this is the right folder, and that the export held the labels."
    UNLABELLED = (
        "Images that nobody has labelled",
        "Label them. If they hold no objects, give each an empty label file, "
        "or train with --set missing_labels=background.",
    )
    IMAGE = (
        "Missing or unreadable images",
        "Restore the file, or remove its labels. If all are missing, name a folder that holds them too.",
    )
    SIZE = (
        "Images that differ from their recorded size",
        "See with `frcnn data show` whether the boxes fit. If they do not, label the image again.",
    )
    NO_AREA = (
        "Boxes without area",
        "Delete the box or draw it again. If there are many, check the order of the numbers.",
    )
    OUTSIDE = (
        "Boxes outside the image",
        "Draw the box again. If there are many, check that the images were not resized.",
    )
    KEYPOINTS = (
        "Keypoints outside their boxes",
        "See with `frcnn data show` which is wrong. If there are many, check the order of the numbers.",
    )
    OUTLINE = "Outlines that cannot be used", "Draw the outline again, or export the labels again."
    REPEATED_BOX = "Duplicate boxes", "Delete the copy, since no detector gets credit for both."
    REPEATED_IMAGE = "Duplicate images", "Delete the copy."
    LEAK = "Images in two splits", "Keep a photo's copies and a video's frames in one split."
    ABSENT_CLASS = "Classes missing from a split", "Move or add images of the class, or remove the class."
    SMALL = (
        "Objects too small for the input size",
        "Train with a larger --set input.long_side=N, or in tiles with --set input.tile=N.",
    )

    def __init__(self, title: str, remedy: str) -> None:
        self.title = title
        self.remedy = remedy


class Problem(NamedTuple):
    fault: Fault
    message: str
    """Names the file, and says what was done about it."""


def first_of_many(messages: Sequence[str]) -> str:
    """One message for several that have one cause, and end in what was left out."""
    return messages[0] + (f", like {len(messages) - 1:,} more" if len(messages) > 1 else "")


def by_fault(problems: Iterable[Problem]) -> dict[Fault, list[str]]:
    messages = grouped(problems)
    return {fault: messages[fault] for fault in Fault if fault in messages}


def summarise(problems: Iterable[Problem]) -> None:
    """Log the first few of each fault."""
    for fault, messages in by_fault(problems).items():
        for message in messages[:_MAX_SHOWN]:
            log.warning("%s", message)
        if len(messages) > _MAX_SHOWN:
            log.warning("%s: %d in all, which `frcnn data check` lists", fault.title.lower(), len(messages))
