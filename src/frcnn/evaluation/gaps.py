"""Noticing a result file that covers only some of the images, which most formats cannot say themselves."""

from collections.abc import Mapping, Sequence

import numpy as np

from frcnn.data.dataset import Dataset, is_ordinary
from frcnn.evaluation.entries import Entry
from frcnn.evaluation.inputs import EvaluationInput
from frcnn.evaluation.metric_values import MetricReader
from frcnn.evaluation.outcomes import judge
from frcnn.evaluation.rules import Protocol
from frcnn.structures.boxes import Flags, Ints
from frcnn.utils.console import log

_USUAL_GAP = 0.1  # of the images with objects, in which any detector may find nothing
_FEW_DETECTIONS = 2


def warn_of_gaps(entries: Sequence[Entry], cases: Mapping[str, EvaluationInput], protocol: Protocol) -> None:
    """Name each file that has nothing for many images, and give everyone's headline on the others."""
    for entry in entries:
        dataset = cases[entry.name].dataset
        if not (gap := _gap(entry, dataset)).any():
            continue
        covered = _detections_by_image(entry, dataset) > 0
        figures = (f"{_headline(case, covered, protocol):.3f} for {name}" for name, case in cases.items())
        log.warning(
            "%s has no detection in %d of the %d images that hold objects, so those objects count as missed; "
            "check that it was run on every image. On the %d images that it covers, the %s is %s",
            entry.name,
            gap.sum(),
            _holds_objects(dataset).sum(),
            covered.sum(),
            "miss rate" if protocol.metrics[protocol.headline].kind == "miss rate" else protocol.headline,
            " and ".join(figures),
        )


def is_incomplete(entry: Entry, dataset: Dataset) -> bool:
    """Whether misses cannot explain a gap. A detector that often finds nothing also often finds little."""
    counts = _detections_by_image(entry, dataset)
    return bool(_gap(entry, dataset).sum() > ((counts > 0) & (counts <= _FEW_DETECTIONS)).sum())


def _gap(entry: Entry, dataset: Dataset) -> Flags:
    """The images with objects for which stored results have nothing, if they are many but not all."""
    holds_objects = _holds_objects(dataset)
    gap = holds_objects & (_detections_by_image(entry, dataset) == 0)
    if entry.is_model or not _USUAL_GAP * holds_objects.sum() < gap.sum() < holds_objects.sum():
        return np.zeros_like(gap)
    return gap


def _holds_objects(dataset: Dataset) -> Flags:
    objects = dataset.all_objects()
    return np.bincount(objects["image"][is_ordinary(objects)], minlength=len(dataset)) > 0


def _detections_by_image(entry: Entry, dataset: Dataset) -> Ints:
    return np.bincount(entry.results["image"], minlength=len(dataset))


def _headline(case: EvaluationInput, images: Flags, protocol: Protocol) -> float:
    metric = protocol.metrics[protocol.headline]
    return MetricReader(judge(case, protocol, [metric]), metric, protocol).read(images).mean
