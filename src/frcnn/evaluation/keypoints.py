"""Scoring keypoints. The engine is that of boxes, with COCO's object keypoint similarity (OKS) as the IoU."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from frcnn.data.dataset import Dataset
from frcnn.data.keypoints import are_any_labelled
from frcnn.data.objects import Objects, has_keypoints
from frcnn.evaluation.masks import with_fields
from frcnn.structures.boxes import Floats, Ints
from frcnn.structures.keypoints import COCO_PERSON, Skeleton
from frcnn.utils.console import note
from frcnn.utils.errors import DatasetError, SettingError

_AREA_IN_BOX = 0.53  # the part of its box that a person of COCO fills, as Ultralytics and xtcocotools take it


def with_keypoints(records: NDArray[np.void], keypoints: Floats) -> NDArray[np.void]:
    """Records with [N, K, 3] `points`."""
    extended = with_fields(records, points=(np.float64, keypoints.shape[1:]))
    extended["points"] = keypoints
    return extended


def keypoint_similarity(found: NDArray[np.void], truth: NDArray[np.void]) -> Callable[[Ints, Ints], Floats]:
    """With an object that has no labelled point, it goes by the distance to three times that object's box."""

    def of_pairs(detections: Ints, objects: Ints) -> Floats:
        points = found["points"][detections, :, :2]
        true = truth["points"][objects]
        is_labelled = true[..., 2] > 0
        has_labels = is_labelled.sum(axis=1, keepdims=True) > 0
        starts = truth["box"][objects, None, :2]
        sides = truth["sides"][objects, None]
        nearest = points.clip(starts - sides, starts + 2 * sides)
        distances = np.square(points - np.where(has_labels[..., None], true[..., :2], nearest)).sum(axis=2)
        counts = is_labelled | ~has_labels
        return (np.exp(-distances / truth["tolerances"][objects]) * counts).sum(axis=1) / counts.sum(axis=1)

    return of_pairs


def sigmas_of(skeleton: Skeleton) -> tuple[float, ...]:
    """Where the labels state none: COCO's for its 17 points, and otherwise all equal, as in Ultralytics."""
    count = len(skeleton.names)
    assert COCO_PERSON.sigmas is not None
    if skeleton.sigmas:
        return skeleton.sigmas
    if set(skeleton.names) == set(COCO_PERSON.names):
        return tuple(COCO_PERSON.sigmas[COCO_PERSON.names.index(name)] for name in skeleton.names)
    return COCO_PERSON.sigmas if count == len(COCO_PERSON.names) else (1 / count,) * count


def with_sigmas(dataset: Dataset, sigmas: float | Sequence[float] | None) -> Dataset:
    """The dataset as its keypoints are to be scored. What is assumed for that is said."""
    skeleton = dataset.skeleton
    if not (skeleton and are_any_labelled(dataset)):
        raise DatasetError(f"{dataset.path} has no keypoints in the images being scored, so they cannot be")
    count = len(skeleton.names)
    objects = dataset.ordinary_objects()
    if not objects["area_is_stated"].all():
        note(f"Where the labels state no area, an object's is taken for {_AREA_IN_BOX} of its box's.")
    if sigmas is None:
        if not skeleton.sigmas and set(skeleton.names) != set(COCO_PERSON.names):
            usual = "those of COCO's people" if count == len(COCO_PERSON.names) else f"all 1/{count}"
            note(f"The sigmas of the {count} keypoints are {usual}; --sigmas gives others.")
        return dataset
    values = np.atleast_1d(np.asarray(sigmas, float))
    if values.shape not in ((1,), (count,)) or not (np.isfinite(values) & (values > 0)).all():
        raise SettingError(f"give one sigma above 0, or one for each of the {count} keypoints, not {sigmas}")
    skeleton = replace(skeleton, sigmas=tuple(np.broadcast_to(values, count).tolist()))
    return dataset.with_samples(replace(s, skeleton=skeleton) if s.skeleton else s for s in dataset.samples)


def true_keypoints(dataset: Dataset) -> Objects:
    """All the objects, with their points. One that has none is not counted, but excuses one detection."""
    assert dataset.skeleton is not None
    sigmas = np.array(sigmas_of(dataset.skeleton))
    truth = with_keypoints(dataset.all_objects(), dataset.all_keypoints())
    truth = with_fields(truth, tolerances=(np.float64, sigmas.shape))
    areas = truth["area"] * np.where(truth["area_is_stated"], 1, _AREA_IN_BOX)
    truth["tolerances"] = 2 * (2 * sigmas) ** 2 * (areas[:, None] + np.spacing(1))
    truth["difficult"] |= ~has_keypoints(truth)
    return truth
