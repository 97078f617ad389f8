"""Reading and writing the files in which benchmarks and detectors keep results."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from frcnn.data.dataset import Dataset
from frcnn.data.files import first_json_bytes, walk
from frcnn.data.formats.claims import row_patterns
from frcnn.data.images import is_image
from frcnn.evaluation.results import NameResolver, Results
from frcnn.evaluation.submissions import coco, detect_lines, openimages, per_image, text_files
from frcnn.utils.errors import DatasetError
from frcnn.utils.files import check_whole

_Reader = Callable[[list[Path], NameResolver], Iterable[Results]]


class Submission(NamedTuple):
    suffix: str
    write: Callable[[Dataset, Results], dict[str, str]]
    """Gives the files' contents by name."""


SUBMISSIONS = {
    "coco-results": Submission(".json", coco.write),
    "voc-results": Submission(".txt", text_files.write_voc),
    "openimages-results": Submission(".csv", openimages.write),
    "ilsvrc-results": Submission(".txt", text_files.write_ilsvrc),
    "caltech-results": Submission(".txt", text_files.write_caltech),
    "visdrone-results": Submission(".txt", text_files.write_visdrone),
}
# Bare rows of numbers mean what the truth's benchmark means by them.
_READERS_BY_TRUTH = {
    "caltech": text_files.read_caltech,
    "ilsvrc": text_files.read_ilsvrc,
    "visdrone": text_files.read_visdrone,
}
_SAMPLED_FILES = 50


def read_results(path: Path, resolver: NameResolver) -> Results:
    """Read a file or folder of results in any known format, or the output of `frcnn detect --json`."""
    if not path.exists():
        raise DatasetError(f"{path} does not exist")
    check_whole(path)
    files = _files(path) if path.is_dir() else [path]
    start = first_json_bytes(files[0])
    suffix = files[0].suffix.lower()
    if start.startswith((b"[", b"{")) or suffix in (".json", ".jsonl"):
        if b'"detections"' in start or suffix == ".jsonl":
            return detect_lines.read(files[0], resolver)
        return resolver.finish(coco.read(files[0], resolver), str(path))
    return resolver.finish(_text_reader(files, resolver)(files, resolver), str(path))


def _files(folder: Path) -> list[Path]:
    listed = list(walk(folder))
    texts = [path for path in listed if path.suffix.lower() == ".txt"]
    others = [path for path in listed if not is_image(path)]  # pre-labels lie beside their images
    if not texts and len(others) != 1:
        raise DatasetError(f"{folder} holds no text files of results; name the file that holds them")
    return texts or others


def _text_reader(files: list[Path], resolver: NameResolver) -> _Reader:
    if openimages.recognises(files[0]):
        return openimages.read
    if text_files.VOC_FILE.fullmatch(files[0].stem):
        return text_files.read_voc
    rows = {shape for path in files[:_SAMPLED_FILES] for shape in row_patterns(path) if len(shape) >= 5}
    are_fractions = bool(rows) and all("n" not in shape[1:5] for shape in rows)
    truth = resolver.dataset.format
    if truth == "visdrone" and (are_fractions or (rows and all(shape[0] == "w" for shape in rows))):
        return per_image.read
    if truth in _READERS_BY_TRUTH:
        return _READERS_BY_TRUTH[truth]
    # A file is named after an image or after a class, and one name can be both.
    classes = {*resolver.dataset.classes, *resolver.class_map}
    if are_fractions or any(resolver.index.named_like(path) and path.stem not in classes for path in files):
        return per_image.read
    return text_files.read_voc
