"""Accounting for the files that look like labels and were not read."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path

from frcnn.data.files import first_bytes
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import json_keys, row_patterns
from frcnn.utils.iteration import grouped

_GEOMETRY = re.compile(
    r"(?i)b(nd|ounding)?[_ -]?box|boxes|polygon|x_?min|xtl|points|coordinates"
    r"|shapes|shape_attr|regions|segmentation"
)
# Words of results, of the settings and the log of a training run, of Label Studio's form and of a legend.
_NOT_LABELS = frozenset({"score", "scores", "detections", "format_version", "epoch", "toname", "label_map"})
_NAMED_LIKE_LABELS = re.compile(r"(?i)annot|label|instances|^(train|val|valid|test)$")
_RESULTS_FOLDER = re.compile(r"(?i)results?|res|dets?|detections?|detection[-_]results|predict\w*")
_ULTRALYTICS_TASKS = ("detect", "segment", "pose", "obb", "val", "test", "predict", "predict-seg")
_IMAGE_AND_NUMBERS = re.compile(rb"(?i)\.(jpe?g|png|bmp|tiff?|webp)([^\w\n]{1,4}\d[\d.]{0,20}){4}")
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"')
# Four numbers and more, or four that are mostly pixels. A row that begins with a key is a calibration's.
_BOX_ROW = re.compile(r"(?!k)(?=.*[fn]{4})(.{5}|.*n.*n)")
_MAX_NAMED = 10


def holds_predictions(folder: Folder, path: Path) -> bool:
    """Whether a text file lies where Ultralytics saves predictions, or has scores in a folder of results."""
    folders = folder.folders_above(path)
    if any(outer == "runs" and inner in _ULTRALYTICS_TASKS for outer, inner in pairwise(folders)):
        return True
    shapes = folder.sniff(row_patterns, path)
    return any(map(_RESULTS_FOLDER.fullmatch, folders)) and set(map(len, shapes)) == {6}


def possible_label_files(folder: Folder, files: Iterable[Path]) -> Iterator[Path]:
    """Those that may hold labels in any format, known or not. A detector's results are no labels."""
    for path in files:
        is_result = any(map(_RESULTS_FOLDER.fullmatch, folder.folders_above(path)))
        if not is_result and _looks_like_labels(folder, path):
            yield path


def is_json_as_text(path: Path) -> bool:
    """Whether a file is JSON that was saved as `.txt`."""
    return path.suffix.lower() == ".txt" and _JSON_START.match(first_bytes(path, 200)) is not None


def _looks_like_labels(folder: Folder, path: Path) -> bool:
    suffix = ".json" if is_json_as_text(path) else path.suffix.lower()
    if suffix == ".txt":
        shapes = folder.sniff(row_patterns, path)
        if any(map(_BOX_ROW.match, shapes)) and (folder.has_image_called(path.stem) or not folder.images):
            return True
        return _IMAGE_AND_NUMBERS.search(first_bytes(path, 2000)) is not None
    if suffix in (".csv", ".tsv") and _IMAGE_AND_NUMBERS.search(start := first_bytes(path, 2000)):
        return b"score" not in start.lower()
    if suffix in (".json", ".jsonl", ".ndjson", ".geojson", ".manifest"):
        words = folder.sniff(json_keys, path)
    elif suffix in (".xml", ".csv", ".tsv"):
        words = frozenset(re.findall(r"\w+", first_bytes(path, 4000).decode("latin-1").lower()))
    else:
        return suffix in (".tfrecord", ".record", ".vbb")
    if len(words) <= 1:  # it is empty or damaged
        return bool(_NAMED_LIKE_LABELS.search(path.stem) or folder.image_of(path))
    return not words & _NOT_LABELS and any(map(_GEOMETRY.search, words))


def unread_warnings(causes: Mapping[Path, str]) -> Iterator[str]:
    """A line for each folder and cause."""
    groups = grouped(((path.parent, cause), path) for path, cause in causes.items())
    for (_, cause), (first, *others) in groups.items():
        names = ", ".join([str(first), *(path.name for path in others[: _MAX_NAMED - 1])])
        if len(others) >= _MAX_NAMED:
            names += f" and {len(others) + 1 - _MAX_NAMED} more files"
        yield f"{names} {'were' if others else 'was'} not read: {cause}"
