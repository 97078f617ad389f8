"""PNG instance masks, in which each object has a value or a colour of its own.

They give outlines to the boxes of any other format, as in VOC and Penn-Fudan, or else are the only labels.
"""

import re
from collections.abc import Container, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from frcnn.core.boxes import Floats, Size, iou
from frcnn.core.errors import DatasetError, ImageError
from frcnn.core.rle import Patch
from frcnn.core.shapes import Bitmap
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.deferred import DeferredShapes, Drawn
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import POSSIBLE, Claim
from frcnn.data.gathering import UNNAMED, Gathering, Labels, Named
from frcnn.data.images import inspect_image, read_raw_pixels, warn_once

_FOLDER = re.compile(r"(?i)segmentationobject|(ped|instance|object)?[_ -]?masks?")
_ENDING = re.compile(r"(?i)[_-]mask$")
_VOID = 255  # in a palette, the rim around VOC's objects
_MAX_OBJECTS = 5000
_MIN_FIT = 0.3  # the IoU of a mask's envelope with the box that it belongs to


def claim(folder: Folder) -> Claim | None:
    if not (masks := masks_of(folder, folder.images)):
        return None
    return Claim(
        POSSIBLE, f"{next(iter(masks.values()))} is named like an image's mask", list(masks.values())
    )


def masks_of(folder: Folder, images: Iterable[Path], labelled: Container[Path] = ()) -> dict[Path, Path]:
    """The mask of each image that has one: in a folder of masks, or with a name that ends in `_mask`.

    A file that has labels of its own is a photo, whatever it is called.
    """
    depth = len(folder.root.parts)
    named = {
        path.with_stem(_ENDING.sub("", path.stem)): path
        for path in folder.with_suffix(".png")
        if (_ENDING.search(path.stem) or any(map(_FOLDER.fullmatch, path.parts[depth:-1][-2:])))
        and path not in labelled
    }
    if not named:
        return {}
    namesakes, files = Folder(folder.root, named), set(named.values())
    found = {
        image: namesakes.find_image(f"{image.stem}.png", image.parent, folder.splits_of(image))
        for image in images
        if image not in files
    }
    return {image: named[name] for image, name in found.items() if name}


def read(folder: Folder, files: list[Path]) -> Dataset:
    gathering = Gathering(folder, left_out=list(files))
    gathering.warnings.append(
        f"{files[0]} and its like are the only labels, so each value in them was taken for one {UNNAMED!r}"
    )
    for image, path in masks_of(folder, folder.images).items():
        try:
            size, shapes = _instances(path, image)
        except DatasetError as error:
            gathering.leave_out(image, error)
            continue
        objects = [Named(UNNAMED, shape.window, outline=shape) for shape in shapes]
        gathering.add(Labels(path, size=size, objects=objects), folder.splits_of(image), image)
    return gathering.dataset(with_backgrounds=True)


def with_png_masks(dataset: Dataset, folder: Folder) -> Dataset:
    """Give objects without outlines those of their image's mask, which is not opened yet."""
    labelled = {sample.path for sample in dataset.samples if len(sample.objects)}
    masks = masks_of(folder, (sample.path for sample in dataset.samples), labelled)

    def outlined(sample: Sample) -> Sample:
        if sample.shapes or sample.path not in masks:
            return sample
        objects, path = sample.objects.copy(), masks[sample.path]
        objects["shape"] = np.arange(len(objects))
        read = partial(_outlines, path, sample.path, sample.objects["box"])
        return replace(sample, objects=objects, shapes=DeferredShapes(path, len(objects), read))

    # A mask that lies among the images is no background image.
    files = set(masks.values())
    return dataset.holding(outlined(s) for s in dataset.samples if s.labelled or s.path not in files)


def _outlines(path: Path, image: Path, boxes: Floats) -> list[Drawn]:
    """Tools number a mask's objects in their own ways, so each goes to the box that it fits best."""
    from scipy.optimize import linear_sum_assignment

    shapes = _instances(path, image)[1]
    fits = iou(boxes, np.array([shape.window for shape in shapes], float).reshape(-1, 4))
    pairs = zip(*linear_sum_assignment(fits * (fits >= _MIN_FIT), maximize=True), strict=True)
    matched = {row: shapes[column] for row, column in pairs if fits[row, column] >= _MIN_FIT}
    if len(matched) < len(shapes):
        warn_once(path, "has objects that fit none of its image's boxes, and that were left out")
    return [matched.get(row) for row in range(len(boxes))]


def _instances(path: Path, image: Path) -> tuple[Size, list[Bitmap]]:
    from scipy import ndimage

    try:
        (pixels, mode), size = read_raw_pixels(path), inspect_image(image)[0]
    except ImageError as error:
        raise DatasetError(str(error)) from error
    height, width = pixels.shape[:2]
    if Size(width, height) != size:
        raise DatasetError(f"{path} measures {width}x{height}, but its image {size.width}x{size.height}")
    if mode in ("LA", "RGBA"):
        pixels = pixels[..., :-1] * (pixels[..., -1:] > 0)
    values = pixels @ 256 ** np.arange(pixels.shape[2]) if pixels.ndim == 3 else pixels.astype(np.int64)
    present = np.unique(values[values > 0])
    # In black and white, only a gap tells one object from the next.
    if mode == "1" or present.tolist() in ([255], [0xFFFFFF]):
        numbers, count = ndimage.label(values, np.ones((3, 3)))
    else:
        present = present[present != _VOID] if mode == "P" else present
        numbers, count = (np.searchsorted(present, values) + 1) * np.isin(values, present), len(present)
    if count > _MAX_OBJECTS:
        raise DatasetError(f"{path} would hold {count:,} objects, so it is no mask of instances")
    return size, [
        Bitmap.of(Patch(columns.start, rows.start, numbers[rows, columns] == number))
        for number, (rows, columns) in enumerate(ndimage.find_objects(numbers), 1)
    ]
