"""Caltech's results: a text file for each video, in a folder for each set."""

import re
from pathlib import Path

import numpy as np

from frcnn.data.dataset import Dataset
from frcnn.data.formats.caltech import FRAME_STEP, frame_id
from frcnn.data.tables import read_rows
from frcnn.evaluation.results import NameResolver, Results, make_results
from frcnn.utils.errors import DatasetError

SUFFIX = ".txt"


def read(files: list[Path], resolver: NameResolver) -> list[Results]:
    image_of = {sample.id: image for image, sample in enumerate(resolver.dataset.samples)}
    return [_read_video(path, resolver, image_of) for path in files]


def _read_video(path: Path, resolver: NameResolver, image_of: dict[int | str, int]) -> Results:
    table = read_rows(path, "frame x y w h score")
    video = f"{path.absolute().parent.name}_{path.stem}"
    values = table.numbers("frame", "x", "y", "w", "h", "score")
    if (broken := values[:, 0] % 1 != 0).any():
        row = int(broken.argmax())
        raise DatasetError(f"{table.where(row)}: the frame {values[row, 0]} is not a whole number")
    rows = np.flatnonzero((values[:, 0] % FRAME_STEP == 0) & (values[:, 0] > 0))
    if len(rows):  # the video must be known, whereas frames past its end are skipped
        resolver.images([frame_id(video, FRAME_STEP)], lambda _: table.where(rows[0]))
    images = np.array([image_of.get(frame_id(video, int(frame)), -1) for frame in values[rows, 0]], int)
    values = values[rows[images >= 0]]
    return make_results(images[images >= 0], 0, values[:, 5], values[:, 1:5], xywh=True)


def write(dataset: Dataset, results: Results) -> dict[str, str]:
    places = []
    for sample in dataset.samples:
        named = re.search(
            r"(set\d+)_(V\d+)_(?:images_)?I(\d+)$",
            f"{sample.path.parent.as_posix()}_{sample.id}".replace("/", "_"),
        )
        if not named:
            raise DatasetError(
                f"{sample.path} is not named as Caltech's frames are, such as set06_V000_I00029"
            )
        places.append((f"{named[1]}/{named[2]}.txt", int(named[3]) + 1))
    lines: dict[str, list[str]] = {file: [] for file, _ in places}
    people = [label for label, name in enumerate(dataset.classes) if name.lower() in ("person", "pedestrian")]
    if not people:
        raise DatasetError("no class is called person; rename one with --class-map")
    for found in results[np.isin(results["label"], people)]:
        file, frame = places[found["image"]]
        box = ",".join(f"{value:.3f}" for value in (*found["box"][:2], *found["sides"]))
        lines[file].append(f"{frame},{box},{found['score']}\n")
    return {file: "".join(rows) for file, rows in lines.items()}
