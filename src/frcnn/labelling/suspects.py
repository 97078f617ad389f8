"""A label that may be wrong, and the mend that is proposed for it."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from frcnn.data.dataset import Dataset
from frcnn.data.files import folder_of
from frcnn.data.geometry import Box
from frcnn.utils.files import relative_path

MIN_DETECTION_SCORE = 0.005
"""Even a faint detection speaks for the label on which it lies."""
DUPLICATE_IOU = 0.7
"""Two labels of one class that overlap less than this are never taken for the same object."""


class Kind(StrEnum):
    MISSING = "missing label"
    WRONG_CLASS = "wrong class"
    LOOSE = "loose box"
    SPURIOUS = "box on nothing"
    DUPLICATE = "duplicate"


@dataclass(frozen=True)
class Suspect:
    """Boxes are x1, y1, x2, y2 in pixels of the upright image."""

    image: Path
    kind: Kind
    score: float
    """From 0 to 1, and higher for a likelier fault."""
    name: str
    """The class of the label, or of the missing object. The box is that one's too."""
    box: Box
    new_name: str | None = None
    new_box: Box | None = None


def image_name(image: Path, dataset: Dataset) -> str:
    """An image's path from the dataset's folder, which stays the same when that folder moves."""
    name = relative_path(image, dataset.folder or folder_of(dataset.path)).as_posix()
    return name.encode(errors="backslashreplace").decode()  # a file name need not be UTF-8
