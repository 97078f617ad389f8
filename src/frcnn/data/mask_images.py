"""From the pixels of a mask's image file to its objects, and to their classes.

CVAT and LabelMe paint the classes into a second mask, and name them in a list.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import scipy  # whose parts load on first use

from frcnn.data.files import read_lines
from frcnn.data.images import inspect_image, read_raw_pixels
from frcnn.structures.boxes import Ints, Size
from frcnn.structures.rle import Patch
from frcnn.structures.shapes import Bitmap
from frcnn.utils.errors import DatasetError, ImageError

_VOID = 255  # in a palette, the rim around VOC's objects
_MAX_OBJECTS = 5000
_MAX_FLAT_FRACTION = 0.05  # of the greys in a soft edge, those that equal their neighbours
_SCATTERED = 5  # an object's largest part holds more than one part in so many of its pixels
_MAX_BORDER_FRACTION = 0.8  # of an image's border, that which one object may cover
_MAX_STRETCH = 0.02
_NEIGHBOURS = np.ones((3, 3))
_OBJECTS = "SegmentationObject"
_CLASSES = "SegmentationClass"
_COLOURS = "labelmap.txt"  # CVAT's list
_INDICES = "class_names.txt"  # LabelMe's
_COLOURED_NAME = re.compile(r"([^#].*?):\s*(\d+),\s*(\d+),\s*(\d+)")


def read_values(path: Path, image: Path | None = None, recorded: Size | None = None) -> Ints:
    """A number for each pixel, which is 0 for the background.

    The mask must have the size of `image`, or the one that is `recorded` for it from before it was resized.
    """
    try:
        pixels, mode = read_raw_pixels(path)
        size = inspect_image(image)[0] if image else None
    except ImageError as error:
        raise DatasetError(str(error)) from error
    height, width = pixels.shape[:2]
    if size and Size(width, height) not in (size, recorded):
        raise DatasetError(f"{path} measures {width}x{height}, but its image {size.width}x{size.height}")
    if mode in ("LA", "RGBA"):
        pixels = pixels[..., :-1] * (pixels[..., -1:] > 0)
    values = pixels @ 256 ** np.arange(pixels.shape[2]) if pixels.ndim == 3 else pixels.astype(np.int64)
    if mode == "P":
        return values * (values != _VOID) if len(np.unique(values[values > 0])) > 1 else values
    return (2 * values > values.max()).astype(np.int64) if _has_soft_edges(values) else values


def size_before_resizing(path: Path, image: Path) -> Size | None:
    """The mask's size, if its image has the same proportions."""
    with suppress(ImageError):  # which is reported when they are read
        of_mask, of_image = (inspect_image(file)[0] for file in (path, image))
        widening, heightening = np.divide(of_image, of_mask)
        return of_mask if abs(widening / heightening - 1) < _MAX_STRETCH else None
    return None


def _has_soft_edges(values: Ints) -> bool:
    """Resizing or JPEG leaves a black-and-white mask with a fringe of greys, which form no areas."""
    inner = values[:-1, :-1]
    is_grey = (inner > 0.1 * values.max()) & (inner < 0.9 * values.max())
    is_flat = (inner == values[1:, :-1]) & (inner == values[:-1, 1:])
    is_bright = values.max() in (255, 0xFFFFFF)
    return bool(is_bright and is_grey.any() and is_flat[is_grey].mean() < _MAX_FLAT_FRACTION)


def is_binary(values: Ints) -> bool:
    return bool(np.isin(values, (0, values.max())).all())


def objects_by_value(values: Ints, path: Path) -> list[Bitmap]:
    present = np.unique(values[values > 0])
    return _bitmaps((np.searchsorted(present, values) + 1) * (values > 0), len(present), path)


def objects_by_region(values: Ints, path: Path) -> list[Bitmap]:
    """In a binary mask, only a gap tells one object from the next."""
    numbers, count = scipy.ndimage.label(values, _NEIGHBOURS)
    return _bitmaps(numbers, count, path)


def as_one_object(values: Ints) -> Bitmap:
    return Bitmap.of(Patch(0, 0, values > 0))


def check_instances(values: Ints, objects: list[Bitmap], path: Path) -> None:
    """Refuse what only looks like a mask of instances, where no boxes can tell."""
    border = np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
    numbers, counts = np.unique(border, return_counts=True)
    if numbers[counts.argmax()] and counts.max() > _MAX_BORDER_FRACTION * len(border):
        raise DatasetError(f"{path} seems to have a background that is not black")
    for shape in objects:
        parts, count = scipy.ndimage.label(shape.patch(Size(*values.shape[::-1])).pixels, _NEIGHBOURS)
        areas = np.bincount(parts.ravel())[1:]
        if count and _SCATTERED * areas.max() < areas.sum():
            raise DatasetError(
                f"{path} has one value in {count} separate places, so it marks classes and not objects"
            )


def _bitmaps(numbers: Ints, count: int, path: Path) -> list[Bitmap]:
    if count > _MAX_OBJECTS:
        raise DatasetError(f"{path} would hold {count:,} objects, so it is no mask of instances")
    return [
        Bitmap.of(Patch(columns.start, rows.start, numbers[rows, columns] == number))
        for number, (rows, columns) in enumerate(scipy.ndimage.find_objects(numbers), 1)
    ]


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
        under = values[top : top + pixels.shape[0], left : left + pixels.shape[1]]
        found, counts = np.unique(under[pixels], return_counts=True)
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
