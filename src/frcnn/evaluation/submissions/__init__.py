"""Result files, one module a benchmark.

Each has `read`, `write`, which gives the files' contents by name, and the `SUFFIX` of those files.
"""

from pathlib import Path

from frcnn.core.errors import DatasetError
from frcnn.data.files import json_opening, walk
from frcnn.evaluation.results import Naming, Results
from frcnn.evaluation.submissions import caltech, coco, detect_lines, ilsvrc, openimages, visdrone, voc

SUBMISSIONS = {
    "coco-results": coco,
    "voc-results": voc,
    "openimages-results": openimages,
    "ilsvrc-results": ilsvrc,
    "caltech-results": caltech,
    "visdrone-results": visdrone,
}


def read_results(path: Path, naming: Naming) -> Results:
    """Read a file or folder of results in any benchmark's format, or the output of `frcnn detect --json`."""
    if not path.exists():
        raise DatasetError(f"{path} does not exist")
    files = [path]
    if path.is_dir():
        listed = list(walk(path))
        files = [file for file in listed if file.suffix.lower() == ".txt"] or listed
        if not files or (len(files) > 1 and files is listed):
            raise DatasetError(f"{path} holds no text files of results; name the file that holds them")
    start = json_opening(files[0])
    if start.startswith((b"[", b"{")) or files[0].suffix.lower() in (".json", ".jsonl"):
        if b'"detections"' in start or files[0].suffix.lower() == ".jsonl":
            return detect_lines.read(files[0], naming)
        return naming.finish(coco.read(files[0], naming), str(path))
    if openimages.recognises(files[0]):
        module = openimages
    else:
        # Bare rows of numbers mean what the truth's benchmark means by them.
        own = None if voc.recognises(files[0]) else SUBMISSIONS.get(f"{naming.dataset.format}-results")
        module = own if own in (caltech, ilsvrc, visdrone) else voc
    return naming.finish([part for file in files for part in module.read(file, naming)], str(path))
