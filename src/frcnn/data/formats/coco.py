"""COCO: a JSON file for each split."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from frcnn.core.boxes import Floats, Size
from frcnn.core.errors import DatasetError
from frcnn.data.dataset import Dataset, Sample, join, make_objects
from frcnn.data.files import Folder, read_text, splits_named_in, written_path

T = TypeVar("T")
Id = int | str
Bbox = tuple[float, float, float, float]


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str = ""
    width: float | None = None
    height: float | None = None


class _Category(msgspec.Struct, gc=False):
    id: Id
    name: str | int | None = None
    supercategory: str | int | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: bool | None = None


class _File(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] = []


def decode(path: Path, shape: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(read_text(path), type=shape, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise DatasetError(f"{path} is not {what}: {error}") from error


def corners_and_areas(bboxes: list[Bbox] | list[tuple[float, ...]]) -> tuple[Floats, Floats]:
    """Convert COCO's x, y, width, height."""
    boxes = np.array(bboxes, np.float64).reshape(-1, 4)
    areas = boxes[:, 2] * boxes[:, 3]
    boxes[:, 2:] += boxes[:, :2]
    return boxes, areas


def find(folder: Folder) -> list[Path]:
    files = folder.with_suffix(".json")
    # COCO's own download also has keypoints and captions for the same images.
    instances = [path for path in files if path.name.startswith("instances")]
    return [path for path in instances or files if _is_coco(path)]


def read(folder: Folder, files: list[Path]) -> Dataset:
    return join(folder.root, [_read_one(folder, path) for path in files])


def read_alone(path: Path) -> Dataset:
    """Read one file, whose images lie beside it or beside its `annotations` folder."""
    inside = path.absolute() if path.absolute().parent.name.lower() == "annotations" else None
    dataset = read(Folder(inside.parents[1]), [inside]) if inside else read(Folder(path.parent), [path])
    return replace(dataset, path=path)


def _is_coco(path: Path) -> bool:
    # Keys are sought, not parsed, so that a damaged file is refused by name rather than passed over.
    data = path.read_bytes().replace(b"\0", b"")
    return b'"images"' in data and (b'"annotations"' in data or b'"categories"' in data)


def _read_one(folder: Folder, path: Path) -> Dataset:
    file = decode(path, _File, "a COCO annotation file")
    # Ids are compared as text, because scripts write 7 in one list and "7" in another.
    place_of = {str(image.id): place for place, image in enumerate(file.images)}
    if len(place_of) < len(file.images):
        repeated = Counter(str(image.id) for image in file.images).most_common(1)[0][0]
        raise DatasetError(f"{path} gives the id {repeated} to several images; make the ids unique")
    names = _class_names(file)
    classes = tuple(dict.fromkeys(names.values()))
    label_of = {str(category): classes.index(name) for category, name in names.items()}

    kept, warnings = [], []
    for index, entry in enumerate(file.annotations):
        if str(entry.image_id) not in place_of:
            fault = f"names the unlisted image {entry.image_id!r}"
        elif str(entry.category_id) not in label_of:
            fault = f"names the unlisted category {entry.category_id!r}"
        elif len(entry.bbox or ()) != 4:
            fault = "has no bbox of four numbers"
        else:
            kept.append(entry)
            continue
        warnings.append(f"{path}: annotations[{index}] {fault}; it was left out")

    boxes, box_areas = corners_and_areas([entry.bbox or () for entry in kept])
    objects = make_objects(boxes, [label_of[str(entry.category_id)] for entry in kept])
    objects["crowd"] = [bool(entry.iscrowd) for entry in kept]
    areas = np.array([entry.area for entry in kept], np.float64)  # None becomes NaN
    objects["box_area"], objects["area"] = box_areas, np.where(np.isnan(areas), box_areas, areas)
    places = np.array([place_of[str(entry.image_id)] for entry in kept], np.int64)
    objects = objects[np.argsort(places, kind="stable")]
    ends = np.bincount(places, minlength=len(file.images)).cumsum()

    splits = splits_named_in(path.stem) or folder.splits_of(path)
    samples = []
    for image, own in zip(file.images, np.split(objects, ends), strict=False):
        name = image.file_name or f"{image.id}.jpg"
        found = folder.find_image(name, path.parent, splits) or path.parent / written_path(name)
        size = Size(int(image.width), int(image.height)) if image.width and image.height else None
        samples.append(Sample(image.id, found, path, own, size, splits))
    return Dataset(path, classes, tuple(samples), tuple(warnings), {path: names})


def _class_names(file: _File) -> dict[Id, str]:
    """Names by category id, without the unused parent category that Roboflow adds."""
    used = {str(entry.category_id) for entry in file.annotations}
    parents = {c.supercategory for c in file.categories if c.supercategory not in (None, c.name)}
    return {
        category.id: str(category.id if category.name is None else category.name).strip()
        for category in file.categories
        if str(category.id) in used or category.name not in parents
    }
