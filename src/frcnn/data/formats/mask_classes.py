"""The classes of a mask's objects, which CVAT and LabelMe paint into a second mask and name in a list."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from frcnn.data.files import read_lines
from frcnn.data.mask_images import read_values
from frcnn.structures.boxes import Size
from frcnn.structures.shapes import Bitmap
from frcnn.utils.errors import DatasetError

_OBJECTS = "SegmentationObject"
_CLASSES = "SegmentationClass"
_COLOURS, _INDICES = "labelmap.txt", "class_names.txt"  # CVAT's list, and LabelMe's
_COLOURED_NAME = re.compile(r"([^#].*?):\s*(\d+),\s*(\d+),\s*(\d+)")


def legend_of(mask: Path) -> Path | None:
    """The list of names that belongs to a mask of objects, if it has one."""
    for folder in mask.parents:
        if folder.name == _OBJECTS and (folder.parent / _CLASSES).is_dir():
            return next(filter(Path.is_file, (folder.parent / _COLOURS, folder.parent / _INDICES)), None)
    return None


def class_names(mask: Path, legend: Path, image: Path, objects: list[Bitmap]) -> list[str]:
    """Each object gets the class that most of its pixels have."""
    path = legend.parent / _CLASSES / mask.relative_to(legend.parent / _OBJECTS)
    values = read_values(path, image)
    known = _names_by_value(legend)
    names = []
    for shape in objects:
        left, top, pixels = shape.patch(Size(*values.shape[::-1]))
        found, counts = np.unique(
            values[top:, left:][: len(pixels), : pixels.shape[1]][pixels], return_counts=True
        )
        if not (value := int(found[counts.argmax()])) or value not in known:
            raise DatasetError(f"{path} gives an object no class that {legend.name} names")
        names.append(known[value])
    return names


def _names_by_value(legend: Path) -> Mapping[int, str]:
    lines = read_lines(legend)
    if legend.name == _INDICES:
        return dict(enumerate(lines))
    entries = [entry.groups() for line in lines if (entry := _COLOURED_NAME.match(line))]
    colours = {int(red) + 256 * int(green) + 256**2 * int(blue): name for name, red, green, blue in entries}
    # A file with a palette holds each class's place in the list, which no likely colour equals.
    return dict(enumerate(name for name, *_ in entries)) | colours
