"""The geometry of the report's charts and of its confusion matrix, which the page draws itself."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from frcnn.evaluation.analysis.attribution import Kind
from frcnn.evaluation.analysis.diagnosis import Diagnosis
from frcnn.evaluation.curves import Curve
from frcnn.structures.boxes import Floats

_SAMPLES = 101
_MAX_IN_MATRIX = 20
_MAX_WITHOUT_LIST = 6
_MAX_LISTED = 15
# False positives that are no confusion of two classes. Each kind has a row under the true classes.
_OTHER_KINDS: tuple[Kind, ...] = ("loose box", "duplicate", "background")


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: tuple[float, ...]
    logarithmic: bool = False

    def place(self, values: Floats | float) -> Floats:
        """From 0 at the first tick to 1 at the last."""
        scale = np.log if self.logarithmic else np.asarray
        low, *_, high = self.ticks
        return (scale(np.clip(values, low, high)) - scale(low)) / (scale(high) - scale(low))


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis

    def read(self, curve: Curve) -> tuple[Floats, Floats]:
        """The best precision at each recall or beyond."""
        recalls = np.linspace(0, 1, _SAMPLES)
        best = np.maximum.accumulate(np.append(curve.precision, 0)[::-1])[::-1]
        return recalls, best[np.searchsorted(curve.recall, recalls)]

    def points(self, curve: Curve, width: float, height: float) -> str:
        """The `points` of an SVG polyline."""
        xs, ys = self.read(curve)
        pairs = zip(width * self.x.place(xs), height * (1 - self.y.place(ys)), strict=True)
        return " ".join(f"{x:.4g},{y:.4g}" for x, y in pairs)


class _MissRateChart(Chart):
    def read(self, curve: Curve) -> tuple[Floats, Floats]:
        rates = np.geomspace(self.x.ticks[0], self.x.ticks[-1], _SAMPLES)
        reached = np.searchsorted(curve.false_positives_per_image, rates, "right")
        return rates, np.append(1, curve.miss_rate)[reached]


_FIFTHS = (0, 0.2, 0.4, 0.6, 0.8, 1)
PRECISION_RECALL = Chart("Precision against recall", Axis("recall", _FIFTHS), Axis("precision", _FIFTHS))
MISS_RATE = _MissRateChart(
    "Miss rate against false positives per image",
    Axis("false positives per image", (0.001, 0.01, 0.1, 1, 10), logarithmic=True),
    Axis("miss rate", (0.02, 0.05, 0.1, 0.2, 0.5, 1), logarithmic=True),
)


class Cell(NamedTuple):
    number: int
    kind: str
    """A kind of error, or `right`."""


class Confused(NamedTuple):
    labelled: str
    detected: str
    number: int


class Confusion:
    """The diagnosis's counts, laid out by class. Every layout adds up to the table of errors."""

    def __init__(self, diagnosis: Diagnosis, classes: Sequence[str]) -> None:
        present = {name for pair in diagnosis.confusion for name in pair}  # as an object or a kept detection
        self.diagnosis = diagnosis
        self.classes = [name for name in classes if name in present]
        self.fits_matrix = len(self.classes) <= _MAX_IN_MATRIX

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
