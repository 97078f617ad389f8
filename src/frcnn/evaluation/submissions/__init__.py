"""Reading and writing the files in which benchmarks and detectors keep results."""

import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from frcnn.data.dataset import MAX_FRACTION, Dataset
from frcnn.data.files import first_bytes, first_json_bytes, walk
from frcnn.data.images import is_image
from frcnn.data.tables import split_fields, to_number
from frcnn.evaluation.results import NameResolver, Results
from frcnn.evaluation.submissions import (
    coco,
    detect_lines,
    dota,
    openimages,
    per_image,
    prelabels,
    tables,
    text_files,
)
from frcnn.utils.console import log
from frcnn.utils.errors import DatasetError
from frcnn.utils.files import check_whole

_Reader = Callable[[list[Path], NameResolver], Iterable[Results]]


class Submission(NamedTuple):
    suffix: str
    write: Callable[[Dataset, Results], dict[str, str]]
    """Gives the files' contents by name."""
    extras: tuple[str, ...] = ()
    """The fields of results that it holds beside their boxes."""


SUBMISSIONS = {
    "coco-results": Submission(".json", coco.write, ("mask", "corners", "points")),
    "voc-results": Submission(".txt", text_files.write_voc),
    "openimages-results": Submission(".csv", openimages.write),
    "ilsvrc-results": Submission(".txt", text_files.write_ilsvrc),
    "caltech-results": Submission(".txt", text_files.write_caltech),
    "visdrone-results": Submission(".txt", text_files.write_visdrone),
    "dota-results": Submission(".txt", dota.write, ("corners",)),
}
# Bare rows of numbers mean what the truth's benchmark means by them.
_READERS_BY_TRUTH = {
    "caltech": text_files.read_caltech,
    "ilsvrc": text_files.read_ilsvrc,
    "visdrone": text_files.read_visdrone,
}
_KEY = re.compile(rb'"(\w+)"\s*:')
_SAMPLED_FILES = 50
_SAMPLED_BYTES = 1 << 12
# A folder is read by the first of these kinds of file that it has.
_SUFFIXES = ((".xml",), (".txt",), (".csv", ".tsv"), (".json", ".jsonl"))


def read_results(path: Path, resolver: NameResolver) -> Results:
    """Read a file or folder of results in any known format, which includes all that `frcnn detect` writes."""
    if not path.exists():
        raise DatasetError(f"{path} does not exist")
    check_whole(path)
    results = _read(path, resolver)
    if not len(results):
        log.warning("%s holds no detections in the images being scored", path)
    return results


def _read(path: Path, resolver: NameResolver) -> Results:
    files = _files(path) if path.is_dir() else [path]
    first = next((file for file in files if not per_image.lists_names(file)), files[0])
    start = first_json_bytes(first)
    suffix = first.suffix.lower()
    if suffix == ".xml" or (first.parent.name == "labelTxt" and first != path):
        return prelabels.read(path, resolver)
    if not (start.startswith((b"[", b"{")) or suffix in (".json", ".jsonl")):
        return resolver.finish(_text_reader(first, files, resolver)(files, resolver), str(path))
    keys = {key.decode() for key in _KEY.findall(start)}
    is_coco = bool(keys & {"image_id", "categories", "images"})
    if not is_coco and keys & {"shapes", "data"}:  # LabelMe's and Label Studio's
        return prelabels.read(path, resolver)
    if len(files) > 1:
        raise DatasetError(f"{path} holds several JSON files; name the one that holds the results")
    if "detections" in keys or suffix == ".jsonl":
        return detect_lines.read(first, resolver)
    if not is_coco and keys & {"xmin", "x_min", "x1"}:
        return resolver.finish([tables.read_records(first, resolver)], str(path))
    return resolver.finish(coco.read(first, resolver), str(path))


def _files(folder: Path) -> list[Path]:
    listed = [path for path in walk(folder) if not is_image(path)]  # pre-labels lie beside their images
    others = [path for path in listed if not per_image.lists_names(path)]
    # MOTChallenge keeps detections beside its truth.
    if mot := [path for path in others if path.name == "det.txt"]:
        return mot
    for suffixes in _SUFFIXES:
        if files := [path for path in others if path.suffix.lower() in suffixes]:
            return files + list(filter(per_image.lists_names, listed)) * (".txt" in suffixes)
    if len(others) != 1:
        raise DatasetError(f"{folder} holds no text files of results; name the file that holds them")
    return others


def _text_reader(first: Path, files: list[Path], resolver: NameResolver) -> _Reader:
    if openimages.recognises(first):
        return openimages.read
    if text_files.VOC_FILE.fullmatch(first.stem):
        return text_files.read_voc
    if dota.FILE.fullmatch(first.stem):
        return dota.read
    rows = [row for path in files[:_SAMPLED_FILES] for row in _first_rows(path)]
    are_fractions = bool(rows) and all(value <= MAX_FRACTION for row in rows for value in row[1:5])
    truth = resolver.dataset.format
    # A file is named after an image or after a class, and one name can be both.
    classes = {*resolver.dataset.classes, *resolver.class_map}
    is_per_image = any(resolver.index.named_like(path) and path.stem not in classes for path in files)
    are_numbers = bool(rows) and not any(math.isnan(row[0]) for row in rows)
    lengths = set(map(len, rows))

    if first.suffix.lower() != ".txt" and tables.recognises(first):
        return tables.read
    if text_files.CALTECH_FILE.fullmatch(f"{first.absolute().parent.name}/{first.stem}"):
        return text_files.read_caltech
    if are_fractions or (truth == "visdrone" and rows and not are_numbers):
        return per_image.read
    if truth in _READERS_BY_TRUTH:
        return _READERS_BY_TRUTH[truth]
    if is_per_image:
        is_visdrone = bool(rows) and all(len(row) >= 8 and row[-2:] == [-1, -1] for row in rows)
        return text_files.read_visdrone if is_visdrone else per_image.read
    if lengths == {7} and all(row[1] >= 0 and row[1] % 1 == 0 and 0 <= row[2] <= 1 for row in rows):
        return text_files.read_ilsvrc
    if are_numbers and min(lengths) >= (6 if truth == "mot" and first.stem not in classes else 7):
        return text_files.read_mot
    return tables.read if tables.recognises(first) else text_files.read_voc


def _first_rows(path: Path) -> list[list[float]]:
    """Those that hold a box, with NaN for a word. The last line may be cut, and so is left out."""
    start = first_bytes(path, _SAMPLED_BYTES)
    lines = start.decode("utf-8-sig", "ignore").splitlines()
    lines = lines[:-1] if len(start) == _SAMPLED_BYTES and len(lines) > 1 else lines
    rows = (list(map(to_number, split_fields(line, 5))) for line in lines if not line.startswith(("#", "%")))
    return [row for row in rows if sum(map(math.isfinite, row)) >= 4 and len(row) >= 5]
