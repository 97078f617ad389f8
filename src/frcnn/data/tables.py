"""Numbers and tables in text: CSV with a header, and the bare rows that benchmarks use."""

import csv
import io
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from frcnn.data.files import first_bytes, numbered_lines, text_file
from frcnn.structures.boxes import Flags, Floats, Ints
from frcnn.utils.errors import DatasetError

Texts = NDArray[Any]
THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
"""A number whose comma may mark decimals or thousands."""
_GROUPED = re.compile(r"-?[1-9]\d{0,2}[.,\s]\d{3}([.,]\d+)?")
_TEXT = np.dtypes.StringDType()
_DELIMITERS = ",;\t|"
_FORMULA = re.compile(r"'*(\s*[-=+@]|[\t\r])")
_MAX_TITLE_ROWS = 20
_ROWS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Table:
    path: Path
    lines: Ints
    columns: Mapping[str, Texts]
    row_name: str = "line"

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, row: int) -> str:
        return f"{self.path}, {self.row_name} {self.lines[row]}"

    def take(self, rows: Ints) -> "Table":
        columns = {name: texts[rows] for name, texts in self.columns.items()}
        return Table(self.path, self.lines[rows], columns, self.row_name)

    def refuse(self, faulty: Flags, cause: str) -> None:
        """Raise an error that names the first of the `faulty` rows, if there is one."""
        if faulty.any():
            raise DatasetError(f"{self.where(int(faulty.argmax()))}: {cause}")

    def refuse_thousands(self, columns: Sequence[Texts]) -> None:
        """Among numbers that have both commas and points, one of the two may mark thousands."""
        if all(any((np.strings.find(texts, mark) >= 0).any() for texts in columns) for mark in ",."):
            is_grouped = [any(map(_GROUPED.fullmatch, row)) for row in zip(*columns, strict=True)]
            self.refuse(
                np.array(is_grouped), "a number seems to mark its thousands; save it without separators"
            )

    def numbers(self, *names: str, default: float | None = None) -> Floats:
        """The [rows, names] values of columns, which must be finite. `default` fills the empty cells."""
        columns = [self.columns[name] for name in names]
        if default is not None:
            columns = [np.where(texts == "", str(default), texts) for texts in columns]
        self.refuse_thousands(columns)
        values = np.stack([to_numbers(texts) for texts in columns], axis=1)
        if not np.isfinite(values).all():
            row, column = np.argwhere(~np.isfinite(values))[0]
            text = self.columns[names[column]][row]
            raise DatasetError(f"{self.where(row)}: {names[column]} is {text[:40]!r}, not a finite number")
        return values


def to_numbers(texts: Texts) -> Floats:
    """NaN wherever the text is no number."""
    try:
        return texts.astype(np.float64)
    except ValueError:
        return np.fromiter(map(to_number, texts), np.float64, len(texts))


def to_number(text: str) -> float:
    try:
        return float({"true": "1", "false": "0"}.get(text.lower()) or text.replace(",", "."))
    except ValueError:
        return math.nan


def is_number(text: str) -> bool:
    return not text.isalpha() and math.isfinite(to_number(text))  # a class may be called `true`


def finite_numbers(fields: Sequence[str]) -> list[float]:
    """A `ValueError` names a field that is no finite number."""
    with suppress(ValueError):
        values = [float(text.replace(",", ".")) for text in fields]
        if all(map(math.isfinite, values)):
            return values
    faulty = next(text for text in fields if not is_number(text))
    raise ValueError(f"{faulty[:40]!r} is not a number")


def required_number(text: str | None, name: str) -> float:
    """A finite number. A `ValueError` says why there is none."""
    if not (text := (text or "").strip()):
        raise ValueError(f"{name} is missing")
    if not math.isfinite(value := to_number(text)) or text.isalpha() or THOUSANDS.fullmatch(text):
        raise ValueError(f"{name} is {text[:40]!r}, not a number")
    return value


def optional_number(text: str | None) -> float | None:
    try:
        return required_number(text, "it") if text else None
    except ValueError:
        return None


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    """In lower case, with only their letters and digits, and without a unit in brackets."""


def first_rows(path: Path) -> Iterator[tuple[int, str, list[str]]]:
    """The lines where a table may begin, with their numbers, each cut at each of the usual delimiters."""
    for line, data in enumerate(first_bytes(path).splitlines()[:_MAX_TITLE_ROWS], 1):
        text = data.decode("utf-8-sig", "ignore")
        for delimiter in _DELIMITERS:
            yield line, delimiter, text.split(delimiter)


def find_header(path: Path, fits: Callable[[set[str]], bool]) -> Header | None:
    """The first row, under any title, whose names `fit`."""
    for line, delimiter, cells in first_rows(path):
        names = list(map(plain_name, cells))
        if fits(set(names)):
            return Header(line, delimiter, names)
    return None


def plain_name(name: str) -> str:
    name = name.lower().partition("(")[0]
    return re.sub(r"[^a-z0-9]", "", name) or re.sub(r"[\W_]", "", name)


def read_table(path: Path, fits: Callable[[set[str]], bool], wanted: Collection[str], fault: str) -> Table:
    """Like `read_csv`, under the first header that `fits`. `fault` says what is wrong if none does."""
    if not (header := find_header(path, fits)):
        raise DatasetError(f"{path} {fault}")
    return read_csv(path, header, wanted)


def read_csv(path: Path, header: Header, wanted: Collection[str]) -> Table:
    """Those of the `wanted` columns that the file has."""
    if repeated := [name for name in wanted if header.names.count(name) > 1]:
        raise DatasetError(f"{path} has several columns called {repeated[0]}; rename or remove all but one")
    places = {name: header.names.index(name) for name in wanted if name in header.names}
    width = len(header.names)

    def rows() -> Iterator[tuple[int, Sequence[str]]]:
        for line, row in csv_rows(path, header.delimiter, header.line):
            if any(row[width:]):
                raise DatasetError(
                    f"{path}, line {line} has {len(row)} fields under a header of {width}; "
                    f"put quotes around values that hold a {header.delimiter!r}"
                )
            if row[0][:1].lower() == header.names[0][:1] and list(map(plain_name, row)) == header.names:
                continue  # the header again, where files were put end to end
            row += [""] * (width - len(row))
            yield line, [row[place] for place in places.values()]

    return _table(path, list(places), rows())


def csv_rows(path: Path, delimiter: str, skip: int = 0) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, each with the number of its line."""
    with text_file(path) as file:
        reader = csv.reader(islice(file, skip, None), delimiter=delimiter, skipinitialspace=True, strict=True)
        callers_limit = csv.field_size_limit(1 << 30)  # one field may hold an image's every box
        try:
            yield from ((skip + reader.line_num, row) for row in reader if "".join(row).strip())
        except csv.Error as error:
            raise DatasetError(f"{path}, line {skip + reader.line_num} is not CSV: {error}") from error
        finally:
            csv.field_size_limit(callers_limit)


def read_cells(path: Path) -> list[list[str]]:
    """The rows of a CSV file that has no header, and at least two columns. A title above them is skipped."""
    lines = [line for _, line in islice(numbered_lines(path), _MAX_TITLE_ROWS)]
    delimiter = max(_DELIMITERS, key=lambda mark: sum(mark in line for line in lines))
    return [[cell.strip() for cell in row] for _, row in csv_rows(path, delimiter) if len(row) > 1]


def read_rows(path: Path, shape: str, *, optional: str = "") -> Table:
    """A file whose every line has the fields named in `shape`. The `optional` ones may follow."""
    names = shape.split()
    spare = len(optional.split())

    def rows() -> Iterator[tuple[int, Sequence[str]]]:
        started = False
        title = ""
        for number, line in numbered_lines(path):
            fields = split_fields(line, len(names))
            if names[0] == "image" and len(fields) > len(names) + spare:  # a name may hold spaces
                fields = line.rsplit(maxsplit=len(names) - 1)
            started = started or sum(not math.isnan(to_number(field)) for field in fields) >= len(names) // 2
            if line.startswith(("#", "%")) or not fields:
                continue
            if not started:  # a title or a header
                title += line[:200]
                continue
            if not 0 <= len(fields) - len(names) <= spare:
                raise DatasetError(f"{path}, line {number}: {line[:60]!r} is not `{shape}`")
            yield number, fields + [""] * (len(names) + spare - len(fields))
        if not started and (len(title) >= 200 or re.search(r"\d\d", title)):
            raise DatasetError(f"{path} holds text, but no row of `{shape}`")

    return _table(path, names + optional.split(), rows())


def numbered_fields(path: Path, count: int) -> list[tuple[int, list[str]]]:
    """The fields of each line that is no comment, where a row has at least `count`."""
    rows = ((number, split_fields(line, count)) for number, line in numbered_lines(path) if line[0] != "#")
    return [(number, fields) for number, fields in rows if fields]


def split_fields(line: str, count: int) -> list[str]:
    """Cut a row of at least `count` fields. Between spaces or semicolons a comma is a decimal mark."""
    line = line.replace(";", " ").replace('"', "")
    fields = line.split()
    return line.replace(",", " ").split() if len(fields) < count or fields[0].endswith(",") else fields


def _table(path: Path, names: list[str], rows: Iterable[tuple[int, Sequence[str]]]) -> Table:
    # Python's own strings would take several times the room, so only a piece is held as such at a time.
    lines = [np.zeros(0, np.int64)]
    cells = [np.zeros((0, len(names)), _TEXT)]
    rest = iter(rows)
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
        writer.writerow(guarded(cell) if isinstance(cell, str) else cell for cell in row)
    return text.getvalue()


def guarded(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unguarded(cell: str) -> str:
    """A cell's text, without the apostrophe that `csv_text` puts before a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
