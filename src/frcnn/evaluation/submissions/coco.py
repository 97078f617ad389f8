"""COCO's results, which iNaturalist and CityPersons use too: a JSON list, bare or inside a COCO file."""

from itertools import chain
from pathlib import Path

import msgspec
import numpy as np

from frcnn.core.boxes import Ints
from frcnn.core.errors import DatasetError
from frcnn.data.dataset import Dataset
from frcnn.data.files import json_opening, read_json, read_json_list
from frcnn.data.formats.coco import Category, Id, Image, looked_up
from frcnn.evaluation.results import Naming, Results, joined, make_results
from frcnn.evaluation.submissions.numbering import names_by_number, numbers_by_label

SUFFIX = ".json"
_WHAT = "a COCO results file"


class _Entry(msgspec.Struct, gc=False, omit_defaults=True):
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    score: float
    category_name: str | None = None


class _File(msgspec.Struct):
    annotations: list[_Entry]
    categories: list[Category] = []
    images: list[Image] = []


def read(path: Path, naming: Naming) -> list[Results]:
    file = read_json(path, _File, _WHAT) if json_opening(path).startswith(b"{") else None
    names = {str(own.id): str(own.name) for own in (file.categories if file else ()) if own.name is not None}
    image_ids: list[Id] = []
    category_ids: list[Id] = []
    parts = []
    for entries in [file.annotations] if file else read_json_list(path, list[_Entry], _WHAT):
        image_ids += [entry.image_id for entry in entries]
        category_ids += [entry.category_id for entry in entries]
        names |= {str(entry.category_id): entry.category_name for entry in entries if entry.category_name}
        boxes = np.fromiter(
            chain.from_iterable([entry.bbox for entry in entries]), np.float64, 4 * len(entries)
        )
        parts.append(make_results(0, 0, [entry.score for entry in entries], boxes, xywh=True))
    if not image_ids:
        return []
    results = joined(parts)
    for index in np.flatnonzero(~np.isfinite(results["score"] + results["box"][:, 2] + results["box"][:, 3]))[
        :1
    ]:
        raise DatasetError(f"{path}: entry {index} holds a number that is not finite")
    results["image"] = _images(path, image_ids, file.images if file else [], naming)
    results["label"] = _labels(path, category_ids, names, naming)
    return [results]


def _images(path: Path, ids: list[Id], listed: list[Image], naming: Naming) -> Ints:
    file_names = {image.id: image.file_name for image in listed if image.file_name}
    if file_names and file_names.keys() >= set(ids):
        return looked_up(lambda key: naming.image_at(file_names[key], f"{path}, image {key}"), ids)
    return naming.images(ids, lambda index: f"{path}, entry {index}")


def _labels(path: Path, ids: list[Id], given: dict[str, str], naming: Naming) -> Ints:
    """The file's own names are trusted over the truth's numbers, which differ from file to file."""
    names = given or {str(number): name for number, name in (names_by_number(naming.dataset) or {}).items()}
    if not (names or naming.class_map):
        raise DatasetError(
            f"{path} gives classes by number, but the truth has no single numbering; "
            "name one COCO file as the truth, or give each number's name with --class-map"
        )
    return looked_up(
        lambda key: naming.label(key if str(key) in naming.class_map else names.get(str(key), key)), ids
    )


def write(dataset: Dataset, results: Results) -> dict[str, str]:
    numbers = numbers_by_label(dataset)
    bboxes = np.hstack([results["box"][:, :2], results["sides"]]).round(3).tolist()
    rows = zip(results["image"], results["label"], bboxes, results["score"].tolist(), strict=True)
    entries = [
        _Entry(dataset.samples[image].id, numbers[label], bbox, score) for image, label, bbox, score in rows
    ]
    return {"detections.json": msgspec.json.encode(entries).decode()}
