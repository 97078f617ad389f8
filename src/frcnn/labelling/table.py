"""The table of suspects. With its last column filled in, it is also the file of decisions."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from frcnn.data.dataset import Dataset
from frcnn.data.files import first_bytes
from frcnn.data.tables import csv_text, read_table, to_number, unguarded
from frcnn.labelling.suspects import Kind, Suspect, image_name
from frcnn.structures.boxes import Floats
from frcnn.utils.console import shortened
from frcnn.utils.errors import DatasetError

Cells = Mapping[str, str]
"""A row, by its columns' names."""

_CORNERS = ("x1", "y1", "x2", "y2")
COLUMNS = (
    "image",
    "kind",
    "score",
    "class",
    *_CORNERS,
    "new_class",
    *(f"new_{c}" for c in _CORNERS),
    "proposed",
    "decision",
)
HEADER = csv_text(COLUMNS, [])

# As `find_header` spells them.
_REQUIRED = ("image", "kind", "class", *_CORNERS, "decision")
_NEW_CORNERS = tuple(f"new{corner}" for corner in _CORNERS)
_ROUNDING = 1.0  # pixels, by which the column `proposed` or a spreadsheet may round a corner
_ACCEPTING = {"accept", "accepted", "yes", "y", "true", "1"}
_REJECTING = {"reject", "rejected", "no", "n", "false", "0"}


@dataclass(frozen=True)
class Mend:
    """A row that was accepted."""

    where: str
    image: str
    kind: Kind
    name: str
    box: Floats
    new_name: str
    """Empty if the class stays."""
    new_box: Floats | None


@dataclass(frozen=True)
class Decision:
    where: str
    suspect: tuple[str, ...]
    """The image, the class and the corners, by which another file's row about the same suspect is known."""
    mend: Mend | None
    """None if it was rejected."""


def table_text(suspects: Iterable[Suspect], dataset: Dataset) -> str:
    return csv_text(COLUMNS, (_cells(suspect, dataset) for suspect in suspects))


def undecided_row(suspect: Suspect, dataset: Dataset) -> str:
    """A suspect's line of the table, up to where its decision goes."""
    return table_text([suspect], dataset).removeprefix(HEADER).removesuffix("\n")


def row_parts(suspect: Suspect, dataset: Dataset) -> tuple[str, str]:
    """A suspect's cells before the new_ columns, and its proposal. A correction goes between them."""
    cells = _cells(suspect, dataset)
    return as_cells(*cells[: COLUMNS.index("new_class")]), as_cells(cells[COLUMNS.index("proposed")])


def as_cells(*values: str | float) -> str:
    return csv_text([], [values]).strip("\n")


def is_table(path: Path) -> bool:
    return first_bytes(path).startswith(HEADER.partition("proposed")[0].encode())


def _cells(suspect: Suspect, dataset: Dataset) -> list[str | float]:
    box = [round(value, 1) for value in suspect.box]
    new_box = [round(value, 1) for value in suspect.new_box] if suspect.new_box else [""] * 4
    image = image_name(suspect.image, dataset)
    score = round(suspect.score, 4)
    proposed = suspect.new_name or " ".join(f"{value:z.0f}" for value in suspect.new_box or ())
    return [image, suspect.kind, score, suspect.name, *box, suspect.new_name or "", *new_box, proposed, ""]


def read_decisions(path: Path) -> list[Decision]:
    """The decided rows of a table, which must have at least one."""
    if not path.is_file():
        raise DatasetError(f"{path} is not a file; give the decisions.csv that the review page saved")
    fault = (
        f"is not a CSV file with the columns {', '.join(_REQUIRED)}; give the decisions.csv that "
        "the review page saved, or a suspects.csv whose column `decision` is filled in"
    )
    table = read_table(
        path, {*_REQUIRED}.issubset, (*_REQUIRED, "newclass", *_NEW_CORNERS, "proposed"), fault
    )
    if not (table.columns["decision"] != "").any():
        raise DatasetError(
            f"{path} holds no decision; accept some mends on the review page and give the file that it "
            "saves, or write accept in the column `decision`"
        )
    rows = {
        table.where(row): {name: str(column[row]) for name, column in table.columns.items()}
        for row in range(len(table))
    }
    _refuse_unaccepted_corrections(rows)
    return list(_decided(rows))


def _refuse_unaccepted_corrections(rows: Mapping[str, Cells]) -> None:
    """Such a row may mean "no, but this" or plain "no", and either guess could undo someone's work."""
    unaccepted = {*_REJECTING, ""}
    doubtful = [
        where
        for where, cells in rows.items()
        if cells["decision"].casefold() in unaccepted and _is_corrected(cells, where)
    ]
    if doubtful:
        raise DatasetError(
            f"{shortened(doubtful, 5)}: the new_ columns hold a correction, but the row is not accepted; "
            "write accept to apply the correction, or empty those columns to leave the label as it is"
        )


def _is_corrected(cells: Cells, where: str) -> bool:
    """Whether the new_ columns hold anything but the review's own proposal."""
    new_name = cells.get("newclass", "")
    corners = [cells.get(name, "") for name in _NEW_CORNERS]
    if not new_name and not any(corners):
        return False
    kind = _kind(cells["kind"], where)
    proposed = cells.get("proposed", "")
    if kind is Kind.WRONG_CLASS:
        is_renamed = bool(proposed) and unguarded(new_name).casefold() != unguarded(proposed).casefold()
        return is_renamed or any(corners)
    if kind is Kind.LOOSE:
        pairs = zip(corners, proposed.split(), strict=False)
        return bool(new_name) or any(abs(to_number(new) - to_number(old)) > _ROUNDING for new, old in pairs)
    return True


def _decided(rows: Mapping[str, Cells]) -> Iterator[Decision]:
    for where, cells in rows.items():
        decision = cells["decision"].casefold()
        if not decision:
            continue
        corners = tuple(f"{to_number(cells[name]):z.1f}" for name in _CORNERS)
        suspect = unguarded(cells["image"]), unguarded(cells["class"]).casefold(), *corners
        if decision in _REJECTING:
            yield Decision(where, suspect, None)
            continue
        if decision not in _ACCEPTING:
            raise DatasetError(
                f"{where}: the decision is {cells['decision'][:40]!r}; "
                "write accept or reject, or leave it empty"
            )
        kind = _kind(cells["kind"], where)
        new_name = unguarded(cells.get("newclass", ""))
        is_moved = kind is Kind.LOOSE or any(cells.get(name) for name in _NEW_CORNERS)
        if kind is Kind.WRONG_CLASS and not new_name:
            raise DatasetError(f"{where}: a wrong class needs the right one in the column new_class")
        box = _box(cells, _CORNERS, where)
        new_box = _box(cells, _NEW_CORNERS, where) if is_moved else None
        mend = Mend(where, unguarded(cells["image"]), kind, unguarded(cells["class"]), box, new_name, new_box)
        yield Decision(where, suspect, mend)


def _kind(text: str, where: str) -> Kind:
    try:
        return Kind(re.sub(r"[\s_-]+", " ", text.casefold()))
    except ValueError:
        raise DatasetError(f"{where}: the kind is {text[:40]!r}, not one of {', '.join(Kind)}") from None


def _box(cells: Cells, columns: tuple[str, ...], where: str) -> Floats:
    box = np.array([to_number(cells.get(name, "")) for name in columns])
    for name, value in zip(columns, box, strict=True):
        if not np.isfinite(value):
            shown = name.replace("new", "new_")
            raise DatasetError(f"{where}: {shown} is {cells.get(name, '')[:40]!r}, not a finite number")
    return box
