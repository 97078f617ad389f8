"""DOTA: a text file for each image, with a turned box's four corners in each row."""

from pathlib import Path

from frcnn.data.builder import ImageLabels, NamedBox, read_each
from frcnn.data.dataset import Dataset
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import Claim, claim_rows
from frcnn.data.tables import finite_numbers, numbered_fields

_ROW = "x1 y1 x2 y2 x3 y3 x4 y4 class difficult"
_HEADER = ("imagesource", "gsd", "acquisition")


def claim(folder: Folder) -> Claim | None:
    # With a number for its class, a row is like those of other formats, and only the folder's name tells.
    is_named = any(path.parent.name.lower().startswith("labeltxt") for path in folder.with_suffix(".txt"))
    pattern = r"[fn]{8}w+f?|(?=.*n)[fn]{9}f" if is_named else r"[fn]{8}w+f?"
    return claim_rows(folder, pattern, _ROW, r"(?=.*n)[fn]{8}.*")


def read(folder: Folder, files: list[Path]) -> Dataset:
    return read_each(folder, files, _read_labels)


def _read_labels(path: Path) -> ImageLabels:
    rows = [row for row in numbered_fields(path, 9) if not row[1][0].lower().startswith(_HEADER)]
    return ImageLabels(path).read("line", rows, _object)


def _object(fields: list[str]) -> NamedBox:
    if len(fields) < 9:
        raise ValueError(f"{' '.join(fields)[:60]!r} is not `{_ROW}`")
    values = finite_numbers(fields[:8])
    words = fields[8:]
    # The devkit flags with 2 an object that it has cut in making tiles.
    flag = words.pop() if len(words) > 1 and words[-1] in ("0", "1", "2") else "0"
    corners = list(zip(values[::2], values[1::2], strict=True))
    return NamedBox(" ".join(words), (), difficult=flag != "0").with_corners(corners)
