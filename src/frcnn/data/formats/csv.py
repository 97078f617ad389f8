"""CSV: a row for each box, under any of the usual names for the columns."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from frcnn.core.boxes import Floats, Size
from frcnn.core.errors import DatasetError, ImageError
from frcnn.data.dataset import LARGEST_FRACTION, Dataset, canonical_split
from frcnn.data.files import Folder, opening, splits_named_in
from frcnn.data.gathering import UNNAMED, Gathering, Named, recorded_size
from frcnn.data.images import inspect_image, is_image
from frcnn.data.markup import is_true
from frcnn.data.tables import Header, Table, find_header, read_csv, to_numbers, unguarded

# Names as `find_header` gives them, the likeliest first.
_IMAGE = (
    *("imagepath", "filepath", "filename", "imagefilename", "imagefile", "imagename", "imgpath", "imgname"),
    *("path", "file", "image", "img", "photo", "imageid", "imgid", "frame", "name", "id"),
)
_CLASS = (
    *("classname", "labelname", "categoryname", "class", "label", "category", "classes", "labels", "species"),
    *("object", "name", "classid", "labelid", "categoryid"),
)
_STARTS = ("xmin ymin", "x1 y1", "x0 y0", "left top", "minx miny", "xtl ytl", "x y")
_ENDS = ("xmax ymax", "x2 y2", "x1 y1", "right bottom", "maxx maxy", "xbr ybr")
_CENTRES = ("xcenter ycenter", "xcentre ycentre", "centerx centery", "centrex centrey", "cx cy", "xc yc")
_SIDES = ("w h", "width height")
_LAYOUTS = {
    "corners": tuple(f"{start} {end}" for start, end in zip(_STARTS, _ENDS, strict=False)),
    "centre": tuple(f"{centre} {sides}" for centre in _CENTRES for sides in _SIDES),
    "start": (*(f"{start} {sides}" for start in _STARTS for sides in _SIDES), "bbox"),
}
_SIZES = ("imagewidth imageheight", "imgwidth imgheight", "width height")
_FLAGS = ("iscrowd", "crowd", "difficult")
# Keras RetinaNet's layout has no header.
_BARE_ROW = re.compile(rb"(?i)\W*[^,\n]+\.(jpe?g|png|bmp|tiff?|webp)\"?(,[-\d. ]*){4},[^,\n]*$", re.MULTILINE)
_BARE_HEADER = Header(0, ",", ["image", "x1", "y1", "x2", "y2", "class"])
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


def recognises(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv") and _header(path) is not None


def find(folder: Folder) -> list[Path]:
    headers = ((path, _header(path)) for path in folder.with_suffix(".csv", ".tsv"))
    return [path for path, header in headers if header and "score" not in header.names]  # which are results


def read(folder: Folder, files: list[Path]) -> Dataset:
    gathering = Gathering(folder)
    for path in files:
        if not (header := _header(path)):
            raise DatasetError(
                f"{path} has no header that names an image and a box, such as image,class,xmin,ymin,xmax,ymax"
            )
        _read_one(gathering, path, header)
    # An image without a row holds no objects, unless its rows may be in a file that was not read.
    return gathering.dataset(backgrounds_besides=() if len(find(folder)) <= len(files) else None)


def _header(path: Path) -> Header | None:
    header = find_header(path, lambda names: bool(names & {*_IMAGE} and _layout(names)))
    return header or (_BARE_HEADER if _BARE_ROW.match(opening(path)) else None)


def _layout(names: set[str]) -> tuple[str, list[str]] | None:
    """How the boxes are given, and in which columns."""
    for kind, spellings in _LAYOUTS.items():
        for spelling in spellings:
            for prefix in ("bbox", "box", ""):
                if names >= {*(columns := [prefix + name for name in spelling.split()])}:
                    return kind, columns
    return None


def _first(wanted: Iterable[str], names: set[str]) -> list[str]:
    """The columns of the first spelling that is there, which are then taken out of `names`."""
    found = next((own.split() for own in wanted if names >= {*own.split()}), [])
    names.difference_update(found)
    return found


@dataclass(frozen=True)
class _Row:
    where: str
    image: str
    split: str
    size: Size | None
    named: Named
    """Its box is NaN if the row has none."""
    blank: bool


def _rows(path: Path, header: Header, warnings: list[str]) -> list[_Row]:
    kind, box_columns = _layout({*header.names}) or ("", [])
    spare = {*header.names} - {*box_columns, *_FLAGS, ""}
    roles = [_first(wanted, spare) for wanted in (_IMAGE, _CLASS, _SIZES, ("split", "subset", "set"))]
    image_column, class_column, size_columns, split_column = roles
    table = read_csv(path, header, [*box_columns, *_FLAGS, *(name for role in roles for name in role)])
    if not len(table):
        warnings.append(f"{path} has no rows under its header")
    elif spare and not class_column:
        warnings.append(
            f"{path} has no column called class, so every box is an {UNNAMED!r}; "
            f"if the classes are under {' or '.join(sorted(spare))}, rename that column"
        )

    def texts(*names: str, default: str = "") -> list[str]:
        own = [table.columns[name] for name in names if name in table.columns]
        return list(map(unguarded, own[0].tolist())) if own else [default] * len(table)

    boxes, blank = _boxes(table, kind, box_columns)
    sides = [to_numbers(table.columns[name]).tolist() for name in size_columns] or [[0] * len(table)] * 2
    marks = map(is_true, texts("iscrowd", "crowd")), map(is_true, texts("difficult"))
    named = map(Named, texts(*class_column, default=UNNAMED), boxes.tolist(), *marks)
    places = map(table.where, range(len(table)))
    return list(
        map(
            _Row, places, texts(*image_column), texts(*split_column), map(recorded_size, *sides), named, blank
        )
    )


def _read_one(gathering: Gathering, path: Path, header: Header) -> None:
    rows, warnings = _rows(path, header, gathering.warnings), gathering.warnings
    in_fractions = not any(value > LARGEST_FRACTION for row in rows for value in row.named.box)
    rows_of = defaultdict(list)
    for row in rows:
        rows_of[row.image, row.split].append(row)
    own_splits = splits_named_in(path.stem) or gathering.folder.splits_of(path)
    for (name, split), own in rows_of.items():
        splits = frozenset(map(canonical_split, split.split())) or own_splits
        image, size, objects = gathering.locate(name, path, splits), own[0].size, []
        if not name or (not is_image(image) and not any(map(_has_object, own))):  # such as a row of totals
            warnings += [f"{row.where} names no image; it was left out" for row in own]
            continue
        for row in own:
            if _has_object(row):
                objects.append(row.named)
            elif not row.blank:
                warnings.append(f"{row.where} lacks a class or a box of four numbers; it was left out")
        try:
            if in_fractions and objects:
                scale = np.tile(size or inspect_image(image)[0], 2)
                objects = [named._replace(box=(scale * named.box).tolist()) for named in objects]
        except ImageError as error:
            warnings.append(f"{error}; it was left out")
            continue
        gathering.add(image, path, objects, size, splits)


def _has_object(row: _Row) -> bool:
    return bool(row.named.name) and math.isfinite(sum(row.named.box))


def _boxes(table: Table, kind: str, columns: list[str]) -> tuple[Floats, list[bool]]:
    """Each row's corners, NaN where it has none, and whether it leaves the box empty."""
    cells = np.stack([table.columns[name] for name in columns], axis=1)
    blank = [not re.sub(r"(?i)nan|n/?a|null|none|[\W_]", "", "".join(row)) for row in cells.tolist()]
    if len(columns) == 1:
        packed = (re.sub(r"[\[\](),;]", " ", text).split() for text in cells[:, 0])
        cells = np.array([own if len(own) == 4 else [""] * 4 for own in packed], cells.dtype).reshape(-1, 4)
    places = np.argwhere(np.strings.find(cells, ",") >= 0)
    if len(places) and all(_THOUSANDS.fullmatch(cells[row, column]) for row, column in places):
        row, column = places[0]
        raise DatasetError(
            f"{table.where(row)}: the comma in {cells[row, column]!r} may mark decimals or thousands; "
            "save the numbers with a decimal point and without separators"
        )
    boxes = to_numbers(cells.ravel()).reshape(-1, 4)
    if kind == "centre":
        boxes[:, :2] -= boxes[:, 2:] / 2
    if kind != "corners":
        boxes[:, 2:] += boxes[:, :2]
    return boxes, blank
