"""From a dataset and detections to a benchmark's figures."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from frcnn.core.boxes import Flags, Floats, Ints
from frcnn.data.dataset import Dataset
from frcnn.evaluation.curves import average_precision
from frcnn.evaluation.matching import match, overlapping_pairs, places_in_runs
from frcnn.evaluation.protocols import Protocol
from frcnn.evaluation.results import Results

UNDEFINED = -1.0
"""The figure for a class or a size without objects, as COCO's tool reports it."""


@dataclass(frozen=True)
class Scores:
    """A protocol's figures, as fractions. A figure is -1 where there are no objects to find."""

    protocol: str
    summary: Mapping[str, float]
    """By name, such as `AP50`: the mean over the classes that have objects."""
    per_class: Mapping[str, Mapping[str, float]]
    """The same figures for each class."""
    images: int
    objects: Mapping[str, int]
    """How many objects of each class there were to find."""

    def to_dict(self) -> dict[str, Any]:
        """What `frcnn evaluate --json` prints. A protocol with a single figure gives it bare."""
        record = {"protocol": self.protocol, "images": self.images, "summary": dict(self.summary)}
        if len(self.summary) > 1:
            return record | {"per_class": {name: dict(own) for name, own in self.per_class.items()}}
        (metric,) = self.summary
        return record | {
            **self.summary,
            "per_class": {name: own[metric] for name, own in self.per_class.items()},
        }


@dataclass(frozen=True)
class _Outcomes:
    """What became of each detection, sorted by class and then ranked, for A area ranges and T thresholds."""

    hit: Flags  # [A, T, D]
    dropped: Flags  # [A, T, D]
    place: Ints  # [D], within the detection's image and class
    class_starts: Ints  # [classes + 1]
    objects: Ints  # [A, classes]


def score(dataset: Dataset, results: Results, protocol: Protocol) -> Scores:
    ranges = list(dict.fromkeys(metric.areas for metric in protocol.metrics.values()))
    outcomes = _judge(dataset, results, protocol, np.array(ranges))
    per_class, summary = {}, {}
    for label, name in enumerate(dataset.classes):
        per_class[name] = _class_figures(outcomes, label, protocol, ranges)
    for metric in protocol.metrics:
        defined = [own[metric] for own in per_class.values() if own[metric] != UNDEFINED]
        summary[metric] = float(np.mean(defined)) if defined else UNDEFINED
    objects = dict(zip(dataset.classes, outcomes.objects[0].tolist(), strict=True))
    return Scores(protocol.name, summary, per_class, len(dataset), objects)


def _judge(dataset: Dataset, results: Results, protocol: Protocol, ranges: Floats) -> _Outcomes:
    classes, thresholds = len(dataset.classes), np.array(protocol.iou_thresholds)
    truth = dataset.all_objects()
    truth_images = np.repeat(np.arange(len(dataset)), [len(sample.objects) for sample in dataset.samples])
    truth_groups = truth_images * classes + truth["label"]
    by_group = np.argsort(truth_groups, kind="stable")
    truth, truth_groups = truth[by_group], truth_groups[by_group]

    groups = results["image"] * classes + results["label"]
    order = np.lexsort((-results["score"], groups))
    place = places_in_runs(groups[order])
    within_limit = place < max(metric.limit for metric in protocol.metrics.values())
    order, place = order[within_limit], place[within_limit]
    found, groups = results[order], groups[order]

    def outside(areas: Floats) -> Flags:
        return (areas[:, None] < ranges[:, 0]) | (areas[:, None] > ranges[:, 1])

    ignored = outside(truth["area"]) | (truth["crowd"] | truth["difficult"])[:, None]  # [G, A]
    pairs = overlapping_pairs(
        found, groups, truth, truth_groups, thresholds.min(), second_choice=protocol.second_choice
    )
    hit, excused = match(
        pairs,
        groups,
        np.tile(thresholds, len(ranges)),
        ignored.repeat(len(thresholds), axis=1),
        absorbs=truth["crowd"] | (truth["difficult"] & protocol.difficult_absorbs),
    )
    dropped = excused | (~hit & outside(found["box_area"]).repeat(len(thresholds), axis=1))

    image_ranks = _ranks_by_id(dataset)[found["image"]] if protocol.ties_by_image else order
    ranked = np.lexsort((order, image_ranks, -found["score"], found["label"]))
    shape = (len(ranges), len(thresholds), len(found))
    return _Outcomes(
        hit[ranked].T.reshape(shape),
        dropped[ranked].T.reshape(shape),
        place[ranked],
        np.searchsorted(found["label"][ranked], np.arange(classes + 1)),
        np.array([np.bincount(truth["label"][~column], minlength=classes) for column in ignored.T]),
    )


def _ranks_by_id(dataset: Dataset) -> Ints:
    keys = [(isinstance(sample.id, str), sample.id) for sample in dataset.samples]
    return np.argsort(sorted(range(len(keys)), key=keys.__getitem__))


def _class_figures(
    outcomes: _Outcomes, label: int, protocol: Protocol, ranges: list[tuple[float, float]]
) -> dict[str, float]:
    own = slice(*outcomes.class_starts[label : label + 2])
    figures = {}
    for name, metric in protocol.metrics.items():
        size = ranges.index(metric.areas)
        objects = int(outcomes.objects[size, label])
        if not objects:
            figures[name] = UNDEFINED
            continue
        within_limit = outcomes.place[own] < metric.limit
        values = []
        for step, threshold in enumerate(protocol.iou_thresholds):
            if metric.iou in (None, threshold):
                hits = outcomes.hit[size, step, own][within_limit & ~outcomes.dropped[size, step, own]]
                is_recall = metric.kind == "recall"
                values.append(
                    hits.sum() / objects
                    if is_recall
                    else average_precision(hits, objects, protocol.recall_points)
                )
        figures[name] = float(np.mean(values))
    return figures
