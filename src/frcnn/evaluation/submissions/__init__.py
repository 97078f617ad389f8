"""Result files, one module a benchmark.

Each has `read`, `write`, which gives the files' contents by name, and the `SUFFIX` of those files.
"""

from pathlib import Path
from types import ModuleType

from frcnn.data.files import json_opening, walk
from frcnn.data.formats.claims import row_shapes
from frcnn.data.images import is_image
from frcnn.evaluation.results import NameResolver, Results
from frcnn.evaluation.submissions import (
    caltech,
    coco,
    detect_lines,
    ilsvrc,
    openimages,
    per_image,
    visdrone,
    voc,
)
from frcnn.utils.errors import DatasetError
from frcnn.utils.folders import check_whole

SUBMISSIONS = {
    "coco-results": coco,
    "voc-results": voc,
    "openimages-results": openimages,
    "ilsvrc-results": ilsvrc,
    "caltech-results": caltech,
    "visdrone-results": visdrone,
}
_SAMPLED_FILES = 50


def read_results(path: Path, resolver: NameResolver) -> Results:
    """Read a file or folder of results in any known format, or the output of `frcnn detect --json`."""
    if not path.exists():
        raise DatasetError(f"{path} does not exist")
    check_whole(path)
    files = _files(path) if path.is_dir() else [path]
    start = json_opening(files[0])
    suffix = files[0].suffix.lower()
    if start.startswith((b"[", b"{")) or suffix in (".json", ".jsonl"):
        if b'"detections"' in start or suffix == ".jsonl":
            return detect_lines.read(files[0], resolver)
        return resolver.finish(coco.read(files[0], resolver), str(path))
    return resolver.finish(_text_format(files, resolver).read(files, resolver), str(path))


def _files(folder: Path) -> list[Path]:
    listed = list(walk(folder))
    texts = [path for path in listed if path.suffix.lower() == ".txt"]
    others = [path for path in listed if not is_image(path)]  # pre-labels lie beside their images
    if not texts and len(others) != 1:
        raise DatasetError(f"{folder} holds no text files of results; name the file that holds them")
    return texts or others


def _text_format(files: list[Path], resolver: NameResolver) -> ModuleType:
    if openimages.recognises(files[0]):
        return openimages
    if voc.recognises(files[0]):
        return voc
    rows = {shape for path in files[:_SAMPLED_FILES] for shape in row_shapes(path) if len(shape) >= 5}
    are_fractions = bool(rows) and all("n" not in shape[1:5] for shape in rows)
    # Bare rows of numbers mean what the truth's benchmark means by them.
    benchmark = SUBMISSIONS.get(f"{resolver.dataset.format}-results")
    if benchmark is visdrone and (are_fractions or (rows and all(shape[0] == "w" for shape in rows))):
        return per_image
    if benchmark in (caltech, ilsvrc, visdrone):
        return benchmark
    # A file is named after an image or after a class, and one name can be both.
    classes = {*resolver.dataset.classes, *resolver.class_map}
    if are_fractions or any(resolver.has_image(path) and path.stem not in classes for path in files):
        return per_image
    return voc
