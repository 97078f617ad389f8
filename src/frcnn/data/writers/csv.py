"""A table with a row for each box, and an empty one for each background image."""

import json

import numpy as np

from frcnn.data.attributes import NO_ATTRIBUTES
from frcnn.data.builder import NamedBox, natural_order
from frcnn.data.dataset import Dataset
from frcnn.data.formats.voc import CORNERS
from frcnn.data.tables import csv_text
from frcnn.data.writers.common import ImagePaths, named_objects

_Row = dict[str, str | float]


def files(dataset: Dataset, image_paths: ImagePaths) -> dict[str, str]:
    rows: list[_Row] = []
    for sample, place in zip(dataset.samples, image_paths, strict=True):
        image: _Row = {"filename": str(place), "split": " ".join(sorted(sample.splits))}
        if sample.size:
            image |= sample.size._asdict()
        rows += [image | _cells(named, dataset) for named in named_objects(dataset, sample)]
        if sample.labelled and not len(sample.objects):
            rows.append(image)
    header = _header(dataset)
    return {"annotations.csv": csv_text(header, ([row.get(name, "") for name in header] for row in rows))}


def _header(dataset: Dataset) -> list[str]:
    header = ["filename", "width", "height", "class", *CORNERS, "crowd", "difficult", "split"]
    objects = dataset.all_objects()
    if np.isfinite(objects["score"]).any() or not len(objects):  # a detector may have found nothing
        header.append("score")
    if list(dataset.classes) != sorted(dataset.classes, key=natural_order):
        header.append("class_id")
    if (objects["attributes"] != NO_ATTRIBUTES).any():
        header.append("attributes")
    return header


def _cells(named: NamedBox, dataset: Dataset) -> _Row:
    return {
        "class": named.name,
        **dict(zip(CORNERS, named.box, strict=True)),
        "crowd": int(named.crowd),
        "difficult": int(named.difficult),
        "score": "" if named.score is None else named.score,
        "class_id": dataset.label_of[named.name],
        "attributes": json.dumps(dict(named.attributes)) if named.attributes else "",
    }
