"""The results of DOTA's first task: a text file for each class, with a rotated box in each row."""

import re
from collections.abc import Iterator
from pathlib import Path

from frcnn.data.dataset import Dataset
from frcnn.data.tables import read_rows
from frcnn.evaluation.masks import has_field
from frcnn.evaluation.results import NameResolver, Results, make_results
from frcnn.evaluation.rotated import with_corners
from frcnn.evaluation.submissions.numbering import distinct_ids
from frcnn.evaluation.submissions.text_files import classes_of_files, file_stems
from frcnn.structures.corners import envelopes, upright_corners

FILE = re.compile(r"task1_(.+)", re.IGNORECASE)
_CORNERS = [f"{axis}{number}" for number in "1234" for axis in "xy"]


def read(files: list[Path], resolver: NameResolver) -> Iterator[Results]:
    for path, name in zip(files, classes_of_files(files, resolver, FILE), strict=True):
        if len(table := read_rows(path, f"image score {' '.join(_CORNERS)}")):
            images = resolver.images(table.columns["image"], table.where)
            corners = table.numbers(*_CORNERS).reshape(-1, 4, 2)
            results = make_results(
                images, resolver.label(name), table.numbers("score")[:, 0], envelopes(corners)
            )
            yield with_corners(results, corners) if "corners" in resolver.extras else results


def write(dataset: Dataset, results: Results) -> dict[str, str]:
    ids = distinct_ids(dataset)
    corners = results["corners"] if has_field(results, "corners") else upright_corners(results["box"])
    lines: list[list[str]] = [[] for _ in dataset.classes]
    for found, points in zip(results, corners, strict=True):
        numbers = " ".join(f"{value:.3f}" for value in points.ravel())
        lines[found["label"]].append(f"{ids[found['image']]} {found['score']} {numbers}\n")
    files = (f"Task1_{stem}.txt" for stem in file_stems(dataset.classes).values())
    return dict(zip(files, map("".join, lines), strict=True))
