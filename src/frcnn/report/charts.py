"""The geometry of the report's charts. The page draws them as SVG, in which names stay text."""

from dataclasses import dataclass

import numpy as np

from frcnn.evaluation.curves import Curve
from frcnn.structures.boxes import Floats

_SAMPLES = 101


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: tuple[float, ...]
    logarithmic: bool = False

    def place(self, values: Floats | float) -> Floats:
        """From 0 at the first tick to 1 at the last."""
        scale = np.log if self.logarithmic else np.asarray
        low, high = self.ticks[0], self.ticks[-1]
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
        return rates, np.append(1, curve.miss_rate)[
            np.searchsorted(curve.false_positives_per_image, rates, "right")
        ]


_FIFTHS = (0, 0.2, 0.4, 0.6, 0.8, 1)
PRECISION_RECALL = Chart("Precision against recall", Axis("recall", _FIFTHS), Axis("precision", _FIFTHS))
MISS_RATE = _MissRateChart(
    "Miss rate against false positives per image",
    Axis("false positives per image", (0.001, 0.01, 0.1, 1, 10), logarithmic=True),
    Axis("miss rate", (0.02, 0.05, 0.1, 0.2, 0.5, 1), logarithmic=True),
)
