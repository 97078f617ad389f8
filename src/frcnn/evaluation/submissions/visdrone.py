"""VisDrone's results: a text file for each image, best detection first."""

from pathlib import Path

import numpy as np

from frcnn.core.errors import DatasetError
from frcnn.data.dataset import Dataset
from frcnn.data.files import as_file_name
from frcnn.data.formats.visdrone import CLASSES, ROW
from frcnn.data.tables import read_rows
from frcnn.evaluation.results import Naming, Results, make_results

SUFFIX = ".txt"


def read(path: Path, naming: Naming) -> list[Results]:
    values = read_rows(path, ROW, spare=2).numbers(*ROW.split())
    names = dict(enumerate(CLASSES, 1))
    labels = naming.labels(names.get(number, number) for number in values[:, 5].astype(int).tolist())
    return [
        make_results(
            naming.images([path.stem], lambda _: str(path)), labels, values[:, 4], values[:, :4], xywh=True
        )
    ]


def write(dataset: Dataset, results: Results) -> dict[str, str]:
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
    return {
        f"{as_file_name(str(s.id))}.txt": "".join(own) for s, own in zip(dataset.samples, lines, strict=True)
    }
