"""Choosing the images on which a score is fair, and saying when it means little."""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from frcnn.data.dataset import Dataset
from frcnn.data.groups import have_fingerprints
from frcnn.evaluation.inputs import EvaluationInput
from frcnn.evaluation.metric_values import MetricReader
from frcnn.evaluation.outcomes import match_detections
from frcnn.evaluation.protocols import Protocol
from frcnn.evaluation.results import DetectorResults
from frcnn.structures.boxes import Flags, Ints
from frcnn.structures.provenance import Provenance, file_digests, split_digests
from frcnn.utils.console import log, note
from frcnn.utils.errors import DatasetError

FEW_IMAGES = 20
_USUAL_GAP = 0.1  # of the images with objects, in which any detector may find nothing
_FEW_DETECTIONS = 2


def labelled_images(dataset: Dataset) -> Dataset:
    """Whatever a detector finds in an image that nobody has labelled would count as false."""
    if not (unlabelled := dataset.awaiting_labels()):
        return dataset
    if len(unlabelled) == len(dataset):
        raise DatasetError(
            f"none of the {len(dataset)} images being scored in {dataset.path} has been labelled"
        )
    log.warning(
        "%d of the %d images, such as %s, have not been labelled, and were not scored",
        len(unlabelled),
        len(dataset),
        unlabelled[0].path,
    )
    return dataset.only_labelled()


def unseen_images(
    dataset: Dataset, provenance: Provenance, who: str = "model", *, may_choose: bool
) -> Dataset:
    """The images to score a model on. Where nothing says which, those that it has not learned from."""
    if not provenance.trained_on:
        return dataset
    digests = file_digests(sample.path for sample in dataset.samples)
    seen = split_digests(provenance.trained_on + provenance.leaked)
    is_seen = np.array([digest in seen for digest in digests], bool)
    is_seen[~is_seen] = have_fingerprints(list(compress(dataset.samples, ~is_seen)), provenance.fingerprints)
    if not (count := is_seen.sum()):
        return dataset
    is_exact = split_digests(provenance.leaked).isdisjoint(digests)
    fact = f"{who} was trained on {'' if is_exact else 'near duplicates or neighbouring frames of '}{count}"
    if not may_choose or count == len(dataset):
        log.warning("the %s of the %d scored images, so its scores will flatter", fact, len(dataset))
        return dataset
    log.warning("the %s of the %d images, which were not scored", fact, len(dataset))
    return dataset.with_samples(compress(dataset.samples, ~is_seen))


def warn_of_lacking_classes(entry: DetectorResults, objects: Mapping[str, int]) -> None:
    if entry.is_model and (lacking := entry.lacking(objects)):
        log.warning(
            "%s lacks %d of the %d classes that have objects, which all count as missed; "
            "if it calls them otherwise, rename its classes with --class-map",
            entry.name,
            len(lacking),
            sum(count > 0 for count in objects.values()),
        )


def caution_if_few(count: int, kind: str) -> None:
    if 0 < count < FEW_IMAGES:
        note(
            f"Caution: with only {count} {kind} image{'s' * (count > 1)}, the scores are only a rough guide."
        )


def warn_of_gaps(
    entries: Sequence[DetectorResults], inputs_by_name: Mapping[str, EvaluationInput], protocol: Protocol
) -> None:
    """Name each file that has nothing for many images, and give everyone's headline on the others.

    Most formats cannot say which images they cover.
    """
    for entry in entries:
        dataset = inputs_by_name[entry.name].dataset
        if not (gap := _gap(entry, dataset)).any():
            continue
        covered = _detections_by_image(entry, dataset) > 0
        figures = (
            f"{_headline(inputs, covered, protocol):.3f} for {name}"
            for name, inputs in inputs_by_name.items()
        )
        log.warning(
            "%s has no detection in %d of the %d images that hold objects, so those objects count as missed; "
            "check that it was run on every image. On the %d images that it covers, the %s is %s",
            entry.name,
            gap.sum(),
            _holds_objects(dataset).sum(),
            covered.sum(),
            "miss rate" if protocol.headline_metric.kind == "miss rate" else protocol.headline,
            " and ".join(figures),
        )


def is_incomplete(entry: DetectorResults, dataset: Dataset) -> bool:
    """Whether misses cannot explain a gap. A detector that often finds nothing also often finds little."""
    counts = _detections_by_image(entry, dataset)
    return bool(_gap(entry, dataset).sum() > ((counts > 0) & (counts <= _FEW_DETECTIONS)).sum())


def _gap(entry: DetectorResults, dataset: Dataset) -> Flags:
    """The images with objects for which stored results have nothing, if they are many but not all."""
    holds_objects = _holds_objects(dataset)
    gap = holds_objects & (_detections_by_image(entry, dataset) == 0)
    if entry.is_model or not _USUAL_GAP * holds_objects.sum() < gap.sum() < holds_objects.sum():
        return np.zeros_like(gap)
    return gap


def _holds_objects(dataset: Dataset) -> Flags:
    return np.bincount(dataset.ordinary_objects()["image"], minlength=len(dataset)) > 0


def _detections_by_image(entry: DetectorResults, dataset: Dataset) -> Ints:
    return np.bincount(entry.results["image"], minlength=len(dataset))


def _headline(inputs: EvaluationInput, images: Flags, protocol: Protocol) -> float:
    metric = protocol.headline_metric
    return MetricReader(match_detections(inputs, protocol, [metric]), metric, protocol).read(images).mean
