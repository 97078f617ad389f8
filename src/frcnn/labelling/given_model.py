"""Detections from a model that the user gives, in the dataset's own classes."""

from collections.abc import Mapping

import numpy as np

from frcnn.data.dataset import Dataset, Sample
from frcnn.evaluation.results import NameResolver
from frcnn.inference.detector import Detector, provenance_of, without_masks
from frcnn.labelling.suspects import MIN_DETECTION_SCORE
from frcnn.structures.boxes import MERGING_IOU, Flags, nms
from frcnn.structures.instances import ArrayInstances, Instances
from frcnn.structures.provenance import file_digests, split_digests
from frcnn.training.budget import Budget
from frcnn.utils.console import log, shortened, track
from frcnn.utils.errors import DatasetError


def model_detections(
    dataset: Dataset, detector: Detector, class_map: Mapping[str, str], budget: Budget
) -> tuple[dict[Sample, ArrayInstances], Flags]:
    """What the model finds in as many images as there is time for, and which of the classes it knows."""
    labels = NameResolver(dataset, class_map).labels(detector.classes)
    is_known = np.isin(np.arange(len(dataset.classes)), labels)
    unknown = shortened([name for name, known in zip(dataset.classes, is_known, strict=True) if not known])
    if not is_known.any():
        raise DatasetError(
            f"the model's classes ({shortened(detector.classes)}) and those of {dataset.path} "
            f"({unknown}) have no name in common; rename them with --class-map, or leave out --model"
        )
    if unknown:
        log.warning(
            "the model lacks %d of the %d classes (%s), whose labels were checked only for duplicates; "
            "if it has other names for them, give a --class-map",
            (~is_known).sum(),
            len(is_known),
            unknown,
        )
    by_path = {sample.path: sample for sample in dataset.samples}
    results = without_masks(detector).detect_many(
        list(by_path),
        MIN_DETECTION_SCORE,
        classes=[name for name, label in zip(detector.classes, labels, strict=True) if label >= 0],
        on_error=lambda error: log.warning("%s; it is skipped", error),
    )
    found: dict[Sample, ArrayInstances] = {}
    for detections in track(results, "Detecting", len(dataset)):
        assert detections.image is not None
        renamed = Instances(detections.boxes, detections.scores, labels[detections.labels])
        if class_map:  # which may have merged the classes that one object was given
            renamed = renamed[nms(renamed.boxes, renamed.scores, MERGING_IOU, groups=renamed.labels)]
        found[by_path[detections.image]] = renamed
        if budget.is_spent:
            break
    _warn_of_seen_labels(detector, list(found))
    return found, is_known


def _warn_of_seen_labels(detector: Detector, samples: list[Sample]) -> None:
    consequence = (
        "it has seen their labels and may repeat their faults; without --model, every image is held out"
    )
    if not (trained_on := split_digests(provenance_of(detector).trained_on)):
        log.warning("if the model was trained on any of these images, %s", consequence)
    elif seen := sum(digest in trained_on for digest in file_digests(sample.path for sample in samples)):
        log.warning("the model was trained on %d of these %d images, so %s", seen, len(samples), consequence)
