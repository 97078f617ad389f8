"""CSV: a row for each box, under any of the usual names for the columns."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path

import numpy as np

from frcnn.data.attributes import Attributes, attributes_of, from_text
from frcnn.data.dataset import MAX_FRACTION, Dataset, canonical_split
from frcnn.data.files import decode_json
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import POSSIBLE, RESEMBLES, Claim, claim_files, surest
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
from frcnn.data.gathering import UNNAMED, Gathering, Labels, Named, recorded_size
from frcnn.data.images import inspect_image, is_image
from frcnn.data.markup import THOUSANDS, is_true, optional_number
from frcnn.data.tables import Table, read_csv, to_numbers, unguarded
from frcnn.structures.boxes import Floats, Size
from frcnn.utils.errors import DatasetError, ImageError

SUFFIXES = (".csv", ".tsv")
_CLASS_ID = "classid"
_SUMMARIES = ("total", "totals", "sum", "average", "mean")


@dataclass(frozen=True, slots=True)
class _Row:
    line: int
    image: str
    split: str
    size: Size | None
    named: Named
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
        elif set(header.names).isdisjoint(IMAGE) and not _names_images(folder, path):
            imageless.append(path)
        elif has_confidences(folder, path):
            scored.append(path)
        else:
            labels.append(path)
    return surest(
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


def _names_images(folder: Folder, path: Path) -> bool:
    header = folder.sniff(header_of, path)
    try:
        return header is not None and bool(columns_of(folder, path, header))
    except DatasetError:
        return False


def read(folder: Folder, files: list[Path]) -> Dataset:
    gathering = Gathering(folder)
    for path in files:
        _read_one(gathering, path)
    # An image without a row holds no objects, unless its rows may be in a file that was not read.
    found = claim(folder)
    return gathering.dataset(with_backgrounds=found is None or len(found.files) <= len(files))


def _read_one(gathering: Gathering, path: Path) -> None:
    rows = _rows(gathering, path)
    in_fractions = not any(value > MAX_FRACTION for row in rows for value in row.named.box)
    rows_of = defaultdict(list)
    for row in rows:
        rows_of[row.image, row.split].append(row)
    file_splits = gathering.folder.splits_of_file(path)
    for (name, split), image_rows in rows_of.items():
        splits = frozenset(map(canonical_split, split.split())) or file_splits
        image = gathering.locate(name, path, splits)
        is_summary = name.lower() in _SUMMARIES or not any(row.has_object for row in image_rows)
        if not name or (is_summary and not is_image(image)):
            gathering.warnings += [
                f"{path}, line {row.line} names no image; it was left out" for row in image_rows
            ]
            continue
        labels = Labels(path, size=image_rows[0].size)
        labels.read("line", ((row.line, row) for row in image_rows), _object)
        try:
            if in_fractions and labels.objects:
                scale = np.tile(labels.size or inspect_image(image)[0], 2)
                labels.objects = [
                    named._replace(box=(scale * named.box).tolist()) for named in labels.objects
                ]
        except ImageError as error:
            gathering.warnings.append(f"{error}; it was left out")
            gathering.left_out.append(image)
            continue
        gathering.add(labels, splits, image)


def _object(row: _Row) -> Named | None:
    if row.has_object:
        return row.named
    if not row.blank:
        raise ValueError("it lacks a class or a box of four numbers")
    return None


def _rows(gathering: Gathering, path: Path) -> list[_Row]:
    if not (header := gathering.folder.sniff(header_of, path)):
        raise DatasetError(f"{path} {NO_HEADER}")
    columns = columns_of(gathering.folder, path, header)
    wanted = [*columns.box, *FLAGS, columns.image, *columns.label, *columns.size, *columns.split]
    if header.names.count(_CLASS_ID) == 1 and _CLASS_ID in columns.unused:
        wanted.append(_CLASS_ID)
    table = read_csv(path, header, wanted)
    if not len(table):
        gathering.warnings.append(f"{path} has no rows under its header")
    elif columns.unused and not columns.label:
        gathering.warnings.append(
            f"{path} has no column called class, so every box is an {UNNAMED!r}; "
            f"if the classes are under {' or '.join(columns.unused)}, rename that column"
        )
    if confidence := confidence_column(path, header):
        gathering.warnings.append(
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
        gathering.classes += [
            name for _, name in sorted(pair for pair in numbered if pair[1] and pair[0] is not None)
        ]
    attributes = map(_attributes, texts("attributes"), *map(texts, ATTRIBUTES))
    objects = map(Named, names, boxes.tolist(), crowd, difficult, scores, repeat(None), attributes)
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
        except (ValueError, RecursionError):  # another tool's column of that name may hold anything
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
        if columns.layout == "centre":
            boxes[:, :2] -= boxes[:, 2:] / 2
        if columns.layout != "corners":
            boxes[:, 2:] += boxes[:, :2]
    return boxes, blanks
