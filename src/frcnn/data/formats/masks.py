"""Masks in PNG or TIFF files, in which each object or each class has a value, a colour or a file of its own.

They give outlines to the boxes of any other format, as in VOC and Penn-Fudan, or else are the only labels.
CVAT and LabelMe paint the classes into a second mask, and name them in a list.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from functools import cache, partial
from pathlib import Path

import numpy as np
import scipy  # whose parts load on first use

from frcnn.data.builder import UNNAMED, DatasetBuilder, ImageLabels, NamedBox
from frcnn.data.dataset import OBJECT, Dataset, Sample, make_objects
from frcnn.data.deferred import DeferredShapes, LazyShape
from frcnn.data.files import folded
from frcnn.data.folder import Folder, Place
from frcnn.data.formats import mask_classes
from frcnn.data.formats.claims import POSSIBLE, Claim, claim_files
from frcnn.data.images import inspect_image, read_raw_pixels, size_if_readable
from frcnn.structures import rle
from frcnn.structures.boxes import MAX_PIXELS, Flags, Floats, Ints, Size, iou
from frcnn.structures.rle import Patch
from frcnn.structures.shapes import Bitmap
from frcnn.utils.console import note
from frcnn.utils.errors import DatasetError, ImageError
from frcnn.utils.iteration import grouped

_SUFFIXES = (".png", ".tif", ".tiff")
_FOLDER = re.compile(r"(?i)segmentationobject|(ped|instance|object)?[_ -]?masks?")
_LABELS_FOLDER = re.compile(r"(?i)labels?")  # beside other labels, its pictures would be previews
_OTHER_PICTURES = re.compile(r"(?i)segmentation(class|object)\w*")
_ENDING = re.compile(r"(?i)[_-]masks?$")
_MIN_FIT = 0.3  # the IoU of a mask's envelope with the box that it belongs to
_VOID = 255  # in a palette, the rim around VOC's objects
_MAX_OBJECTS = 5000
_MAX_FLAT_FRACTION = 0.05  # of the greys in a soft edge, those that equal their neighbours
_SCATTERED = 5  # an object's largest part holds more than one part in so many of its pixels
_MAX_BORDER_FRACTION = 0.8  # of an image's border, that which one object may cover
_MAX_STRETCH = 0.02
_NEIGHBOURS = np.ones((3, 3))
_OBJECTS = "SegmentationObject"
_CLASSES = "SegmentationClass"
_CLASS_FOLDER = re.compile(f"(?i){_CLASSES}")
_INSTANCE_FOLDER = re.compile(r"(?i)segmentationobject|(ped|instance|object)[_ -]?masks?")
_ANY_FOLDER = re.compile(f"{_FOLDER.pattern}|{_CLASSES}")
_SAMPLED_FILES = 50
_SPECK_PIXELS = 32
_SPECK_FRACTION = 0.01  # of the largest region of its class


class _Values(Enum):
    """What the values of a dataset's masks stand for."""

    BINARY = auto()
    OBJECTS = auto()
    CLASSES = auto()


def claim(folder: Folder) -> Claim | None:
    files = [path for paths in _only_labels(folder).values() for path in paths]
    return claim_files(files, "is named like an image's mask", POSSIBLE)


def _only_labels(folder: Folder) -> dict[Path, list[Path]]:
    """Each image's mask, or the masks of each of its objects, supposing that there are no other labels."""
    named = _named_like_masks(folder, _FOLDER, _LABELS_FOLDER)
    homes = {_home(folder, path) for path in named}
    of_classes = _named_like_masks(folder, _CLASS_FOLDER)
    named |= {path: name for path, name in of_classes.items() if _home(folder, path) not in homes}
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


def _home(folder: Folder, path: Path) -> Place:
    """The place that the images and the masks of one export share."""
    return tuple(part for part in folder.place(path.parent) if not _ANY_FOLDER.fullmatch(part))


def _paired(folder: Folder, images: Iterable[Path], named: Mapping[Path, Path]) -> dict[Path, Path]:
    """Exports number their files alike and previews take their photos' names, so a stem does not suffice."""
    if not named:
        return {}
    home = cache(partial(_home, folder))
    at_home = grouped(((home(path), folded(name.stem)), path) for path, name in named.items())
    by_name = {name: path for path, name in named.items()}
    namesakes = Folder(folder.root, by_name)
    found = {}
    for image in (image for image in images if image not in named):
        if len(own := at_home.get((home(image), folded(image.stem)), [])) == 1:
            found[image] = own[0]
        elif name := namesakes.find_image(f"{image.stem}.png", image.parent, folder.splits_of(image)):
            found[image] = by_name[name]
    exports = {home(mask) for image, mask in found.items() if home(mask) == home(image)}
    found = {
        image: mask
        for image, mask in found.items()
        if home(mask) not in exports or home(image)[: len(home(mask))] == home(mask)
    }
    nearness = {
        image: (home(image) == home(mask), len(set(home(image)) & set(home(mask))))
        for image, mask in found.items()
    }
    rivals = grouped((mask, nearness[image]) for image, mask in found.items())
    return {image: mask for image, mask in found.items() if nearness[image] == max(rivals[mask])}


def _shared(pairs: Iterable[tuple[Path, Path]]) -> list[str]:
    """A warning for each mask that is paired with several images."""
    return [
        f"{mask} lies as near to {images[0]} as to {images[1]}, and was taken for the mask of both; "
        "if one is a preview, move it out of the dataset"
        for mask, images in grouped((mask, image) for image, mask in pairs).items()
        if len(images) > 1
    ]


def read(folder: Folder, files: list[Path]) -> Dataset:
    masks = _only_labels(folder)
    builder = DatasetBuilder(folder, left_out=list(files))
    builder.left_out += [path for path in folder.images if _is_in(folder, path, _OTHER_PICTURES)]
    builder.warnings += _shared((image, paths[0]) for image, paths in masks.items())
    legend_of = mask_classes.legends(folder, files)

    def kind(mask: Path) -> tuple[bool, bool]:
        return _is_in(folder, mask, _CLASS_FOLDER), bool(_class_mask(mask, legend_of[mask]))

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
    if any(len(paths) > 1 for paths in masks.values()) or _class_mask(files[0], legend_of[files[0]]):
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
            recorded = _size_before_resizing(paths[0], image)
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
                regions = _regions_of_classes(values, paths[0], legend, names)
                objects = _without_specks(regions)
                specks += [paths[0]] * (len(regions) - len(objects))
            else:
                if not _class_mask(paths[0], legend):  # which would show what is background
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
    may_be_classes = not _is_in(folder, files[0], _INSTANCE_FOLDER)
    if may_be_classes and has_legend:
        return _Values.CLASSES
    # Masks with one value each are binary only if it is the same in all.
    found: set[int] = set()
    for values in _readable(files):
        found.update(np.unique(values[values > 0]).tolist())
        if len(found - {_VOID}) > 1 or not _is_binary(values):
            break
    else:
        return _Values.BINARY
    if _is_in(folder, files[0], _CLASS_FOLDER) or (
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
    shapes = (_objects_by_region if by_region else _objects_by_value)(values, path)
    _check_instances(values, shapes, path)
    if legend and (class_mask := _class_mask(path, legend)):
        return list(zip(_class_names(class_mask, legend, image, shapes), shapes, strict=True))
    size = Size(*values.shape[::-1])
    is_in_doubt = not by_region and not any(map(_INSTANCE_FOLDER.fullmatch, path.parts[-3:-1]))
    if is_in_doubt and any(mask_classes.is_scattered(shape.patch(size).pixels) for shape in shapes):
        labels.warnings.append(
            f"{path} has one value in distant places, which were taken for parts of one object; "
            "if its values are classes, name them in a _classes.csv with the columns Pixel Value and Class"
        )
    return [(UNNAMED, shape) for shape in shapes]


def _regions_of_classes(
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
        elif name is None and grey == _VOID:
            name = min(classes) if len(classes) == len(present) == 1 else "void"
        elif name is None:
            raise DatasetError(
                f"{path} has the value {mask_classes.name_without_legend(grey)}, which {legend} does not name"
            )
        if mask_classes.is_class(name):
            objects += [(name, shape) for shape in _objects_by_region(values == value, path)]
    return objects


def _without_specks(regions: list[tuple[str, Bitmap]]) -> list[tuple[str, Bitmap]]:
    """Where one polygon was painted over another, crumbs of the lower one are left along its edge."""
    areas = rle.areas([shape.grid for _, shape in regions]).tolist() if regions else []
    of_class = grouped((name, area) for (name, _), area in zip(regions, areas, strict=True))
    limits = {name: min(_SPECK_PIXELS, _SPECK_FRACTION * max(sizes)) for name, sizes in of_class.items()}
    return [region for region, area in zip(regions, areas, strict=True) if area >= limits[region[0]]]


def with_png_masks(dataset: Dataset, folder: Folder) -> Dataset:
    """Give objects without outlines those of their image's mask, which is not opened yet."""
    # A file that has labels of its own is a photo, whatever it is called.
    labelled = {sample.path for sample in dataset.samples if len(sample.objects)}
    named = {path: name for path, name in _named_like_masks(folder, _FOLDER).items() if path not in labelled}
    masks = _paired(folder, (sample.path for sample in dataset.samples), named)
    classes = list(dataset.classes)
    warnings = [*dataset.warnings, *_shared(masks.items())]
    legend_of = mask_classes.legends(folder, masks.values()) if masks else {}

    def outlined(sample: Sample) -> Sample:
        if sample.shapes or sample.path not in masks:
            return sample
        objects = sample.objects.copy()
        path = masks[sample.path]
        notices = list[str]()
        if (legend := legend_of[path]) and (class_mask := _class_mask(path, legend)):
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
    shapes = _objects_by_value(read_values(path, sample.path, sample.size), path)
    names = _class_names(class_mask, legend, sample.path, shapes)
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
        values = max(both, key=lambda one: fits(_objects_by_value(one, path)).max(axis=1, initial=0).sum())
    shapes = _objects_by_value(values, path)
    if len(_matched(fits(shapes))) < len(boxes):  # its values may be classes, or it may be binary
        with suppress(DatasetError):
            regions = [shape for _, shape in _regions_of_classes(values, path, None, {})]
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
        return values * (values != _VOID) if len(np.unique(values[values > 0])) > 1 else values
    return (2 * values > values.max()).astype(np.int64) if _has_soft_edges(values) else values


def _size_before_resizing(path: Path, image: Path) -> Size | None:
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


def _is_binary(values: Ints) -> bool:
    return bool(np.isin(values, (0, values.max())).all())


def _objects_by_value(values: Ints, path: Path) -> list[Bitmap]:
    present = np.unique(values[values > 0])
    return _bitmaps((np.searchsorted(present, values) + 1) * (values > 0), len(present), path)


def _objects_by_region(values: Ints | Flags, path: Path) -> list[Bitmap]:
    """In a binary mask, only a gap tells one object from the next."""
    numbers, count = scipy.ndimage.label(values, _NEIGHBOURS)
    return _bitmaps(numbers, count, path)


def as_one_object(values: Ints) -> Bitmap:
    return Bitmap.of(Patch(0, 0, values > 0))


def _fills_border(values: Ints) -> bool:
    border = np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
    numbers, counts = np.unique(border, return_counts=True)
    return bool(numbers[counts.argmax()] and counts.max() > _MAX_BORDER_FRACTION * len(border))


def _is_black_usual(files: list[Path]) -> bool:
    filled = list(map(_fills_border, _sampled(files)))
    return 2 * sum(filled) < len(filled)


def _check_background(values: Ints, labels: ImageLabels, is_black_usual: Callable[[], bool]) -> None:
    """A tool paints all its backgrounds alike, so the other masks tell one from a close-up."""
    if _fills_border(values):
        if not is_black_usual():
            raise DatasetError(f"{labels.source} seems to have a background that is not black")
        labels.warnings.append(
            f"{labels.source} has one value all along its border; it was taken for a close-up"
        )


def _check_instances(values: Ints, objects: list[Bitmap], path: Path) -> None:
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


def _class_mask(mask: Path, legend: Path | None) -> Path | None:
    """The mask of classes that belongs to a mask of objects, if a list names them."""
    for folder in mask.parents if legend else ():
        if folder.name == _OBJECTS and (folder.parent / _CLASSES).is_dir():
            return folder.parent / _CLASSES / mask.relative_to(folder)
    return None


def _class_names(path: Path, legend: Path, image: Path, objects: list[Bitmap]) -> list[str]:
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
