"""CSV: a row for each box, whose columns are known by their names, their values or their order."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import islice, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from frcnn.data.attributes import Attributes, attributes_of, from_text, is_true
from frcnn.data.box_layouts import Layout, as_corners, class_column
from frcnn.data.builder import UNNAMED, DatasetBuilder, ImageLabels, NamedBox, recorded_size
from frcnn.data.dataset import MAX_FRACTION, Dataset
from frcnn.data.files import decode_json, splits_listed_in, walk, written_path
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import POSSIBLE, RESEMBLES, Claim, claim_files, most_confident
from frcnn.data.images import inspect_image, is_image
from frcnn.data.tables import (
    THOUSANDS,
    Header,
    Table,
    csv_rows,
    find_header,
    first_rows,
    is_number,
    optional_number,
    read_csv,
    to_number,
    to_numbers,
    unguarded,
)
from frcnn.structures.boxes import Floats, Size
from frcnn.utils.errors import DatasetError, ImageError
from frcnn.utils.iteration import grouped

SUFFIXES = (".csv", ".tsv")
_CLASS_ID = "classid"
_SUMMARIES = ("total", "totals", "sum", "average", "mean")
_SPLIT = r"(train|val|valid|validation|test)"
_IMAGE_FOLDER = re.compile(
    rf"(?i){_SPLIT}|({_SPLIT}[-_ ])?(jpeg|png)?(images?|imgs?|photos?|pictures?|frames?)([-_ ]{_SPLIT})?"
)
NO_HEADER = "has no header that names an image and a box, such as image,class,xmin,ymin,xmax,ymax"
# Names as `find_header` gives them, the likeliest first.
IMAGE_COLUMNS = (
    *("imagepath", "filepath", "filename", "imagefilename", "imagefile", "imagename", "imgpath", "imgname"),
    *("path", "file", "image", "img", "photo", "imageid", "imgid", "frame", "name", "id"),
)
_ATTRIBUTES = ("pose", "truncated", "occluded")
_FLAGS = ("iscrowd", "crowd", "difficult", "score", "attributes", *_ATTRIBUTES)
CONFIDENCE_COLUMNS = ("scores", "confidence", "confidencescore", "conf", "probability", "prob")
CLASS_COLUMNS = (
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
_SPLIT_COLUMNS = ("split", "subset", "set")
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


class _Columns(NamedTuple):
    layout: Layout
    box: list[str]
    image: str
    label: list[str]
    """This and the next two are empty where the table lacks them."""
    size: list[str]
    split: list[str]
    unused: list[str]


@dataclass(frozen=True, slots=True)
class _Row:
    line: int
    image: str
    split: str
    size: Size | None
    named: NamedBox
    """Its box is NaN if the row has none."""
    blank: bool

    @property
    def has_object(self) -> bool:
        return bool(self.named.name) and math.isfinite(sum(self.named.box))


def claim(folder: Folder) -> Claim | None:
    labels = []
    scored = []
    results = []
    imageless = []
    for path in folder.with_suffix(*SUFFIXES):
        if not (header := folder.sniff(_header_of, path)):
            continue
        is_ours = "difficult" in header.names or path.name == "annotations.csv"  # pre-labels have scores
        if "score" in header.names and not is_ours:
            results.append(path)
        elif set(header.names).isdisjoint(IMAGE_COLUMNS) and not _names_images(folder, path, header):
            imageless.append(path)
        elif has_confidences(folder, path):
            scored.append(path)
        else:
            labels.append(path)
    return most_confident(
        claim_files(labels, "has columns for an image and a box"),
        claim_files(scored, "has columns for an image, a box and a confidence", POSSIBLE),
        claim_files(
            results, "has scores, as results do; if it holds labels, name that file", RESEMBLES + 0.1
        ),
        claim_files(imageless, "has boxes, but no one column whose values name images here", RESEMBLES + 0.1),
    )


def has_confidences(folder: Folder, path: Path) -> bool:
    header = folder.sniff(_header_of, path) if path.suffix.lower() in SUFFIXES else None
    return header is not None and _confidence_column(path, header) is not None


def _names_images(folder: Folder, path: Path, header: Header) -> bool:
    try:
        return bool(_columns_of(folder, path, header))
    except DatasetError:
        return False


def read(folder: Folder, files: list[Path]) -> Dataset:
    builder = DatasetBuilder(folder)
    for path in files:
        _read_one(builder, path)
    # An image without a row holds no objects, unless its rows may be in a file that was not read.
    found = claim(folder)
    return builder.dataset(with_backgrounds=found is None or len(found.files) <= len(files))


def _read_one(builder: DatasetBuilder, path: Path) -> None:
    rows = _rows(builder, path)
    in_fractions = not any(value > MAX_FRACTION for row in rows for value in row.named.box)
    file_splits = builder.folder.splits_of_file(path)

    @cache
    def place_of(name: str, split: str) -> tuple[Path, frozenset[str]]:
        """One image may be spelt in several ways."""
        splits = splits_listed_in(split) or file_splits
        return builder.locate(name, path, splits), splits

    for (image, splits), image_rows in grouped((place_of(row.image, row.split), row) for row in rows).items():
        name = image_rows[0].image
        is_summary = name.lower() in _SUMMARIES or not any(row.has_object for row in image_rows)
        if not name or (is_summary and not is_image(image)):
            builder.warnings += [
                f"{path}, line {row.line} names no image; it was left out" for row in image_rows
            ]
            continue
        labels = ImageLabels(path, size=image_rows[0].size)
        labels.read("line", ((row.line, row) for row in image_rows), _object)
        try:
            if in_fractions and labels.objects:
                scale = np.tile(labels.size or inspect_image(image)[0], 2)
                labels.objects = [
                    named._replace(box=(scale * named.box).tolist()) for named in labels.objects
                ]
        except ImageError as error:
            builder.leave_out(image, error)
            continue
        builder.add(labels, splits, image)


def _object(row: _Row) -> NamedBox | None:
    if row.has_object:
        return row.named
    if not row.blank:
        raise ValueError("it lacks a class or a box of four numbers")
    return None


def _rows(builder: DatasetBuilder, path: Path) -> list[_Row]:
    if not (header := builder.folder.sniff(_header_of, path)):
        raise DatasetError(f"{path} {NO_HEADER}")
    columns = _columns_of(builder.folder, path, header)
    wanted = [*columns.box, *_FLAGS, columns.image, *columns.label, *columns.size, *columns.split]
    if header.names.count(_CLASS_ID) == 1 and _CLASS_ID in columns.unused:
        wanted.append(_CLASS_ID)
    table = read_csv(path, header, wanted)
    if not len(table):
        builder.warnings.append(f"{path} has no rows under its header")
    elif columns.unused and not columns.label:
        builder.warnings.append(
            f"{path} has no column called class, so every box is an {UNNAMED!r}; "
            f"if the classes are under {' or '.join(columns.unused)}, rename that column"
        )
    if confidence := _confidence_column(path, header):
        builder.warnings.append(
            f"{path} has the column {confidence}, as a detector's results do; its boxes were taken for labels"
        )

    def texts(*names: str, default: str = "") -> list[str]:
        """The cells of the first of these columns that is there."""
        name = next((name for name in names if name in table.columns), None)
        return [default] * len(table) if name is None else list(map(unguarded, table.columns[name].tolist()))

    boxes, blanks = read_boxes(table, columns.layout, columns.box)
    sides = [to_numbers(table.columns[name]).tolist() for name in columns.size]
    sizes = list(map(recorded_size, *sides)) if sides else [None] * len(table)
    crowd = map(is_true, texts("iscrowd", "crowd"))
    difficult = map(is_true, texts("difficult"))
    scores = map(optional_number, texts("score"))
    names = texts(*columns.label, default=UNNAMED)
    if _CLASS_ID in table.columns and _CLASS_ID in columns.unused:
        numbered = set(zip(map(optional_number, texts(_CLASS_ID)), names, strict=True))
        builder.classes += [
            name for _, name in sorted(pair for pair in numbered if pair[1] and pair[0] is not None)
        ]
    attributes = map(_attributes, texts("attributes"), *map(texts, _ATTRIBUTES))
    objects = map(NamedBox, names, boxes.tolist(), crowd, difficult, scores, repeat(None), attributes)
    return list(
        map(_Row, table.lines.tolist(), texts(columns.image), texts(*columns.split), sizes, objects, blanks)
    )


def _attributes(packed: str, *cells: str) -> Attributes:
    """From a JSON object, and from the columns of `_ATTRIBUTES`."""
    given: dict[str, object] = {
        name: from_text(cell) for name, cell in zip(_ATTRIBUTES, cells, strict=True) if cell
    }
    if packed:
        try:
            given |= decode_json(packed, dict[str, object])
        except ValueError:  # another tool's column of that name may hold anything
            given["attributes"] = packed
    return attributes_of(given)


def read_boxes(table: Table, layout: Layout, columns: list[str]) -> tuple[Floats, list[bool]]:
    """Each row's corners, NaN where it has none, and whether it leaves the box empty."""
    cells = np.stack([table.columns[name] for name in columns], axis=1)
    blanks = [not re.sub(r"(?i)nan|n/?a|null|none|[\W_]", "", "".join(row)) for row in cells.tolist()]
    if len(columns) == 1:
        packed = (re.sub(r"[\[\](),;]", " ", text).split() for text in cells[:, 0])
        unpacked = [values if len(values) == 4 else [""] * 4 for values in packed]
        cells = np.array(unpacked, cells.dtype).reshape(-1, 4)
    table.refuse_thousands(list(cells.T))
    with_commas = np.argwhere(np.strings.find(cells, ",") >= 0)
    if len(with_commas) and all(THOUSANDS.fullmatch(cells[row, column]) for row, column in with_commas):
        row, column = with_commas[0]
        raise DatasetError(
            f"{table.where(row)}: the comma in {cells[row, column]!r} may mark decimals or thousands; "
            "save the numbers with a decimal point and without separators"
        )
    boxes = to_numbers(cells.ravel()).reshape(-1, 4)
    with np.errstate(over="ignore", invalid="ignore"):  # a damaged file can hold any number
        return as_corners(boxes, layout), blanks


def with_sibling_images(folder: Folder, table: Path) -> Folder:
    """The folder as it is if the table's images are there, or else with those of the folders beside it.

    A table may lie in a folder of its own, as `data/labels.csv` does beside `images/`.
    """
    # Which column names the images is not known yet, so every cell of the first rows is tried.
    cells = {cell.strip(' "') for _, _, row in first_rows(table) for cell in row} - {""}
    names = [name for name in map(written_path, cells) if is_image(name)]
    is_at_hand = any(os.path.isfile(table.parent / name) for name in names)  # noqa: PTH113, as it never raises
    if is_at_hand or any(map(folder.has_image_called, cells)):
        return folder
    root = Path(os.path.abspath(folder.root))  # noqa: PTH100, as links must stay unresolved
    try:
        siblings = [path for path in sorted(root.parent.iterdir()) if path != root]
    except OSError:
        return folder
    chosen = [path for path in siblings if _IMAGE_FOLDER.fullmatch(path.name)]
    warnings = list(folder.warnings)
    if not chosen:
        chosen = [path for path in siblings if any(os.path.isfile(path / n.name) for n in names)]  # noqa: PTH113
        if len(chosen) != 1:
            return folder
        warnings.append(f"the images of {table} are not beside it; those in {chosen[0]} were taken")
    images = [path for sibling in chosen for path in walk(sibling, warnings.append) if is_image(path)]
    widened = Folder(root.parent, [*(root / path.relative_to(folder.root) for path in folder.files), *images])
    widened.warnings += warnings
    return widened if any(map(widened.has_image_called, cells)) else folder


def _header_of(path: Path) -> Header | None:
    """The row that names a box's columns, or the names that a known table without a header would have."""
    if header := find_header(path, lambda names: box_columns(names) is not None):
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


def _confidence_column(path: Path, header: Header) -> str | None:
    """A column that holds a detector's scores under another name. A person's would be whole numbers."""
    rows = [
        cells for line, used, cells in first_rows(path) if used == header.delimiter and line > header.line
    ]
    for index, name in enumerate(header.names):
        values = (to_number(cells[index].strip(' "')) for cells in rows if index < len(cells))
        if name in CONFIDENCE_COLUMNS and any(value % 1 > 0 for value in values):
            return name
    return None


def _letter(cell: str) -> str:
    if is_image(written_path(cell)):
        return "i"
    return "n" if is_number(cell) else "t" if cell else "_"


def box_columns(names: set[str]) -> tuple[Layout, list[str]] | None:
    """How the boxes are given, and in which columns."""
    for kind, spellings in _LAYOUTS.items():
        for spelling in spellings:
            for prefix in ("bbox", "box", ""):
                columns = [prefix + name for name in spelling.split()]
                if names.issuperset(columns):
                    return kind, columns
    return None


def _columns_of(folder: Folder, path: Path, header: Header) -> _Columns:
    layout, box = box_columns(set(header.names)) or ("corners", [])
    spare = set(header.names) - {*box, *_FLAGS, ""}
    size = _take(_SIZES, spare)
    split = _take(_SPLIT_COLUMNS, spare)
    image = _image_column(folder, path, header, spare)
    spare.remove(image)
    label = _take(CLASS_COLUMNS, spare)
    return _Columns(layout, box, image, label, size, split, sorted(spare))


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
        usualness = len(IMAGE_COLUMNS) - IMAGE_COLUMNS.index(column) if column in IMAGE_COLUMNS else 0
        # A stray number among scores or flags may happen to be an image's stem.
        is_found = (
            found > 0 if usualness or has_extension else found > len(values) / 2 or found > _CHANCE_HITS
        )
        return is_found, has_extension, usualness, found if is_found else 0

    candidates = [
        column
        for column in header.names
        if column in spare and (column in IMAGE_COLUMNS or column not in CLASS_COLUMNS)
    ]
    evidence_of = {column: evidence(column) for column in candidates}
    best = max(evidence_of.values(), default=())
    if not any(best):
        raise DatasetError(
            f"{path} has boxes, but no column whose values name images here; call that column image"
        )
    column, *rivals = (column for column, found in evidence_of.items() if found == best)
    if rivals:
        raise DatasetError(
            f"{path}: both {column} and {rivals[0]} may name the images; call the right one image"
        )
    return column
