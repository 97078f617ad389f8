"""COCO, and iNaturalist after it: a JSON file for each split."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain, count
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from frcnn.data.attributes import Attributes, attributes_of, is_true
from frcnn.data.builder import recorded_size
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.deferred import DeferredShapes, LazyShape
from frcnn.data.files import convert, read_json, splits_listed_in, unescaped
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import Claim, claim_files, json_keys, resemblance
from frcnn.data.formats.coco_keypoints import KeypointFields, read_keypoints
from frcnn.data.geometry import Point, envelope, quadrilateral, turned_corners
from frcnn.data.joining import join
from frcnn.data.objects import NO_KEYPOINTS, NO_SHAPE, Objects, box_areas, by_image, make_objects
from frcnn.data.tables import optional_number
from frcnn.structures import rle
from frcnn.structures.boxes import MAX_PIXELS, Ints, Size, sides
from frcnn.structures.shapes import Bitmap, Polygons, Shape
from frcnn.utils.errors import DatasetError

_NO_OUTLINE = msgspec.Raw(b"")
_LONGEST_EMPTY = 60  # bytes, of an empty list that is indented
_DIGIT = re.compile(rb"\d")
_Side = Annotated[int, msgspec.Meta(ge=1)]
Id = int | str
_WHAT = "a COCO annotation file"
_KEYS = {"images[", "annotations[", "categories[", "file_name", "image_id", "supercategory"}
_USUAL_AREA_SHARES = (0.1, 1.5)
_MIN_AREAS = 20
_NO_BOX = (math.nan,) * 4


class Encoded(msgspec.Struct, gc=False):
    size: tuple[_Side, _Side]
    counts: str | list[int]

    def compressed(self) -> rle.Rle:
        """Counts that were compressed already have not been checked."""
        height, width = self.size
        if height * width > MAX_PIXELS:
            raise ValueError(f"its mask has more than the limit of {MAX_PIXELS:,} pixels")
        if isinstance(self.counts, str):
            return {"size": [height, width], "counts": self.counts}
        return rle.from_runs(self.counts, Size(width, height))


Segmentation = Encoded | list[list[float] | float]
"""Polygons or RLE. Scripts also write one polygon without the list around it."""
_DECODER = msgspec.json.Decoder(Segmentation, strict=False)


class Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str = ""
    width: float | None = None
    height: float | None = None
    split: object = None
    labelled: object = True
    verified: object = None


class Category(KeypointFields, gc=False):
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
    attributes: object = None
    score: object = None
    corners: list[list[float]] | None = None
    keypoints: list[float] | None = None
    segmentation: msgspec.Raw = _NO_OUTLINE


class _File(msgspec.Struct):
    images: list[Image]
    categories: list[Category]
    annotations: list[Annotation] | msgspec.UnsetType = msgspec.UNSET


class _LooseFile(msgspec.Struct):
    images: list[Image]
    categories: list[Category]
    annotations: list[object] = []


def claim(folder: Folder) -> Claim | None:
    def fits(path: Path) -> bool:
        keys = folder.sniff(json_keys, path)
        return "{" in keys and len(keys & _KEYS) > 1

    files = list(filter(fits, folder.with_suffix(".json")))
    # COCO's own download also has keypoints and captions for the same images.
    files = [path for path in files if path.name.startswith("instances")] or files
    usual = ["annotations", "bbox", "file_name", "image_id", "category_id"]
    return claim_files(files, "has COCO's keys") or resemblance(folder, ["images", "categories"], usual)


def read(folder: Folder, files: list[Path]) -> Dataset:
    parts = []
    for path in files:
        if "segments_info" in folder.sniff(json_keys, path):
            raise DatasetError(f"{path} is in COCO's panoptic format, which is not read; export instances")
        file = _read_file(path)
        if file.annotations is msgspec.UNSET:  # as in the list of COCO's test images
            file.images = [msgspec.structs.replace(image, labelled=False) for image in file.images]
            file.annotations = []
        _take_quadrilaterals_for_corners(file.annotations)
        places = list(map(_place_of_outline, file.annotations, count()))
        shapes: Sequence[Shape | None] = ()
        if max(places, default=NO_SHAPE) != NO_SHAPE:
            shapes = DeferredShapes(path, len(places), partial(_read_outlines, path))
        parts.append(
            assemble(folder, path, file.images, file.categories, file.annotations, shapes, shape=places)
        )
    return join(folder.root, parts)


def _read_file(path: Path) -> _File:
    try:
        return read_json(path, _File, _WHAT)
    except DatasetError:  # a slower reading lets a faulty annotation cost only itself
        loose = read_json(path, _LooseFile, _WHAT)
        return _File(loose.images, loose.categories, list(map(_annotation, loose.annotations)))


def _take_quadrilaterals_for_corners(annotations: Sequence[Annotation]) -> None:
    """COCO has no rotated boxes, so DOTA's converter and its like write each as an outline of four points."""
    rings = []
    for entry in annotations:
        try:
            outline = _outline(entry.segmentation)
        except ValueError:
            return
        if not (isinstance(outline, Polygons) and [len(part) for part in outline.parts] == [4]):
            return
        rings.append(outline.parts[0].tolist())
    if any(len({x for x, _ in ring}) > 2 for ring in rings):  # or they only repeat the upright boxes
        for entry, ring in zip(annotations, rings, strict=True):
            entry.corners = entry.corners or ring


def _place_of_outline(entry: Annotation, index: int) -> int:
    """Also lets go of the outline's text, which holds the whole file in memory."""
    text = entry.segmentation
    entry.segmentation = _NO_OUTLINE
    if text is _NO_OUTLINE or (len(text) <= _LONGEST_EMPTY and not _DIGIT.search(memoryview(text))):
        return NO_SHAPE
    if not any(entry.bbox or ()):  # converters also write four zeros
        with suppress(ValueError):
            x1, y1, x2, y2 = _outline(text).envelope
            entry.bbox = x1, y1, x2 - x1, y2 - y1
            entry.area = entry.area or None
    return index


def _read_outlines(path: Path) -> list[LazyShape]:
    return [partial(_outline, entry.segmentation) for entry in _read_file(path).annotations or ()]


def _outline(text: msgspec.Raw) -> Shape:
    return as_shape(_DECODER.decode(text))


def as_shape(segmentation: Segmentation) -> Shape:
    if isinstance(segmentation, Encoded):
        rle.areas([encoded := segmentation.compressed()])
        return Bitmap.of_image(encoded)
    parts = [part for part in segmentation if isinstance(part, list)]
    return Polygons.of(*parts) if parts else Polygons.of([x for x in segmentation if isinstance(x, float)])


def _annotation(entry: object) -> Annotation:
    if not isinstance(entry, dict):
        return Annotation()
    if entry.get("iscrowd") in (0, 1):  # which tables turn into 0.0 and 1.0
        entry = entry | {"iscrowd": bool(entry["iscrowd"])}
    if "segmentation" in entry:
        entry = entry | {"segmentation": msgspec.Raw(msgspec.json.encode(entry["segmentation"]))}
    try:
        return convert(entry, Annotation)
    except ValueError:
        return Annotation()


def assemble(
    folder: Folder,
    path: Path,
    images: Sequence[Image],
    categories: Sequence[Category],
    annotations: Sequence[Annotation],
    shapes: Sequence[Shape | None] = (),
    /,
    **fields: Sequence[float],
) -> Dataset:
    """The dataset of one file. `fields` gives more of each annotation's record."""
    # Ids are compared as text, because scripts write 7 in one list and "7" in another.
    place_of = {str(image.id): place for place, image in enumerate(images)}
    if len(place_of) < len(images):
        repeated = Counter(str(image.id) for image in images).most_common(1)[0][0]
        raise DatasetError(f"{path} gives the id {repeated} to several images; make the ids unique")
    image_ids = [entry.image_id for entry in annotations]
    category_ids = [entry.category_id for entry in annotations]
    names = _class_names(categories, set(map(str, set(category_ids))))
    classes = {name: label for label, name in enumerate(dict.fromkeys(names.values()))}
    label_of = {str(category): classes[name] for category, name in names.items()}

    places = look_up_indices(lambda key: place_of.get(str(key), -1), image_ids)
    labels = look_up_indices(lambda key: label_of.get(str(key), -1), category_ids)
    objects, attributes, faults = _objects(annotations, labels, fields)
    with_points = {
        n: (str(one.category_id), one.keypoints) for n, one in enumerate(annotations) if one.keypoints
    }
    keypoints = read_keypoints({str(c.id): c for c in categories}, with_points, len(annotations))
    objects["keypoints"] = np.where(
        keypoints.store[..., 2].any(axis=1), np.arange(len(objects)), NO_KEYPOINTS
    )
    faults |= keypoints.faults
    faulty = (places < 0) | (labels < 0) | ~np.isfinite(objects["box"]).all(axis=1)
    faulty[list(faults)] = True
    warnings = _doubts_about_areas(path, objects)
    for index in np.flatnonzero(faulty).tolist():
        fault = faults.get(index) or _fault(annotations[index], places[index], labels[index])
        warnings.append(f"{path}: annotations[{index}] {fault}; it was left out")
    places[faulty] = len(images)  # one image more, which is left behind

    file_splits = folder.splits_of_file(path)
    near = path.parent
    samples = []
    for image, image_objects in zip(images, by_image(objects, places, len(images)), strict=False):
        name = image.file_name or f"{image.id}.jpg"
        splits = splits_listed_in(image.split) if isinstance(image.split, str) else file_splits
        found = folder.find_image(name, near, splits) or near / unescaped(name.strip()).replace("\\", "/")
        sample = Sample(
            image.id,
            found,
            path,
            image_objects,
            recorded_size(image.width, image.height),
            splits,
            shapes=shapes,
            attributes=attributes,
            skeleton=keypoints.skeleton,
            keypoints=keypoints.store,
            labelled=image.labelled is not False or len(image_objects) > 0,
        )
        if isinstance(image.verified, list):
            sample = replace(sample, verified=frozenset(map(str, image.verified)).intersection(classes))
        samples.append(sample)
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


def _objects(
    annotations: Sequence[Annotation], labels: Ints, fields: dict[str, Sequence[float]]
) -> tuple[Objects, list[Attributes], dict[int, str]]:
    """The annotations' records, the store that their `attributes` point into, and the faults of some."""
    bboxes = [entry.bbox or _NO_BOX for entry in annotations]
    if set(map(len, bboxes)) != {4}:
        bboxes = [bbox if len(bbox) == 4 else _NO_BOX for bbox in bboxes]
    boxes = np.fromiter(chain.from_iterable(bboxes), np.float64, 4 * len(bboxes))
    crowd = np.fromiter([entry.iscrowd for entry in annotations], bool)
    difficult = np.fromiter([entry.difficult for entry in annotations], bool)
    marks = {"crowd": crowd & ~difficult, "difficult": difficult}
    with np.errstate(over="ignore", invalid="ignore"):  # a damaged file can hold any number
        objects = make_objects(boxes, labels, xywh=True, **(marks | fields))
    areas = np.array([entry.area for entry in annotations], np.float64)  # None becomes NaN
    objects["area_is_stated"] = np.isfinite(areas)
    objects["area"] = np.where(objects["area_is_stated"], areas, objects["area"])
    store: list[Attributes] = []
    faults = {}
    for index, entry in enumerate(annotations):
        if entry.attributes is not None or entry.score is not None:
            _add_details(objects[index], entry, store)
        if entry.corners is not None or entry.attributes is not None:
            try:
                _add_corners(objects[index], entry)
            except ValueError as error:
                faults[index] = f"is no rotated box, since {error}"
    # A brushed mask is scored as the crowd that the file calls it, unless its class has nothing else.
    if objects["brushed"].any():
        objects["crowd"] &= ~objects["brushed"] | np.isin(labels, labels[~objects["crowd"]])
    return objects, store, faults


def _doubts_about_areas(path: Path, objects: Objects) -> list[str]:
    """Scripts miscompute `area`, or keep it when they resize the images."""
    with np.errstate(all="ignore"):
        shares = objects["area"] / box_areas(objects)
    shares = shares[np.isfinite(shares)]
    low, high = _USUAL_AREA_SHARES
    if len(shares) < _MIN_AREAS or low <= (share := np.median(shares)) <= high:
        return []
    return [
        f"{path}: an object's `area` is typically {share:.0%} of its box's. Objects count as small, medium "
        "or large by that field, so remove it if it is not the area of their masks"
    ]


def _add_details(record: np.void, entry: Annotation, store: list[Attributes]) -> None:
    if entry.score is not None and (score := optional_number(str(entry.score))) is not None:
        record["score"] = score
    if not isinstance(attributes := entry.attributes, dict):
        return
    if pairs := attributes_of(attributes, without=("rotation", "is_crowd")):
        record["attributes"] = len(store)
        store.append(pairs)
    # CVAT sets `iscrowd` on whatever it saves as a mask.
    is_from_cvat = attributes.get("occluded") is not None
    record["brushed"] = bool(entry.iscrowd) and is_from_cvat and not is_true(attributes.get("is_crowd"))


def _add_corners(record: np.void, entry: Annotation) -> None:
    """CVAT gives a box as it was before it was turned, and the degrees among its attributes."""
    points: Sequence[Point] | None = entry.corners
    if points:
        envelope(points)  # which checks them
    elif isinstance(entry.attributes, dict) and not entry.iscrowd:
        degrees = optional_number(str(entry.attributes.get("rotation") or "")) or 0
        if points := turned_corners(record["box"].tolist(), degrees):
            record["box"] = envelope(points)
            record["sides"] = sides(record["box"])
    if points:
        record["corners"] = quadrilateral(points)


def _fault(entry: Annotation, place: int, label: int) -> str:
    if "" in (entry.image_id, entry.category_id):
        return "lacks an id, or has text where a number belongs"
    if place < 0:
        return f"names the unlisted image {entry.image_id!r}"
    if label < 0:
        return f"names the unlisted category {entry.category_id!r}"
    return "has no bbox of four finite numbers"


def look_up_indices(index_of: Callable[[Id], int], keys: Collection[Id]) -> Ints:
    """An index for each of many keys, asking only once about each distinct one."""
    return np.fromiter(map(cache(index_of), keys), np.int64, len(keys))


def _class_names(categories: Sequence[Category], used: set[str]) -> dict[Id, str]:
    """Names by category id, without the unused parent category that Roboflow adds."""
    parents = {c.supercategory for c in categories if c.supercategory not in (None, c.name)}
    return {
        category.id: str(category.id if category.name in (None, "") else category.name).strip()
        for category in categories
        if str(category.id) in used or category.name not in parents
    }
