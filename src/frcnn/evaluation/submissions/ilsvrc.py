"""ILSVRC's results: one text file, with images and classes by number."""

from pathlib import Path

from frcnn.data.dataset import Dataset
from frcnn.data.formats.voc import ONE_BASED
from frcnn.data.tables import read_rows
from frcnn.evaluation.results import NameResolver, Results, make_results
from frcnn.evaluation.submissions.numbering import names_by_number, numbers_by_label

SUFFIX = ".txt"


def read(files: list[Path], resolver: NameResolver) -> list[Results]:
    return [_read_file(path, resolver) for path in files]


def _read_file(path: Path, resolver: NameResolver) -> Results:
    table = read_rows(path, "index class score xmin ymin xmax ymax")
    indices, numbers = table.numbers("index", "class").astype(int).T.tolist()
    names = names_by_number(resolver.dataset) or {}
    labels = resolver.labels([names.get(number, number) for number in numbers])
    boxes = table.numbers("xmin", "ymin", "xmax", "ymax") - ONE_BASED
    return make_results(resolver.images(indices, table.where), labels, table.numbers("score")[:, 0], boxes)


def write(dataset: Dataset, results: Results) -> dict[str, str]:
    numbers = numbers_by_label(dataset)
    lines = []
    for found in results:
        box = " ".join(f"{value:.3f}" for value in found["box"] + ONE_BASED)
        lines.append(
            f"{dataset.samples[found['image']].id} {numbers[found['label']]} {found['score']} {box}\n"
        )
    return {"detections.txt": "".join(lines)}
