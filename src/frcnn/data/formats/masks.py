"""Masks in PNG or TIFF files, in which each object or each class has a value, a colour or a file of its own.

They give outlines to the boxes of any other format, as in VOC and Penn-Fudan, or else are the only labels.
CVAT and LabelMe paint the classes into a second mask, and name them in a list.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from functools import cache, partial
from pathlib import Path

import numpy as np
import scipy  # whose parts load on first use

from frcnn.data.builder import UNNAMED, DatasetBuilder, ImageLabels, NamedBox
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.deferred import DeferredShapes, LazyShape
from frcnn.data.folder import Folder
from frcnn.data.formats import mask_classes
from frcnn.data.formats.claims import POSSIBLE, Claim, claim_files
from frcnn.data.formats.mask_files import (
    CLASS_FOLDER,
    INSTANCE_FOLDER,
    MASK_FOLDER,
    OTHER_PICTURES,
    class_mask_of,
    is_in,
    masks_by_image,
    named_like_masks,
    paired_masks,
    warnings_of_shared,
)
from frcnn.data.formats.mask_values import (
    VOID,
    as_one_object,
    check_instances,
    classes_under,
    fills_border,
    is_binary,
    objects_by_region,
    objects_by_value,
    read_values,
    regions_of_classes,
    size_before_resizing,
    without_specks,
)
from frcnn.data.objects import OBJECT, make_objects
from frcnn.structures.boxes import MAX_PIXELS, Floats, Ints, Size, iou
from frcnn.structures.shapes import Bitmap
from frcnn.utils.console import note
from frcnn.utils.errors import DatasetError
from frcnn.utils.iteration import grouped

_MIN_FIT = 0.3  # the IoU of a mask's envelope with the box that it belongs to
_SAMPLED_FILES = 50


class _Values(Enum):
    """What the values of a dataset's masks stand for."""

    BINARY = auto()
    OBJECTS = auto()
    CLASSES = auto()


def claim(folder: Folder) -> Claim | None:
    files = [path for paths in masks_by_image(folder).values() for path in paths]
    return claim_files(files, "is named like an image's mask", POSSIBLE)


def read(folder: Folder, files: list[Path]) -> Dataset:
    masks = masks_by_image(folder)
    builder = DatasetBuilder(folder, left_out=list(files))
    builder.left_out += [path for path in folder.images if is_in(folder, path, OTHER_PICTURES)]
    builder.warnings += warnings_of_shared((image, paths[0]) for image, paths in masks.items())
    legend_of = mask_classes.legends(folder, files)

    def kind(mask: Path) -> tuple[bool, bool]:
        return is_in(folder, mask, CLASS_FOLDER), bool(class_mask_of(mask, legend_of[mask]))

    # Exports that were put into one folder need not all have the same kinds of mask.
    for alike in grouped((kind(paths[0]), (image, paths)) for image, paths in masks.items()).values():
        _add_masks(builder, dict(alike), legend_of)
    return builder.dataset(with_backgrounds=True)


def _add_masks(
    builder: DatasetBuilder, masks: Mapping[Path, list[Path]], legend_of: Mapping[Path, Path | None]
) -> None:
    folder = builder.folder
    files = [paths[0] for paths in masks.values()]
    names_in = cache(mask_classes.names_by_value)
    is_black_usual = cache(partial(_is_black_usual, files))
    if any(len(paths) > 1 for paths in masks.values()) or class_mask_of(files[0], legend_of[files[0]]):
        meaning = _Values.OBJECTS
    else:
        meaning = _meaning(folder, files, has_legend=any(map(legend_of.get, files)))
    rule = (
        "value or file"
        if meaning is _Values.OBJECTS
        else "connected region, even if it holds several that touch,"
    )
    note(f"{files[0]} and its like are the only labels, so each {rule} is taken for one object.")
    if meaning is _Values.CLASSES and not all(map(legend_of.get, files)):
        builder.warnings.append(
            f"the values of {files[0]} and its like seem to be classes, and are their names; name them in "
            "a _classes.csv with the columns Pixel Value and Class or, if they are objects, "
            "call the folder instance_masks"
        )
    specks: list[Path] = []
    for image, paths in masks.items():
        labels = ImageLabels(paths[0])
        legend = legend_of[paths[0]]
        try:
            recorded = size_before_resizing(paths[0], image)
            values = read_values(paths[0], image, recorded)
            labels.size = Size(*values.shape[::-1])
            if len(paths) > 1:
                each = (read_values(path, image, recorded) for path in paths)
                objects = [(UNNAMED, as_one_object(one)) for one in each if one.any()]
            elif meaning is _Values.CLASSES:
                names = names_in(legend) if legend else {}
                builder.classes += [
                    name for value, name in names.items() if value and mask_classes.is_class(name)
                ]
                regions = regions_of_classes(values, paths[0], legend, names)
                objects = without_specks(regions)
                specks += [paths[0]] * (len(regions) - len(objects))
            else:
                if not class_mask_of(paths[0], legend):  # which would show what is background
                    _check_background(values, labels, is_black_usual)
                objects = _instances(values, labels, image, legend, by_region=meaning is _Values.BINARY)
        except DatasetError as error:
            builder.leave_out(image, error)
            continue
        labels.objects = [NamedBox(name, shape.window, outline=shape) for name, shape in objects]
        builder.add(labels, folder.splits_of(image), image)
    if specks:
        builder.warnings.append(
            f"{specks[0]} and its like have {len(specks)} specks of a few pixels beside far larger regions "
            "of their class; they were left out"
        )


def _meaning(folder: Folder, files: list[Path], *, has_legend: bool) -> _Values:
    """One value in one file may be an object in two parts. Only many files can show what the values are."""
    may_be_classes = not is_in(folder, files[0], INSTANCE_FOLDER)
    if may_be_classes and has_legend:
        return _Values.CLASSES
    # Masks with one value each are binary only if it is the same in all.
    found: set[int] = set()
    for values in _readable(files):
        found.update(np.unique(values[values > 0]).tolist())
        if len(found - {VOID}) > 1 or not is_binary(values):
            break
    else:
        return _Values.BINARY
    if is_in(folder, files[0], CLASS_FOLDER) or (
        may_be_classes and mask_classes.look_like_classes(_sampled(files))
    ):
        return _Values.CLASSES
    return _Values.OBJECTS


def _sampled(files: list[Path]) -> Iterator[Ints]:
    return _readable(files[:: -(-len(files) // _SAMPLED_FILES)])


def _readable(paths: Iterable[Path]) -> Iterator[Ints]:
    for path in paths:
        with suppress(DatasetError):  # which is reported when the file is read again
            yield read_values(path)


def _instances(
    values: Ints, labels: ImageLabels, image: Path, legend: Path | None, *, by_region: bool
) -> list[tuple[str, Bitmap]]:
    path = labels.source
    shapes = (objects_by_region if by_region else objects_by_value)(values, path)
    check_instances(values, shapes, path)
    if legend and (class_mask := class_mask_of(path, legend)):
        return list(zip(classes_under(class_mask, legend, image, shapes), shapes, strict=True))
    size = Size(*values.shape[::-1])
    is_in_doubt = not by_region and not any(map(INSTANCE_FOLDER.fullmatch, path.parts[-3:-1]))
    if is_in_doubt and any(mask_classes.is_scattered(shape.patch(size).pixels) for shape in shapes):
        labels.warnings.append(
            f"{path} has one value in distant places, which were taken for parts of one object; "
            "if its values are classes, name them in a _classes.csv with the columns Pixel Value and Class"
        )
    return [(UNNAMED, shape) for shape in shapes]


def with_png_masks(dataset: Dataset, folder: Folder) -> Dataset:
    """Give objects without outlines those of their image's mask, which is not opened yet."""
    # A file that has labels of its own is a photo, whatever it is called.
    labelled = {sample.path for sample in dataset.samples if len(sample.objects)}
    named = {
        path: name for path, name in named_like_masks(folder, MASK_FOLDER).items() if path not in labelled
    }
    masks = paired_masks(folder, (sample.path for sample in dataset.samples), named)
    classes = list(dataset.classes)
    warnings = [*dataset.warnings, *warnings_of_shared(masks.items())]
    legend_of = mask_classes.legends(folder, masks.values()) if masks else {}

    def outlined(sample: Sample) -> Sample:
        if sample.shapes or sample.path not in masks:
            return sample
        objects = sample.objects.copy()
        path = masks[sample.path]
        notices = list[str]()
        if (legend := legend_of[path]) and (class_mask := class_mask_of(path, legend)):
            try:
                return _with_all_objects(sample, path, class_mask, legend, classes)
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


def _with_all_objects(
    sample: Sample, path: Path, class_mask: Path, legend: Path, classes: list[str]
) -> Sample:
    """CVAT writes only its rectangles as boxes, so the mask's other objects are added, and their classes."""
    shapes = objects_by_value(read_values(path, sample.path, sample.size), path)
    names = classes_under(class_mask, legend, sample.path, shapes)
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
    if len(_matched(fits(shapes))) < len(boxes):  # its values may be classes, or it may be binary
        with suppress(DatasetError):
            regions = [shape for _, shape in regions_of_classes(values, path, None, {})]
            shapes = max(shapes, regions, key=lambda found: len(_matched(fits(found))))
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


def _is_black_usual(files: list[Path]) -> bool:
    filled = list(map(fills_border, _sampled(files)))
    return 2 * sum(filled) < len(filled)


def _check_background(values: Ints, labels: ImageLabels, is_black_usual: Callable[[], bool]) -> None:
    """A tool paints all its backgrounds alike, so the other masks tell one from a close-up."""
    if fills_border(values):
        if not is_black_usual():
            raise DatasetError(f"{labels.source} seems to have a background that is not black")
        labels.warnings.append(
            f"{labels.source} has one value all along its border; it was taken for a close-up"
        )
