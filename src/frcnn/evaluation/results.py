"""A whole dataset's detections as one array, from memory or from a benchmark's result files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from frcnn.core.boxes import area
from frcnn.core.console import log
from frcnn.core.detections import Detections
from frcnn.core.errors import DatasetError
from frcnn.data.dataset import Dataset
from frcnn.data.files import read_lines, read_text, walk, written_path
from frcnn.data.formats import coco

RESULT = np.dtype(
    [
        ("image", np.int64),  # an index into the dataset's samples
        ("label", np.int64),  # and into its classes
        ("score", np.float64),
        ("box", np.float64, 4),
        ("box_area", np.float64),
    ]
)
Results = NDArray[np.void]
"""An array of `RESULT` records."""

_UNKNOWN_CLASS = -1


class _CocoResult(msgspec.Struct, gc=False):
    image_id: coco.Id
    category_id: coco.Id
    bbox: coco.Bbox
    score: float


class _Found(msgspec.Struct, gc=False):
    name: str = msgspec.field(name="class")
    score: float
    box: tuple[float, float, float, float]


class _DetectLine(msgspec.Struct):
    image: str
    detections: list[_Found]


def collect(dataset: Dataset, detections: Iterable[Detections]) -> Results:
    """Gather one `Detections` for each of the dataset's images, matching classes by name."""
    label_of = _Labels(dataset)
    parts = [
        _results(image, [label_of[name] for name in found.names], found.scores, found.boxes)
        for image, found in enumerate(detections)
    ]
    return label_of.without_unknown(parts, "the model")


def read_results(path: Path, dataset: Dataset) -> Results:
    """Read a COCO results file, VOC's result files, or the output of `frcnn detect --json`."""
    if not path.exists():
        raise DatasetError(f"{path} does not exist")
    label_of = _Labels(dataset)
    opening = "" if path.is_dir() else read_text(path).lstrip()[:1]
    if opening == "[":
        parts = [_read_coco(path, dataset, label_of)]
    elif opening == "{":
        parts = _read_detect_lines(path, dataset, label_of)
    else:
        files = [file for file in walk(path) if file.suffix.lower() == ".txt"] if path.is_dir() else [path]
        if not files:
            raise DatasetError(f"{path} holds no VOC result files, such as comp4_det_test_cat.txt")
        image_of = _images_by_id(dataset)
        parts = [_read_voc(file, dataset, image_of, label_of) for file in files]
    return label_of.without_unknown(parts, str(path))


class _Labels(dict[str, int]):
    """The dataset's labels by class name, which remembers the names that it lacks."""

    def __init__(self, dataset: Dataset) -> None:
        super().__init__((name, label) for label, name in enumerate(dataset.classes))

    def __missing__(self, name: str) -> int:
        self[name] = _UNKNOWN_CLASS
        return _UNKNOWN_CLASS

    def without_unknown(self, parts: list[Results], source: str) -> Results:
        if unknown := [name for name, label in self.items() if label == _UNKNOWN_CLASS]:
            log.warning(
                "%s has classes that the dataset lacks, which were not scored: %s", source, ", ".join(unknown)
            )
        results = np.concatenate([np.zeros(0, RESULT), *parts], dtype=RESULT)
        return results[results["label"] != _UNKNOWN_CLASS]


def _results(images: ArrayLike, labels: ArrayLike, scores: ArrayLike, boxes: ArrayLike) -> Results:
    corners = np.asarray(boxes, np.float64).reshape(-1, 4)
    results = np.zeros(len(corners), RESULT)
    results["image"], results["label"], results["score"] = images, labels, scores
    results["box"], results["box_area"] = corners, area(corners)
    return results


def _images_by_id(dataset: Dataset) -> dict[str, list[int]]:
    images = defaultdict(list)
    for index, sample in enumerate(dataset.samples):
        images[str(sample.id)].append(index)
    return images


def _image(images: Mapping[str, list[int]], key: str, where: str) -> int:
    matches = images.get(key, [])
    if len(matches) != 1:
        fault = "fits several of the images" if matches else "is not among the images"
        raise DatasetError(f"{where}: the image {key!r} {fault} being scored; check the split")
    return matches[0]


def _read_coco(path: Path, dataset: Dataset, label_of: _Labels) -> Results:
    entries = coco.decode(path, list[_CocoResult], "a COCO results file")
    sources = {sample.source for sample in dataset.samples}
    numberings = [ids for source, ids in dataset.category_ids.items() if source in sources]
    if entries and (not numberings or any(ids != numberings[0] for ids in numberings)):
        raise DatasetError(
            f"{path} gives classes by number, which needs a single COCO file as the truth; "
            "name that file, or score the output of `frcnn detect --json`"
        )
    names = {str(category): name for ids in numberings for category, name in ids.items()}
    image_of = _images_by_id(dataset)
    ids = dict.fromkeys(entry.image_id for entry in entries)
    images = {image_id: _image(image_of, str(image_id), str(path)) for image_id in ids}
    categories = dict.fromkeys(entry.category_id for entry in entries)
    labels = {number: label_of[names.get(str(number), f"category {number}")] for number in categories}
    boxes, areas = coco.corners_and_areas([entry.bbox for entry in entries])
    results = _results(
        [images[entry.image_id] for entry in entries],
        [labels[entry.category_id] for entry in entries],
        [entry.score for entry in entries],
        boxes,
    )
    results["box_area"] = areas
    if len(bad := np.flatnonzero(~np.isfinite(results["score"] + areas + boxes.sum(axis=1)))):
        raise DatasetError(f"{path}: entry {bad[0]} holds a number that is not finite")
    return results


def _read_detect_lines(path: Path, dataset: Dataset, label_of: _Labels) -> list[Results]:
    # Detection may have run in another folder, so an image is known by the longest ending that paths share.
    with_ending = defaultdict(list)
    for index, sample in enumerate(dataset.samples):
        for ending in _endings(sample.path.absolute().as_posix()):
            with_ending[ending].append(index)
    parts, seen = [], set()
    for number, text in read_lines(path):
        where = f"{path}, line {number}"
        try:
            line = msgspec.json.decode(text, type=_DetectLine)
        except (msgspec.DecodeError, RecursionError) as error:
            raise DatasetError(f"{where} is not a line of `frcnn detect --json`: {error}") from error
        ending = next((ending for ending in _endings(line.image) if ending in with_ending), line.image)
        image = _image(with_ending, ending, where)
        if image in seen:
            raise DatasetError(f"{where}: the image {ending!r} has had a line already; keep only one")
        seen.add(image)
        found = line.detections
        parts.append(
            _results(
                image, [label_of[f.name] for f in found], [f.score for f in found], [f.box for f in found]
            )
        )
    if missing := len(dataset) - len(seen):
        log.warning(
            "%s has no line for %d of the %d images; their objects count as missed",
            path,
            missing,
            len(dataset),
        )
    return parts


def _endings(path: str) -> list[str]:
    parts = written_path(path).parts
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _read_voc(path: Path, dataset: Dataset, image_of: Mapping[str, list[int]], label_of: _Labels) -> Results:
    fitting = [name for name in dataset.classes if path.stem == name or path.stem.endswith(f"_{name}")]
    named = re.fullmatch(r"comp\d+_det_[^_]+_(.+)", path.stem)
    name = named[1] if named else max(fitting, key=len, default=path.stem)
    images, rows = [], []
    for number, line in read_lines(path):
        image, *fields = line.rsplit(maxsplit=5)
        try:
            row = np.array(fields, np.float64).reshape(5)
        except ValueError:
            row = np.array(np.nan)
        if not np.isfinite(row).all():
            raise DatasetError(
                f"{path}, line {number}: {line[:60]!r} is not `image score xmin ymin xmax ymax`"
            )
        images.append(_image(image_of, image, f"{path}, line {number}"))
        rows.append(row)
    values = np.reshape(rows, (-1, 5))
    boxes = values[:, 1:] - [1, 1, 0, 0]  # VOC counts from 1, both ends included
    return _results(images, label_of[name] if rows else 0, values[:, 0], boxes)
