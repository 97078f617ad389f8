"""VisDrone's results: a text file for each image, best detection first."""

from pathlib import Path

import numpy as np

from frcnn.data.dataset import Dataset
from frcnn.data.files import as_file_name
from frcnn.data.formats.visdrone import CLASSES, OPTIONAL, ROW
from frcnn.data.tables import read_rows
from frcnn.evaluation.results import NameResolver, Results, make_results
from frcnn.evaluation.submissions.numbering import distinct_ids
from frcnn.utils.errors import DatasetError

SUFFIX = ".txt"


def read(files: list[Path], resolver: NameResolver) -> list[Results]:
    return [_read_file(path, resolver) for path in files]


def _read_file(path: Path, resolver: NameResolver) -> Results:
    values = read_rows(path, ROW, optional=OPTIONAL).numbers(*ROW.split())
    names = dict(enumerate(CLASSES, 1))
    labels = resolver.labels([names.get(number, number) for number in values[:, 5].astype(int).tolist()])
    return make_results(resolver.image_of_file(path), labels, values[:, 4], values[:, :4], xywh=True)


def write(dataset: Dataset, results: Results) -> dict[str, str]:
    files = [f"{as_file_name(name)}.txt" for name in distinct_ids(dataset)]
    numbers = {
        label: CLASSES.index(name) + 1 for label, name in enumerate(dataset.classes) if name in CLASSES
    }
    if not numbers:
        raise DatasetError(
            f"no class is one of VisDrone's ({', '.join(CLASSES)}); rename them with --class-map"
        )
    results = results[np.isin(results["label"], list(numbers))]
    lines: list[list[str]] = [[] for _ in dataset.samples]
    for found in results[np.argsort(-results["score"], kind="stable")]:
        box = ",".join(f"{value:.3f}" for value in (*found["box"][:2], *found["sides"]))
        lines[found["image"]].append(f"{box},{found['score']},{numbers[found['label']]},-1,-1\n")
    return dict(zip(files, map("".join, lines), strict=True))
