"""What the columns of a table of boxes mean: by their names, their values or their order."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from frcnn.data.box_layouts import Layout, class_column
from frcnn.data.files import written_path
from frcnn.data.folder import Folder
from frcnn.data.images import is_image
from frcnn.data.tables import Header, csv_rows, find_header, first_rows, is_number, to_number, unguarded
from frcnn.utils.errors import DatasetError

NO_HEADER = "has no header that names an image and a box, such as image,class,xmin,ymin,xmax,ymax"
# Names as `find_header` gives them, the likeliest first.
IMAGE = (
    *("imagepath", "filepath", "filename", "imagefilename", "imagefile", "imagename", "imgpath", "imgname"),
    *("path", "file", "image", "img", "photo", "imageid", "imgid", "frame", "name", "id"),
)
ATTRIBUTES = ("pose", "truncated", "occluded")
FLAGS = ("iscrowd", "crowd", "difficult", "score", "attributes", *ATTRIBUTES)
_CONFIDENCE = ("scores", "confidence", "confidencescore", "conf", "probability", "prob")
_CLASS = (
    *("classname", "labelname", "categoryname", "class", "label", "category", "classes", "labels", "species"),
    *("object", "name", "classid", "labelid", "categoryid"),
)
_STARTS = ("xmin ymin", "x1 y1", "x0 y0", "left top", "minx miny", "xtl ytl", "x y")
_ENDS = ("xmax ymax", "x2 y2", "x1 y1", "right bottom", "maxx maxy", "xbr ybr")
_CENTRES = ("xcenter ycenter", "xcentre ycentre", "centerx centery", "centrex centrey", "cx cy", "xc yc")
_SIDES = ("w h", "width height")
_LAYOUTS: dict[Layout, tuple[str, ...]] = {
    "corners": tuple(f"{start} {end}" for start, end in zip(_STARTS, _ENDS, strict=False)),
    "centre and size": tuple(f"{centre} {sides}" for centre in _CENTRES for sides in _SIDES),
    "corner and size": (*(f"{start} {sides}" for start in _STARTS for sides in _SIDES), "bbox"),
}
_SIZES = ("imagewidth imageheight", "imgwidth imgheight", "width height")
_SPLIT = ("split", "subset", "set")
_CLASS_FIRST = "image class x1 y1 x2 y2"
# Tables without a header, by their cells: an image, a number, other text, or nothing.
_BARE_LAYOUTS = {
    "innnn[tn]": "image x1 y1 x2 y2 class",  # Keras RetinaNet
    "itnnnn": _CLASS_FIRST,
    "[tn]nnnninn": "class x y w h image imagewidth imageheight",  # makesense.ai
    "inntnnnn": "image width height class x1 y1 x2 y2",  # TensorFlow's tutorials
}
_SAMPLED_ROWS = 1000
_CHANCE_HITS = 5
_MAX_TITLE_CELLS = 4


class Columns(NamedTuple):
    layout: Layout
    box: list[str]
    image: str
    label: list[str]
    """This and the next two are empty where the table lacks them."""
    size: list[str]
    split: list[str]
    unused: list[str]


def header_of(path: Path) -> Header | None:
    """The row that names a box's columns, or the names that a known table without a header would have."""
    if header := find_header(path, lambda names: _layout(names) is not None):
        return header
    rows = defaultdict(list)
    for line, delimiter, cells in first_rows(path):
        rows[delimiter].append((line, "".join(_letter(cell.strip(' "')) for cell in cells).rstrip("_")))
    for delimiter, shapes in rows.items():
        start = next((line for line, shape in shapes if "i" in shape), 0)
        if any(line < start and len(shape.replace("_", "")) > _MAX_TITLE_CELLS for line, shape in shapes):
            continue  # a header that is not understood, whose columns may mean anything
        cut = (cells for _, used, cells in first_rows(path) if used == delimiter)
        if class_column(cells[1:] for cells in cut if _letter(cells[0].strip(' "')) == "i") == 0:
            return Header(start - 1, delimiter, _CLASS_FIRST.split())
        for pattern, names in _BARE_LAYOUTS.items():
            if any(re.fullmatch(pattern, shape) for _, shape in shapes):
                return Header(start - 1, delimiter, names.split())
    return None


def confidence_column(path: Path, header: Header) -> str | None:
    """A column that holds a detector's scores under another name. A person's would be whole numbers."""
    rows = [
        cells for line, used, cells in first_rows(path) if used == header.delimiter and line > header.line
    ]
    for index, name in enumerate(header.names):
        values = (to_number(cells[index].strip(' "')) for cells in rows if index < len(cells))
        if name in _CONFIDENCE and any(value % 1 > 0 for value in values):
            return name
    return None


def _letter(cell: str) -> str:
    if is_image(written_path(cell)):
        return "i"
    return "n" if is_number(cell) else "t" if cell else "_"


def _layout(names: set[str]) -> tuple[Layout, list[str]] | None:
    """How the boxes are given, and in which columns."""
    for kind, spellings in _LAYOUTS.items():
        for spelling in spellings:
            for prefix in ("bbox", "box", ""):
                columns = [prefix + name for name in spelling.split()]
                if names.issuperset(columns):
                    return kind, columns
    return None


def columns_of(folder: Folder, path: Path, header: Header) -> Columns:
    layout, box = _layout(set(header.names)) or ("corners", [])
    spare = set(header.names) - {*box, *FLAGS, ""}
    size = _take(_SIZES, spare)
    split = _take(_SPLIT, spare)
    image = _image_column(folder, path, header, spare)
    spare.remove(image)
    label = _take(_CLASS, spare)
    return Columns(layout, box, image, label, size, split, sorted(spare))


def _take(spellings: Iterable[str], spare: set[str]) -> list[str]:
    """The columns of the first spelling that is there, which are then no longer spare."""
    found = next((names for names in map(str.split, spellings) if spare.issuperset(names)), [])
    spare.difference_update(found)
    return found


def _image_column(folder: Folder, path: Path, header: Header, spare: set[str]) -> str:
    """The column whose values name images, which counts for more than what the column is called."""
    rows = [row for _, row in islice(csv_rows(path, header.delimiter, header.line), _SAMPLED_ROWS)]

    def evidence(column: str) -> tuple[bool, bool, int, int]:
        index = header.names.index(column)
        values = {unguarded(row[index].strip()) for row in rows if index < len(row)}
        found = sum(map(folder.has_image_called, values))
        has_extension = any(is_image(written_path(value)) for value in values)
        usualness = len(IMAGE) - IMAGE.index(column) if column in IMAGE else 0
        # A stray number among scores or flags may happen to be an image's stem.
        is_found = (
            found > 0 if usualness or has_extension else found > len(values) / 2 or found > _CHANCE_HITS
        )
        return is_found, has_extension, usualness, found if is_found else 0

    candidates = [
        column for column in header.names if column in spare and (column in IMAGE or column not in _CLASS)
    ]
    ranked = sorted(
        ((evidence(column), column) for column in dict.fromkeys(candidates)), key=itemgetter(0), reverse=True
    )
    if not ranked or not any(ranked[0][0]):
        raise DatasetError(
            f"{path} has boxes, but no column whose values name images here; call that column image"
        )
    (best, column), *others = ranked
    if others and others[0][0] == best:
        raise DatasetError(
            f"{path}: both {column} and {others[0][1]} may name the images; call the right one image"
        )
    return column
