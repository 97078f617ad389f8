"""How many of the objects a list of proposals covers."""

from collections.abc import Iterable

import numpy as np

from frcnn.data.dataset import Dataset, is_ordinary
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
