"""Miss rate against false positives per window, which scores a window classifier and not a detector."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from frcnn.data.tables import read_table
from frcnn.structures.boxes import Floats
from frcnn.utils.arguments import explains_arguments
from frcnn.utils.errors import DatasetError

USUAL_RATE = 1e-4


@dataclass(frozen=True, eq=False)
class WindowCurve:
    """At each threshold, highest first, the shares of positives below it and of negatives not below it."""

    thresholds: Floats
    miss_rate: Floats
    false_positives_per_window: Floats

    def miss_rate_at(self, false_positives_per_window: float = USUAL_RATE) -> float:
        """The least miss rate with no more false positives than this."""
        is_allowed = self.false_positives_per_window <= false_positives_per_window
        return float(self.miss_rate[is_allowed].min(initial=1))


@explains_arguments
def evaluate_windows(positives: ArrayLike, negatives: ArrayLike) -> WindowCurve:
    """The curve for the scores of windows with an object, and of windows without."""
    objects = np.sort(np.asarray(positives, np.float64), axis=None)
    others = np.sort(np.asarray(negatives, np.float64), axis=None)
    thresholds = np.union1d(objects, others)[::-1]
    if not (len(objects) and len(others) and np.isfinite(thresholds).all()):
        raise DatasetError("there must be finite scores of both positive and negative windows")
    missed = np.searchsorted(objects, thresholds)
    passed = len(others) - np.searchsorted(others, thresholds)
    return WindowCurve(thresholds, missed / len(objects), passed / len(others))


def evaluate_window_file(path: Path) -> WindowCurve:
    """The curve for a CSV file with each window's `score`, and a `label` above 0 if it holds an object."""
    columns = ("label", "score")
    fault = "is not a CSV file with the columns label and score"
    labels, scores = read_table(path, {*columns}.issubset, columns, fault).numbers(*columns).T
    try:
        return evaluate_windows(scores[labels > 0], scores[labels <= 0])
    except DatasetError as error:
        raise DatasetError(f"{path}: {error}") from error
