"""The output of `frcnn detect --json`: a line for each image."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from frcnn.core.detections import Detections
from frcnn.core.errors import DatasetError
from frcnn.data.files import numbered_lines
from frcnn.evaluation.results import Naming, Results, collect


class _Found(msgspec.Struct, gc=False):
    name: str = msgspec.field(name="class")
    score: float
    box: tuple[float, float, float, float]


class _Line(msgspec.Struct):
    image: str
    detections: list[_Found]
    width: int = 1
    height: int = 1


def read(path: Path, naming: Naming) -> Results:
    return collect(naming, read_detections(path), str(path))


def read_detections(path: Path) -> Iterator[Detections]:
    for number, text in numbered_lines(path):
        try:
            line = msgspec.json.decode(text, type=_Line, strict=False)
        except (msgspec.DecodeError, RecursionError) as error:
            raise DatasetError(
                f"{path}, line {number} is not a line of `frcnn detect --json`: {error}"
            ) from error
        boxes, scores = (
            np.array([f.box for f in line.detections]),
            np.array([f.score for f in line.detections]),
        )
        names = tuple(found.name for found in line.detections)
        yield Detections(
            boxes, scores, np.arange(len(names)), names, line.width, line.height, Path(line.image)
        )
