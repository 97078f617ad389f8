"""From the pixels of one mask to its objects."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import scipy  # whose parts load on first use

from frcnn.data.formats import mask_classes
from frcnn.data.images import inspect_image, read_raw_pixels, size_if_readable
from frcnn.structures import rle
from frcnn.structures.boxes import Flags, Ints, Size
from frcnn.structures.rle import Patch
from frcnn.structures.shapes import Bitmap
from frcnn.utils.errors import DatasetError, ImageError
from frcnn.utils.iteration import grouped

VOID = 255  # in a palette, the rim around VOC's objects
_MAX_OBJECTS = 5000
_MAX_FLAT_FRACTION = 0.05  # of the greys in a soft edge, those that equal their neighbours
_SCATTERED = 5  # an object's largest part holds more than one part in so many of its pixels
_MAX_BORDER_FRACTION = 0.8  # of an image's border, that which one object may cover
_MAX_STRETCH = 0.02
_NEIGHBOURS = np.ones((3, 3))
_SPECK_PIXELS = 32
_SPECK_FRACTION = 0.01  # of the largest region of its class


def regions_of_classes(
    values: Ints, path: Path, legend: Path | None, names: Mapping[int, str]
) -> list[tuple[str, Bitmap]]:
    """Where a value is a class, only a gap tells one object from the next."""
    classes = {name for value, name in names.items() if value and mask_classes.is_class(name)}
    objects = []
    present = np.unique(values[values > 0]).tolist()
    _check_count(len(present), path)
    for value in present:
        # Grey is often saved as three equal channels, and a single class as white.
        grey = value % 256 if value % 0x010101 == 0 else value
        name = names.get(value) or names.get(grey)
        if not legend:
            name = mask_classes.name_without_legend(grey)
        elif name is None and grey == VOID:
            name = min(classes) if len(classes) == len(present) == 1 else "void"
        elif name is None:
            raise DatasetError(
                f"{path} has the value {mask_classes.name_without_legend(grey)}, which {legend} does not name"
            )
        if mask_classes.is_class(name):
            objects += [(name, shape) for shape in objects_by_region(values == value, path)]
    return objects


def without_specks(regions: list[tuple[str, Bitmap]]) -> list[tuple[str, Bitmap]]:
    """Where one polygon was painted over another, crumbs of the lower one are left along its edge."""
    areas = rle.areas([shape.grid for _, shape in regions]).tolist() if regions else []
    of_class = grouped((name, area) for (name, _), area in zip(regions, areas, strict=True))
    limits = {name: min(_SPECK_PIXELS, _SPECK_FRACTION * max(sizes)) for name, sizes in of_class.items()}
    return [region for region, area in zip(regions, areas, strict=True) if area >= limits[region[0]]]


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
        if not pixels.any():  # Roboflow does not resize an empty mask with its image
            return np.zeros(size[::-1], np.int64)
        raise DatasetError(f"{path} measures {width}x{height}, but its image {size.width}x{size.height}")
    if mode in ("LA", "RGBA"):
        pixels = pixels[..., :-1] * (pixels[..., -1:] > 0)
    values = pixels @ 256 ** np.arange(pixels.shape[2]) if pixels.ndim == 3 else pixels.astype(np.int64)
    if mode == "P":
        return values * (values != VOID) if len(np.unique(values[values > 0])) > 1 else values
    return (2 * values > values.max()).astype(np.int64) if _has_soft_edges(values) else values


def size_before_resizing(path: Path, image: Path) -> Size | None:
    """The mask's size, if its image has the same proportions."""
    of_mask, of_image = map(size_if_readable, (path, image))
    if not (of_mask and of_image):
        return None
    widening, heightening = np.divide(of_image, of_mask)
    return of_mask if abs(widening / heightening - 1) < _MAX_STRETCH else None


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


def objects_by_region(values: Ints | Flags, path: Path) -> list[Bitmap]:
    """In a binary mask, only a gap tells one object from the next."""
    numbers, count = scipy.ndimage.label(values, _NEIGHBOURS)
    return _bitmaps(numbers, count, path)


def as_one_object(values: Ints) -> Bitmap:
    return Bitmap.of(Patch(0, 0, values > 0))


def fills_border(values: Ints) -> bool:
    border = np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
    numbers, counts = np.unique(border, return_counts=True)
    return bool(numbers[counts.argmax()] and counts.max() > _MAX_BORDER_FRACTION * len(border))


def check_instances(values: Ints, objects: list[Bitmap], path: Path) -> None:
    """Refuse what only looks like a mask of instances, where no boxes can tell."""
    for shape in objects:
        parts, count = scipy.ndimage.label(shape.patch(Size(*values.shape[::-1])).pixels, _NEIGHBOURS)
        areas = np.bincount(parts.ravel())[1:]
        if count and _SCATTERED * areas.max() < areas.sum():
            raise DatasetError(
                f"{path} has one value in {count} separate places, so it marks classes and not objects"
            )


def _check_count(count: int, path: Path) -> None:
    if count > _MAX_OBJECTS:
        raise DatasetError(f"{path} would hold {count:,} objects, so it is no mask of instances")


def _bitmaps(numbers: Ints, count: int, path: Path) -> list[Bitmap]:
    _check_count(count, path)
    return [
        Bitmap.of(Patch(columns.start, rows.start, numbers[rows, columns] == number))
        for number, (rows, columns) in enumerate(scipy.ndimage.find_objects(numbers), 1)
    ]


def classes_under(path: Path, legend: Path, image: Path, objects: list[Bitmap]) -> list[str]:
    """Each object gets the class that most of its pixels have in the mask of classes."""
    values = read_values(path, image)
    known = mask_classes.names_by_value(legend)
    names = []
    for shape in objects:
        left, top, pixels = shape.patch(Size(*values.shape[::-1]))
        under = values[top : top + pixels.shape[0], left : left + pixels.shape[1]]
        found, counts = np.unique(under[pixels], return_counts=True)
        if not (value := int(found[counts.argmax()])) or value not in known:
            raise DatasetError(f"{path} gives an object no class that {legend.name} names")
        names.append(known[value])
    return names
