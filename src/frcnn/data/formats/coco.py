"""COCO, and iNaturalist after it: a JSON file for each split."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import chain
from operator import attrgetter
from pathlib import Path

import msgspec
import numpy as np

from frcnn.core.boxes import Ints
from frcnn.core.errors import DatasetError
from frcnn.data.dataset import Dataset, Sample, by_image, canonical_split, join, make_objects
from frcnn.data.files import Folder, json_opening, read_json, splits_named_in
from frcnn.data.gathering import recorded_size

Id = int | str
_WHAT = "a COCO annotation file"
_NO_BOX = (math.nan,) * 4


class Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str = ""
    width: float | None = None
    height: float | None = None
    split: object = None


class Category(msgspec.Struct, gc=False):
    id: Id
    name: str | int | None = None
    supercategory: str | int | None = None


class Annotation(msgspec.Struct, gc=False):
    image_id: Id = ""
    category_id: Id = ""
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: bool | None = None
    difficult: bool | None = None


class _File(msgspec.Struct):
    images: list[Image]
    categories: list[Category]
    annotations: list[Annotation] = []


class _LooseFile(msgspec.Struct):
    images: list[Image]
    categories: list[Category]
    annotations: list[object] = []


def find(folder: Folder) -> list[Path]:
    files = folder.with_suffix(".json")
    # COCO's own download also has keypoints and captions for the same images.
    instances = [path for path in files if path.name.startswith("instances")]
    return [path for path in instances or files if recognises(path)]


def read(folder: Folder, files: list[Path]) -> Dataset:
    parts = []
    for path in files:
        try:
            file = read_json(path, _File, _WHAT)
        except DatasetError:  # a slower reading lets a faulty annotation cost only itself
            loose = read_json(path, _LooseFile, _WHAT)
            file = _File(loose.images, loose.categories, list(map(_annotation, loose.annotations)))
        parts.append(assemble(folder, path, file.images, file.categories, file.annotations))
    return join(folder.root, parts)


def _annotation(entry: object) -> Annotation:
    try:
        return msgspec.convert(entry, Annotation, strict=False)
    except msgspec.ValidationError:
        return Annotation()


def recognises(path: Path) -> bool:
    # Keys are sought, not parsed, so that a damaged file is refused by name rather than passed over.
    start = json_opening(path) if path.suffix.lower() == ".json" else b""
    keys = re.findall(
        rb'"(?:images|annotations|categories)"\s*:\s*\[|"(?:file_name|image_id|supercategory)"', start
    )
    return start.startswith(b"{") and len(set(keys)) > 1


def assemble(
    folder: Folder,
    path: Path,
    images: Sequence[Image],
    categories: Sequence[Category],
    annotations: Sequence[Annotation],
    **fields: Sequence[float],
) -> Dataset:
    """The dataset of one file. `fields` gives more of each annotation's record."""
    # Ids are compared as text, because scripts write 7 in one list and "7" in another.
    place_of = {str(image.id): place for place, image in enumerate(images)}
    if len(place_of) < len(images):
        repeated = Counter(str(image.id) for image in images).most_common(1)[0][0]
        raise DatasetError(f"{path} gives the id {repeated} to several images; make the ids unique")
    names = _class_names(categories, {str(used) for used in {entry.category_id for entry in annotations}})
    classes = {name: label for label, name in enumerate(dict.fromkeys(names.values()))}
    label_of = {str(category): classes[name] for category, name in names.items()}

    places = looked_up(lambda key: place_of.get(str(key), -1), map(attrgetter("image_id"), annotations))
    labels = looked_up(lambda key: label_of.get(str(key), -1), map(attrgetter("category_id"), annotations))
    bboxes = (entry.bbox if entry.bbox and len(entry.bbox) == 4 else _NO_BOX for entry in annotations)
    crowd, difficult = (
        np.array(list(map(attrgetter(flag), annotations)), bool) for flag in ("iscrowd", "difficult")
    )
    boxes = np.fromiter(chain.from_iterable(bboxes), np.float64)
    objects = make_objects(
        boxes, labels, xywh=True, difficult=difficult, **{"crowd": crowd & ~difficult, **fields}
    )
    areas = np.array([entry.area for entry in annotations], np.float64)  # None becomes NaN
    objects["area"] = np.where(np.isfinite(areas), areas, objects["area"])
    faulty = (places < 0) | (labels < 0) | ~np.isfinite(objects["box"]).all(axis=1)
    warnings = []
    for index in np.flatnonzero(faulty).tolist():
        fault = "has no bbox of four finite numbers"
        if "" in (annotations[index].image_id, annotations[index].category_id):
            fault = "lacks an id, or has text where a number belongs"
        elif places[index] < 0:
            fault = f"names the unlisted image {annotations[index].image_id!r}"
        elif labels[index] < 0:
            fault = f"names the unlisted category {annotations[index].category_id!r}"
        warnings.append(f"{path}: annotations[{index}] {fault}; it was left out")
    places[faulty] = len(images)  # one image more, which is left behind

    splits, near = splits_named_in(path.stem) or folder.splits_of(path), path.parent
    samples = []
    for image, own in zip(images, by_image(objects, places, len(images)), strict=False):
        name = image.file_name or f"{image.id}.jpg"
        within = (
            frozenset(map(canonical_split, image.split.split())) if isinstance(image.split, str) else splits
        )
        found = folder.find_image(name, near, within) or near / name.strip().replace("\\", "/")
        samples.append(Sample(image.id, found, path, own, recorded_size(image.width, image.height), within))
    superclasses = {
        names[c.id]: str(c.supercategory) for c in categories if c.id in names and c.supercategory
    }
    return Dataset(
        path,
        tuple(classes),
        tuple(samples),
        tuple(warnings),
        category_ids={path: names},
        superclasses=superclasses,
    )


def looked_up(index_of: Callable[[Id], int], keys: Iterable[Id]) -> Ints:
    """An index for each of many keys, asking only once about each distinct one."""
    return np.fromiter(map(cache(index_of), keys), np.int64)


def _class_names(categories: Sequence[Category], used: set[str]) -> dict[Id, str]:
    """Names by category id, without the unused parent category that Roboflow adds."""
    parents = {c.supercategory for c in categories if c.supercategory not in (None, c.name)}
    return {
        category.id: str(category.id if category.name in (None, "") else category.name).strip()
        for category in categories
        if str(category.id) in used or category.name not in parents
    }
