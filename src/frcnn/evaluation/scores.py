"""From truth and detections to a benchmark's figures."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from frcnn.evaluation.analysis.diagnosis import Diagnosis
from frcnn.evaluation.curves import Curve, class_curves
from frcnn.evaluation.inputs import EvaluationInput
from frcnn.evaluation.metric_values import MetricValues, read_metric
from frcnn.evaluation.outcomes import match_for_metrics
from frcnn.evaluation.protocols import IOU_TYPES, Protocol
from frcnn.structures.boxes import Floats
from frcnn.utils.console import log, shortened
from frcnn.utils.iteration import map_ahead

UNDEFINED = -1.0
"""The figure for a class or a size without objects, as COCO's tool reports it."""

Figures = Mapping[str, float]
_THREADS = 2  # NumPy lets them run at once, but each needs its own memory
_DETECTIONS_PER_OBJECT = 2  # which leaves room for false positives that outscore some objects


@dataclass(frozen=True)
class Subset:
    """A pedestrian benchmark's result on one of its subsets."""

    log_average_miss_rate: float
    miss_rate_at_fppi: tuple[float, ...]
    counted_boxes: int


@dataclass(frozen=True, repr=False)
class Scores:
    """A protocol's figures, as fractions. A figure is -1 where there are no objects to find."""

    protocol: str
    summary: Figures
    """By name, such as `AP50`: the mean over the classes that have objects. The first is the headline."""
    per_class: Mapping[str, Figures]
    """The same figures for each class."""
    images: int
    curves: Mapping[str, Curve]
    """Each class's curve for the headline, at its lowest IoU threshold."""
    threshold: float | None = None
    """The least score that was kept, if one was chosen."""
    subsets: Mapping[str, Subset] = field(default_factory=dict)
    """For Caltech and CityPersons."""
    per_superclass: Mapping[str, Figures] = field(default_factory=dict)
    """For iNaturalist: the mean over each superclass's species."""
    relabelled: Mapping[str, Figures] = field(default_factory=dict)
    """For iNaturalist: the summary with every label replaced by its `superclass`, or by `one_class`."""
    weights: Figures = field(default_factory=dict)
    """For VisDrone: each class's say in the summary."""
    codes: Mapping[str, str] = field(default_factory=dict)
    """For Open Images and ILSVRC: what the benchmark calls each class."""
    diagnosis: Diagnosis | None = None
    """The analysis of errors, if it or a report was asked for."""
    iou_type: str = "bbox"
    """What was scored, by its name for `--iou-type`."""

    @property
    def objects(self) -> dict[str, int]:
        """How many objects of each class there were to find."""
        return {name: curve.objects for name, curve in self.curves.items()}

    def __repr__(self) -> str:
        figures = [f"{name} {value:.3f}" for name, value in self.summary.items() if value != UNDEFINED]
        images = "1 image" if self.images == 1 else f"{self.images} images"
        of_what = "" if self.iou_type == "bbox" else f" of {IOU_TYPES[self.iou_type].plural}"
        return f"<Scores{of_what} by {self.protocol} on {images}: {shortened(figures, 3) or 'no objects'}>"

    def to_dict(self) -> dict[str, Any]:
        """What `frcnn evaluate --json` prints: the benchmark's own figures under its own names."""
        per_class = {self.codes.get(name, name): dict(figures) for name, figures in self.per_class.items()}
        for name, weight in self.weights.items():
            per_class[self.codes.get(name, name)]["weight"] = weight
        record = {"protocol": self.protocol, "images": self.images, "summary": dict(self.summary)}
        record["per_class"] = per_class
        if self.iou_type != "bbox":
            record["iou_type"] = self.iou_type
        if list(self.summary) == ["mAP"]:
            bare = {key: figures["mAP"] for key, figures in per_class.items() if figures["mAP"] >= 0}
            record["per_class"] = bare
            record["mAP"] = self.summary["mAP"]
            record["median_AP"] = statistics.median(bare.values() or [UNDEFINED])
        if self.subsets:
            record["subsets"] = {name: asdict(subset) for name, subset in self.subsets.items()}
        if self.per_superclass:
            record["per_superclass"] = self.per_superclass
        if self.threshold is not None:
            record["at_threshold"] = {
                name: curve.at(self.threshold)._asdict() for name, curve in self.curves.items()
            }
        return record | {f"relabelled_to_{level}": figures for level, figures in self.relabelled.items()}


def as_cells(values: Iterable[float]) -> list[str]:
    """Figures as a table shows them."""
    return ["-" if value == UNDEFINED else f"{value:.3f}" for value in values]


def score(inputs: EvaluationInput, protocol: Protocol) -> Scores:
    dataset = inputs.dataset
    outcomes = match_for_metrics(inputs, protocol)
    read = map_ahead(
        lambda name: read_metric(outcomes[name], protocol.metrics[name], protocol), protocol.metrics, _THREADS
    )
    by_metric = dict(zip(protocol.metrics, read, strict=True))
    table = np.stack([values.per_class for values in by_metric.values()], axis=1)  # [classes, metrics]
    weights = by_metric[protocol.headline].weights.astype(int).tolist()
    scores = Scores(
        protocol.name,
        _figures(protocol, np.array([values.mean for values in by_metric.values()])),
        {name: _figures(protocol, row) for name, row in zip(dataset.classes, table, strict=True)},
        len(dataset),
        class_curves(outcomes[protocol.headline]),
        subsets={
            name: _subset(values)
            for name, values in by_metric.items()
            if protocol.metrics[name].kind == "miss rate"
        },
        weights=dict(zip(dataset.classes, weights, strict=True)) if protocol.weighs_by_images else {},
        codes=dataset.codes,
        iou_type=protocol.iou_type,
    )
    return _with_superclasses(scores, table, inputs, protocol) if protocol.reports_superclasses else scores


def _max_objects(inputs: EvaluationInput, protocol: Protocol) -> int:
    """The largest number of objects that one of the protocol's caps on detections applies to."""
    truth = inputs.truth[~inputs.truth["crowd"]]
    by_class = protocol.limit_takes == "best of class"
    groups = truth["image"] + by_class * len(inputs.dataset) * truth["label"]
    _, counts = np.unique(groups, return_counts=True)
    return int(counts.max(initial=0))


def with_room_for_truth(protocol: Protocol, inputs: EvaluationInput) -> Protocol:
    """The protocol itself, or with a higher cap on detections if an image holds more objects than its own.

    The recall at the old cap stays among the figures, under its name.
    """
    if (most := _max_objects(inputs, protocol)) <= protocol.limit:
        return protocol
    raised = protocol.with_limit(_DETECTIONS_PER_OBJECT * most)
    return replace(raised, metrics={**protocol.metrics, **raised.metrics})


def warn_of_cap(inputs: EvaluationInput, protocol: Protocol) -> None:
    """Say so if even a perfect detector would lose objects to the protocol's cap on detections."""
    if (most := _max_objects(inputs, protocol)) > protocol.limit:
        log.warning(
            "an image holds %d objects%s, but only %d detections count; --max-detections raises that",
            most,
            " of one class" if protocol.limit_takes == "best of class" else "",
            protocol.limit,
        )


def _figures(protocol: Protocol, values: Floats) -> Figures:
    return dict(zip(protocol.metrics, np.where(np.isnan(values), UNDEFINED, values).tolist(), strict=True))


def _mean_of_defined(table: Floats) -> Floats:
    with np.errstate(invalid="ignore"):
        return np.nansum(table, axis=0) / (~np.isnan(table)).sum(axis=0)


def _subset(values: MetricValues) -> Subset:
    if not values.objects.any():
        return Subset(UNDEFINED, (UNDEFINED,) * values.miss_rates.shape[1], 0)
    rates = values.miss_rates[values.objects > 0].mean(axis=0)
    return Subset(values.mean, tuple(rates.tolist()), int(values.objects.sum()))


def _with_superclasses(scores: Scores, table: Floats, inputs: EvaluationInput, protocol: Protocol) -> Scores:
    superclasses = [inputs.dataset.superclasses.get(name, name) for name in inputs.dataset.classes]
    levels = {"superclass": superclasses, "one_class": ["object"] * len(superclasses)}
    plain = replace(protocol, reports_superclasses=False)
    return replace(
        scores,
        per_superclass={
            name: _figures(protocol, _mean_of_defined(table[np.array(superclasses) == name]))
            for name in sorted(set(superclasses))
        },
        relabelled={
            level: score(_relabelled(inputs, names), plain).summary for level, names in levels.items()
        },
    )


def _relabelled(inputs: EvaluationInput, names: Sequence[str]) -> EvaluationInput:
    """The inputs with each class replaced by the one that `names` gives it."""
    classes, new_label = np.unique(names, return_inverse=True)
    truth = inputs.truth.copy()
    found = inputs.found[inputs.found["label"] >= 0]
    truth["label"] = new_label[truth["label"]]
    found["label"] = new_label[found["label"]]
    return EvaluationInput(replace(inputs.dataset, classes=tuple(classes.tolist())), truth, found)
