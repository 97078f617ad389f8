"""Scoring detections, and comparing detectors."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from frcnn.api.datasets import as_class_names, as_dataset
from frcnn.api.distributed import joined_process_group
from frcnn.api.entries import Source, by_name, gather_entries
from frcnn.data.class_maps import read_class_map
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.detections import Detections
from frcnn.data.keypoints import are_any_labelled
from frcnn.data.rotated import has_turned_boxes
from frcnn.evaluation.analysis.comparison import Comparison, compare_detectors, disagreements
from frcnn.evaluation.analysis.diagnosis import diagnose
from frcnn.evaluation.arrays import Arrays, from_arrays
from frcnn.evaluation.fairness import caution_if_few, is_incomplete, warn_of_gaps, warn_of_lacking_classes
from frcnn.evaluation.inputs import EvaluationInput, evaluation_input
from frcnn.evaluation.keypoints import with_sigmas
from frcnn.evaluation.masks import is_outlined
from frcnn.evaluation.protocols import IOU_TYPES, Protocol, protocol_named
from frcnn.evaluation.results import DetectorResults
from frcnn.evaluation.scores import Scores, score, warn_of_cap, with_room_for_truth
from frcnn.inference.detector import Detector
from frcnn.report.inputs import ReportInput
from frcnn.utils.arguments import explains_arguments
from frcnn.utils.console import note, recorded_warnings
from frcnn.utils.errors import DatasetError, SettingError
from frcnn.utils.files import PathLike
from frcnn.utils.outputs import guard_outputs


@explains_arguments
def evaluate(
    data: Dataset | PathLike,
    detector: Detector | PathLike | Iterable[Detections],
    *,
    split: str | None = None,
    protocol: str | None = None,
    iou: float | None = None,
    threshold: float | None = None,
    max_detections: int | None = None,
    class_map: Mapping[str, str] | PathLike | None = None,
    report: PathLike | None = None,
    diagnose: bool = False,
    iou_type: str | None = None,
    sigmas: float | Sequence[float] | None = None,
) -> Scores:
    """Score a detector, a file or folder of results, or each image's detections, by a benchmark's rules.

    Without `split` this takes the test split, else the validation split, else every image. Without a
    `protocol` the rules are COCO's, with the cap on detections raised if an image holds more objects. `iou`
    and `max_detections` replace the protocol's own, and `threshold` drops the detections that score less.
    `class_map` renames the detector's classes. `diagnose` adds the analysis of errors to the scores, and
    `report` also writes it as a page. `iou_type` is `bbox`, `segm`, `rotated` or `keypoints`, for what is
    scored. `sigmas` are the keypoints' tolerances: one for each, or one for all.
    """
    request = _Request(
        protocol, iou, threshold, max_detections, report, diagnose, split, class_map, iou_type, sigmas
    )
    return _evaluate(_report_input(data, by_name([detector]), request), request)


@explains_arguments
def evaluate_arrays(
    truth: Iterable[Arrays],
    detections: Iterable[Arrays],
    *,
    classes: Sequence[str] | None = None,
    protocol: str | None = None,
    iou: float | None = None,
    threshold: float | None = None,
    max_detections: int | None = None,
    report: PathLike | None = None,
    diagnose: bool = False,
    iou_type: str | None = None,
) -> Scores:
    """Like `evaluate`, for each image's `Detections`, or mapping of arrays or tensors.

    Both have `boxes` (x1, y1, x2, y2) and `labels`, which are names or indices into `classes`. Detections
    have `scores`, and the truth may have `crowd`, `difficult` and `area`. For `iou_type="segm"`, both have
    [N, H, W] `masks`, and for `rotated`, [N, 4, 2] `corners`.
    """
    request = _Request(protocol, iou, threshold, max_detections, report, diagnose, iou_type=iou_type)
    if request.rules.iou_type == "keypoints":
        raise SettingError("keypoints are scored against a dataset; give it and the Detections to evaluate")
    if report is not None:
        guard_outputs([Path(report)])
    dataset, results = from_arrays(
        truth, detections, None if classes is None else as_class_names(classes), request.rules.extras
    )
    entry = DetectorResults("the detector", results)
    return _evaluate(ReportInput(dataset, [entry], request.rules, request.options, has_files=False), request)


@explains_arguments
def compare(
    data: Dataset | PathLike,
    detectors: Sequence[Source] | Mapping[str, Source],
    *,
    split: str | None = None,
    protocol: str | None = None,
    iou: float | None = None,
    threshold: float | None = None,
    max_detections: int | None = None,
    class_map: Mapping[str, str] | PathLike | None = None,
    report: PathLike | None = None,
    diagnose: bool = False,
    iou_type: str | None = None,
    sigmas: float | Sequence[float] | None = None,
) -> Comparison:
    """Score several detectors on the same images, and tell how each differs from the first.

    Each is anything that `evaluate` takes, and a mapping gives them names. The options apply to all alike.
    """
    request = _Request(
        protocol, iou, threshold, max_detections, report, diagnose, split, class_map, iou_type, sigmas
    )
    report_input = _report_input(data, _competitors(detectors), request)
    report_input, inputs_by_name, scores = _scored(report_input, request)
    rules = report_input.protocol
    incomplete = [entry.name for entry in report_input.entries if is_incomplete(entry, report_input.dataset)]
    comparison = compare_detectors(inputs_by_name, scores, rules, incomplete)
    if report is not None and joined_process_group().is_rank_zero:
        from frcnn.report.page import write_comparison

        write_comparison(Path(report), report_input, comparison, disagreements(inputs_by_name, scores, rules))
    return comparison


def chosen_split(dataset: Dataset, split: str | None) -> Dataset:
    name = _split_name(dataset, split)
    return dataset if name is None else dataset.split(name)


def _split_name(dataset: Dataset, split: str | None) -> str | None:
    if split is not None:
        return split
    for name in ("test", "val"):
        # A benchmark's test images come without labels.
        if name in dataset.splits and any(len(sample.objects) for sample in dataset.split(name).samples):
            if len(dataset.splits) > 1:
                note(f"Scoring the {name} split.")
            return name
    return None


@dataclass(frozen=True)
class _Request:
    """The options that every way of scoring shares. All are checked at once, before the slow work."""

    protocol: str | None
    iou: float | None
    threshold: float | None
    max_detections: int | None
    report: PathLike | None
    diagnose: bool
    split: str | None = None
    class_map: Mapping[str, str] | PathLike | None = None
    iou_type: str | None = None
    sigmas: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        if self.threshold is not None and not math.isfinite(self.threshold):
            raise SettingError(f"the threshold must be a finite number, not {self.threshold}")
        if self.report is not None and Path(self.report).suffix.lower() not in (".html", ".htm"):
            raise SettingError(
                f"the report is a web page, so its name must end in .html, unlike {self.report}"
            )
        if self.rules.iou_type != "keypoints" and self.sigmas is not None:
            raise SettingError("sigmas are for scoring keypoints; add --iou-type keypoints")

    @cached_property
    def rules(self) -> Protocol:
        rules = protocol_named(self.protocol or "coco").for_iou_type(self.iou_type)
        rules = rules if self.iou is None else rules.at_iou(self.iou)
        return rules if self.max_detections is None else rules.with_limit(self.max_detections)

    @property
    def options(self) -> dict[str, object]:
        """Those that change the figures, by their flags."""
        options = {
            "--protocol": self.rules.name,
            "--iou-type": self.rules.iou_type
            if self.rules.iou_type != protocol_named(self.rules.name).iou_type
            else None,
            "--sigmas": None if self.sigmas is None else ",".join(map(str, np.atleast_1d(self.sigmas))),
            "--iou": self.iou,
            "--threshold": self.threshold,
            "--max-detections": self.max_detections,
            "--class-map": self.class_map or None,
        }
        return {flag: value for flag, value in options.items() if value is not None}


def _competitors(detectors: Sequence[Source] | Mapping[str, Source]) -> dict[str, Source]:
    if isinstance(detectors, Mapping):
        named = {str(name): source for name, source in detectors.items()}
    elif isinstance(detectors, Iterable) and not isinstance(detectors, str):
        named = by_name(detectors)
    else:
        named = {}
    if len(named) < 2 or any(isinstance(source, Detections) for source in named.values()):
        raise SettingError("compare takes a list of two or more detectors; for one alone, use evaluate")
    return named


def _report_input(data: Dataset | PathLike, sources: Mapping[str, Source], request: _Request) -> ReportInput:
    everything = as_dataset(data)
    if request.report is not None:
        given = (*sources.values(), request.class_map)
        named = [Path(path) for path in given if isinstance(path, str | os.PathLike)]
        guard_outputs([Path(request.report)], chain(named, everything.files()))
    split = _split_name(everything, request.split)
    offered = everything if split is None else everything.split(split)
    if request.rules.iou_type == "keypoints":
        offered = with_sigmas(offered, request.sigmas)
    elif request.iou_type is None and request.protocol is None:
        _name_other_iou_types(offered)
    warnings: list[str] = []
    with recorded_warnings(warnings):
        class_map = read_class_map(request.class_map)
        dataset, entries = gather_entries(
            offered, sources, class_map, request.threshold, may_choose=split is None, protocol=request.rules
        )
        caution_if_few(len(dataset), "scored")
    left_out = _left_out(offered, dataset, request.rules)
    return ReportInput(dataset, entries, request.rules, request.options, split, left_out, warnings)


def _name_other_iou_types(dataset: Dataset) -> None:
    for iou_type, are_labelled in (("rotated", has_turned_boxes), ("keypoints", are_any_labelled)):
        if are_labelled(dataset):
            plural = IOU_TYPES[iou_type].plural
            note(f"The upright boxes are scored. For the {plural}, give --iou-type {iou_type}.")


def _left_out(offered: Dataset, scored: Dataset, protocol: Protocol) -> Counter[str]:
    def reason(sample: Sample) -> str:
        if not sample.labelled:
            return "that nobody has labelled"
        if protocol.scores_masks and not is_outlined(sample):
            return "with boxes but no outlines"
        return "that a model did not hold out, or that cannot be read"

    kept = {(sample.id, sample.path) for sample in scored.samples}
    return Counter(reason(sample) for sample in offered.samples if (sample.id, sample.path) not in kept)


def _evaluate(report_input: ReportInput, request: _Request) -> Scores:
    report_input, _, scores_by_name = _scored(report_input, request)
    [scores] = scores_by_name.values()
    if request.report is not None and joined_process_group().is_rank_zero:
        from frcnn.report.page import write_report  # scoring alone should not wait for Jinja

        write_report(Path(request.report), report_input, scores)
    return scores


def _scored(
    report_input: ReportInput, request: _Request
) -> tuple[ReportInput, dict[str, EvaluationInput], dict[str, Scores]]:
    """The report's input with the cap on detections that its truth needs, and each detector's figures."""
    dataset = report_input.dataset
    threshold = request.threshold
    if not len(dataset):
        raise DatasetError(f"there are no images to score in {dataset.path}")
    inputs = {}
    for entry in report_input.entries:
        kept = entry.results if threshold is None else entry.results[entry.results["score"] >= threshold]
        inputs[entry.name] = evaluation_input(dataset, kept)
    any_inputs = next(iter(inputs.values()))  # all have the same truth
    rules = request.rules
    if request.protocol is None and request.max_detections is None:
        rules = with_room_for_truth(rules, any_inputs)
    if rules.limit != request.rules.limit:
        note(
            f"An image holds more than {request.rules.limit} objects of one class, so up to "
            f"{rules.limit} detections count. --protocol {rules.name} keeps that benchmark's own cap."
        )
        options = {**report_input.options, "--max-detections": rules.limit}
        report_input = replace(report_input, protocol=rules, options=options)
    with recorded_warnings(report_input.warnings):
        warn_of_cap(any_inputs, rules)
        if report_input.has_files:
            warn_of_gaps(report_input.entries, inputs, rules)
    scores = {}
    wants_diagnosis = request.diagnose or request.report is not None
    for entry in report_input.entries:
        figures = score(inputs[entry.name], rules)
        warn_of_lacking_classes(entry, figures.objects)
        diagnosis = diagnose(inputs[entry.name], rules, threshold) if wants_diagnosis else None
        scores[entry.name] = replace(figures, threshold=threshold, diagnosis=diagnosis)
    return report_input, inputs, scores
