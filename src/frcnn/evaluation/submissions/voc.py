"""PASCAL VOC's results: a text file for each class."""

import re
from pathlib import Path

from frcnn.data.dataset import Dataset
from frcnn.data.files import as_file_name
from frcnn.data.formats.voc import ONE_BASED
from frcnn.data.tables import read_rows
from frcnn.evaluation.results import Naming, Results, make_results

SUFFIX = ".txt"
_NAME = re.compile(r"comp\d+_(?:[0-9a-f-]{36}_)?det_[^_]+_(.+)")


def recognises(path: Path) -> bool:
    return _NAME.fullmatch(path.stem) is not None


def read(path: Path, naming: Naming) -> list[Results]:
    table = read_rows(path, "image score xmin ymin xmax ymax")
    if not len(table):
        return []
    stem = named[1] if (named := _NAME.fullmatch(path.stem)) else path.stem
    known = {as_file_name(name): name for name in (*naming.dataset.classes, *naming.class_map)}
    fitting = [name for name in known if stem == name or (not named and stem.endswith(f"_{name}"))]
    label = naming.label(known[max(fitting, key=len)] if fitting else stem)
    boxes = table.numbers("xmin", "ymin", "xmax", "ymax") - ONE_BASED
    return [
        make_results(
            naming.images(table.columns["image"], table.where), label, table.numbers("score")[:, 0], boxes
        )
    ]


def write(dataset: Dataset, results: Results) -> dict[str, str]:
    split = as_file_name(dataset.splits[0]) if len(dataset.splits) == 1 else "test"
    lines: list[list[str]] = [[] for _ in dataset.classes]
    for found in results:
        box = " ".join(f"{value:.3f}" for value in found["box"] + ONE_BASED)
        lines[found["label"]].append(f"{dataset.samples[found['image']].id} {found['score']} {box}\n")
    files = (f"comp4_det_{split}_{as_file_name(name)}.txt" for name in dataset.classes)
    return dict(zip(files, map("".join, lines), strict=True))
