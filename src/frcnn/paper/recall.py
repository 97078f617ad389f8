"""How many of the objects a list of proposals covers."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from frcnn.data.dataset import Dataset, is_ordinary
from frcnn.report.saving import save_plot
from frcnn.structures.boxes import Floats, iou

COUNTS = (300, 1000, 2000)
IOUS = tuple(np.linspace(0.5, 1, 11).round(2).tolist())

Recalls = dict[str, dict[int, list[float]]]
"""By the proposals' name and by their count, the recall at each of `IOUS`."""


def recall_curves(dataset: Dataset, proposals: Iterable[Floats]) -> dict[int, list[float]]:
    """The share of the objects that some proposal overlaps enough. Difficult ones and crowds do not count."""
    best: dict[int, list[Floats]] = {count: [] for count in COUNTS}
    for sample, boxes in zip(dataset.samples, proposals, strict=True):
        objects = sample.objects[is_ordinary(sample.objects)]
        overlaps = iou(objects["box"], boxes[: max(COUNTS)])
        for count, best_ious in best.items():
            best_ious.append(overlaps[:, :count].max(axis=1, initial=0))
    return {
        count: (np.concatenate(best_ious)[:, None] >= IOUS).mean(axis=0).tolist()
        for count, best_ious in best.items()
    }


def plot_recall(recalls: Recalls, path: Path) -> None:
    from matplotlib.figure import Figure  # which is slow to import

    figure = Figure(figsize=(3.8 * len(COUNTS), 3.6), layout="constrained")
    for axes, count in zip(figure.subplots(1, len(COUNTS), sharey=True), COUNTS, strict=True):
        lines = [axes.plot(IOUS, curves[count], marker="o", markersize=3)[0] for curves in recalls.values()]
        axes.set(title=f"{count:,} proposals", xlabel="IoU", xlim=(IOUS[0], IOUS[-1]), ylim=(0, 1))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("recall")
    for text in figure.axes[-1].legend(lines, list(recalls)).get_texts():
        text.set_parse_math(False)  # a name with dollar signs is no formula
    save_plot(figure, path)
