"""Open Images' results: CSV with a row for each detection, or Kaggle's with a row for each image."""

from pathlib import Path

import numpy as np

from frcnn.core.boxes import Floats
from frcnn.core.errors import DatasetError
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.formats.openimages import CORNERS
from frcnn.data.images import inspect_image
from frcnn.data.tables import Table, csv_text, find_header, read_csv
from frcnn.evaluation.results import Naming, Results, make_results

SUFFIX = ".csv"
_PACKED = ("labelname", "score", *CORNERS)


def _fits(names: set[str]) -> bool:
    return "imageid" in names and (names >= {*_PACKED} or "predictionstring" in names)


def recognises(path: Path) -> bool:
    return find_header(path, _fits) is not None


def read(path: Path, naming: Naming) -> list[Results]:
    if not (header := find_header(path, _fits)):
        raise DatasetError(f"{path} lacks the columns of Open Images' results")
    table = read_csv(path, header, ("imageid", "predictionstring", *_PACKED))
    table = _unpacked(table) if "predictionstring" in table.columns else table
    images = naming.images(table.columns["imageid"], table.where)
    boxes = table.numbers(*CORNERS) * _scales(naming.dataset)[images]
    return [
        make_results(images, naming.labels(table.columns["labelname"]), table.numbers("score")[:, 0], boxes)
    ]


def _unpacked(table: Table) -> Table:
    texts = table.columns["predictionstring"]
    words = [np.array(text.split(), texts.dtype) for text in texts]
    counts, spare = np.divmod([len(own) for own in words], len(_PACKED))
    for row in np.flatnonzero(spare)[:1]:
        raise DatasetError(f"{table.where(row)} is not `label score xmin ymin xmax ymax`, repeated")
    columns = dict(zip(_PACKED, np.concatenate([texts[:0], *words]).reshape(-1, len(_PACKED)).T, strict=True))
    rows = np.repeat(np.arange(len(table)), counts.astype(int))
    return Table(table.path, table.lines[rows], columns | {"imageid": table.columns["imageid"][rows]})


def _scales(dataset: Dataset) -> Floats:
    """What turns each image's fractions into the truth's units."""

    def size_of(sample: Sample) -> tuple[int, int]:
        return sample.size or inspect_image(sample.path)[0]

    return np.tile(np.array([size_of(sample) for sample in dataset.samples], float).reshape(-1, 2), 2)


def write(dataset: Dataset, results: Results) -> dict[str, str]:
    codes = [dataset.codes.get(name, name) for name in dataset.classes]
    boxes = (results["box"] / _scales(dataset)[results["image"]]).round(7).tolist()
    rows = (
        (
            str(dataset.samples[found["image"]].id),
            codes[found["label"]],
            float(found["score"]),
            x1,
            x2,
            y1,
            y2,
        )
        for found, (x1, y1, x2, y2) in zip(results, boxes, strict=True)
    )
    return {
        "detections.csv": csv_text(("ImageID", "LabelName", "Score", "XMin", "XMax", "YMin", "YMax"), rows)
    }
