"""COCO's results, which iNaturalist and CityPersons use too: a JSON list, bare or inside a COCO file."""

from collections import defaultdict
from itertools import count
from pathlib import Path

import msgspec
import numpy as np

from frcnn.core.boxes import Ints
from frcnn.core.errors import DatasetError
from frcnn.data.dataset import Dataset
from frcnn.data.files import json_opening, read_json, read_json_list
from frcnn.data.formats.coco import Category, Id, Image
from frcnn.evaluation.results import RESULT, Naming, Results, pack_result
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
    # Until the end, an entry's image and label only count the distinct ids in the order in which they came.
    images: dict[Id, int] = defaultdict(count().__next__)
    labels: dict[Id, int] = defaultdict(count().__next__)
    records = bytearray()
    for entries in [file.annotations] if file else read_json_list(path, list[_Entry], _WHAT):
        names |= {str(entry.category_id): entry.category_name for entry in entries if entry.category_name}
        for entry in entries:  # packing takes half the time of gathering a column at a time
            x, y, w, h = entry.bbox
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

    file_names = {image.id: image.file_name for image in (file.images if file else ()) if image.file_name}
    if file_names.keys() >= images.keys():
        places = np.array([naming.image_at(file_names[key], f"{path}, image {key}") for key in images])
    else:
        places = naming.images(list(images), where)
    results["image"] = places[results["image"]]
    results["label"] = _labels(path, list(labels), names, naming)[results["label"]]
    return [results]


def _labels(path: Path, ids: list[Id], given: dict[str, str], naming: Naming) -> Ints:
    """The file's own names are trusted over the truth's numbers, which differ from file to file."""
    names = given or {str(number): name for number, name in (names_by_number(naming.dataset) or {}).items()}
    if not (names or naming.class_map):
        raise DatasetError(
            f"{path} gives classes by number, but the truth has no single numbering; "
            "name one COCO file as the truth, or give each number's name with --class-map"
        )
    return naming.labels(key if str(key) in naming.class_map else names.get(str(key), key) for key in ids)


def write(dataset: Dataset, results: Results) -> dict[str, str]:
    numbers = numbers_by_label(dataset)
    bboxes = np.hstack([results["box"][:, :2], results["sides"]]).round(3).tolist()
    rows = zip(results["image"], results["label"], bboxes, results["score"].tolist(), strict=True)
    entries = [
        _Entry(dataset.samples[image].id, numbers[label], bbox, score) for image, label, bbox, score in rows
    ]
    return {"detections.json": msgspec.json.encode(entries).decode()}
