"""COCO's results, which iNaturalist and CityPersons use too: a JSON list, bare or inside a COCO file."""

from itertools import chain
from operator import attrgetter
from pathlib import Path

import msgspec
import numpy as np

from frcnn.core.boxes import Ints
from frcnn.core.errors import DatasetError
from frcnn.data.dataset import Dataset
from frcnn.data.files import read_json
from frcnn.data.formats.coco import Category, Id, Image, looked_up
from frcnn.evaluation.results import Naming, Results, make_results
from frcnn.evaluation.submissions.numbering import names_by_number, numbers_by_label

SUFFIX = ".json"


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
    content: _File | list[_Entry] = read_json(path, _File | list[_Entry], "a COCO results file")  # type: ignore[arg-type]
    file = content if isinstance(content, _File) else _File(content)
    entries = file.annotations
    if not entries:
        return []
    # Names are trusted over numbers, which differ from file to file.
    names = {str(number): name for number, name in (names_by_number(naming.dataset) or {}).items()}
    given = {
        str(category.id): str(category.name) for category in file.categories if category.name is not None
    }
    if entries[0].category_name is not None:
        given |= {str(entry.category_id): entry.category_name for entry in entries if entry.category_name}
    if not (names or given or naming.class_map):
        raise DatasetError(
            f"{path} gives classes by number, but the truth has no single numbering; "
            "name one COCO file as the truth, or give each number's name with --class-map"
        )
    names = given or names

    def label(number: Id) -> int:
        return naming.label(number if str(number) in naming.class_map else names.get(str(number), number))

    results = make_results(
        _images(path, file, naming),
        looked_up(label, map(attrgetter("category_id"), entries)),
        np.fromiter(map(attrgetter("score"), entries), np.float64, len(entries)),
        np.fromiter(chain.from_iterable(map(attrgetter("bbox"), entries)), np.float64, 4 * len(entries)),
        xywh=True,
    )
    for index in np.flatnonzero(~np.isfinite(results["score"] + results["box"][:, 2] + results["box"][:, 3]))[
        :1
    ]:
        raise DatasetError(f"{path}: entry {index} holds a number that is not finite")
    return [results]


def _images(path: Path, file: _File, naming: Naming) -> Ints:
    ids = [entry.image_id for entry in file.annotations]
    file_names = {image.id: image.file_name for image in file.images if image.file_name}
    if file_names.keys() and file_names.keys() >= set(ids):
        return looked_up(lambda key: naming.image_at(file_names[key], f"{path}, image {key}"), ids)
    return naming.images(ids, lambda index: f"{path}, entry {index}")


def write(dataset: Dataset, results: Results) -> dict[str, str]:
    numbers = numbers_by_label(dataset)
    bboxes = np.hstack([results["box"][:, :2], results["sides"]]).round(3).tolist()
    rows = zip(results["image"], results["label"], bboxes, results["score"].tolist(), strict=True)
    entries = [
        _Entry(dataset.samples[image].id, numbers[label], bbox, score) for image, label, bbox, score in rows
    ]
    return {"detections.json": msgspec.json.encode(entries).decode()}
