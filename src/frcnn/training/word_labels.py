"""Letting a detector of words label a run's photos. That comes before the plan, which is fitted to them."""

import math
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from frcnn.config.recipe import Distillation
from frcnn.data.dataset import Dataset, Sample, canonical_split
from frcnn.inference.detector import Detector
from frcnn.model.runtime import Runtime
from frcnn.structures.boxes import MERGING_IOU, nms
from frcnn.training.budget import FOR_WORDS, Budget
from frcnn.training.plan.options import TrainOptions
from frcnn.training.plan.splits import has_objects
from frcnn.training.run_folder import RunFolder
from frcnn.training.teacher import PseudoLabels, as_sample, label_images, stored_labels, taught_classes
from frcnn.utils.console import log, note, shortened
from frcnn.utils.errors import DatasetError
from frcnn.weights.zero_shot import load_word_backend

_SURE_FRACTION = 0.6  # of a word's best score
_FEW_BOXES = 5  # so that one stray box does not make its word the rarest by far


def with_word_labels(
    options: TrainOptions,
    budget: Budget,
    runtime: Runtime,
    folder: RunFolder,
    is_resumed: bool,
    dataset: Dataset,
) -> Dataset:
    """The labelled images, and as many of the others as the teacher has time for."""
    if not (words := options.words):
        return dataset
    known = dataset.with_samples(s for s in dataset.samples if s.labelled or s.splits & {"val", "test"})
    files = [sample.path for sample in dataset.awaiting_labels() if not sample.splits & {"val", "test"}]
    if not files:
        raise DatasetError(
            f"every training image of {dataset.path} has labels, so the words have none to label; "
            "give more photos or videos with --unlabelled, or leave --words out"
        )
    spec = options.asked_preset().recipe.distillation
    taught = taught_classes(words, dataset.classes, "the teacher")
    store = folder.pseudo_labels

    def label() -> list[Sample]:
        if not is_resumed:
            shutil.rmtree(store, ignore_errors=True)
            teacher = Detector(load_word_backend(options.teacher, words, runtime, damps_runners_up=False))
            note(f"The teacher is looking for {shortened(words)} in {len(files)} unlabelled file(s).")
            label_images(files, teacher, taught, known, spec, store, budget.share(FOR_WORDS))
        return word_samples(stored_labels(store), dataset, set(taught.values()), spec, folder)

    splits = frozenset([canonical_split(options.train_split or "train")])
    labelled = [
        replace(sample, splits=splits, origin=store, model_labelled=True)
        for sample in runtime.group.from_rank_zero(label)
    ]
    if not (labelled or has_objects(known)):
        raise DatasetError(
            f"the teacher found no {' or '.join(words)} in {dataset.path}; try other words with "
            "`frcnn detect --words`, or label a few photos"
        )
    return dataset.with_samples([*known.samples, *labelled])


def word_samples(
    labels: Sequence[PseudoLabels], dataset: Dataset, taught: set[str], spec: Distillation, folder: RunFolder
) -> list[Sample]:
    """The images in which the teacher is sure of something. It may have missed the objects of the others."""
    labels = with_one_word_each(labels)
    thresholds = word_thresholds(labels, spec)
    samples = [
        as_sample(image, dataset.classes, thresholds, taught, folder.pseudo_labels) for image in labels
    ]
    kept = [sample for sample in samples if len(sample.objects)]
    counts = Counter(dataset.classes[label] for sample in kept for label in sample.objects["label"])
    if kept:
        found = shortened([f"{count} {name}" for name, count in counts.most_common()])
        note(f"The teacher found {found} in {len(kept)} of {len(samples)} images, and no others are used.")
    if kept and (missing := sorted(taught - counts.keys())):
        log.warning("the teacher found no %s; try other words, or label a few of them", " or ".join(missing))
    return kept


def with_one_word_each(labels: Sequence[PseudoLabels]) -> list[PseudoLabels]:
    """A shark scores even higher as a fish, so a word that fits fewer boxes in all has an advantage."""
    counts = Counter(name for image in labels for name in image.names)

    def thinned(image: PseudoLabels) -> PseudoLabels:
        boxes = np.array(image.boxes, float).reshape(-1, 4)
        priorities = np.divide(image.scores, [math.sqrt(counts[name] + _FEW_BOXES) for name in image.names])
        rows = nms(boxes, priorities, MERGING_IOU)
        names = [image.names[row] for row in rows]
        scores = [image.scores[row] for row in rows]
        return PseudoLabels(image.path, image.size, boxes[rows].tolist(), names, scores)

    return list(map(thinned, labels))


def word_thresholds(labels: Sequence[PseudoLabels], spec: Distillation) -> dict[str, float]:
    """Some words score low wherever they are right, and the usual threshold would leave them no objects."""
    best: dict[str, float] = {}
    for image in labels:
        for name, score in zip(image.names, image.scores, strict=True):
            best[name] = max(score, best.get(name, 0))
    return {name: min(spec.threshold, _SURE_FRACTION * score) for name, score in best.items()}
