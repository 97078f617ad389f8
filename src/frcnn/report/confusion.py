"""The diagnosis's counts, laid out by class. Every layout adds up to the table of errors."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from frcnn.evaluation.analysis.attribution import Kind
from frcnn.evaluation.analysis.diagnosis import Diagnosis

_MAX_IN_MATRIX = 20
_MAX_WITHOUT_LIST = 6
_MAX_LISTED = 15
# False positives that are no confusion of two classes. Each kind has a row under the true classes.
_OTHER_KINDS: tuple[Kind, ...] = ("loose box", "duplicate", "background")


class Cell(NamedTuple):
    number: int
    kind: str
    """A kind of error, or `right`."""


class Confused(NamedTuple):
    labelled: str
    detected: str
    number: int


@dataclass(frozen=True)
class Confusion:
    diagnosis: Diagnosis
    classes: Sequence[str]
    """Those that have an object or a kept detection."""

    @classmethod
    def of(cls, diagnosis: Diagnosis, classes: Sequence[str]) -> "Confusion":
        present = {name for pair in diagnosis.confusion for name in pair}
        return cls(diagnosis, [name for name in classes if name in present])

    @property
    def fits_matrix(self) -> bool:
        return len(self.classes) <= _MAX_IN_MATRIX

    def class_rows(self) -> dict[str, list[Cell]]:
        """For each true class, a cell for each detected one and a last for its misses."""

        def cell(true: str, detected: str | None) -> Cell:
            kind = "missed" if detected is None else "right" if detected == true else "wrong class"
            return Cell(self.diagnosis.confusion.get((true, detected), 0), kind)

        return {true: [cell(true, detected) for detected in (*self.classes, None)] for true in self.classes}

    def other_rows(self) -> dict[str, list[Cell]]:
        return {
            kind: [Cell(self.diagnosis.by_class[kind].get(name, 0), kind) for name in self.classes]
            for kind in _OTHER_KINDS
        }

    def commonest(self) -> tuple[list[Confused], list[Confused]]:
        """The pairs of classes to list, and the rest. A small matrix needs no list."""
        if len(self.classes) <= _MAX_WITHOUT_LIST:
            return [], []
        pairs = [
            Confused(true, detected, count)
            for (true, detected), count in Counter(self.diagnosis.confusion).most_common()
            if true is not None and detected is not None and true != detected
        ]
        return pairs[:_MAX_LISTED], pairs[_MAX_LISTED:]

    def by_class(self) -> dict[str, list[Cell]]:
        """Each class's true positives and then its errors of each kind, with the most errors first."""
        diagnosis = self.diagnosis
        rows = {
            name: [
                Cell(diagnosis.confusion.get((name, name), 0), "right"),
                *(Cell(diagnosis.by_class[kind].get(name, 0), kind) for kind in diagnosis.errors),
            ]
            for name in self.classes
        }
        return dict(sorted(rows.items(), key=lambda row: -sum(cell.number for cell in row[1][1:])))
