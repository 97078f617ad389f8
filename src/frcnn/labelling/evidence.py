"""What one image's detections say of each of its labels, and which of them have no label.

Detections of several classes at one place are first gathered into one *candidate*. Labels and candidates are
then paired whatever their classes, and at a low overlap, so that a faulty label still finds its object.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from frcnn.data.dataset import Sample
from frcnn.data.objects import Objects, is_ordinary
from frcnn.labelling.suspects import DUPLICATE_IOU
from frcnn.structures.boxes import Flags, Floats, Ints, area, intersection, iou, nms, ratio
from frcnn.structures.instances import ArrayInstances

_PLACE = [("image", np.int64), ("label", np.int64), ("box", np.float64, 4)]
LABEL = np.dtype(
    [
        *_PLACE,
        ("is_compared", np.bool_),  # with detections, which a duplicate is not
        ("twin_iou", np.float64),  # with the better label of the same object, if there is one
        ("support", np.float64),  # the best score nearby, discounted by how badly that box fits
        # Of the candidate that it is paired with, and zeros if there is none:
        ("found_box", np.float64, 4),
        ("iou", np.float64),
        ("own_score", np.float64),
        ("other_label", np.int64),
        ("other_score", np.float64),
    ]
)
CANDIDATE = np.dtype(
    [
        *_PLACE,
        ("score", np.float64),
        ("is_labelled", np.bool_),
        ("nesting", np.float64),  # how far it holds, or lies in, a label of its class
    ]
)
Records = NDArray[np.void]

_GATHERING_IOU = 0.6
_PAIRING_IOU = 0.2
_SAME_OBJECT_IOU = 0.5
_MIN_DETECTIONS = 300  # that are looked at in one image
_DETECTIONS_PER_LABEL = 3


def examine(
    sample: Sample, found: ArrayInstances, classes: tuple[str, ...], is_known: Flags
) -> tuple[Records, Records]:
    """A `LABEL` for each ordinary object, and the `CANDIDATE`s that have a label or could lack one.

    `is_known` says which classes the detector looked for.
    """
    objects = sample.objects[is_ordinary(sample.objects)]
    limit = max(_MIN_DETECTIONS, _DETECTIONS_PER_LABEL * len(objects))
    boxes, scores = _candidates(found, len(classes), limit)
    labels = np.zeros(len(objects), LABEL)
    labels["box"] = objects["box"]
    labels["label"] = objects["label"]
    ious = iou(objects["box"], boxes)  # [labels, candidates]
    own_scores = scores[:, objects["label"]].T
    labels["support"] = (ious**2 * own_scores).max(axis=1, initial=0)

    is_repeat = np.ones(len(labels), bool)
    is_repeat[nms(labels["box"], labels["support"], DUPLICATE_IOU, groups=labels["label"])] = False
    labels["is_compared"] = is_known[labels["label"]] & ~is_repeat
    fits = (
        ious**2 * (own_scores + scores.max(axis=1)) * (ious >= _PAIRING_IOU) * labels["is_compared"][:, None]
    )
    rows, columns = linear_sum_assignment(fits, maximize=True)
    rows, columns = (indices[fits[rows, columns] > 0] for indices in (rows, columns))
    _describe_pairs(labels, rows, boxes[columns], scores[columns], ious[rows, columns])

    twin_ious = iou(labels["box"][is_repeat], labels["box"][~is_repeat])
    labels["twin_iou"][is_repeat] = twin_ious.max(axis=1, initial=0)

    candidates = np.zeros(len(boxes), CANDIDATE)
    candidates["box"] = boxes
    candidates["label"] = scores.argmax(axis=1)
    candidates["score"] = scores.max(axis=1)
    candidates["is_labelled"][columns] = True
    candidates["nesting"] = _nesting(candidates, objects)
    return labels, candidates[candidates["is_labelled"] | ~_is_excused(candidates, sample, classes)]


def _candidates(found: ArrayInstances, class_count: int, limit: int) -> tuple[Floats, Floats]:
    """The [C, 4] boxes of the likeliest places, and their [C, K] scores."""
    found = found[area(found.boxes) > 0]
    found = found[np.argsort(-found.scores, kind="stable")[:limit]]
    boxes = found.boxes.astype(np.float64)
    places = boxes[nms(boxes, found.scores, _GATHERING_IOU)]
    scores = np.zeros((len(places), class_count))
    if len(places):
        np.maximum.at(scores, (iou(boxes, places).argmax(axis=1), found.labels), found.scores)
    return places, scores


def _describe_pairs(labels: Records, rows: Ints, boxes: Floats, scores: Floats, ious: Floats) -> None:
    is_own = labels["label"][rows, None] == np.arange(scores.shape[1])
    others = np.where(is_own, 0, scores)
    labels["found_box"][rows] = boxes
    labels["iou"][rows] = ious
    labels["own_score"][rows] = scores[is_own]
    labels["other_label"][rows] = others.argmax(axis=1)
    labels["other_score"][rows] = others.max(axis=1)


def _nesting(candidates: Records, objects: Objects) -> Floats:
    """A detector often boxes a part of a labelled object, or a group of them."""
    ours = candidates["box"][:, None]
    theirs = objects["box"][None]
    shares = ratio(intersection(ours, theirs), np.minimum(area(ours), area(theirs)))
    return (shares * (candidates["label"][:, None] == objects["label"])).max(axis=1, initial=0)


def _is_excused(candidates: Records, sample: Sample, classes: tuple[str, ...]) -> Flags:
    """Which candidates need no label of their own."""
    boxes = candidates["box"]
    objects = sample.objects
    is_excused = (iou(boxes, objects["box"]) >= _SAME_OBJECT_IOU).any(axis=1)
    ignored = np.concatenate([objects["box"][~is_ordinary(objects)], sample.regions["box"]])
    is_excused |= (intersection(boxes[:, None], ignored[None]) >= area(boxes)[:, None] / 2).any(axis=1)
    if sample.verified is not None:
        is_excused |= np.array([classes[label] not in sample.verified for label in candidates["label"]], bool)
    return np.asarray(is_excused)
