"""COCO's results, which iNaturalist and CityPersons use too: a JSON list, bare or inside a COCO file."""

import json
from collections import defaultdict
from itertools import count
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from frcnn.data.dataset import Dataset
from frcnn.data.files import first_json_bytes, read_json, read_json_list
from frcnn.data.formats.coco import Category, Encoded, Id, Image, Segmentation, as_shape
from frcnn.data.objects import box_areas
from frcnn.evaluation.keypoints import with_keypoints
from frcnn.evaluation.masks import has_field, has_masks, with_fields, with_masks
from frcnn.evaluation.results import RESULT, UNKNOWN, NameResolver, Results, pack_result
from frcnn.evaluation.rotated import with_corners
from frcnn.evaluation.submissions.numbering import names_by_number, numbers_by_label
from frcnn.structures import rle
from frcnn.structures.boxes import Size, sides
from frcnn.structures.corners import envelopes
from frcnn.structures.shapes import Bitmap
from frcnn.utils.console import log
from frcnn.utils.errors import DatasetError

_WHAT = "a COCO results file"
_NO_BOX = (0, 0, 0, 0)


class _Entry(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    score: float
    bbox: tuple[float, ...] | None = None
    category_name: str | None = None
    file_name: str | None = None


class _MaskEntry(_Entry, kw_only=True, gc=False):
    segmentation: Segmentation | None = None
    poly: list[float] | None = None
    """The corners of Ultralytics' oriented box."""
    corners: list[list[float]] = []
    keypoints: list[float] | None = None


_AnyEntry = TypeVar("_AnyEntry", bound=_Entry)


class _File(msgspec.Struct, Generic[_AnyEntry]):
    annotations: list[_AnyEntry]
    categories: list[Category] = []
    images: list[Image] = []


def read(path: Path, resolver: NameResolver, *, lacks_boxes: bool = False) -> list[Results]:
    """Masks are decoded only if they are scored, or turn out to be needed in place of boxes."""
    reads_masks = bool(resolver.extras) or lacks_boxes
    kind: Any = _MaskEntry if reads_masks else _Entry
    file = read_json(path, _File[kind], _WHAT) if first_json_bytes(path).startswith(b"{") else None
    names = {str(c.id): str(c.name) for c in (file.categories if file else ()) if c.name is not None}
    file_names = {image.id: image.file_name for image in (file.images if file else ()) if image.file_name}
    # Until the end, an entry's image and label only count the distinct ids in the order in which they came.
    images: dict[Id, int] = defaultdict(count().__next__)
    labels: dict[Id, int] = defaultdict(count().__next__)
    records = bytearray()
    detailed = []
    for entries in [file.annotations] if file else read_json_list(path, list[kind], _WHAT):
        if reads_masks:
            detailed += entries
        names |= {str(entry.category_id): entry.category_name for entry in entries if entry.category_name}
        if entries and entries[0].file_name:
            file_names |= {entry.image_id: entry.file_name for entry in entries if entry.file_name}
        for entry in entries:  # packing takes half the time of gathering a column at a time
            try:
                x, y, w, h = entry.bbox or _NO_BOX
            except ValueError:
                number = len(records) // RESULT.itemsize
                raise DatasetError(f"{path}: `$[{number}].bbox` is not four numbers") from None
            if not (entry.bbox or reads_masks):
                return read(path, resolver, lacks_boxes=True)
            records += pack_result(
                x, y, x + w, y + h, w, h, images[entry.image_id], labels[entry.category_id], entry.score
            )
    if not records:
        return []
    results = np.frombuffer(records, RESULT)
    if not (finite := np.isfinite(results["score"] + results["box"][:, 2] + results["box"][:, 3])).all():
        raise DatasetError(f"{path}: entry {finite.argmin()} holds a number that is not finite")

    def where(image: int) -> str:
        return f"{path}, entry {(results['image'] == image).argmax()}"

    is_named = file_names.keys() >= images.keys()
    # A bare list's names are extras, which count only if the truth knows them.
    if is_named and (file or all(len(resolver.index.at(file_names[key])) == 1 for key in images)):
        places = np.array([resolver.image_at(file_names[key], f"{path}, image {key}") for key in images])
    else:
        places = resolver.images(list(images), where)
    results["image"] = places[results["image"]]
    names = names or _names_in_truth(path, list(labels), resolver, has_file_names=is_named)
    named = [key if str(key) in resolver.class_map else names.get(str(key), key) for key in labels]
    results["label"] = resolver.labels(named)[results["label"]]
    segmentations = [entry.poly or entry.segmentation for entry in detailed]
    if "corners" in resolver.extras:
        results = _with_rotated_boxes(path, results, detailed)
    elif "points" in resolver.extras:
        results = _with_keypoints(path, results, detailed, len(resolver.skeleton.names))
    elif resolver.wants_masks:
        results = _with_segmentations(path, results, segmentations, resolver.dataset)
    elif lacks_boxes:
        results = _with_envelopes(path, results, segmentations)
    return [results]


def _with_rotated_boxes(path: Path, results: Results, entries: list[_MaskEntry]) -> Results:
    listed = [entry.poly or [value for point in entry.corners for value in point] for entry in entries]
    for row, values in enumerate(listed):
        if len(values) != 8 or not np.isfinite(values).all():
            raise DatasetError(f"{path} holds no rotated boxes: entry {row} has no `poly` of eight numbers")
    results = with_corners(results, np.array(listed))
    results["box"] = envelopes(results["corners"])
    results["sides"] = sides(results["box"])
    return results


def _with_keypoints(path: Path, results: Results, entries: list[_MaskEntry], count: int) -> Results:
    """As in COCO's own tool, an entry without a box gets the one around its points."""
    for row, entry in enumerate(entries):
        if len(entry.keypoints or ()) != 3 * count or not np.isfinite(entry.keypoints or ()).all():
            raise DatasetError(f"{path}: entry {row} does not have {3 * count} numbers for {count} keypoints")
    results = with_keypoints(results, np.array([entry.keypoints for entry in entries]).reshape(-1, count, 3))
    boxless = [row for row, entry in enumerate(entries) if not entry.bbox]
    results["box"][boxless] = envelopes(results["points"][boxless, :, :2])
    results["sides"][boxless] = sides(results["box"][boxless])
    return results


def _with_envelopes(path: Path, results: Results, segmentations: list[Segmentation | None]) -> Results:
    """As in COCO's own tool, a mask without a box gets the box around it, and its own area."""
    results = with_fields(results, area=np.float64)
    results["area"] = box_areas(results)
    for row in np.flatnonzero(~results["sides"].any(axis=1)).tolist():
        segmentation = segmentations[row]
        if not (segmentation or results["box"][row].any()):
            raise DatasetError(f"{path}: entry {row} has neither a bbox nor a segmentation")
        try:
            shape = as_shape(segmentation or [])
        except ValueError as error:
            raise DatasetError(f"{path}: the mask of entry {row} cannot be used: {error}") from error
        box = rle.envelopes([shape.grid]) if isinstance(shape, Bitmap) else np.array([shape.envelope])
        results["box"][row] = box[0]
        results["sides"][row] = sides(box)[0]
        results["area"][row] = rle.areas([shape.grid])[0] if isinstance(shape, Bitmap) else sides(box).prod()
    return results


def _with_segmentations(
    path: Path, results: Results, segmentations: list[Segmentation | None], dataset: Dataset
) -> Results:
    masks: list[rle.Rle] = []
    sizes = [list(sample.size or ())[::-1] for sample in dataset.samples]
    try:
        for segmentation, image in zip(segmentations, results["image"].tolist(), strict=True):
            if segmentation is None:
                raise DatasetError(
                    f"{path} is not {_WHAT} with masks: entry {len(masks)} has no segmentation"
                )
            if isinstance(segmentation, Encoded):
                masks.append(segmentation.compressed())
            else:
                masks.append(as_shape(segmentation).encoded(Size(*sizes[image][::-1])))
            if image == UNKNOWN:
                continue
            if masks[-1]["size"] != sizes[image]:
                name = dataset.samples[image].path.name
                raise ValueError(f"that of entry {len(masks) - 1} does not have the size of {name}")
            masks[-1]["size"] = sizes[image]  # one list for each mask would keep the garbage collector busy
        results = with_masks(results, masks)
    except ValueError as error:
        raise DatasetError(f"{path} has a mask that cannot be used: {error}") from error
    boxless = np.flatnonzero(~results["sides"].any(axis=1))
    results["box"][boxless] = results["envelope"][boxless]
    results["sides"][boxless] = sides(results["box"][boxless])
    return results


def _names_in_truth(
    path: Path, ids: list[Id], resolver: NameResolver, *, has_file_names: bool
) -> dict[str, str]:
    """The classes by number, for a file that does not name them itself."""
    if numbering := names_by_number(resolver.dataset):
        if 0 in ids and 0 not in numbering and "0" not in resolver.class_map:
            log.warning(
                "%s uses the class 0, which the truth lacks; if it counts from 0, as Ultralytics once did, "
                "give each number's name with --class-map",
                path,
            )
        return {str(number): name for number, name in numbering.items()}
    indices = resolver.dataset.class_indices
    unmapped = [key for key in ids if str(key) not in resolver.class_map]
    if indices and unmapped and all(str(key).isdecimal() for key in ids):
        first = _first_number(path, set(map(int, ids)), max(indices) + 1, has_file_names=has_file_names)
        return {str(index + first): name for index, name in indices.items()}
    if not resolver.class_map and not all(isinstance(key, str) and not key.isdecimal() for key in ids):
        raise DatasetError(
            f"{path} gives classes by number, but the truth has no single numbering; name one COCO file or "
            "a YOLO dataset as the truth, or give each number's name with --class-map"
        )
    return {}


def _first_number(path: Path, used: set[int], count: int, *, has_file_names: bool) -> int:
    """Ultralytics once counted classes from 0. It now counts from 1, and writes file names too."""
    fitting = [first for first in (1, 0) if first <= min(used) and max(used) < first + count]
    if not fitting:
        raise DatasetError(
            f"{path} numbers its classes from {min(used)} to {max(used)}, but the truth has {count}; "
            "give each number's name with --class-map"
        )
    if len(fitting) > 1 and not has_file_names:
        log.warning(
            "%s may count its classes from 0 or from 1; they were counted from 1, as Ultralytics now "
            "does. If that is wrong, give each number's name with --class-map",
            path,
        )
    return fitting[0]


def write(dataset: Dataset, results: Results) -> dict[str, str]:
    numbers = numbers_by_label(dataset)
    bboxes = np.hstack([results["box"][:, :2], results["sides"]]).round(3).tolist()
    rows = zip(results["image"], results["label"], bboxes, results["score"].tolist(), strict=True)
    entries = [
        {"image_id": dataset.samples[image].id, "category_id": numbers[label], "bbox": bbox, "score": score}
        for image, label, bbox, score in rows
    ]
    for entry, mask in zip(entries, results["mask"] if has_masks(results) else (), strict=False):
        entry["segmentation"] = mask
    for entry, corners in zip(
        entries, results["corners"] if has_field(results, "corners") else (), strict=False
    ):
        entry["poly"] = corners.ravel().round(3).tolist()
    for entry, points in zip(
        entries, results["points"] if has_field(results, "points") else (), strict=False
    ):
        entry["keypoints"] = points.ravel().round(3).tolist()
    return {"detections.json": json.dumps(entries, separators=(",", ":"))}
