"""The text of Keras' YOLO ports, which Roboflow exports: a line for each image, with all its boxes."""

import re
from functools import partial
from pathlib import Path

from frcnn.data.builder import DatasetBuilder, ImageLabels, NamedBox
from frcnn.data.dataset import Dataset
from frcnn.data.files import first_bytes, numbered_lines, written_path
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import Claim, claim_files, first_text
from frcnn.data.formats.yolo_config import Config
from frcnn.data.formats.yolo_scope import NameLists
from frcnn.data.images import is_image
from frcnn.data.tables import finite_numbers

_ROW = "image x1,y1,x2,y2,class ..."
_IMAGE_AND_BOX = re.compile(r"\.\w{3,4}\"?[^\S\n]+(-?[\d.]+,){4}\d+(\.0*)?(?!\S)")
_LINE = re.compile(r"\"?(.+?\.[A-Za-z]\w{2,3})\"?(?:\s+(-?[\d.]+,.*))?")


def claim(folder: Folder) -> Claim | None:
    def fits(path: Path) -> bool:
        # Most text files are one image's, and are not opened again. Backgrounds may come before any box.
        if folder.image_of(path) or not first_text(path):
            return False
        return _IMAGE_AND_BOX.search(first_bytes(path).decode(errors="ignore")) is not None

    return claim_files(list(filter(fits, folder.with_suffix(".txt"))), f"has rows of `{_ROW}`")


def read(folder: Folder, files: list[Path]) -> Dataset:
    builder = DatasetBuilder(folder)
    lists = NameLists(folder)
    for path in files:
        rows = []
        for number, line in numbered_lines(path):
            if (match := _LINE.fullmatch(line)) and is_image(written_path(match[1])):
                rows.append((number, match[1], re.sub(r",\s+", ",", match[2] or "").split()))
            elif not line.startswith("#"):
                builder.warnings.append(
                    f"{path}, line {number}: {line[:60]!r} is not `{_ROW}`; it was left out"
                )
        indices = (box.rpartition(",")[2] for _, _, boxes in rows for box in boxes)
        config = lists.nearest(
            path.parent, {int(index) for index in indices if re.fullmatch(r"\d{1,9}", index)}
        )
        if config:
            builder.classes += config.names.values()
        else:
            builder.warnings.append(f"{path} has no _classes.txt or classes.txt; classes are named by number")
        for number, name, boxes in rows:
            labels = ImageLabels(path, name)
            labels.read(f"line {number}, box", enumerate(boxes, 1), partial(_object, path, config))
            builder.add(labels, folder.splits_of_file(path))
    return builder.dataset()


def _object(path: Path, config: Config | None, text: str) -> NamedBox:
    *box, index = finite_numbers(text.split(","))
    if len(box) != 4 or index < 0 or not index.is_integer():
        raise ValueError(f"{text[:60]!r} is not `x1,y1,x2,y2,class`")
    return NamedBox(config.name_of(int(index), path) if config else str(int(index)), box)
