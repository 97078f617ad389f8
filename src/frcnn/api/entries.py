"""Getting the results of models, files and stored detections, all for the same images."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain, count
from pathlib import Path

import numpy as np

from frcnn.api.distributed import joined_process_group
from frcnn.data.cleaning import check_images
from frcnn.data.dataset import Dataset
from frcnn.data.detections import Detections
from frcnn.data.problems import summarise
from frcnn.evaluation.fairness import labelled_images, unseen_images
from frcnn.evaluation.masks import outlined_images, with_true_masks
from frcnn.evaluation.protocols import Protocol
from frcnn.evaluation.results import DetectorResults, NameResolver, collect
from frcnn.evaluation.rotated import with_true_corners
from frcnn.evaluation.submissions import read_results
from frcnn.inference.backend import UNLIMITED
from frcnn.inference.detector import Detector, origin_of, provenance_of, without_masks
from frcnn.structures.boxes import Ints
from frcnn.structures.calibration import SCORING_THRESHOLD
from frcnn.utils.console import track
from frcnn.utils.errors import DatasetError, SettingError
from frcnn.utils.files import PathLike

Source = Detector | PathLike | Iterable[Detections]
"""A model, a file or folder of results, or each image's detections."""


def by_name(sources: Iterable[Source]) -> dict[str, Source]:
    """Each source under the name that the user knows it by. One that is given again gets a number."""
    named: dict[str, Source] = {}
    for source in sources:
        name = _name_of(source)
        choices = chain([name], (f"{name} ({number})" for number in count(2)))
        named[next(choice for choice in choices if choice not in named)] = source
    return named


def _name_of(source: Source) -> str:
    if isinstance(source, Detector):
        return origin_of(source).name
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "detections in memory"


def gather_entries(
    dataset: Dataset,
    sources: Mapping[str, Source],
    class_map: Mapping[str, str],
    threshold: float | None,
    *,
    may_choose: bool,
    protocol: Protocol,
) -> tuple[Dataset, list[DetectorResults]]:
    """The images that every source can fairly be scored on, and each source's results for them."""
    models = {name: source for name, source in sources.items() if isinstance(source, Detector)}
    dataset, problems = dataset.in_image_pixels()  # which is where every detector's boxes are
    summarise(problems)
    if protocol.scores_masks:
        dataset = with_true_masks(dataset)
    if protocol.iou_type == "rotated":
        dataset = with_true_corners(dataset)
    scored = labelled_images(dataset)
    if protocol.scores_masks:
        scored = outlined_images(scored)
    for name, model in models.items():
        who = f"model {name}" if len(sources) > 1 else "model"
        scored = unseen_images(scored, provenance_of(model), who, may_choose=may_choose)
    if models:
        scored = _readable(scored)
    # Whatever can be refused comes before the first model runs.
    resolvers = {
        name: _model_resolver(name, model, scored, class_map, protocol) for name, model in models.items()
    }
    entries = {}
    kept = None if len(scored) == len(dataset) else _places(scored, dataset)
    for name, source in sources.items():
        if not isinstance(source, Detector):
            resolver = NameResolver(
                dataset,
                class_map,
                drops_unknown_images=protocol.drops_unknown_images,
                scored=kept,
                extras=protocol.extras,
            )
            if isinstance(source, str | os.PathLike):
                results = read_results(Path(source), resolver)
            else:
                results = collect(resolver, source)
            entry = DetectorResults(name, results, resolver.unknown_classes)
            entries[name] = entry if kept is None else entry.narrowed(kept)
    entries |= {name: _model_entry(name, model, resolvers[name], threshold) for name, model in models.items()}
    return scored, [entries[name] for name in sources]


def _readable(dataset: Dataset) -> Dataset:
    readable, problems = check_images(dataset)
    summarise(problems)
    if not len(readable):
        raise DatasetError(f"none of the {len(dataset)} images of {dataset.path} can be read")
    return readable


def _places(part: Dataset, whole: Dataset) -> Ints:
    kept = {(sample.id, sample.path) for sample in part.samples}
    return np.flatnonzero([(sample.id, sample.path) in kept for sample in whole.samples])


def _model_resolver(
    name: str, model: Detector, dataset: Dataset, class_map: Mapping[str, str], protocol: Protocol
) -> NameResolver:
    if protocol.scores_masks and not model.gives_masks:
        raise SettingError(f"{name} gives no masks; if it has a mask head, load it with masks=True")
    if protocol.iou_type == "keypoints" and not model.skeleton:
        raise SettingError(f"{name} gives no keypoints; train a model on labels that have them")
    resolver = NameResolver(dataset, class_map, extras=protocol.extras)
    if (resolver.labels(model.classes) < 0).all():
        raise DatasetError(
            f"{name}: the model's classes ({', '.join(model.classes)}) and those of {dataset.path} "
            f"({', '.join(dataset.classes)}) have no name in common; rename them with --class-map"
        )
    return resolver


def _model_entry(
    name: str, model: Detector, resolver: NameResolver, threshold: float | None
) -> DetectorResults:
    dataset = resolver.dataset
    labels = {own: label for own in model.classes if (label := resolver.label(own)) >= 0}
    detect = partial(
        (model if resolver.wants_masks else without_masks(model)).detect_many,
        threshold=SCORING_THRESHOLD if threshold is None else threshold,
        classes=list(labels),
        max_detections=UNLIMITED,  # any cap is the protocol's to apply
    )
    found = joined_process_group().map_sharded(detect, [sample.path for sample in dataset.samples])
    results = collect(resolver, track(found, "Detecting", len(dataset)), name)
    known = frozenset(dataset.classes[label] for label in labels.values())
    return DetectorResults(name, results, resolver.unknown_classes, known, origin_of(model).options)
