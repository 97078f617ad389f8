"""Scoring the network while it trains."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from frcnn.data.dataset import Dataset, Sample
from frcnn.data.detections import Detections, compacted
from frcnn.evaluation.calibrating import fitted_calibration, match_at_iou50
from frcnn.evaluation.curves import best_threshold, class_curves
from frcnn.evaluation.inputs import EvaluationInput, evaluation_input
from frcnn.evaluation.masks import is_outlined
from frcnn.evaluation.protocols import COCO, Protocol
from frcnn.evaluation.results import NameResolver, collect
from frcnn.evaluation.scores import UNDEFINED, Figures, score, with_room_for_truth
from frcnn.inference.backend import UNLIMITED, Selection
from frcnn.inference.detector import in_original
from frcnn.model.network import Network
from frcnn.model.torch_backend import to_arrays
from frcnn.structures.calibration import SCORING_THRESHOLD
from frcnn.structures.instances import ArrayInstances
from frcnn.training.budget import CLOSING_SECONDS, FOR_VALIDATION, MIN_IMAGES, Budget, seconds_for
from frcnn.training.data.collation import collate
from frcnn.training.data.loading import Loader
from frcnn.training.data.views import ViewKey, Views
from frcnn.training.trainer import Hook, Trainer
from frcnn.utils.console import note
from frcnn.utils.errors import TrainingError
from frcnn.weights.model_file import save_model

MIN_HELD_OUT = 10
"""With fewer validation images, some training images stand in for unseen ones to calibrate the scores."""
_TRIALS = 3  # the first pays for warming up
_DETECTIONS_PER_OBJECT = 2
_SPARE_MASKS = 6
_KINDS = {"mask": "segm", "rotated": "rotated", "keypoint": "keypoints"}
"""What the figures of each branch are called, and their IoU type."""


@dataclass(frozen=True)
class Validation:
    figures: dict[str, float]
    held_out: EvaluationInput


def selection_metric(figures: Mapping[str, float]) -> float:
    """What the best weights have most of: the AP, or its mean with those of the branches."""
    return fmean(figures[name] for name in ("AP", *(f"{kind}_AP" for kind in _KINDS)) if name in figures)


@torch.no_grad()
def predict(
    loader: Loader, images: Sequence[int], *, with_loss: bool = False
) -> tuple[dict[Sample, Detections], float]:
    """The uncalibrated detections of each readable image, in their order, and the sum of their losses."""
    network = loader.network
    runtime = loader.runtime
    generator = torch.Generator().manual_seed(0)  # the same RoIs each time, so that losses compare
    loss = 0.0
    detections = {}
    samples = loader.views.samples
    for views in loader.load(loader.plan_by_size(map(ViewKey, images))):
        if not (views := [view for view in views if not view.error]):
            continue
        with runtime.autocast():
            maps = network.feature_maps(collate(views, runtime.device))  # once, for the losses too
            # Masks and keypoints are dear, and those of the unlikeliest detections hardly change the AP.
            max_masks = _SPARE_MASKS + _DETECTIONS_PER_OBJECT * max(
                len(view.target.objects) for view in views
            )
            results = network.head.predict(
                maps, Selection(SCORING_THRESHOLD, UNLIMITED, max_masks=max_masks, max_keypoints=max_masks)
            )
            if with_loss:
                loss += len(views) * float(sum(network.head.losses(maps, generator).values()))
        for view, found in zip(views, results, strict=True):
            detections[view.key.image] = in_image(to_arrays(found), loader.views, view.key)
    return {samples[image]: detections[image] for image in images if image in detections}, loss


def in_image(found: ArrayInstances, views: Views, key: ViewKey) -> Detections:
    """What was found in a view, in the pixels of its image."""
    sample = views.samples[key.image]
    assert sample.size is not None
    moved = in_original(found, views.rendering(key).transform, sample.size)
    return compacted(Detections.from_instances(moved, tuple(views.classes), sample.size, sample.path))


def as_evaluation_input(detections: Mapping[Sample, Detections], classes: tuple[str, ...]) -> EvaluationInput:
    dataset = Dataset(Path("validation"), classes, tuple(detections))
    return evaluation_input(dataset, collect(NameResolver(dataset), detections.values()))


def validate(loader: Loader, images: Sequence[int]) -> Validation | None:
    """The result over every process's images together, or None if there are no images."""
    parts = loader.runtime.group.all_gather(predict(loader, images, with_loss=True))
    detections = {sample: found for part, _ in parts for sample, found in part.items()}
    if not detections:
        return None
    held_out = as_evaluation_input(detections, loader.network.classes)
    protocol = with_room_for_truth(COCO, held_out)
    scores = score(held_out, protocol)
    figures = {
        "val_loss": sum(loss for _, loss in parts) / len(detections),
        "AP50": scores.summary["AP50"],
        "AP": scores.summary["AP"],
    }
    for kind, iou_type in _KINDS.items():
        if f"{kind}_head" in loader.network.head.branches:
            summary = _summary(held_out.dataset, detections, COCO.for_iou_type(iou_type))
            names = (name for name in ("AP50", "AP") if summary.get(name, UNDEFINED) != UNDEFINED)
            figures |= {f"{kind}_{name}": summary[name] for name in names}
    return Validation(figures, held_out)


def _summary(dataset: Dataset, detections: Mapping[Sample, Detections], protocol: Protocol) -> Figures:
    if protocol.scores_masks:
        dataset = dataset.with_samples(filter(is_outlined, dataset.samples))
    if not len(dataset) or (protocol.iou_type == "keypoints" and not dataset.skeleton):
        return {}
    found = [detections[sample] for sample in dataset.samples]
    if protocol.scores_masks:
        found = [one[: sum(map(bool, one.shapes or ()))] for one in found]
    held_out = evaluation_input(dataset, collect(NameResolver(dataset, extras=protocol.extras), found))
    return score(held_out, with_room_for_truth(protocol, held_out)).summary


def affordable_validation(loader: Loader, images: list[int], budget: Budget) -> tuple[list[int], float]:
    """The first of the images that a run has time to validate on, and the seconds that they take."""
    if not budget.timed or not images:
        return images, 0
    trial = images[: loader.runtime.inference_batch_size]
    each = min(seconds_for(lambda: predict(loader, trial, with_loss=True)) for _ in range(_TRIALS)) / len(
        trial
    )
    count = max(int(FOR_VALIDATION * budget.seconds_left() / each), MIN_IMAGES)
    return images[:count], each * min(count, len(images))


def find_best_thresholds(network: Network, held_out: EvaluationInput) -> None:
    """Each class's calibrated score of highest F1."""
    curves = class_curves(match_at_iou50(held_out))
    network.best_thresholds = {
        name: best_threshold(replace(curve, scores=network.calibration(curve.scores.astype(np.float32))))
        for name, curve in curves.items()
    }


@dataclass
class Validate(Hook):
    """Scores the weights after each epoch that there is time for, and saves the best so far."""

    model_path: Path
    keeps_best: bool
    """Otherwise validation only reports, and the last weights are kept."""
    calibrates: bool
    _is_behind: bool = False

    def after_epoch(self, trainer: Trainer) -> None:
        state = trainer.state
        has_time = trainer.is_finished or any(
            trainer.group.all_gather(trainer.clock.seconds() >= state.next_check)
        )
        self._is_behind = not (has_time and trainer.has_detector)
        if self._is_behind:
            return
        seconds = seconds_for(self._score_and_save, trainer)
        if trainer.budget.timed and not trainer.is_finished:
            state.reserve = seconds + CLOSING_SECONDS
            state.next_check = trainer.clock.seconds() + seconds / FOR_VALIDATION

    def after_training(self, trainer: Trainer) -> None:
        if self._is_behind:  # since another hook has ended the run
            trainer.record()
        if trainer.group.is_rank_zero and not self.model_path.exists():
            raise TrainingError("the validation loss was never finite; lower the learning_rate")

    def _score_and_save(self, trainer: Trainer) -> None:
        state = trainer.state
        network = trainer.network
        record = state.records[-1]
        minutes, seconds = divmod(round(record["seconds"]), 60)
        line = f"{minutes:3}:{seconds:02}  epoch {record['epoch']:5.1f}  loss {record['loss']:.3f}"
        keeps = True
        if validation := validate(trainer.loader, state.val):
            record |= validation.figures
            is_best = state.best is None or selection_metric(record) >= state.best
            keeps = math.isfinite(record["val_loss"]) and (is_best or not self.keeps_best)
            state.best = selection_metric(record) if keeps else state.best
            line += "  val loss {val_loss:.3f}  AP50 {AP50:.3f}  AP {AP:.3f}".format_map(record)
            for name in (f"{kind}_{figure}" for kind in _KINDS for figure in ("AP50", "AP")):
                line += f"  {name.replace('_', ' ')} {record[name]:.3f}" if name in record else ""
            if not self.keeps_best:
                line += " (on too few images to trust)"
        if keeps and trainer.group.is_rank_zero:
            if validation:
                if self.calibrates and len(validation.held_out.dataset) >= MIN_HELD_OUT:
                    network.calibration = fitted_calibration(validation.held_out)
                find_best_thresholds(network, validation.held_out)
            save_model(network, self.model_path)
        note(line + ("  saved" if keeps else ""))
