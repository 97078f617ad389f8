"""Open Images' results: CSV with a row for each detection, or Kaggle's with a row for each image."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from frcnn.data.dataset import Dataset
from frcnn.data.formats.openimages import CORNERS
from frcnn.data.tables import Table, csv_text, find_header, read_table, unguarded
from frcnn.evaluation.results import NameResolver, Results, image_scales, make_results
from frcnn.evaluation.submissions.numbering import distinct_ids

_PACKED = ("labelname", "score", *CORNERS)


def _fits(names: set[str]) -> bool:
    return "imageid" in names and (names >= {*_PACKED} or "predictionstring" in names)


def recognises(path: Path) -> bool:
    return find_header(path, _fits) is not None


def read(files: list[Path], resolver: NameResolver) -> Iterator[Results]:
    columns = ("imageid", "predictionstring", *_PACKED)
    for path in files:
        table = read_table(path, _fits, columns, "lacks the columns of Open Images' results")
        table = _unpacked(table) if "predictionstring" in table.columns else table
        images = resolver.images(list(map(unguarded, table.columns["imageid"].tolist())), table.where)
        boxes = table.numbers(*CORNERS) * image_scales(resolver.dataset)[images]
        labels = resolver.labels(list(map(unguarded, table.columns["labelname"].tolist())))
        yield make_results(images, labels, table.numbers("score")[:, 0], boxes)


def _unpacked(table: Table) -> Table:
    texts = table.columns["predictionstring"]
    words = [np.array(text.split(), texts.dtype) for text in texts]
    counts, spare = np.divmod(list(map(len, words)), len(_PACKED))
    table.refuse(spare > 0, "it is not `label score xmin ymin xmax ymax`, repeated")
    columns = dict(zip(_PACKED, np.concatenate([texts[:0], *words]).reshape(-1, len(_PACKED)).T, strict=True))
    rows = np.repeat(np.arange(len(table)), counts.astype(int))
    return Table(table.path, table.lines[rows], columns | {"imageid": table.columns["imageid"][rows]})


def write(dataset: Dataset, results: Results) -> dict[str, str]:
    ids = distinct_ids(dataset)
    codes = [dataset.codes.get(name, name) for name in dataset.classes]
    boxes = (results["box"] / image_scales(dataset)[results["image"]]).round(7).tolist()
    rows = (
        (ids[found["image"]], codes[found["label"]], float(found["score"]), x1, x2, y1, y2)
        for found, (x1, y1, x2, y2) in zip(results, boxes, strict=True)
    )
    header = ("ImageID", "LabelName", "Score", "XMin", "XMax", "YMin", "YMax")
    return {"detections.csv": csv_text(header, rows)}
