"""PASCAL's text format of 2005, version 1.00, in which Penn-Fudan and INRIA's people are labelled."""

import re
from pathlib import Path

from frcnn.data.builder import ImageLabels, NamedBox, class_name, read_each, recorded_size
from frcnn.data.dataset import Dataset
from frcnn.data.files import numbered_lines
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import Claim, claim_per_image, first_text, row_patterns
from frcnn.data.tables import finite_numbers

_MARK = re.compile(r'(?i)PASCAL Annotation Version|Image\s+filename\s*:\s*"|Bounding\s+box\s+for\s+object')
_NAME = re.compile(r'(?i)image filename ?: ?"(.*)"')
_SIZE = re.compile(r"(?i)image size[^:]*: ?(\d{1,9}) ?x ?(\d{1,9})")
_POINT = r"\( ?([^,() ]+) ?, ?([^,() ]+) ?\)"
_BOX = re.compile(rf'(?i)bounding box for object \d+ "([^"]*)"[^:]*: ?{_POINT} ?- ?{_POINT}')


def claim(folder: Folder) -> Claim | None:
    def fits(path: Path) -> bool:
        has_words = any("ww" in shape for shape in folder.sniff(row_patterns, path))
        # The download's own readme may quote the format, but does not begin with it.
        return has_words and _MARK.search(first_text(path)[:200]) is not None

    return claim_per_image(folder, ".txt", fits, "is a PASCAL annotation of version 1.00")


def read(folder: Folder, files: list[Path]) -> Dataset:
    return read_each(folder, files, _read_labels)


def _read_labels(path: Path) -> ImageLabels:
    labels = ImageLabels(path)
    boxes = []
    # INRIA's comments are in Latin-1, and nothing that is read here is.
    lines = [(number, " ".join(line.split())) for number, line in numbered_lines(path, errors="replace")]
    for number, line in lines:
        if name := _NAME.match(line):
            labels.image_name = name[1]
        elif size := _SIZE.match(line):
            labels.size = recorded_size(int(size[1]), int(size[2]))
        elif line.lower().startswith("bounding box"):
            boxes.append((number, line))
    return labels.read("line", boxes if boxes or labels.image_name else lines[:1], _object)


def _object(line: str) -> NamedBox:
    if not (match := _BOX.match(line)):
        raise ValueError(f"{line[:60]!r} does not give a bounding box as (Xmin, Ymin) - (Xmax, Ymax)")
    if "\ufffd" in match[1]:
        raise ValueError("its class is not UTF-8 text")
    x1, y1, x2, y2 = finite_numbers(match.groups()[1:])
    return NamedBox(class_name(match[1]), (x1 - 1, y1 - 1, x2, y2))  # pixels count from 1
