"""Truth and detections as two arrays, with what the dataset itself marks already applied."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from frcnn.data.dataset import Dataset, Sample
from frcnn.data.objects import Objects
from frcnn.evaluation.keypoints import true_keypoints
from frcnn.evaluation.masks import has_field, true_masks
from frcnn.evaluation.matching import places_in_runs
from frcnn.evaluation.results import Results
from frcnn.evaluation.rotated import true_corners
from frcnn.structures.boxes import Flags, Floats, Ints

_TRUTHS = {"mask": true_masks, "corners": true_corners, "points": true_keypoints}


@dataclass(frozen=True)
class EvaluationInput:
    dataset: Dataset
    truth: Objects
    found: Results

    def with_detections(self, found: Flags) -> Self:
        return self if found.all() else replace(self, found=self.found[found])


def evaluation_input(dataset: Dataset, results: Results) -> EvaluationInput:
    """Results that have masks, corners or keypoints are held against the true ones."""
    objects_of = next((_TRUTHS[name] for name in _TRUTHS if has_field(results, name)), Dataset.all_objects)
    truth = _with_ancestors(objects_of(dataset), dataset)
    truth = truth[_verified(truth, dataset) & ~_in_ignored_regions(truth, dataset)]
    is_scored = _verified(results, dataset) & ~_in_ignored_regions(results, dataset)
    return EvaluationInput(dataset, truth, results).with_detections(is_scored)


def _with_ancestors(truth: Objects, dataset: Dataset) -> Objects:
    """Copy each object to every broader class."""
    if not dataset.ancestors:
        return truth
    lineages = [
        [dataset.label_of[kin] for kin in (name, *dataset.ancestors.get(name, ()))]
        for name in dataset.classes
    ]
    lengths = np.array([len(lineage) for lineage in lineages])
    originals = np.repeat(np.arange(len(truth)), lengths[truth["label"]])
    copies = truth[originals]
    starts = (lengths.cumsum() - lengths)[copies["label"]]
    copies["label"] = np.concatenate(lineages)[starts + places_in_runs(originals)]
    return copies


def _verified(boxes: NDArray[np.void], dataset: Dataset) -> Flags:
    """Whether each box's class was looked for in its image."""
    exhaustive = np.array([sample.verified is None for sample in dataset.samples], bool)
    stride = len(dataset.classes) + 1
    known = [
        image * stride + dataset.label_of[name]
        for image, sample in enumerate(dataset.samples)
        for name in sample.verified or ()
    ]
    return exhaustive[boxes["image"]] | np.isin(boxes["image"] * stride + boxes["label"], known)


def _in_ignored_regions(boxes: NDArray[np.void], dataset: Dataset) -> Flags:
    inside = np.zeros(len(boxes), bool)
    marked = [image for image, sample in enumerate(dataset.samples) if len(sample.regions)]
    order = np.argsort(boxes["image"]) if marked else np.zeros(0, int)
    starts = np.searchsorted(boxes["image"][order], np.arange(len(dataset) + 1))
    for image in marked:
        rows = order[starts[image] : starts[image + 1]]
        inside[rows] = _covered_fraction(boxes[rows], dataset.samples[image]) >= 0.5
    return inside


def _covered_fraction(boxes: NDArray[np.void], sample: Sample) -> Floats:
    """How much of each box the ignored regions cover, by VisDrone's count of whole pixels."""
    size = np.array(sample.size or (np.inf, np.inf))
    regions = sample.regions[sample.regions["crowd"]]
    corners = np.maximum(regions["box"][:, :2], 1)
    lows = corners - 1
    highs = np.minimum(corners + np.maximum(regions["sides"], 1), size)
    starts = np.minimum(_whole(boxes["box"][:, :2]), size)
    sides = _whole(boxes["sides"])

    def along(axis: int) -> tuple[Flags, Floats]:
        """Cut an axis at the regions' edges: which regions span each piece, and each box's part of it."""
        edges = np.unique([lows[:, axis], highs[:, axis]])
        spans = (lows[:, axis, None] <= edges[:-1]) & (edges[1:] <= highs[:, axis, None])
        start = starts[:, axis, None]
        return spans, np.diff(np.clip(edges, start, start + sides[:, axis, None]))

    spans_x, widths = along(0)
    spans_y, heights = along(1)
    return ((widths @ (spans_x.T @ spans_y)) * heights).sum(axis=1) / sides.prod(axis=1)


def _whole(values: Floats) -> Floats:
    return np.maximum(np.floor(values + 0.5), 1)


def places_in_images(found: Results, order: Ints) -> Ints:
    """Each detection's place in its image, when all are taken in this order."""
    order = order[np.argsort(found["image"][order], kind="stable")]
    places = np.empty_like(order)
    places[order] = places_in_runs(found["image"][order])
    return places
