"""Instance masks in PNG or TIFF files, in which each object has a value, a colour or a file of its own.

They give outlines to the boxes of any other format, as in VOC and Penn-Fudan, or else are the only labels.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import scipy  # whose parts load on first use

from frcnn.data.builder import UNNAMED, DatasetBuilder, ImageLabels, NamedBox
from frcnn.data.dataset import OBJECT, Dataset, Sample, make_objects
from frcnn.data.deferred import DeferredShapes, LazyShape
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import POSSIBLE, Claim, claim_files
from frcnn.data.mask_images import (
    as_one_object,
    check_instances,
    class_names,
    is_binary,
    legend_of,
    objects_by_region,
    objects_by_value,
    read_values,
    size_before_resizing,
)
from frcnn.structures.boxes import MAX_PIXELS, Floats, Ints, Size, iou
from frcnn.structures.shapes import Bitmap
from frcnn.utils.console import note
from frcnn.utils.errors import DatasetError
from frcnn.utils.iteration import grouped

_SUFFIXES = (".png", ".tif", ".tiff")
_FOLDER = re.compile(r"(?i)segmentationobject|(ped|instance|object)?[_ -]?masks?")
_LABELS_FOLDER = re.compile(r"(?i)labels?")  # beside other labels, its pictures would be previews
_OTHER_PICTURES = re.compile(r"(?i)segmentation(class|object)\w*")
_ENDING = re.compile(r"(?i)[_-]masks?$")
_MIN_FIT = 0.3  # the IoU of a mask's envelope with the box that it belongs to


def claim(folder: Folder) -> Claim | None:
    files = [path for paths in _only_labels(folder).values() for path in paths]
    return claim_files(files, "is named like an image's mask", POSSIBLE)


def _only_labels(folder: Folder) -> dict[Path, list[Path]]:
    """Each image's mask, or the masks of each of its objects, supposing that there are no other labels."""
    named = _named_like_masks(folder, _FOLDER, _LABELS_FOLDER)
    if not named:
        return {}
    photos = [
        path for path in folder.images if path not in named and not _is_in(folder, path, _OTHER_PICTURES)
    ]
    masks = {image: [mask] for image, mask in _paired(folder, photos, named).items()}
    # As in the Data Science Bowl: ID/images/ID.png, and a file in ID/masks for each object.
    by_case = grouped((path.parent.parent, path) for path in named)
    cases = {image: case for image in photos for case in image.parents[:2] if case.name == image.stem}
    return {image: by_case[case] for image, case in cases.items() if case in by_case} | masks


def _is_in(folder: Folder, path: Path, name: re.Pattern[str]) -> bool:
    return any(map(name.fullmatch, folder.folders_above(path)[-2:]))


def _named_like_masks(folder: Folder, *folder_names: re.Pattern[str]) -> dict[Path, Path]:
    """The files in a folder of masks or with a name that ends in `_mask`, each with its image's stem."""
    return {
        path: path.with_name(f"{_ENDING.sub('', path.stem)}.png")
        for suffix in _SUFFIXES
        for path in folder.with_suffix(suffix)
        if _ENDING.search(path.stem) or any(_is_in(folder, path, name) for name in folder_names)
    }


def _paired(folder: Folder, images: Iterable[Path], named: Mapping[Path, Path]) -> dict[Path, Path]:
    by_name = {name: path for path, name in named.items()}
    namesakes = Folder(folder.root, by_name)
    found = {
        image: namesakes.find_image(f"{image.stem}.png", image.parent, folder.splits_of(image))
        for image in images
        if image not in named
    }
    return {image: by_name[name] for image, name in found.items() if name}


def read(folder: Folder, files: list[Path]) -> Dataset:
    masks = _only_labels(folder)
    builder = DatasetBuilder(folder, left_out=list(files))
    builder.left_out += [path for path in folder.images if _is_in(folder, path, _OTHER_PICTURES)]
    # One value in one file may be an object in two parts. Only all the files can show that they are binary.
    by_region = not any(map(_tells_objects_apart, masks.values()))
    rule = "connected region, even if it holds several that touch," if by_region else "value or file"
    note(f"{files[0]} and its like are the only labels, so each {rule} is taken for one object.")
    for image, paths in masks.items():
        try:
            size, shapes = _objects(paths, image, by_region)
            legend = legend_of(paths[0])
            names = class_names(paths[0], legend, image, shapes) if legend else [UNNAMED] * len(shapes)
        except DatasetError as error:
            builder.leave_out(image, error)
            continue
        objects = [
            NamedBox(name, shape.window, outline=shape) for name, shape in zip(names, shapes, strict=True)
        ]
        builder.add(ImageLabels(paths[0], size=size, objects=objects), folder.splits_of(image), image)
    return builder.dataset(with_backgrounds=True)


def _tells_objects_apart(paths: list[Path]) -> bool:
    try:
        return len(paths) > 1 or bool(legend_of(paths[0])) or not is_binary(read_values(paths[0]))
    except DatasetError:  # which is reported when the file is read again
        return False


def _objects(paths: list[Path], image: Path, by_region: bool) -> tuple[Size, list[Bitmap]]:
    recorded = size_before_resizing(paths[0], image)
    values = read_values(paths[0], image, recorded)
    if len(paths) > 1:
        each = (read_values(path, image, recorded) for path in paths)
        objects = [as_one_object(one) for one in each if one.any()]
    else:
        objects = (objects_by_region if by_region else objects_by_value)(values, paths[0])
        check_instances(values, objects, paths[0])
    return Size(*values.shape[::-1]), objects


def with_png_masks(dataset: Dataset, folder: Folder) -> Dataset:
    """Give objects without outlines those of their image's mask, which is not opened yet."""
    # A file that has labels of its own is a photo, whatever it is called.
    labelled = {sample.path for sample in dataset.samples if len(sample.objects)}
    named = {path: name for path, name in _named_like_masks(folder, _FOLDER).items() if path not in labelled}
    masks = _paired(folder, (sample.path for sample in dataset.samples), named)
    classes = list(dataset.classes)
    warnings = list(dataset.warnings)

    def outlined(sample: Sample) -> Sample:
        if sample.shapes or sample.path not in masks:
            return sample
        objects = sample.objects.copy()
        path = masks[sample.path]
        notices = list[str]()
        if legend := legend_of(path):
            try:
                return _with_all_objects(sample, path, legend, classes)
            except DatasetError as error:
                warnings.append(f"{error}; {sample.path.name} keeps only its boxes")
                return sample
        objects["shape"] = np.arange(len(objects))
        read = partial(_outlines, path, sample, notices)
        return replace(sample, objects=objects, shapes=DeferredShapes(path, len(objects), read, notices))

    # A mask that lies among the images is no background image.
    files = set(masks.values())
    samples = [outlined(s) for s in dataset.samples if s.labelled or s.path not in files]
    return replace(dataset.with_samples(samples), classes=tuple(classes), warnings=tuple(warnings))


def _with_all_objects(sample: Sample, path: Path, legend: Path, classes: list[str]) -> Sample:
    """CVAT writes only its rectangles as boxes, so the mask's other objects are added, and their classes."""
    shapes = objects_by_value(read_values(path, sample.path, sample.size), path)
    names = class_names(path, legend, sample.path, shapes)
    classes += [name for name in dict.fromkeys(names) if name not in classes]
    painted = make_objects([shape.window for shape in shapes], [classes.index(name) for name in names])
    painted["shape"] = np.arange(len(shapes))
    objects = sample.objects.copy()
    same_class = objects["label"][:, None] == painted["label"]
    matched = _matched(iou(objects["box"], painted["box"]) * same_class)
    objects["shape"][list(matched)] = list(matched.values())
    added = np.delete(painted, list(matched.values()))
    return replace(
        sample, objects=np.concatenate([objects, added], dtype=OBJECT), shapes=shapes, labelled=True
    )


def _outlines(path: Path, sample: Sample, notices: list[str]) -> list[LazyShape]:
    """Tools number a mask's objects in their own ways, so each goes to the box that it fits best."""
    boxes = sample.objects["box"]

    def fits(shapes: list[Bitmap]) -> Floats:
        return iou(boxes, np.array([shape.window for shape in shapes], float).reshape(-1, 4))

    values = read_values(path, sample.path, sample.size)
    size = sample.size
    if size and size != values.shape[::-1] and size.width * size.height <= MAX_PIXELS:
        # The mask may have been resized with its photo, while the boxes were not.
        both = values, _resized(values, size)
        values = max(both, key=lambda one: fits(objects_by_value(one, path)).max(axis=1, initial=0).sum())
    shapes = objects_by_value(values, path)
    if len(shapes) == 1:  # which is one object, or else a binary mask of several
        shapes = max(shapes, objects_by_region(values, path), key=lambda found: len(_matched(fits(found))))
    matched = _matched(fits(shapes))
    if left_out := len(shapes) - len(matched):
        notices.append(
            f"{path} has {left_out} object(s) that fit none of its image's boxes, and were left out"
        )
    return [shapes[matched[row]] if row in matched else None for row in range(len(boxes))]


def _resized(values: Ints, size: Size) -> Ints:
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int)
        for old, new in zip(values.shape, size[::-1], strict=True)
    )
    return values[np.ix_(rows, columns)]


def _matched(fits: Floats) -> dict[int, int]:
    """The column of each row that has one."""
    pairs = zip(*scipy.optimize.linear_sum_assignment(fits * (fits >= _MIN_FIT), maximize=True), strict=True)
    return {row: column for row, column in pairs if fits[row, column] >= _MIN_FIT}
