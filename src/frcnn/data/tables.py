"""Tables in text files: CSV with a header, and the bare rows of numbers that benchmarks use."""

import csv
import io
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from frcnn.core.boxes import Floats, Ints
from frcnn.core.errors import DatasetError
from frcnn.data.files import numbered_lines, opening, text_file

Texts = NDArray[Any]
_TEXT = np.dtypes.StringDType()
_DELIMITERS = ",;\t|"
_FORMULA = re.compile(r"'*(\s*[-=+@]|[\t\r])")
_MOST_TITLE_ROWS = 20
_ROWS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Table:
    path: Path
    lines: Ints
    columns: Mapping[str, Texts]

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"

    def numbers(self, *names: str) -> Floats:
        """The [rows, names] values of columns, all of which must be finite."""
        values = np.stack([to_numbers(self.columns[name]) for name in names], axis=1)
        for row, column in np.argwhere(~np.isfinite(values))[:1]:
            text = self.columns[names[column]][row]
            raise DatasetError(f"{self.where(row)}: {names[column]} is {text[:40]!r}, not a finite number")
        return values


def to_numbers(texts: Texts) -> Floats:
    """NaN wherever the text is no number."""
    try:
        return texts.astype(np.float64)
    except ValueError:
        return np.fromiter(map(_number, texts), np.float64, len(texts))


def _number(text: str) -> float:
    try:
        return float({"true": "1", "false": "0"}.get(text.lower()) or text.replace(",", "."))
    except ValueError:
        return math.nan


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    """In lower case, with only their letters and digits, and without a unit in brackets."""


def find_header(path: Path, fits: Callable[[set[str]], bool]) -> Header | None:
    """The first row, under any title, whose names `fit` when it is cut at one of the usual delimiters."""
    for line, data in enumerate(opening(path).splitlines()[:_MOST_TITLE_ROWS], 1):
        text = data.decode("ascii", "ignore")
        for delimiter in _DELIMITERS:
            names = list(map(_plain, text.split(delimiter)))
            if fits(set(names)):
                return Header(line, delimiter, names)
    return None


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower().partition("(")[0])


def read_csv(path: Path, header: Header, wanted: Collection[str]) -> Table:
    """Those of the `wanted` columns that the file has."""
    for name in (name for name in wanted if header.names.count(name) > 1):
        raise DatasetError(f"{path} has several columns called {name}; rename or remove all but one")
    places = {name: header.names.index(name) for name in wanted if name in header.names}
    width = len(header.names)

    def rows() -> Iterator[tuple[int, Sequence[str]]]:
        for line, row in csv_rows(path, header.delimiter, header.line):
            if any(row[width:]):
                raise DatasetError(
                    f"{path}, line {line} has {len(row)} fields under a header of {width}; "
                    f"put quotes around values that hold a {header.delimiter!r}"
                )
            if row[0][:1].lower() == header.names[0][:1] and list(map(_plain, row)) == header.names:
                continue  # the header again, where files were put end to end
            row += [""] * (width - len(row))
            yield line, [row[place] for place in places.values()]

    return _table(path, list(places), rows())


def csv_rows(path: Path, delimiter: str, skip: int = 0) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, each with the number of its line."""
    csv.field_size_limit(1 << 30)  # an image's every box may be in one field
    with text_file(path) as file:
        reader = csv.reader(islice(file, skip, None), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            yield from ((skip + reader.line_num, row) for row in reader if "".join(row).strip())
        except csv.Error as error:
            raise DatasetError(f"{path}, line {skip + reader.line_num} is not CSV: {error}") from error


def read_pairs(path: Path) -> list[tuple[str, str]]:
    """The first two fields of each row of a CSV file that has no header. A title above them is skipped."""
    lines = [line for _, line in islice(numbered_lines(path), _MOST_TITLE_ROWS)]
    delimiter = max(_DELIMITERS, key=lambda mark: sum(mark in line for line in lines))
    return [(row[0].strip(), row[1].strip()) for _, row in csv_rows(path, delimiter) if len(row) > 1]


def read_rows(path: Path, shape: str, *, spare: int = 0) -> Table:
    """A file whose every line has the fields named in `shape`, and up to `spare` more."""
    names = shape.split()

    def rows() -> Iterator[tuple[int, Sequence[str]]]:
        started, title = False, ""
        for number, line in numbered_lines(path):
            fields = split_fields(line, len(names))
            if names[0] == "image" and len(fields) > len(names) + spare:  # a name may hold spaces
                fields = line.rsplit(maxsplit=len(names) - 1)
            started = started or sum(not math.isnan(_number(field)) for field in fields) >= len(names) // 2
            if line.startswith(("#", "%")) or not fields:
                continue
            if not started:  # a title or a header
                title += line[:200]
                continue
            if not 0 <= len(fields) - len(names) <= spare:
                raise DatasetError(f"{path}, line {number}: {line[:60]!r} is not `{shape}`")
            yield number, fields[: len(names)]
        if not started and (len(title) >= 200 or re.search(r"\d\d", title)):
            raise DatasetError(f"{path} holds text, but no row of `{shape}`")

    return _table(path, names, rows())


def split_fields(line: str, count: int) -> list[str]:
    """Cut a row of at least `count` fields. Between spaces or semicolons a comma is a decimal mark."""
    line = line.replace(";", " ").replace('"', "")
    fields = line.split()
    return line.replace(",", " ").split() if len(fields) < count or fields[0].endswith(",") else fields


def _table(path: Path, names: list[str], rows: Iterable[tuple[int, Sequence[str]]]) -> Table:
    # Python's own strings would take several times the room, so only a piece is held as such at a time.
    lines, cells, rest = [np.zeros(0, np.int64)], [np.zeros((0, len(names)), _TEXT)], iter(rows)
    while piece := list(islice(rest, _ROWS_AT_ONCE)):
        numbers, fields = zip(*piece, strict=True)
        lines.append(np.array(numbers))
        cells.append(np.strings.strip(np.array(fields, _TEXT)))
    return Table(path, np.concatenate(lines), dict(zip(names, np.concatenate(cells).T, strict=True)))


def csv_text(header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> str:
    """A CSV file's content. Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    for row in rows:
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row
        )
    return text.getvalue()


def unguarded(cell: str) -> str:
    """A cell's text, without the apostrophe that `csv_text` puts before a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
