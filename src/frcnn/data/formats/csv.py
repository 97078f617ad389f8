"""CSV: a row for each box, under any of the usual names for the columns."""

import math
import os
import re
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path

import numpy as np

from frcnn.data.attributes import Attributes, attributes_of, from_text, is_true
from frcnn.data.box_layouts import as_corners
from frcnn.data.builder import UNNAMED, DatasetBuilder, ImageLabels, NamedBox, recorded_size
from frcnn.data.dataset import MAX_FRACTION, Dataset
from frcnn.data.files import decode_json, splits_listed_in, walk, written_path
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import POSSIBLE, RESEMBLES, Claim, claim_files, most_confident
from frcnn.data.formats.csv_columns import (
    ATTRIBUTES,
    FLAGS,
    IMAGE,
    NO_HEADER,
    Columns,
    columns_of,
    confidence_column,
    header_of,
)
from frcnn.data.images import inspect_image, is_image
from frcnn.data.tables import (
    THOUSANDS,
    Header,
    Table,
    first_rows,
    optional_number,
    read_csv,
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
        if not (header := folder.sniff(header_of, path)):
            continue
        if "score" in header.names and "difficult" not in header.names:  # our pre-labels have both
            results.append(path)
        elif set(header.names).isdisjoint(IMAGE) and not _names_images(folder, path, header):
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
    header = folder.sniff(header_of, path) if path.suffix.lower() in SUFFIXES else None
    return header is not None and confidence_column(path, header) is not None


def _names_images(folder: Folder, path: Path, header: Header) -> bool:
    try:
        return bool(columns_of(folder, path, header))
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
    rows_of = grouped(((row.image, row.split), row) for row in rows)
    file_splits = builder.folder.splits_of_file(path)
    for (name, split), image_rows in rows_of.items():
        splits = splits_listed_in(split) or file_splits
        image = builder.locate(name, path, splits)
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
    if not (header := builder.folder.sniff(header_of, path)):
        raise DatasetError(f"{path} {NO_HEADER}")
    columns = columns_of(builder.folder, path, header)
    wanted = [*columns.box, *FLAGS, columns.image, *columns.label, *columns.size, *columns.split]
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
    if confidence := confidence_column(path, header):
        builder.warnings.append(
            f"{path} has the column {confidence}, as a detector's results do; its boxes were taken for labels"
        )

    def texts(*names: str, default: str = "") -> list[str]:
        """The cells of the first of these columns that is there."""
        name = next((name for name in names if name in table.columns), None)
        return [default] * len(table) if name is None else list(map(unguarded, table.columns[name].tolist()))

    boxes, blanks = _boxes(table, columns)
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
    attributes = map(_attributes, texts("attributes"), *map(texts, ATTRIBUTES))
    objects = map(NamedBox, names, boxes.tolist(), crowd, difficult, scores, repeat(None), attributes)
    return list(
        map(_Row, table.lines.tolist(), texts(columns.image), texts(*columns.split), sizes, objects, blanks)
    )


def _attributes(packed: str, *cells: str) -> Attributes:
    """From a JSON object, and from the columns of `ATTRIBUTES`."""
    given: dict[str, object] = {
        name: from_text(cell) for name, cell in zip(ATTRIBUTES, cells, strict=True) if cell
    }
    if packed:
        try:
            given |= decode_json(packed, dict[str, object])
        except ValueError:  # another tool's column of that name may hold anything
            given["attributes"] = packed
    return attributes_of(given)


def _boxes(table: Table, columns: Columns) -> tuple[Floats, list[bool]]:
    """Each row's corners, NaN where it has none, and whether it leaves the box empty."""
    cells = np.stack([table.columns[name] for name in columns.box], axis=1)
    blanks = [not re.sub(r"(?i)nan|n/?a|null|none|[\W_]", "", "".join(row)) for row in cells.tolist()]
    if len(columns.box) == 1:
        packed = (re.sub(r"[\[\](),;]", " ", text).split() for text in cells[:, 0])
        unpacked = [values if len(values) == 4 else [""] * 4 for values in packed]
        cells = np.array(unpacked, cells.dtype).reshape(-1, 4)
    with_commas = np.argwhere(np.strings.find(cells, ",") >= 0)
    if len(with_commas) and all(THOUSANDS.fullmatch(cells[row, column]) for row, column in with_commas):
        row, column = with_commas[0]
        raise DatasetError(
            f"{table.where(row)}: the comma in {cells[row, column]!r} may mark decimals or thousands; "
            "save the numbers with a decimal point and without separators"
        )
    boxes = to_numbers(cells.ravel()).reshape(-1, 4)
    with np.errstate(over="ignore", invalid="ignore"):  # a damaged file can hold any number
        return as_corners(boxes, columns.layout), blanks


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
