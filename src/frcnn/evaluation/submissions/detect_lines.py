"""The output of `frcnn detect --json`: a line for each image."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress
from pathlib import Path

import msgspec
import numpy as np

from frcnn.data.detections import Detections
from frcnn.data.files import decode_json, first_json_bytes, numbered_lines, read_json
from frcnn.data.formats.coco import Encoded
from frcnn.evaluation.results import UNKNOWN, NameResolver, Results, collect
from frcnn.evaluation.submissions.frames import locate
from frcnn.structures import rle
from frcnn.structures.boxes import Floats
from frcnn.structures.shapes import Bitmap
from frcnn.utils.errors import DatasetError

_Point = tuple[float, float]


class _Found(msgspec.Struct, gc=False):
    name: str = msgspec.field(name="class")
    score: float
    box: tuple[float, float, float, float]
    mask: Encoded | None = None
    corners: tuple[_Point, _Point, _Point, _Point] | None = None
    keypoints: list[tuple[float, float, float]] = []


class _Line(msgspec.Struct):
    image: str
    detections: list[_Found]
    width: int = 1
    height: int = 1
    frame: int | None = None


def read(path: Path, resolver: NameResolver) -> Results:
    names = []
    frames = []
    with_detections = set()
    for _, line in _lines(path):
        resolver.expect(found.name for found in line.detections)  # a line names only the classes that it has
        names.append(line.image)
        frames.append(line.frame)
        if line.detections:
            with_detections.add(line.image)
    found = read_detections(path, resolver.wants_masks)
    if any(frame is not None for frame in frames):
        samples = resolver.dataset.samples
        is_kept = [name in with_detections or bool(resolver.index.at(name)) for name in names]
        images = locate(resolver, list(compress(names, is_kept)), list(compress(frames, is_kept)), str(path))
        located = zip(compress(found, is_kept), images.tolist(), strict=True)
        found = (replace(one, image=samples[image].path) for one, image in located if image != UNKNOWN)
    return collect(resolver, found, str(path))


def _lines(path: Path) -> Iterator[tuple[int, _Line]]:
    if first_json_bytes(path).startswith(b"["):  # the lines as one list
        yield from enumerate(read_json(path, list[_Line], "a list of what `frcnn detect --json` prints"), 1)
        return
    for number, text in numbered_lines(path):
        with _naming_line(path, number):
            line = decode_json(text, _Line)
        yield number, line


@contextmanager
def _naming_line(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise DatasetError(
            f"{path}, line {number} is not a line of `frcnn detect --json`: {error}"
        ) from error


def read_detections(path: Path, with_masks: bool = False) -> Iterator[Detections]:
    for number, line in _lines(path):
        with _naming_line(path, number):
            shapes = _shapes(line) if with_masks else None
            keypoints = _points([found.keypoints for found in line.detections])
        boxes = np.array([found.box for found in line.detections])
        scores = np.array([found.score for found in line.detections])
        names = tuple(found.name for found in line.detections)
        labels = np.arange(len(names))
        image = Path(line.image)
        corners = _points([found.corners for found in line.detections])
        yield Detections(
            boxes,
            scores,
            labels,
            names,
            line.width,
            line.height,
            image,
            shapes=shapes,
            corners=corners,
            keypoints=keypoints,
        )


def _points(listed: Sequence[object]) -> Floats | None:
    return np.array(listed, float) if listed and all(listed) else None


def _shapes(line: _Line) -> list[Bitmap] | None:
    masks = [found.mask.compressed() for found in line.detections if found.mask]
    if any(mask["size"] != [line.height, line.width] for mask in masks):
        raise ValueError("a mask does not have the size of its image")
    rle.areas(masks)  # which checks them
    return list(map(Bitmap.of_image, masks)) if len(masks) == len(line.detections) else None
