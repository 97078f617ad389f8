"""A table with a row for each box, and an empty one for each background image."""

import numpy as np

from frcnn.data.dataset import Dataset
from frcnn.data.formats.voc import CORNERS
from frcnn.data.tables import csv_text
from frcnn.data.writers.common import Places, named_objects


def files(dataset: Dataset, places: Places) -> dict[str, str]:
    header = ["filename", "width", "height", "class", *CORNERS, "crowd", "difficult", "split"]
    scores = dataset.all_objects()["score"]
    if np.isfinite(scores).any() or not len(scores):  # a detector may have found nothing
        header.append("score")
    rows: list[list[str | float]] = []
    for sample, place in zip(dataset.samples, places, strict=True):
        image: list[str | float] = [str(place), *(sample.size or ("", ""))]
        splits = " ".join(sorted(sample.splits))
        for name, box, crowd, difficult, score, _ in named_objects(dataset, sample):
            rows.append(
                [*image, name, *box, int(crowd), int(difficult), splits, "" if score is None else score]
            )
        if sample.labelled and not len(sample.objects):
            rows.append([*image, *[""] * 7, splits, ""])
    return {"annotations.csv": csv_text(header, (row[: len(header)] for row in rows))}
