"""The precision-recall curve, and the area under it."""

import numpy as np

from frcnn.core.boxes import Flags


def average_precision(hits: Flags, objects: int, recall_points: tuple[float, ...] | None) -> float:
    """AP from whether each ranked detection was right, sampled at `recall_points` or else over all points."""
    # Precision peaks only at hits, so the curve's upper envelope needs no other rank.
    found = np.arange(1, hits.sum() + 1)
    precision = found / (np.flatnonzero(hits) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    if recall_points is None:
        return float(envelope.sum() / objects)
    return float(np.append(envelope, 0)[np.searchsorted(found / objects, recall_points)].mean())
