"""What becomes of each detection under a protocol's rules."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from frcnn.data.dataset import Dataset
from frcnn.data.objects import Objects, box_areas
from frcnn.evaluation.inputs import EvaluationInput, places_in_images
from frcnn.evaluation.masks import detected_areas
from frcnn.evaluation.matching import NO_MATCH, Pairs, match, overlapping_pairs, places_in_runs, stable_order
from frcnn.evaluation.protocols import AreaRange, Metric, Protocol
from frcnn.evaluation.results import Results
from frcnn.structures.boxes import Flags, Floats, Ints

# A detection is a false positive or a true positive, unless the protocol leaves it out of the count.
FALSE_POSITIVE, DROPPED, TRUE_POSITIVE = range(3)
States = NDArray[np.int8]


@dataclass(frozen=True)
class Outcomes:
    """For D detections, sorted by class and then ranked, and G objects; by A area ranges and T thresholds."""

    dataset: Dataset
    found: Results
    truth: Objects
    ranges: list[AreaRange]
    thresholds: list[float]
    states: States  # [A, T, D]
    counted: Flags  # [A, G]
    class_starts: Ints  # [classes + 1]
    places: Ints  # [D], within the detection's image and class
    matches: Ints  # [D], the object taken in the first range at the first threshold

    @property
    def hits(self) -> Flags:
        """[D], the true positives in the first range at the first threshold."""
        return np.equal(self.states[0, 0], TRUE_POSITIVE)

    @property
    def judged(self) -> Flags:
        """[D], those that are either true or false positives there."""
        return np.not_equal(self.states[0, 0], DROPPED)


def match_for_metrics(inputs: EvaluationInput, protocol: Protocol) -> dict[str, Outcomes]:
    """The outcomes that each metric is read from. Metrics share a matching wherever they can."""
    shared: dict[object, dict[str, Metric]] = {}
    for name, metric in protocol.metrics.items():
        # The first lines need not be the best, so each such limit changes who matches what.
        key = metric.prepare, metric.limit if protocol.limit_takes == "first of image" else None
        shared.setdefault(key, {})[name] = metric
    outcomes: dict[str, Outcomes] = {}
    for metrics in shared.values():
        outcomes |= dict.fromkeys(metrics, match_detections(inputs, protocol, list(metrics.values())))
    return {name: outcomes[name] for name in protocol.metrics}


def match_detections(inputs: EvaluationInput, protocol: Protocol, metrics: Sequence[Metric]) -> Outcomes:
    ranges = list(dict.fromkeys(metric.areas for metric in metrics))
    thresholds = list(dict.fromkeys(iou for metric in metrics for iou in protocol.thresholds_of(metric)))
    inputs = metrics[0].prepare(inputs) if metrics[0].prepare else inputs
    found, places = _ranked(inputs, protocol, max(metric.limit for metric in metrics))
    truth = inputs.truth
    images = len(inputs.dataset)

    def outside(areas: Floats) -> Flags:
        return np.array([(areas < low) | (areas > high) for low, high in ranges])

    uncounted = outside(truth["area"]) | truth["difficult"]  # [A, G]
    ignored = uncounted | truth["crowd"]
    iou_thresholds = thresholds_by_object(truth, thresholds, protocol.pixel_tolerance)
    if protocol.needs_excess:
        iou_thresholds = np.nextafter(iou_thresholds, np.inf)
    groups = found["label"] * images + found["image"]
    truth_groups = truth["label"] * images + truth["image"]
    min_overlap = iou_thresholds.min(axis=1)
    pairs = overlapping_pairs(found, groups, truth, truth_groups, min_overlap, protocol.overlap)
    pairs = pairs.by_preference(last_of_equals=protocol.last_of_equals)
    if not protocol.second_choice:
        pairs = _first_choices(pairs, truth["crowd"])
    absorbs = truth["crowd"] | (truth["difficult"] & protocol.difficult_absorbs)
    contenders, winners = match(pairs, groups, iou_thresholds, np.ascontiguousarray(ignored.T), absorbs)

    states = outside(detected_areas(found)).astype(np.int8)[:, None].repeat(len(thresholds), axis=1)
    for size, step in np.ndindex(states.shape[:2]):
        matched = np.flatnonzero(winners[size, step] != NO_MATCH)
        objects = winners[size, step, matched]
        detections = contenders[matched]
        states[size, step, detections] = np.where(ignored[size, objects], DROPPED, TRUE_POSITIVE)
        if protocol.crowds == "found once":
            taken, first = np.unique(objects, return_index=True)
            finders = detections[first[truth["crowd"][taken] & ~uncounted[size, taken]]]
            states[size, step, finders[found["score"][finders] > 0]] = TRUE_POSITIVE
    matches = np.full(len(found), NO_MATCH)
    matches[contenders] = winners[0, 0]
    counted = ~ignored if protocol.crowds == "ignored" else ~uncounted
    starts = np.searchsorted(found["label"], np.arange(len(inputs.dataset.classes) + 1))
    return Outcomes(
        inputs.dataset, found, truth, ranges, thresholds, states, counted, starts, places, matches
    )


def _ranked(inputs: EvaluationInput, protocol: Protocol, limit: float) -> tuple[Results, Ints]:
    """The detections that count, by class and then best first, and their places within image and class."""
    found = inputs.found
    scored = found["label"] >= 0
    if protocol.limit_takes == "first of image":
        scored &= places_in_images(found, np.arange(len(found))) < limit
    order = np.flatnonzero(scored)
    if protocol.ties != "line order":
        order = order[stable_order(_image_ranks(inputs.dataset, protocol)[found["image"][order]])]
    order = order[np.argsort(-found["score"][order], kind="stable")]
    found = found.take(order[stable_order(found["label"][order])])
    by_group = stable_order(found["image"])
    places = np.empty_like(by_group)
    groups = found["image"] * len(inputs.dataset.classes) + found["label"]
    places[by_group] = places_in_runs(groups[by_group])
    within = places < limit
    return (found, places) if within.all() else (found[within], places[within])


def _image_ranks(dataset: Dataset, protocol: Protocol) -> Ints:
    if protocol.ties == "image order":
        return np.arange(len(dataset))
    keys = [(isinstance(sample.id, str), sample.id) for sample in dataset.samples]
    return np.argsort(sorted(range(len(keys)), key=keys.__getitem__))


def thresholds_by_object(truth: Objects, thresholds: list[float], pixel_tolerance: float) -> Floats:
    """Each object's [G, T] thresholds."""
    iou_thresholds = np.tile(thresholds, (len(truth), 1))
    if not pixel_tolerance:
        return iou_thresholds
    loose = box_areas(truth) / np.maximum(truth["sides"] + pixel_tolerance, pixel_tolerance).prod(axis=1)
    return np.minimum(iou_thresholds, np.where(loose > 0, loose, 1)[:, None])


def _first_choices(pairs: Pairs, crowd: Flags) -> Pairs:
    """Leave each detection only its closest object, and its closest crowd to fall back on."""
    kinds = 2 * pairs.detection + crowd[pairs.truth]
    order = np.argsort(kinds, kind="stable")
    return pairs[order[np.flatnonzero(np.diff(kinds[order], append=-1))]]
