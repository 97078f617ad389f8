"""The pre-labels that `frcnn detect --format` writes for an annotation tool, or any labels with scores."""

from pathlib import Path

import numpy as np

from frcnn.data.detections import Detections
from frcnn.data.formats import read_dataset
from frcnn.data.objects import has_corners
from frcnn.evaluation.results import NameResolver, Results, collect, scores_or_one
from frcnn.structures.corners import upright_corners
from frcnn.utils.console import warn_all


def read(path: Path, resolver: NameResolver) -> Results:
    dataset = read_dataset(path)
    warn_all(dataset.warnings)
    scores = scores_or_one(dataset.all_objects()["score"], path)
    ends = np.cumsum([len(sample.objects) for sample in dataset.samples])
    is_rotated = has_corners(dataset.all_objects()).any()
    found = (
        Detections(
            image.boxes,
            image_scores,
            image.labels,
            dataset.classes,
            image.width,
            image.height,
            image.path,
            shapes=image.shapes,
            keypoints=image.keypoints,
            skeleton=image.skeleton,
            corners=upright_corners(image.boxes) if image.corners is None and is_rotated else image.corners,
        )
        for image, image_scores in zip(dataset, np.split(scores, ends[:-1]), strict=True)
    )
    return collect(resolver, found, str(path), whole=False)
